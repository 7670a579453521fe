"""The other slices, or *siblings*, of an array whose channels a convolution reads in place.

Their gradients would be joined with the convolution's in a pass over the whole array. Instead its
kernel leaves gaps in dx, and each sibling's gradient is written into its own.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_ops._conv.neighbours import Neighbours, Span
from jax_ops._core.autodiff import apply
from jax_ops._core.kernel import Arrays, Kernel, Run
from jax_ops._core.zeros import zeros_like


@dataclasses.dataclass(frozen=True)
class _Carve(Kernel):
    """x -> (x, each of the `gaps`). The first result's cotangent may hold anything in those."""

    operator = "conv1d"
    linear_in = (0,)

    axis: int
    gaps: tuple[range, ...]

    def evaluate(self, run: Run, operands: Arrays) -> Arrays:
        (x,) = operands
        return [x, *(lax.slice_in_dim(x, gap.start, gap.stop, 1, self.axis) for gap in self.gaps)]

    def forward(self, run: Run, operands: Arrays) -> tuple[Arrays, Any]:
        return self.evaluate(run, operands), None

    def backward(self, run: Run, saved: None, cotangents: Arrays, wanted: Arrays) -> Arrays:
        dx, *parts = cotangents
        if dx is None:
            dx = zeros_like(next(p for p in parts if p is not None), wanted[0].shape)
        for gap, part in zip(self.gaps, parts, strict=True):
            if part is None:
                part = zeros_like(lax.slice_in_dim(dx, gap.start, gap.stop, 1, self.axis))
            dx = lax.dynamic_update_slice_in_dim(dx, part, np.int32(gap.start), self.axis)
        return [dx]


def _runs(channels: set[int]) -> list[range]:
    starts = sorted(c for c in channels if c - 1 not in channels)
    stops = sorted(c + 1 for c in channels if c + 1 not in channels)
    return list(map(range, starts, stops))


def free_channels(neighbours: Neighbours, aval: Any, axis: int) -> set[int]:
    """Those of x in which a sibling may lie."""
    # A check for NaNs between the two steps would look into the gaps.
    is_checked = jax.config.jax_debug_nans or jax.config.jax_debug_infs
    if not neighbours.input_slice or is_checked or aval.sharding.spec[axis] is not None:
        return set()
    spans = neighbours.input_slice, neighbours.input_gate, neighbours.gate, neighbours.residual
    channels = aval.shape[axis]
    return set(range(channels)).difference(
        *(span.within(channels) for span in spans if isinstance(span, Span))
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _carve(x: jax.Array, axis: int, gaps: tuple[range, ...]) -> Arrays:
    return apply(_Carve(axis, gaps), x, implementation="auto")


def carved(x: jax.Array, axis: int, free: set[int], siblings: list[range]) -> Arrays:
    """x for a layer that `leaves_gaps`, the siblings, and then any free channels between them."""
    return _carve(x, axis, (*siblings, *_runs(free.difference(*siblings))))
