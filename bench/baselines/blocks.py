"""Convolutions with their neighbours, from published models.

Each is written twice: of any framework's operations, and with the keywords of `jax_ops`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from bench.baselines import spellings


class Ops(NamedTuple):
    """What a block is built from. The convolutions take the arguments of `jax_ops`."""

    conv: Callable[..., Any]
    conv_transpose: Callable[..., Any]
    split: Callable[[Any, Sequence[int], int], Any]
    activations: Mapping[str, Callable[[Any], Any]]
    sin: Callable[[Any], Any]
    repeat_ends: Callable[[Any, int, int], Any]  # of the last axis
    normalize_heads: Callable[[Any], Any]
    constant: Callable[[np.ndarray, Any], Any]  # in the type of an array


def _normalize_heads(x: jax.Array) -> jax.Array:
    heads = x.reshape(*x.shape[:2], -1, 128).astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.square(heads).sum(-1, keepdims=True) + 1e-6)
    return (heads * scale).astype(x.dtype).reshape(x.shape)


def in_jax(spelling: str) -> Ops:
    return Ops(
        functools.partial(spellings.conv, spelling=spelling),
        functools.partial(spellings.conv_transpose, spelling=spelling),
        jax.lax.split,
        {
            "silu": jax.nn.silu,
            "glu": jax.nn.glu,
            "elu": jax.nn.elu,
            "tanh": jnp.tanh,
            "sigmoid": jax.nn.sigmoid,
            "gelu_tanh": jax.nn.gelu,
            "leaky_relu": lambda x: jax.nn.leaky_relu(x, 0.1),
        },
        jnp.sin,
        lambda x, low, high: jnp.pad(x, [(0, 0), (0, 0), (low, high)], "edge"),
        _normalize_heads,
        lambda values, like: jnp.asarray(values, like.dtype),
    )


class Block(NamedTuple):
    written: Callable[..., Any]  # of (ops, x, *others)
    direct: Callable[..., Any]  # of (x, *others)
    shapes: Sequence[Sequence[int]]  # a list is a signal, and a tuple a parameter
    floor: float  # of both passes on an H100, in microseconds
    target: float
    dtype: str = "bfloat16"
    data_format: str = "NLC"
    is_depthwise: bool = False


def _causal(ops: Ops, x: Any, weight: Any, bias: Any = None) -> Any:
    padding = (weight.shape[2] - 1, 0)
    return ops.conv(x, weight, bias, padding=padding, groups=len(weight), data_format="NLC")


def _fused_causal(x: jax.Array, weight: jax.Array, *bias: jax.Array, **keywords: Any) -> Any:
    return jax_ops.causal_conv1d(x, weight[:, 0], *bias, data_format="NLC", **keywords)


def _lfm2() -> Block:
    def written(ops: Ops, x: Any, weight: Any) -> Any:
        b, c, h = ops.split(x, [2048] * 3, 2)
        return c * _causal(ops, b * h, weight)

    b, c, h = (slice(i * 2048, (i + 1) * 2048) for i in range(3))
    direct = functools.partial(_fused_causal, input_slice=h, input_gate=b, gate=c)
    return Block(written, direct, [[8, 4096, 6144], (2048, 1, 3)], 484, 560, is_depthwise=True)


def _canon() -> Block:
    written = lambda ops, x, weight: x + ops.activations["silu"](_causal(ops, x, weight))
    direct = lambda x, weight: _fused_causal(x, weight, activation="silu", residual=x)
    return Block(written, direct, [[8, 4096, 2048], (2048, 1, 4)], 220, 270, is_depthwise=True)


def _deltanet() -> Block:
    sizes = [2048, 2048, 4096]

    def written(ops: Ops, x: Any, weight: Any) -> Any:
        q, k, v = ops.split(ops.activations["silu"](_causal(ops, x, weight)), sizes, 2)
        return ops.normalize_heads(q), ops.normalize_heads(k), v

    def direct(x: jax.Array, weight: jax.Array) -> Any:
        q, k, v = _fused_causal(x, weight, activation="silu", split=sizes)
        return _normalize_heads(q), _normalize_heads(k), v

    return Block(written, direct, [[2, 8192, 8192], (8192, 1, 4)], 440, 750, is_depthwise=True)


def _mamba2() -> Block:
    sizes = [5120, 128, 128]

    def written(ops: Ops, x: Any, weight: Any, bias: Any) -> Any:
        silu, (gate, mixed) = ops.activations["silu"], ops.split(x, [5120, 5376], 2)
        return silu(gate), *ops.split(silu(_causal(ops, mixed, weight, bias)), sizes, 2)

    def direct(x: jax.Array, weight: jax.Array, bias: jax.Array) -> Any:
        keywords: Any = {"input_slice": slice(5120, None), "activation": "silu", "split": sizes}
        layer: Any = {"padding": "causal", "groups": 5376, "data_format": "NLC"}
        parts, gate = jax_ops.conv1d(x, weight, bias, return_input=slice(5120), **layer, **keywords)
        return jax.nn.silu(gate), *parts

    shapes: list[Sequence[int]] = [[4, 4096, 10496], (5376, 1, 4), (5376,)]
    return Block(written, direct, shapes, 564, 800, is_depthwise=True)


def _conformer() -> Block:
    layer: dict[str, Any] = {"padding": (15, 15), "groups": 512, "data_format": "NLC"}
    written = lambda ops, x, *filters: ops.conv(ops.activations["glu"](x), *filters, **layer)
    direct = functools.partial(jax_ops.conv1d, input_activation="glu", **layer)
    shapes: list[Sequence[int]] = [[64, 750, 1024], (512, 1, 31), (512,)]
    return Block(written, direct, shapes, 129, 175, is_depthwise=True)


def _low_pass(channels: int) -> np.ndarray:
    """A Kaiser-windowed sinc that keeps the lower half of the band."""
    taps = np.kaiser(12, 4.7) * np.sinc((np.arange(12) - 5.5) / 2)
    return np.tile(taps / taps.sum(), (channels, 1, 1))


def smooth_snake(ops: Ops, x: Any, alpha: Any, beta: Any) -> Any:
    """BigVGAN's activation, which runs at twice the rate."""
    taps, layer = ops.constant(_low_pass(len(alpha)), x), {"stride": 2, "groups": len(alpha)}
    y = 2 * ops.conv_transpose(ops.repeat_ends(x, 5, 5), taps, padding=0, **layer)[..., 15:-15]
    y = y + ops.sin(alpha[:, None] * y) ** 2 / beta[:, None]
    return ops.conv(ops.repeat_ends(y, 5, 6), taps, **layer)


