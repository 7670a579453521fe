"""Padding that repeats the signal.

A long layer makes no padded copy: it runs with zeros for padding, and a second, short one gives the
outputs at both ends.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._conv.geometry import Geometry
from jax_ops._conv.trim import pad_length
from jax_ops._core import dispatch
from jax_ops._core.kernel import Arrays, Kernel, Result, Run, Signature, Struct
from jax_ops._core.zeros import zeros_like


@dataclasses.dataclass(frozen=True)
class _AtEnds(Kernel):
    """Plain JAX only. Each is a Kernel for sharding, and for a gradient that is made in place."""

    operator = "conv1d"
    linear_in = (0, 1, 2)

    geometry: Geometry
    head: int
    tail: int

    @property
    def labels(self) -> tuple[Any, ...]:
        return self.geometry.ordered(0, "channel", None)

    def evaluate(self, run: Run, operands: Arrays) -> Arrays:
        return dispatch.run(self, *operands, implementation="xla")

    def forward(self, run: Run, operands: Arrays) -> tuple[Arrays, Any]:
        return self.evaluate(run, operands), None

    def ends(self, x: jax.Array) -> list[jax.Array]:
        axis = self.geometry.length_axis
        return [
            lax.slice_in_dim(x, 0, self.head, 1, axis),
            lax.slice_in_dim(x, -self.tail, None, 1, axis),
        ]

    def scatter(self, operation: Any, x: jax.Array, ends: Arrays) -> jax.Array:
        """One launch, in place, for two ends of one size."""
        starts = np.zeros((2, 3), np.int32)
        axis = self.geometry.length_axis
        starts[1, axis] = x.shape[axis] - ends[1].shape[axis]
        dimensions = lax.ScatterDimensionNumbers((1, 2, 3), (), (0, 1, 2))
        return operation(
            x, starts, jnp.stack(ends), dimensions, unique_indices=True, mode="promise_in_bounds"
        )


@dataclasses.dataclass(frozen=True)
class Pad(_AtEnds):
    """Line by line, since `jnp.pad` slices even the axes that it does not pad, sharded or not."""

    mode: str

    def signature(self, x: Struct) -> Signature:
        shape = list(x.shape)
        shape[self.geometry.length_axis] += self.head + self.tail
        return Signature([self.labels], [Result(tuple(shape), x.dtype, self.labels)])

    def plain(self, x: jax.Array) -> Arrays:
        line = lambda x: jnp.pad(x, (self.head, self.tail), self.mode)
        channels = self.geometry.channel_axis - 1
        return [jax.vmap(jax.vmap(line, channels, channels))(x)]


@dataclasses.dataclass(frozen=True)
class Shorten(_AtEnds):
    """x -> (x, its two ends joined)"""

    def signature(self, x: Struct) -> Signature:
        short = self.geometry.ordered(
            x.shape[0], x.shape[self.geometry.channel_axis], self.head + self.tail
        )
        return Signature([self.labels], [Result(short, x.dtype, self.labels)])

    def plain(self, x: jax.Array) -> Arrays:
        return [lax.concatenate(self.ends(x), self.geometry.length_axis)]

    def evaluate(self, run: Run, operands: Arrays) -> Arrays:
        return [operands[0], *super().evaluate(run, operands)]

    def backward(self, run: Run, saved: None, cotangents: Arrays, wanted: Arrays) -> Arrays:
        dx, dshort = cotangents
        if dshort is None:
            return [dx]
        dx = zeros_like(dshort, wanted[0].shape) if dx is None else dx
        # What the tail has beyond the head is too far from the padding to have a gradient.
        even = dataclasses.replace(self, tail=self.head)
        return [self.scatter(lax.scatter_add, dx, even.ends(dshort))]


@dataclasses.dataclass(frozen=True)
class Patch(_AtEnds):
    """(y, the short layer's y, the padding's share of that) -> y with the short layer's ends

    That is y plus the share, rounded once, so only those two have gradients.
    """

    def signature(self, y: Struct, short: Struct, share: Struct) -> Signature:
        return Signature([self.labels] * 3, [Result(*y, self.labels)])

    def plain(self, y: jax.Array, short: jax.Array, share: jax.Array) -> Arrays:
        added = [a + b for a, b in zip(self.ends(y), self.ends(share), strict=True)]
        ends = [_valued(*pair) for pair in zip(added, self.ends(short), strict=True)]
        return [self.scatter(lax.scatter, y, ends)]

    def backward(self, run: Run, saved: None, cotangents: Arrays, wanted: Arrays) -> Arrays:
        (dy,), axis = cotangents, self.geometry.length_axis
        if not wanted[2]:
            return [dy, None, None]
        head, tail = self.ends(dy)
        gap = wanted[2].shape[axis] - self.head - self.tail
        return [dy, None, lax.concatenate([pad_length(head, axis, 0, gap), tail], axis)]


@jax.custom_jvp
def _valued(x: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the derivative of `x`."""
    return value


_valued.defjvp(lambda primals, tangents: (_valued(*primals), tangents[0]))
