"""A step of decoding whose rows find their states in a pool, or may begin a segment."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._conv.depthwise import Depthwise
from jax_ops._conv.depthwise_fused import FusedDepthwise
from jax_ops._conv.slots import STATE, Operands
from jax_ops._conv.state import Gather, Scatter, slots_of
from jax_ops._core import dispatch
from jax_ops._core.kernel import Arrays, Kernel, Run, Signature

_INDICES = len(Operands._fields)


class Rows(NamedTuple):
    """Each is None, or has an int32 for each row."""

    indices: Any = None
    segment_ids: Any = None
    initial_segment_ids: Any = None


@dataclasses.dataclass(frozen=True)
class IndirectStep(Kernel):
    """Takes the operands of `direct` and then the `Rows`, and gives its results."""

    operator = "conv1d"
    target = Depthwise.target
    has_plans = True

    direct: FusedDepthwise
    is_fused: bool

    def signature(self, *operands: Any) -> Signature:
        labels, results, _ = self.direct.signature(*operands[:_INDICES])
        labels = [*labels, (0,), (0,), (0,)]
        if operands[_INDICES] is None:
            return Signature(labels, results)
        # Any row may have any slot.
        whole = lambda axes: tuple(None if label == 0 else label for label in axes)
        results = [y and y._replace(axes=whole(y.axes)) for y in results]
        return Signature(list(map(whole, labels)), results)

    def attributes(self, *operands: Any) -> dict[str, Any]:
        return (self.direct if self.is_fused else self.direct.base).attributes(*operands)

    def fused(self, *filled: bool) -> Sequence[str]:
        return self.direct.fused(*filled[:_INDICES])

    def can_share(self, slot: int) -> bool:
        return slot != STATE

    def in_place(self, *filled: bool) -> dict[int, int]:
        return {STATE: 1} if filled[_INDICES] else {}

    def plain(self, *operands: Any) -> Arrays:
        own, (indices, ids, initial_ids) = Operands(*operands[:_INDICES]), operands[_INDICES:]
        geometry, pool, state = self.direct.geometry, own.state, own.state
        if indices is not None:
            slots = slots_of(indices, pool.shape[0])
            (state,) = Gather(geometry).plain(pool, slots)
        taps = None
        if ids is not None:
            state = jnp.where((ids == initial_ids)[:, None, None], state, 0)
            taps = jnp.where(ids == initial_ids, own.weight.shape[1], 1)[:, None]
        y, following, *rest = self.direct.plain(*own._replace(state=state, taps=taps))
        if indices is not None:
            (following,) = Scatter(geometry).plain(pool, slots, following)
        return [y, following, *rest]

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        def used(*operands: Any) -> Arrays:
            ys = dispatch.run(self, *operands, implementation="xla")
            return [None if dy is None else y for y, dy in zip(ys, cotangents, strict=True)]

        return jax.vjp(used, *saved)[1](list(cotangents))
