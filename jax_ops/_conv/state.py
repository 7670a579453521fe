"""What a stream keeps between chunks. Plain JAX only: each is a Kernel for the sake of sharding."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._conv.geometry import Geometry
from jax_ops._conv.trim import pad_length
from jax_ops._core.kernel import Arrays, Kernel, Result, Signature, Struct
from jax_ops._core.zeros import zeros_like

_MOST_POSITIONS = 2**31 - 2
# Up to here a window is one small fusion. Past it, a scan's time does not grow with the reach.
_LONGEST_WINDOW = 64


def differ(a: jax.Array, b: jax.Array) -> jax.Array:
    """Compares the values of integers of any two types."""
    if a.dtype == b.dtype:
        return a != b
    bits = np.dtype(f"uint{8 * max(a.dtype.itemsize, b.dtype.itemsize)}")
    return (a.astype(bits) != b.astype(bits)) | ((a < 0) != (b < 0))


def clipped(lengths: jax.Array, length: int) -> jax.Array:
    """As int32, in [0, `length`]."""
    ends = jnp.clip(lengths, 0, min(_MOST_POSITIONS, jnp.iinfo(lengths.dtype).max))
    return jnp.minimum(ends.astype(np.int32), length)


@dataclasses.dataclass(frozen=True)
class Ages(Kernel):
    """(segment ids, initial ids?) -> how many positions before each share its segment.

    Counts stop at `limit`.
    """

    limit: int

    def signature(self, ids: Struct, initial: Struct | None) -> Signature:
        return Signature([(0, None), (0,)], [Result(ids.shape, np.dtype(np.int32), (0, None))])

    def plain(self, ids: jax.Array, initial: Any) -> Arrays:
        positions, never = lax.broadcasted_iota(np.int32, ids.shape, 1), np.int32(-1)
        before = pad_length(ids, 1, 1, -1)
        changes = (ids != before) & (positions > 0)
        if initial is not None:
            changes |= (positions == 0) & differ(initial[:, None], ids[:, :1])
        starts, limit = jnp.where(changes, positions, never), min(self.limit, _MOST_POSITIONS)
        if limit <= _LONGEST_WINDOW:
            window, padding = (1, limit), ((0, 0), (limit - 1, 0))
            latest = lax.reduce_window(starts, never, lax.max, window, (1, 1), padding)
        else:
            latest = lax.cummax(starts, 1)
        return [jnp.where(latest < 0, limit, jnp.minimum(positions - latest, limit))]


@dataclasses.dataclass(frozen=True)
class FinalState(Kernel):
    """(x, state?, lengths?, ages?) -> the inputs that the next chunk reads."""

    geometry: Geometry

    def signature(self, x: Struct, *others: Struct | None) -> Signature:
        geometry = self.geometry
        signal = geometry.ordered(0, "channel", None)
        shape = geometry.ordered(x.shape[0], x.shape[geometry.channel_axis], geometry.low)
        return Signature([signal, signal, (0,), (0, None)], [Result(shape, x.dtype, signal)])

    def plain(self, x: jax.Array, state: Any, lengths: Any, ages: Any) -> Arrays:
        axis, kept = self.geometry.length_axis, self.geometry.low
        length = x.shape[axis]
        if state is None:
            state = zeros_like(x, (*x.shape[:axis], kept, *x.shape[axis + 1 :]))
        if length == 0 or kept == 0:
            return [state]
        if lengths is None:
            ends = jnp.full((x.shape[0], 1), length, np.int32)
        else:
            ends = clipped(lengths, length)[:, None]
        back = jnp.arange(kept, 0, -1, dtype=np.int32)[None]
        spread = functools.partial(jnp.expand_dims, axis=self.geometry.channel_axis)
        if lengths is None:
            start = max(length - kept, 0) if isinstance(length, int) else 0
            tail = lax.slice_in_dim(x, start, None, 1, axis)
            final = lax.slice_in_dim(jnp.concatenate([state, tail], axis), -kept, None, 1, axis)
        else:
            positions = spread(ends - back)
            recent = jnp.take_along_axis(x, jnp.maximum(positions, 0), axis, mode="clip")
            older = jnp.take_along_axis(state, positions + kept, axis, mode="clip")
            final = jnp.where(positions >= 0, recent, older)
        if ages is None:
            return [final]
        age = jnp.take_along_axis(ages, jnp.maximum(ends - 1, 0), 1, mode="clip")
        return [jnp.where(spread((back <= age + 1) | (ends == 0)), final, 0)]


@dataclasses.dataclass(frozen=True)
class Prepend(Kernel):
    """(state, x) -> both in one signal, and its end: the next state."""

    geometry: Geometry

    def signature(self, state: Struct, x: Struct) -> Signature:
        axis, signal = self.geometry.length_axis, self.geometry.ordered(0, "channel", None)
        shape = (*x.shape[:axis], state.shape[axis] + x.shape[axis], *x.shape[axis + 1 :])
        return Signature([signal] * 2, [Result(shape, x.dtype, signal), Result(*state, signal)])

    def plain(self, state: jax.Array, x: jax.Array) -> Arrays:
        axis = self.geometry.length_axis
        joined = jnp.concatenate([state, x], axis)
        return [joined, lax.slice_in_dim(joined, x.shape[axis], None, 1, axis)]


def slots_of(indices: jax.Array, count: int) -> jax.Array:
    """`indices` as int32, with `count` for each that lies outside a pool of that many."""
    last = min(count - 1, jnp.iinfo(indices.dtype).max)
    is_inside = (indices >= 0) & (indices <= max(last, 0)) & (count > 0)
    return jnp.where(is_inside, indices.astype(np.int32), np.int32(count))


@dataclasses.dataclass(frozen=True)
class Gather(Kernel):
    """(pool, `slots_of` its indices) -> a state for each row."""

    geometry: Geometry

    def signature(self, pool: Struct, slots: Struct) -> Signature:
        whole, rows = (self.geometry.ordered(label, "channel", None) for label in (None, 0))
        return Signature([whole, (0,)], [Result(slots.shape + pool.shape[1:], pool.dtype, rows)])

    def plain(self, pool: jax.Array, slots: jax.Array) -> Arrays:
        if 0 in pool.shape:
            return [zeros_like(pool, slots.shape + pool.shape[1:])]
        return [pool.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)]


@dataclasses.dataclass(frozen=True)
class Scatter(Kernel):
    """(pool, `slots_of` its indices, a state for each row) -> the pool with those in it."""

    geometry: Geometry

    def signature(self, pool: Struct, slots: Struct, states: Struct) -> Signature:
        whole = self.geometry.ordered(None, "channel", None)
        return Signature([whole, (None,), whole], [Result(*pool, whole)])

    def plain(self, pool: jax.Array, slots: jax.Array, states: jax.Array) -> Arrays:
        if 0 in pool.shape:
            return [pool]
        options = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}
        return [pool.at[slots].set(states, **options)]  # type: ignore[arg-type]
