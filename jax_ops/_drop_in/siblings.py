"""The other slices of an array whose channels a convolution reads in place.

Their gradients would be joined with the convolution's in a pass over the whole array. Instead its
kernel leaves gaps in dx, and each sibling's gradient is written into its own.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_ops._conv.neighbours import Span
from jax_ops._core.autodiff import apply
from jax_ops._core.kernel import Arrays, Kernel, Run
from jax_ops._core.zeros import zeros_like
from jax_ops._drop_in.match import Match, sliced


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


@functools.partial(jax.jit, static_argnums=0)
def _carve(kernel: _Carve, x: jax.Array) -> Arrays:
    return apply(kernel, x, implementation="auto")


def _gaps(read: set[int], siblings: list[range], channels: int) -> list[range]:
    """The siblings, and the runs of channels that nothing else has."""
    taken, gaps = read.union(*siblings), list(siblings)
    for channel in range(channels):
        if channel not in taken and (channel == 0 or channel - 1 in taken):
            stop = next((c for c in range(channel, channels) if c in taken), channels)
            gaps.append(range(channel, stop))
    return gaps


def carve(match: Match, swaps: dict[JaxprEqn, list[JaxprEqn]]) -> None:
    """Adds to `swaps`, if `match` reads slices that have siblings."""
    own, whole, graph = match.neighbours, match.x.atom, match.graph
    # A check for NaNs between the two steps would look into the gaps.
    if not own.input_slice or jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        return
    axis = match.x.channel_axis_in(whole)
    if axis is None or whole.aval.sharding.spec[axis] is not None:
        return
    channels = whole.aval.shape[axis]
    spans = own.input_slice, own.input_gate, own.gate, own.residual
    read = {c for span in spans if isinstance(span, Span) for c in span.within(channels)}
    cuts = [
        eqn
        for eqn in graph.users[whole]
        if eqn and eqn.primitive.name in ("slice", "split") and eqn not in swaps
        if match.claims.are_free([eqn])
    ]
    siblings: dict[Any, range] = {}
    for eqn in cuts:
        for var in eqn.outvars:
            part = sliced(eqn, var)
            is_apart = (
                part and part[0] == axis and read.union(*siblings.values()).isdisjoint(part[1])
            )
            if part and is_apart and graph.users[var]:
                siblings[var] = part[1]
    if not siblings:
        return
    kernel = _Carve(axis, tuple(_gaps(read, list(siblings.values()), channels)))
    with cuts[0].ctx.manager:
        (eqn,) = jax.make_jaxpr(functools.partial(_carve, kernel))(whole.aval).eqns
    results = [eqn.outvars[0], *siblings, *eqn.outvars[1 + len(siblings) :]]
    for cut in cuts:
        swaps[cut] = [
            cut.replace(outvars=[Var(v.aval) if v in siblings else v for v in cut.outvars])
        ]
    swaps[cuts[0]].insert(0, eqn.replace(invars=[whole], outvars=results))
    match.x.atom = results[0]
    match.fold("other slices' gradients", [], leaves_gaps=True)
