"""Sums an array down to a shape that broadcasts to it: the gradient of every broadcast."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_ops._core.arguments import FLOATS
from jax_ops._core.extension import native
from jax_ops._core.kernel import (
    Arrays,
    Kernel,
    Result,
    Run,
    Shape,
    Signature,
    Struct,
    accumulator,
)
from jax_ops._core.lowering import bounded


def summed_axes(shape: Shape, to: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if to[axis] != size)


def summed_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def plain_sum(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jnp.sum(x.astype(accumulator(x.dtype)), axes, keepdims=True)


def sum_workspace(instances: int, x: Struct, axes: tuple[int, ...], results: int) -> int:
    outputs = instances * math.prod(summed_shape(x.shape, axes))
    terms = bounded(math.prod(x.shape[axis] for axis in axes))
    # With an unknown number of outputs, one long sum asks for the most.
    known = outputs if isinstance(outputs, int) else 1
    return native.reduce_workspace(
        min(known * terms, 1 << 62), known, results, x.dtype.itemsize == 8
    )


@dataclasses.dataclass(frozen=True)
class Reduce(Kernel):
    operator = "reduce"
    target = "jax_ops_reduce_v1"
    broadcasts_instances = True

    axes: tuple[int, ...]

    def signature(self, x: Struct) -> Signature:
        labels = tuple(range(len(x.shape)))
        total = Result(summed_shape(x.shape, self.axes), x.dtype, labels, summed=True)
        return Signature([labels], [total])

    def plain(self, x: jax.Array) -> Arrays:
        return [plain_sum(x, self.axes)]

    def workspace(self, instances: int, x: Struct) -> int:
        return sum_workspace(instances, x, self.axes, 1)

    def obstacle(self, x: Struct) -> str | None:
        return None if x.dtype in FLOATS else f"no kernel sums {x.dtype}"


def sum_to(run: Run, x: jax.Array, shape: Shape) -> jax.Array:
    """`x` summed to `shape`, which has its rank."""
    axes = summed_axes(x.shape, shape)
    return run(Reduce(axes), x)[0] if axes else x
