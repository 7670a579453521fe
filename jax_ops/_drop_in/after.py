"""Folds what follows a convolution: crops, a bias, an activation, a gate, a residual, a split."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_ops._drop_in.graph import are_alike
from jax_ops._drop_in.match import Match, sliced

# A weight times one of these is exact, unless it is a float16.
_SCALES = {2.0**power for power in range(-4, 5)}


def _advance(
    match: Match, what: str, eqns: Sequence[JaxprEqn], result: Any, **neighbours: Any
) -> None:
    match.fold(what, eqns, **neighbours)
    match.y.atom, match.results = result, [result]
    match.anchor = max(eqns, key=match.graph.places.__getitem__)


def _next(match: Match, name: str) -> tuple[Any, list[JaxprEqn]] | None:
    """y, and the equations up to its only user, if that is of this primitive."""
    y, chain = match.graph.past_reshapes(match.y.atom)
    eqn = match.graph.only_user(y, name)
    return (y, [*chain, eqn]) if eqn and match.claims.are_free([*chain, eqn]) else None


def _binary(match: Match, name: str) -> tuple[Any, list[JaxprEqn]] | None:
    """Likewise, but with the user's other operand, and only if its result is like y."""
    found = _next(match, name)
    if not found or found[1][-1].outvars[0].aval != found[0].aval:
        return None
    (other,) = (atom for atom in found[1][-1].invars if atom is not found[0])
    return other, found[1]


def _fold_crops(match: Match) -> None:
    side = match.y
    while (found := _next(match, "slice")) and (
        part := sliced(found[1][-1], found[1][-1].outvars[0])
    ):
        (y, eqns), (axis, kept), stride = found, part, match.convolution.stride
        if not side.has_axis(side.length_axis, y, axis):
            return
        match.pad(-kept.start * stride, (kept.stop - side.view[side.length_axis]) * stride)
        side.view[side.length_axis] = len(kept)
        _advance(match, "crop", eqns, eqns[-1].outvars[0])


def _fold_bias(match: Match) -> None:
    if not (found := _binary(match, "add")):
        return
    (other, eqns), size = found, match.y.view[match.y.channel_axis]
    (result,) = eqns[-1].outvars
    axis = match.y.channel_axis_in(result)
    if (
        axis is not None
        and size != math.prod(match.y.view)
        and (bias := match.graph.per_channel(other, axis, size))
    ):
        match.bias = bias[0]
        match.covered += bias[1]
        _advance(match, "bias", eqns, result)


def _fold_scale(match: Match) -> None:
    found = _binary(match, "mul")
    if (
        found
        and (scale := match.graph.constant(found[0])) in _SCALES
        and found[0].aval.dtype != np.float16
    ):
        match.convolution = match.convolution._replace(scale=scale)
        _advance(match, "scale", found[1], found[1][-1].outvars[0])


def _fold_activation(match: Match) -> None:
    y, chain = match.graph.past_reshapes(match.y.atom)
    found = match.claims.by_input.get(y)
    if not found:
        match.left += ["its result has users besides the activation"] * (y in match.claims.inputs)
    elif not match.claims.are_free([*chain, *found.eqns]):
        return
    elif found.parameters or match.convolution.spread > 1:
        kind = "kernel" if found.parameters else "transposed kernel"
        match.left.append(f"no {kind} applies {found.activation.name} to its result")
    else:
        match.convolution = match.convolution._replace(activation=found.activation)
        _advance(match, "activation", [*chain, *found.eqns], found.y)


def _fold_array(match: Match, primitive: str, name: str) -> None:
    if not (found := _binary(match, primitive)):
        return
    other, eqns = found
    (result,) = eqns[-1].outvars
    if isinstance(other, Literal) or match.graph.constant(other) is not None:
        return
    if not are_alike(other, result) or match.graph.maker(other, "broadcast_in_dim"):
        match.left.append(f"its {name} is broadcast")
    elif name == "gate" and not match.is_depthwise:
        match.left.append("only a depthwise kernel takes a gate")
    else:
        _advance(match, name, eqns, result, **{name: other})


def _fold_split(match: Match) -> None:
    y, chain = match.graph.past_reshapes(match.y.atom)
    cuts = match.graph.users[y]
    if not cuts or not all(eqn and eqn.primitive.name in ("slice", "split") for eqn in cuts):
        return
    parts = [(part, var) for eqn in cuts for var in eqn.outvars if (part := sliced(eqn, var))]
    are_channels = all(match.y.has_axis(match.y.channel_axis, y, axis) for (axis, _), _ in parts)
    if not are_channels or len(parts) < sum(len(eqn.outvars) for eqn in cuts):
        return
    parts.sort(key=lambda part: part[0][1].start)
    spans, size = [span for (_, span), _ in parts], match.y.view[match.y.channel_axis]
    edges = [0, *itertools.accumulate(map(len, spans))]
    is_tiled = [*(span.start for span in spans), size] == edges
    if not is_tiled or not match.claims.are_free([*chain, *cuts]):
        return
    if not match.is_depthwise:
        match.left.append("only a depthwise kernel splits its result")
        return
    match.fold("split", [*chain, *cuts], split=tuple(map(len, spans)))
    match.results = [var for _, var in parts]


def fold(match: Match) -> None:
    for step in (_fold_bias, _fold_scale, _fold_activation):
        _fold_crops(match)
        step(match)
    _fold_crops(match)
    _fold_array(match, "mul", "gate")
    _fold_array(match, "add", "residual")
    _fold_split(match)
