"""Networks at their published widths, each written once for any convolution."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Layers(NamedTuple):
    """What a network is built from. The convolutions take `jax_ops`' arguments."""

    parameter: Callable[..., jax.Array]  # the next one, given its shape and its fan-in
    conv: Callable[..., jax.Array]
    conv_transpose: Callable[..., jax.Array]

    def linear(self, x: jax.Array, outs: int) -> jax.Array:
        return x @ self.parameter((x.shape[-1], outs), x.shape[-1])

    def filters(self, outs: int, ins: int, width: int) -> tuple[jax.Array, jax.Array]:
        return self.parameter((outs, ins, width), ins * width), self.parameter((outs,), ins * width)

    def norm(self, x: jax.Array, axis: int | tuple[int, ...] = -1) -> jax.Array:
        scale = 1 + self.parameter(x.shape[-1:], x.shape[-1])
        return jax.nn.standardize(x.astype(jnp.float32), axis).astype(x.dtype) * scale


def _decays(total: jax.Array, start: jax.Array, diagonal: int) -> jax.Array:
    """exp(total[i] - start[j]) on and under a diagonal, and zero above it."""
    lower = jnp.tri(total.shape[-1], k=diagonal, dtype=bool)
    return jnp.exp(jnp.where(lower, total[..., :, None] - start[..., None, :], -jnp.inf))


