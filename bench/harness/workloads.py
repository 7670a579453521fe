"""For each case: its inputs, the functions to time, and the least work that they must do."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from bench.baselines import spellings
from bench.suites.cases import Case

Function = Callable[..., Any]  # of (fixed, *inputs)
_MOST_SLICES = 64  # JAX's other spellings of a longer filter are slow, or sum dx in 16 bits
_HOST_DRAWS = 1 << 20  # so few take NumPy less time than a compilation would


class Work(NamedTuple):
    moved: int  # bytes
    operations: float = 0  # on tensor cores, as bf16: TF32 counts double


@dataclasses.dataclass
class Workload:
    inputs: list[jax.Array]  # the arguments that are differentiated
    ours: Function  # also takes `implementation`
    jax_spellings: dict[str, Function]  # "usual", and any that may be faster
    work: list[Work]  # forward and, if there is one, backward
    reference: Function
    fixed: Any = None


def random(seed: int, shape: Sequence[int], dtype: Any, scale: float = 1.0) -> jax.Array:
    if math.prod(shape) <= _HOST_DRAWS:
        draws = np.random.default_rng(seed).uniform(-scale, scale, shape)
        return jax.device_put(draws.astype(jnp.dtype(dtype)))
    return jax_ops.uniform(np.array([0, seed], np.uint32), shape, dtype, -scale, scale)


def _bytes(*arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def _plain(ours: Function) -> Function:
    return functools.partial(ours, implementation="xla")


def _expand_as(case: Case, x: jax.Array) -> Workload:
    target = tuple(case.options["target"])
    ours = lambda _, x, **kw: jax_ops.expand_as(x, target, **kw)
    moved = Work(_bytes(x) + math.prod(target) * x.dtype.itemsize)
    return Workload(
        [x], ours, {"usual": lambda _, x: jnp.broadcast_to(x, target)}, [moved, moved], _plain(ours)
    )


def _convolution(case: Case, x: jax.Array) -> Workload:
    options = dict(case.options)
    shape, groups = options.pop("weight"), options.get("groups", 1)
    transposed = case.op == "conv_transpose1d"
    inputs = [x, random(1, shape, x.dtype, math.prod(shape[1:]) ** -0.5)]
    if options.pop("bias", False):
        inputs.append(random(2, [shape[1] * groups if transposed else shape[0]], x.dtype))
    ours = lambda _, *xs, **kw: getattr(jax_ops, case.op)(*xs, **(options | kw))
    written = spellings.conv_transpose if transposed else spellings.conv

    def spelled(name: str) -> Function:
        return lambda _, *xs: written(*xs, spelling=name, **options)

    depthwise = shape[0] == groups and shape[1] == 1
    names = ["usual", "height-1"] + ["slices"] * depthwise
    if depthwise and shape[2] > _MOST_SLICES:
        names = ["fft"]
    y = jax.eval_shape(ours, None, *inputs)
    products = 0 if depthwise else (x if transposed else y).size * math.prod(shape[1:])
    operations = products * x.dtype.itemsize
    work = [Work(_bytes(inputs, y), operations), Work(_bytes(inputs, inputs, y), 2 * operations)]
    rivals = {name: spelled(name) for name in names}
    return Workload(inputs, ours, rivals, work, rivals[names[-1]])


def _causal_conv1d(case: Case, x: jax.Array) -> Workload:
    data_format, width = case.options["data_format"], case.options["width"]
    axis, channels = data_format.index("L"), x.shape[data_format.index("C")]
    inputs = [x, random(1, (channels, width), x.dtype, 0.5), random(2, (channels,), x.dtype)]
    fixed = {}
    if stateful := case.options.get("state", False):
        fixed["initial_state"] = random(
            3, (*x.shape[:axis], width - 1, *x.shape[axis + 1 :]), x.dtype
        )
    else:
        starts = np.random.default_rng(0).random((len(x), x.shape[axis])) * x.shape[axis]
        fixed["segment_ids"] = jnp.asarray(
            np.cumsum(starts < case.options["documents"], 1, np.int32)
        )

    conv: Function = jax_ops.causal_conv1d
    options = {"activation": "silu", "data_format": data_format, "return_state": stateful}
    ours = lambda fixed, *xs, **kw: conv(*xs, **options, **fixed, **kw)
    work = [Work(2 * _bytes(x, fixed))] + [Work(3 * _bytes(x))] * (not stateful)
    plain = _plain(ours)
    return Workload(inputs, ours, {"usual": plain}, work, plain, fixed)


def _generators(function: Function) -> dict[str, Function]:
    def with_key(name: str) -> Function:
        words = lambda key: jnp.tile(key, 2) if name == "rbg" else key
        return lambda key, *xs: function(jax.random.wrap_key_data(words(key), impl=name), *xs)

    return {
        "usual": with_key("threefry2x32"),
        "rbg": with_key("rbg"),
        "philox": with_key("philox4x32"),
    }


def _dropout(case: Case, x: jax.Array) -> Workload:
    rate, masked = case.options["rate"], case.options.get("return_mask", False)
    # The residual's gradient is dy itself, so it is not among the inputs.
    residual = random(1, x.shape, x.dtype) if case.options.get("residual") else None

    def ours(fixed: Any, x: jax.Array, **kw: Any) -> Any:
        return jax_ops.dropout(fixed[0], x, rate, residual=fixed[1], return_mask=masked, **kw)

    def usual(key: jax.Array, x: jax.Array, residual: Any) -> Any:
        y, mask = spellings.dropout(key, x, rate)
        y = y if residual is None else y + residual
        return (y, mask) if masked else y

    written: dict[str, Function] = {
        name: lambda fixed, x, f=function: f(fixed[0], x, fixed[1])
        for name, function in _generators(usual).items()
    }
    work = [Work(_bytes(x, x, residual) + x.size * masked), Work(_bytes(x, x))]
    return Workload([x], ours, written, work, _plain(ours), (jax.random.PRNGKey(0), residual))


def _uniform(case: Case, x: jax.Array) -> Workload:
    shape, dtype = x.shape, x.dtype
    ours = lambda key, **kw: jax_ops.uniform(key, shape, dtype, **kw)
    written = _generators(lambda key: jax.random.uniform(key, shape, dtype))
    return Workload([], ours, written, [Work(_bytes(x))], _plain(ours), jax.random.PRNGKey(0))


def _kernel() -> dict[str, str]:
    """For the operators whose simplest cases "auto" leaves to XLA."""
    return {"implementation": "cuda"} if jax.default_backend() == "gpu" else {}


def _clip(case: Case, x: jax.Array) -> Workload:
    given = [case.options["min"], case.options["max"]]
    arrays = [
        jax_ops.uniform(jax.random.key(side), bound, x.dtype, side - 1, side)
        for side, bound in enumerate(given)
        if isinstance(bound, list)
    ]

    def bounds(arrays: Sequence[jax.Array]) -> list[Any]:
        rest = iter(arrays)
        return [next(rest) if isinstance(bound, list) else bound for bound in given]

    ours = lambda _, x, *arrays, **kw: jax_ops.clip(x, *bounds(arrays), **_kernel() | kw)
    usual = lambda _, x, *arrays: jnp.clip(x, *bounds(arrays))
    work = [Work(_bytes(x, x, arrays)), Work(_bytes(x, x, x, arrays, arrays))]
    return Workload([x, *arrays], ours, {"usual": usual}, work, _plain(ours))


def _split(case: Case, x: jax.Array) -> Workload:
    parts, axis = case.options["num_or_sections"], case.options["axis"]
    ours = lambda _, x, **kw: jax_ops.split(x, parts, axis, **_kernel() | kw)
    usual = lambda _, x: jnp.split(x, parts, axis)
    return Workload([x], ours, {"usual": usual}, [Work(_bytes(x, x))] * 2, usual)


_BUILDERS = {
    "expand_as": _expand_as,
    "conv1d": _convolution,
    "conv_transpose1d": _convolution,
    "causal_conv1d": _causal_conv1d,
    "dropout": _dropout,
    "uniform": _uniform,
    "clip": _clip,
    "split": _split,
}


def build(case: Case) -> Workload:
    return _BUILDERS[case.op](case, random(0, case.shape, case.dtype))
