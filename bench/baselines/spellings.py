"""Convolutions and dropout as JAX users write them, and in JAX's faster spellings."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import scipy.fft
from jax import lax

ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda y: y,
    "silu": jax.nn.silu,
    "gelu": lambda y: jax.nn.gelu(y, approximate=False),
}
_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def conv(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    spelling: str = "usual",
    stride: int = 1,
    dilation: int = 1,
    padding: Any = (0, 0),
    groups: int = 1,
    data_format: str = "NCL",
    padding_mode: str = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    spread: int = 1,
) -> jax.Array:
    """`spelling` is "usual", "height-1" or, for a depthwise convolution, "slices" or "fft"."""
    axis = data_format.index("L")
    if padding_mode != "zeros":
        sides = [tuple(padding) if i == axis else (0, 0) for i in range(3)]
        x, padding = jnp.pad(x, sides, _PAD_MODES[padding_mode]), (0, 0)
    if spelling == "usual":
        layout = data_format.replace("L", "W")
        y = lax.conv_general_dilated(
            x,
            weight,
            (stride,),
            [tuple(padding)],
            (spread,),
            (dilation,),
            (layout, "OIW", layout),
            groups,
            precision=precision,
        )
    elif spelling == "height-1":
        layout = data_format.replace("L", "HW")
        y = lax.conv_general_dilated(
            jnp.expand_dims(x, axis),
            weight[:, :, None],
            (1, stride),
            [(0, 0), tuple(padding)],
            (1, spread),
            (1, dilation),
            (layout, "OIHW", layout),
            groups,
            precision=precision,
        ).squeeze(axis)
    elif spelling == "fft":
        size, width = x.shape[axis] + sum(padding), weight.shape[2]
        points = scipy.fft.next_fast_len(x.shape[axis] + width - 1, real=True)
        taps = jnp.moveaxis(weight[None, :, 0, ::-1], 2, axis)
        signal, taps = (jnp.fft.rfft(a.astype(jnp.float32), points, axis) for a in (x, taps))
        start = width - 1 - padding[0]
        y = lax.slice_in_dim(
            jnp.fft.irfft(signal * taps, points, axis), start, size - padding[0], 1, axis
        )
    else:
        config = [
            (padding[0], padding[1], spread - 1) if i == axis else (0, 0, 0) for i in range(3)
        ]
        padded, width = lax.pad(x, jnp.zeros((), x.dtype), config), weight.shape[2]
        extent = padded.shape[axis] - (width - 1) * dilation

        def term(k: int) -> jax.Array:
            inputs = lax.slice_in_dim(padded, k * dilation, k * dilation + extent, stride, axis)
            inputs = inputs.astype(jnp.float32)
            return inputs * jnp.expand_dims(weight[:, 0, k], (0, axis)).astype(jnp.float32)

        terms = [term(k) for k in range(width)]
        y = sum(terms[1:], terms[0])
    if bias is not None:
        y = y + jnp.expand_dims(bias, (0, axis))
    return ACTIVATIONS[activation](y).astype(x.dtype)


def conv_transpose(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    stride: int,
    padding: int,
    groups: int = 1,
    **options: Any,
) -> jax.Array:
    channels, outs, width = weight.shape
    turned = weight.reshape(groups, channels // groups, outs, width).swapaxes(1, 2)[..., ::-1]
    sides = (width - 1 - padding,) * 2
    return conv(
        x,
        turned.reshape(groups * outs, -1, width),
        bias,
        spread=stride,
        padding=sides,
        groups=groups,
        **options,
    )


def dropout(key: jax.Array, x: jax.Array, rate: float) -> tuple[jax.Array, jax.Array]:
    mask = jax.random.bernoulli(key, 1 - rate, x.shape)
    return jnp.where(mask, x / (1 - rate), 0), mask