def _state_space(x: jax.Array, rates: jax.Array, write: jax.Array, read: jax.Array) -> jax.Array:
    """Mamba-2's recurrence in chunks. `x` is [batch, length, heads, 64]; `rates` are log decays."""
    shape, dtype, chunk = x.shape, x.dtype, min(128, x.shape[1] // 2)
    x, rates, write, read = (
        y.reshape(len(y), -1, chunk, *y.shape[2:]) for y in (x, rates, write, read)
    )
    total = rates.cumsum(2)  # [batch, chunks, position, heads]
    by_head = total.swapaxes(2, 3)
    scores = jnp.einsum("bcin,bcjn->bcij", read, write)[:, :, None] * _decays(by_head, by_head, 0)
    within = jnp.einsum("bchij,bcjhp->bcihp", scores.astype(dtype), x)

    to_end = jnp.exp(total[:, :, -1:] - total).astype(dtype)
    written = jnp.einsum("bcjn,bcjhp->bchpn", write, x * to_end[..., None])
    chunk_rates = total[:, :, -1].swapaxes(1, 2)
    ends = chunk_rates.cumsum(2)
    carried = _decays(ends - chunk_rates, ends, -1).astype(dtype)
    states = jnp.einsum("bhce,behpn->bchpn", carried, written)
    across = jnp.einsum("bcin,bchpn->bcihp", read, states) * jnp.exp(total).astype(dtype)[..., None]
    return (within + across).reshape(shape)


def mamba2(layers: Layers, x: jax.Array, own_projection: bool = False) -> jax.Array:
    """One mixer block. It convolves a slice of its input projection.

    With `own_projection` the weights are sliced instead, so the convolution reads a whole array.
    """
    width = x.shape[-1]
    inner, state, heads = 2 * width, 128, 2 * width // 64
    channels = inner + 2 * state
    cuts = [inner, inner + channels]
    normed, projection = layers.norm(x), layers.parameter((width, cuts[1] + heads), width)
    if own_projection:
        gate, mixed, step = (normed @ part for part in jnp.split(projection, cuts, 1))
    else:
        gate, mixed, step = jnp.split(normed @ projection, cuts, 2)
    mixed = layers.conv(
        mixed,
        *layers.filters(channels, 1, 4),
        padding=(3, 0),
        groups=channels,
        data_format="NLC",
        activation="silu",
    )
    values, write, read = jnp.split(mixed, [inner, inner + state], 2)
    values = values.reshape(*x.shape[:2], heads, 64)
    step = jax.nn.softplus(step.astype(jnp.float32) - 3)
    rates = -step * jnp.exp(layers.parameter((heads,), 1).astype(jnp.float32))
    y = values + _state_space(values * step[..., None].astype(x.dtype), rates, write, read)
    return x + layers.linear(layers.norm(y.reshape(gate.shape) * jax.nn.silu(gate)), width)


def conformer(layers: Layers, x: jax.Array) -> jax.Array:
    """One convolution module: gate, depthwise convolution of width 31, batch norm, projection."""
    width = x.shape[-1]
    y = jax.nn.glu(layers.linear(layers.norm(x), 2 * width))
    y = layers.conv(
        y, *layers.filters(width, 1, 31), padding=(15, 15), groups=width, data_format="NLC"
    )
    return x + layers.linear(jax.nn.silu(layers.norm(y, (0, 1))), width)


def lfm2(layers: Layers, x: jax.Array) -> jax.Array:
    """One block: a short convolution between two gates, and then a SwiGLU network."""
    width = x.shape[-1]
    before, after, values = jnp.split(layers.linear(layers.norm(x), 3 * width), 3, 2)
    weight = layers.parameter((width, 1, 3), 3)
    y = layers.conv(before * values, weight, padding=(2, 0), groups=width, data_format="NLC")
    x = x + layers.linear(after * y, width)
    y = layers.norm(x)
    gated = jax.nn.silu(layers.linear(y, 4 * width)) * layers.linear(y, 4 * width)
    return x + layers.linear(gated, width)


def _same(layers: Layers, x: jax.Array, outs: int, width: int, dilation: int = 1) -> jax.Array:
    padding = (width // 2 * dilation,) * 2
    filters = layers.filters(outs, x.shape[1], width)
    return layers.conv(x, *filters, dilation=dilation, padding=padding)


def _upsample(layers: Layers, x: jax.Array, stride: int) -> jax.Array:
    """Halves the channels."""
    width = x.shape[1]
    weight = layers.parameter((width, width // 2, 2 * stride), 2 * width)
    bias = layers.parameter((width // 2,), 2 * width)
    return layers.conv_transpose(x, weight, bias, stride=stride, padding=stride // 2)


def hifigan(
    layers: Layers, x: jax.Array, width: int, widths: Sequence[int] = (3, 7, 11)
) -> jax.Array:
    """The V1 generator."""
    leaky = lambda x: jax.nn.leaky_relu(x, 0.1)

    def residual_block(x: jax.Array, taps: int) -> jax.Array:
        for dilation in (1, 3, 5):
            y = _same(layers, leaky(x), x.shape[1], taps, dilation)
            x = x + _same(layers, leaky(y), x.shape[1], taps)
        return x

    x = _same(layers, x, width, 7)
    for stride in (8, 8, 2, 2):
        x = _upsample(layers, leaky(x), stride)
        first, *others = (residual_block(x, taps) for taps in widths)
        x = sum(others, first) / len(widths)
    return jnp.tanh(_same(layers, jax.nn.leaky_relu(x), 1, 7))


def dac(layers: Layers, x: jax.Array, width: int) -> jax.Array:
    """The decoder of the 44 kHz Descript Audio Codec."""

    def snake(x: jax.Array) -> jax.Array:
        alpha = (1 + layers.parameter((x.shape[1],), 100))[:, None]
        return x + jnp.sin(alpha * x) ** 2 / (alpha + 1e-9)

    x = _same(layers, x, width, 7)
    for stride in (8, 8, 4, 2):
        x = _upsample(layers, snake(x), stride)
        for dilation in (1, 3, 9):
            y = _same(layers, snake(x), x.shape[1], 7, dilation)
            # The factor keeps random weights from growing the signal in every unit.
            filters = (part / 4 for part in layers.filters(x.shape[1], x.shape[1], 1))
            x = x + layers.conv(snake(y), *filters)
    return jnp.tanh(_same(layers, snake(x), 1, 7) / 4)


def wav2vec2(layers: Layers, x: jax.Array, width: int) -> jax.Array:
    """The base model's seven-layer feature encoder, its projection and its positional layer."""
    y = layers.conv(x, layers.parameter((width, 1, 10), 10), stride=5, data_format="NLC")
    y = jax.nn.gelu(layers.norm(y, 1), approximate=False)
    for taps in (3, 3, 3, 3, 2, 2):
        weight = layers.parameter((width, width, taps), width * taps // 2)
        y = layers.conv(y, weight, stride=2, data_format="NLC", activation="gelu")
    width = width * 3 // 2
    y = layers.linear(layers.norm(y), width)
    return y + layers.conv(
        y,
        *layers.filters(width, width // 16, 128),
        padding=(64, 63),
        groups=16,
        data_format="NLC",
        activation="gelu",
    )
