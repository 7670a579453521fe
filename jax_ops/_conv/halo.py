"""The exchange between the pieces of a causal layer's length, on an Auto mesh.

XLA makes a shift along the axis that counts the pieces a transfer between neighbours.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._conv.geometry import Geometry
from jax_ops._conv.neighbours import BEFORE, Neighbours, Span
from jax_ops._conv.slots import STATE
from jax_ops._conv.trim import pad_length
from jax_ops._core import plans
from jax_ops._core.kernel import Kernel, Struct

# The best kernels read no state. If the next best is slower than this, a gather costs less.
_MOST_SLOWER = 4


def positions(kernel: Kernel, geometry: Geometry, channels: int, *operands: Any) -> int | None:
    """`Kernel.halo` for a depthwise layer whose u has so many channels."""
    x, (outs, width) = operands[0], operands[1].shape
    if not geometry.is_causal(width) or outs != channels or not math.prod(x.shape):
        return None
    state = Struct(geometry.ordered(x.shape[0], channels, geometry.low), x.dtype)
    with_state = plans.microseconds(kernel, *operands[:STATE], state, *operands[STATE + 1 :])
    limit = _MOST_SLOWER * plans.microseconds(kernel, *operands)
    return geometry.low if with_state <= limit else None


class Halos:
    """Every array has the same instance axes. The states of all pieces lie along one length."""

    def __init__(
        self, geometry: Geometry, count: int, x: jax.Array, neighbours: Neighbours
    ) -> None:
        self.geometry, self.count, self.leading = geometry, count, x.ndim - 3
        self.axis, channel_axis = (
            self.leading + a for a in (geometry.length_axis, geometry.channel_axis)
        )
        own, ends = neighbours.only(BEFORE), self._ends(x)
        own = own.replace(input_gate=jax.tree.map(self._ends, own.input_gate))
        signal = (own.input_slice or Span()).of(ends, channel_axis)
        self._point = signal, own.cut_from(ends, channel_axis).replace(input_slice=None)

    def _parted(self, x: jax.Array) -> jax.Array:
        sizes = self.count, x.shape[self.axis] // self.count
        return x.reshape(*x.shape[: self.axis], *sizes, *x.shape[self.axis + 1 :])

    def _joined(self, x: jax.Array) -> jax.Array:
        return lax.collapse(x, self.axis, self.axis + 2)

    def _ends(self, x: jax.Array) -> jax.Array:
        return self._joined(
            lax.slice_in_dim(self._parted(x), -self.geometry.low, None, 1, self.axis + 1)
        )

    def _states(self, initial: Any, signal: jax.Array, neighbours: Neighbours) -> jax.Array:
        function = lambda x, own: own.before(x, self.geometry).astype(x.dtype)
        for _ in range(self.leading):
            function = jax.vmap(function)
        u = self._parted(function(signal, neighbours))
        states = pad_length(u, self.axis, 1, -1)
        if initial is not None:
            is_first = lax.broadcasted_iota(np.int32, u.shape, self.axis) == 0
            states = jnp.where(is_first, jnp.expand_dims(initial, self.axis), states)
        return self._joined(states)

    def states(self, initial: Any) -> jax.Array:
        return self._states(initial, *self._point)

    def gradients(self, initial: Any, dstates: jax.Array) -> tuple[Any, jax.Array, Neighbours]:
        """Of the initial state, and of the ends of each piece's signal and neighbours."""
        return jax.vjp(self._states, initial, *self._point)[1](dstates)

    def add(self, whole: jax.Array, ends: jax.Array, channel: int = 0) -> jax.Array:
        """In place."""
        whole, ends = self._parted(whole), self._parted(ends)
        starts = [0] * self.leading + [*self.geometry.ordered(0, channel, 0)]
        starts.insert(self.axis + 1, whole.shape[self.axis + 1] - self.geometry.low)
        limits = [start + size for start, size in zip(starts, ends.shape, strict=True)]
        # XLA would fuse the read into the update, and then copy the array so that it can happen.
        total = lax.optimization_barrier(lax.slice(whole, starts, limits) + ends)
        return self._joined(lax.dynamic_update_slice(whole, total, list(map(np.int32, starts))))