def _bigvgan() -> Block:
    def direct(x: jax.Array, *snake: jax.Array) -> Any:
        taps = jnp.asarray(_low_pass(192), x.dtype)
        layer: dict[str, Any] = {"stride": 2, "groups": 192, "padding_mode": "replicate"}
        y = jax_ops.conv_transpose1d(x, 2 * taps, padding=5, **layer)
        return jax_ops.conv1d(y, taps, padding=(5, 6), input_activation=("snake", *snake), **layer)

    shapes: list[Sequence[int]] = [[8, 192, 16384], (192,), (192,)]
    return Block(smooth_snake, direct, shapes, 82, 380, data_format="NCL", is_depthwise=True)


def _unit(
    activation: str,
    shape: list[int],
    widths: Sequence[int],
    dilation: int,
    *goals: int,
    **kind: Any,
) -> Block:
    """x + conv(f(conv(f(x))))"""
    data_format = kind.get("data_format", "NLC")
    channels, is_snake = shape[data_format.index("C")], activation == "snake"
    first, second = (
        {"dilation": step, "padding": (width // 2 * step,) * 2, "data_format": data_format}
        for width, step in zip(widths, (dilation, 1), strict=True)
    )

    def written(ops: Ops, x: Any, *parameters: Any) -> Any:
        def activated(y: Any, index: int) -> Any:
            if not is_snake:
                return ops.activations[activation](y)
            alpha = parameters[4 + index]
            return y + ops.sin(alpha * y) ** 2 / alpha

        y = ops.conv(activated(x, 0), *parameters[:2], **first)
        return x + ops.conv(activated(y, 1), *parameters[2:4], **second)

    def direct(x: jax.Array, *parameters: jax.Array) -> Any:
        conv: Callable[..., Any] = jax_ops.conv1d
        named: Any = (activation, 0.1) if activation == "leaky_relu" else activation
        before: Any = [(activation, alpha) for alpha in parameters[4:]] or [named] * 2
        y, x = conv(x, *parameters[:2], input_activation=before[0], return_input=True, **first)
        return conv(y, *parameters[2:4], input_activation=before[1], residual=x, **second)

    filters = [part for width in widths for part in ((channels, channels, width), (channels,))]
    shapes = [shape, *filters, *[(channels,)] * (2 * is_snake)]
    return Block(written, direct, shapes, goals[0], goals[1], **kind)


def _wavegan() -> Block:
    def written(ops: Ops, x: Any, condition: Any, *filters: Any) -> Any:
        y = ops.conv(x, *filters[:2], dilation=8, padding=(8, 8)) + condition
        values, gates = ops.split(y, [64, 64], 1)
        gated = ops.activations["tanh"](values) * ops.activations["sigmoid"](gates)
        return x + ops.conv(gated, *filters[2:])

    def direct(x: jax.Array, condition: jax.Array, *filters: jax.Array) -> Any:
        y, x = jax_ops.conv1d(
            x, *filters[:2], dilation=8, padding=8, residual=condition, return_input=True
        )
        values, gates = jnp.split(y, 2, 1)
        return jax_ops.conv1d(jnp.tanh(values) * jax.nn.sigmoid(gates), *filters[2:], residual=x)

    signals: list[Sequence[int]] = [[6, 64, 25500], [6, 128, 25500]]
    shapes = [*signals, (128, 64, 3), (128,), (64, 64, 1), (64,)]
    return Block(written, direct, shapes, 244, 410, "float32", "NCL")


BLOCKS = {
    "lfm2-gates": _lfm2(),
    "canon-residual": _canon(),
    "deltanet-qkv": _deltanet(),
    "mamba2-slice": _mamba2(),
    "conformer-glu": _conformer(),
    "bigvgan-activation": _bigvgan(),
    "hifigan-32": _unit("leaky_relu", [16, 65536, 32], (7, 7), 3, 264, 400),
    "hifigan-64-ncl": _unit("leaky_relu", [16, 64, 32768], (3, 3), 5, 264, 370, data_format="NCL"),
    "hifigan-128-f32": _unit("leaky_relu", [16, 8192, 128], (7, 7), 3, 451, 800, dtype="float32"),
    "hifigan-256-small": _unit("leaky_relu", [16, 256, 256], (11, 11), 5, 89, 215, dtype="float32"),
    "encodec-32-f32": _unit("elu", [16, 24000, 32], (3, 1), 1, 193, 280, dtype="float32"),
    "dac-96": _unit("snake", [24, 16384, 96], (7, 1), 9, 339, 720),
    "genome-768": _unit("gelu_tanh", [1, 65536, 768], (5, 1), 1, 1742, 2800),
    "wavegan-gate": _wavegan(),
}
