"""`clip`, with bounds that are constants, traced scalars or arrays."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._core import arguments, extension
from jax_ops._core.autodiff import apply
from jax_ops._core.call import present
from jax_ops._core.kernel import (
    Arrays,
    Implementation,
    Kernel,
    Result,
    Run,
    Shape,
    Signature,
    Struct,
    accumulator,
)
from jax_ops._core.reduce import plain_sum, sum_to, sum_workspace, summed_axes, summed_shape


class Constants(NamedTuple):
    """The bytes of each bound that is built into the program."""

    low: bytes | None
    high: bytes | None

    def bounds(self, dtype: np.dtype, low: Any, high: Any) -> list[Any]:
        """Both bounds, given those that are operands; None where there is no bound."""
        return [
            operand if raw is None else np.frombuffer(raw, dtype).reshape(())
            for raw, operand in zip(self, (low, high), strict=True)
        ]

    def attributes(self, dtype: np.dtype) -> dict[str, Any]:
        floating = dtype in arguments.FLOATS
        extremes = (-np.inf, np.inf) if floating else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        attributes = {}
        for name, raw, extreme in zip(("min", "max"), self, extremes, strict=True):
            value = np.asarray(extreme, dtype).tobytes() if raw is None else raw
            attributes[f"{name}_bits"] = int.from_bytes(value, "little", signed=True)
            attributes[f"{name}_absent"] = raw is None
        return attributes


def _common_shape(*operands: Any) -> Shape:
    return jnp.broadcast_shapes(*(operand.shape for operand in present(operands)))


def _widened(values: Arrays, shape: Shape) -> list[Any]:
    """Floats are widened before they are broadcast, so that their gradients are summed wide."""

    def widen(x: Any) -> jax.Array:
        dtype = accumulator(x.dtype) if x.dtype in arguments.FLOATS else x.dtype
        return jnp.broadcast_to(x.astype(dtype), shape)

    return [None if x is None else widen(x) for x in values]


def _preference(*operands: Any) -> str | None:
    """Only the sums for a broadcast operand's gradient pay for stopping XLA's fusion."""
    shape = _common_shape(*operands)
    if all(x.shape == shape or set(x.shape) == {1} for x in present(operands)):
        return "XLA can fuse scalar and full-size bounds with the work around them"
    return None


@dataclasses.dataclass(frozen=True)
class Clip(Kernel):
    operator = "clip"
    target = "jax_ops_clip_v1"
    broadcasts_instances = True

    constants: Constants

    def signature(self, x: Struct, low: Struct | None, high: Struct | None) -> Signature:
        axes = tuple(range(len(x.shape)))
        return Signature([axes] * 3, [Result(_common_shape(x, low, high), x.dtype, axes)])

    def plain(self, x: jax.Array, low: Any, high: Any) -> Arrays:
        shape = _common_shape(x, low, high)
        y, low, high = _widened([x, *self.constants.bounds(x.dtype, low, high)], shape)
        y = y if low is None else lax.max(y, low)
        return [y if high is None else lax.min(y, high)]

    def attributes(self, x: Struct, *bounds: Struct | None) -> dict[str, Any]:
        return self.constants.attributes(x.dtype)

    def preference(self, instances: int, *operands: Any) -> str | None:
        return _preference(*operands)

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        # One pass sums over the axes that all broadcast bounds have in common. What is left for
        # one of them, or for a broadcast x, is a plain sum afterwards.
        (dy,) = cotangents
        own_axes = [
            () if bound is None else summed_axes(dy.shape, bound.shape) for bound in wanted[1:]
        ]
        reduced = [set(axes) for axes in own_axes if axes]
        common = tuple(sorted(set.intersection(*reduced))) if reduced else ()
        summed = tuple(bool(axes and common) for axes in own_axes)
        kernel = ClipBackward(
            self.constants,
            whole=tuple(
                x is not None and not s for x, s in zip(wanted, (False, *summed), strict=True)
            ),
            summed=summed,
            axes=common,
            final=all(axes == set(common) for axes in reduced),
        )
        dx, dlow, dhigh, low_sum, high_sum = run(kernel, *saved, dy)
        gradients = dx, low_sum if summed[0] else dlow, high_sum if summed[1] else dhigh
        return [
            None if x is None else sum_to(run, gradient, x.shape)
            for gradient, x in zip(gradients, wanted, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class ClipBackward(Kernel):
    operator = "clip"
    target = "jax_ops_clip_backward_v1"
    broadcasts_instances = True

    constants: Constants
    whole: tuple[bool, ...]  # which of dx, dmin and dmax are written at dy's size
    summed: tuple[bool, ...]  # which of dmin and dmax are summed over `axes`
    axes: tuple[int, ...]
    final: bool  # no further sum follows, so the sums can be rounded

    def signature(self, x: Struct, low: Any, high: Any, dy: Struct) -> Signature:
        labels = tuple(range(len(dy.shape)))
        dtype = dy.dtype if self.final else accumulator(dy.dtype)
        whole = Result(dy.shape, dy.dtype, labels)
        total = Result(summed_shape(dy.shape, self.axes), dtype, labels, summed=True)
        results = [whole if wanted else None for wanted in self.whole]
        return Signature(
            [labels] * 4, results + [total if wanted else None for wanted in self.summed]
        )

    def plain(self, x: jax.Array, low: Any, high: Any, dy: jax.Array) -> Arrays:
        x, low, high, dy = _widened([x, *self.constants.bounds(x.dtype, low, high), dy], dy.shape)

        def share(first: jax.Array, second: Any, cotangent: jax.Array) -> Arrays:
            """The gradients of max(first, second): halves at a tie, and none past a NaN."""
            tied = jnp.where(first == second, cotangent * 0.5, cotangent)
            return jnp.where(first >= second, tied, 0), jnp.where(first <= second, tied, 0)

        raised = x if low is None else lax.max(x, low)
        if high is None:
            dhigh, passed = None, jnp.where(jnp.isnan(raised), 0, dy)
        else:
            passed, dhigh = share(high, raised, dy)
        dx, dlow = (passed, None) if low is None else share(x, low, passed)
        wholes = zip((dx, dlow, dhigh), self.whole, strict=True)
        sums: Any = zip((dlow, dhigh), self.summed, strict=True)
        return [g if wanted else None for g, wanted in wholes] + [
            plain_sum(g, self.axes) if wanted else None for g, wanted in sums
        ]

    def attributes(self, x: Struct, *others: Struct | None) -> dict[str, Any]:
        return self.constants.attributes(x.dtype)

    def obstacle(self, *operands: Any) -> str | None:
        return extension.parameter_obstacle() if any(self.summed) else None

    def preference(self, instances: int, *operands: Any) -> str | None:
        return _preference(*operands)

    def workspace(self, instances: int, x: Struct, low: Any, high: Any, dy: Struct) -> int:
        return sum_workspace(instances, dy, self.axes, 2) if any(self.summed) else 0

    def can_share(self, slot: int) -> bool:
        return slot != 3  # dy


def _constant(bound: Any, dtype: np.dtype) -> bytes:
    if dtype in arguments.FLOATS:
        return arguments.rounded(bound, dtype).tobytes()
    limits = jnp.iinfo(dtype)
    return np.asarray(min(max(int(bound), limits.min), limits.max), dtype).tobytes()


def _convert(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """A Python integer that `jit` has traced saturates as a constant one does."""
    if jax.typeof(x).weak_type and x.dtype.kind == "i" and dtype.kind in "iu":
        own, limits = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
        if own.min < limits.min or own.max > limits.max:
            x = jnp.clip(x, max(own.min, limits.min), min(own.max, limits.max))
    return x.astype(dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=True)
def _clip(
    operands: Sequence[Any],
    kernel: Clip,
    dtype: np.dtype,
    weak: bool,
    implementation: Implementation,
) -> jax.Array:
    rank = max(x.ndim for x in present(operands))
    ready = [None if x is None else arguments.with_rank(_convert(x, dtype), rank) for x in operands]
    return arguments.weakened(apply(kernel, *ready, implementation=implementation)[0], weak)


def clip(
    x: ArrayLike,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    implementation: str | None = "auto",
) -> jax.Array:
    """`minimum(maximum(x, min), max)`, with the promotion and the gradients of `jnp.clip`.

    Args:
      x: an integer or floating-point array.
      min, max: None, a scalar or an array; all three broadcast together. A Python integer beyond
        the range of an integer `x` saturates.
      implementation: `"auto"`, `"cuda"` or `"xla"`. `"auto"` leaves scalar and full-size bounds to
        XLA, which can fuse them.
    """
    x = arguments.as_array("clip", "x", x)
    chosen = arguments.implementation_of("clip", implementation)
    fixed = [bound if arguments.is_host_scalar(bound) else None for bound in (min, max)]
    arrays = [
        arguments.as_array("clip", name, bound) if bound is not None and constant is None else None
        for name, bound, constant in zip(("min", "max"), (min, max), fixed, strict=True)
    ]
    # A Python number promotes by its kind, whatever its size.
    kinds = [type(c)() if type(c) in (int, float) else c for c in present(fixed)]
    dtype, weak = jax.dtypes.result_type(x, *present(arrays), *kinds, return_weak_type_flag=True)
    if dtype not in arguments.FLOATS and getattr(dtype, "kind", None) not in ("i", "u"):
        raise TypeError(
            f"clip: x and its bounds promote to {dtype}, but must be integers, float16, bfloat16, "
            "float32 or float64. Convert them with astype."
        )
    shapes = [() if array is None else array.shape for array in arrays]
    try:
        jnp.broadcast_shapes(x.shape, *shapes)
    except (ValueError, TypeError):
        raise ValueError(
            f"clip: the shapes of x {x.shape}, min {shapes[0]} and max {shapes[1]} do not "
            "broadcast together. Counted from the right, their sizes must be equal or 1."
        ) from None
    if min is None and max is None:
        return x
    constants = Constants(*(None if c is None else _constant(c, dtype) for c in fixed))
    return _clip((x, *arrays), Clip(constants), dtype, weak, chosen)
