"""The rounding error of dense convolutions against float64: ours, and XLA's at one precision."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_ops
from bench.baselines import spellings
from bench.harness import runner, timing
from bench.harness.batches import Prepared, Trial
from bench.harness.results import Row
from bench.harness.workloads import Function, random


class _Layer(NamedTuple):
    dtype: str
    channels: int
    weight: tuple[int, int, int]
    data_format: str = "NCL"
    stride: int = 1
    dilation: int = 1
    precision: str | None = None


_LAYERS = {
    "bf16-128-k7": _Layer("bfloat16", 128, (128, 128, 7), dilation=3),
    "bf16-grouped-k31": _Layer("bfloat16", 384, (384, 48, 31), "NLC"),
    "f16-512-stride-2": _Layer("float16", 512, (512, 512, 3), "NLC", stride=2),
    "tf32-64to128-k3": _Layer("float32", 64, (128, 64, 3)),
    "tf32-256-k5": _Layer("float32", 256, (256, 256, 5), "NLC"),
    "f32-highest-128-k3": _Layer("float32", 128, (128, 128, 3), precision="highest"),
}


def exact(layer: _Layer, x: Any, weight: Any, dy: Any) -> list[np.ndarray]:
    """The result and both gradients of an unpadded layer, in NumPy's float64."""
    turn = lambda a: a.swapaxes(1, 2) if layer.data_format == "NLC" else a
    x, weight, dy = (np.asarray(a).astype(np.float64) for a in (x, weight, dy))
    groups = layer.channels // layer.weight[1]
    x, dy = (turn(a).reshape(len(a), groups, -1, turn(a).shape[2]) for a in (x, dy))
    weight = weight.reshape(groups, -1, *layer.weight[1:])
    y, dx, dweight = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(weight.shape)
    for tap in range(layer.weight[2]):
        start = tap * layer.dilation
        span = np.s_[..., start : start + (dy.shape[3] - 1) * layer.stride + 1 : layer.stride]
        inputs, weights = np.ascontiguousarray(x[span]), np.ascontiguousarray(weight[..., tap])
        y += weights @ inputs
        dx[span] += weights.swapaxes(1, 2) @ dy
        dweight[..., tap] = (dy @ inputs.swapaxes(2, 3)).sum(0)
    y, dx = (turn(a.reshape(len(a), -1, a.shape[3])) for a in (y, dx))
    return [y, dx, dweight.reshape(layer.weight)]


def _prepare(layer: _Layer, small: bool, row: Row) -> Prepared:
    batch, length = (1, 64) if small else (4, 2048)
    last = layer.data_format == "NLC"
    shape = (batch, length, layer.channels) if last else (batch, layer.channels, length)
    options: dict[str, Any] = {
        "groups": layer.channels // layer.weight[1],
        **{
            name: getattr(layer, name)
            for name in ("data_format", "stride", "dilation", "precision")
        },
    }
    implementation = "cuda" if timing.has_gpu() else "auto"
    functions: dict[str, Function] = {
        "ours": functools.partial(jax_ops.conv1d, implementation=implementation, **options),
        "usual": functools.partial(spellings.conv, **options),
    }
    x = random(0, shape, layer.dtype)
    weight = random(1, layer.weight, layer.dtype, (layer.weight[1] * layer.weight[2]) ** -0.5)
    dy = random(2, jax.eval_shape(functions["usual"], x, weight).shape, layer.dtype)

    def all_three(conv: Function, x: jax.Array, weight: jax.Array, dy: jax.Array) -> Any:
        y, pullback = jax.vjp(conv, x, weight)
        return y, *pullback(dy)

    calls = {
        (who, "all"): runner.Call(functools.partial(all_three, conv), (x, weight, dy))
        for who, conv in functions.items()
    }
    programs = runner.compile_all(calls, row)
    row.facts.update(layer._asdict(), shape=shape)

    def compare() -> None:
        expected = exact(layer, x, weight, dy)
        for (who, _), program in programs.items():
            for name, got, wanted in zip(("y", "dx", "dweight"), program(), expected, strict=True):
                error = np.linalg.norm(np.asarray(got).astype(np.float64) - wanted)
                row.column(who).rounding[name] = float(error / np.linalg.norm(wanted))

    return Prepared({}, compare)


def trials(small: bool) -> list[Trial]:
    return [
        Trial("accuracy", name, functools.partial(_prepare, layer, small), 1 << 28)
        for name, layer in _LAYERS.items()
    ]
