"""Folds what makes a convolution's input: pads, a gate, an activation and channel slices."""

import math
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_ops._conv.neighbours import Span
from jax_ops._core.arguments import FLOATS
from jax_ops._drop_in import templates
from jax_ops._drop_in.graph import shape_of
from jax_ops._drop_in.match import Match, sliced
from jax_ops._drop_in.templates import Activated
from jax_ops._drop_in.translate import aval_of


def _zero_padding(match: Match, eqn: JaxprEqn | None) -> tuple[int, int] | None:
    if not eqn or match.graph.constant(eqn.invars[1]) != 0 or 0 in shape_of(eqn.invars[0]):
        return None
    padded = [
        (axis, sides) for axis, sides in enumerate(eqn.params["padding_config"]) if any(sides)
    ]
    if len(padded) != 1 or not all(isinstance(side, int | np.integer) for side in padded[0][1]):
        return None
    ((axis, (low, high, interior)),) = padded
    is_length = match.x.has_axis(match.x.length_axis, eqn.outvars[0], axis)
    return (int(low), int(high)) if is_length and not interior and min(low, high) >= 0 else None


def _unpad(match: Match, eqns: list[JaxprEqn], low: int, high: int) -> None:
    """The last of `eqns` is the pad."""
    match.x.atom = eqns[-1].invars[0]
    match.x.view[match.x.length_axis] -= low + high
    match.pad(low * match.convolution.spread, high * match.convolution.spread)
    match.fold("padding", eqns)


def _fold_zeros(match: Match) -> bool:
    """Returns whether the input is still of the convolution's type."""
    graph, is_cast = match.graph, False
    while True:
        source, chain = graph.behind_reshapes(match.x.atom)
        cast = None if is_cast else graph.maker(source, "convert_element_type")
        if cast and aval_of(cast.invars[0]).dtype in FLOATS:
            source, more = graph.behind_reshapes(cast.invars[0])
            chain += [cast, *more]
        pad = graph.maker(source, "pad")
        if not pad or not (sides := _zero_padding(match, pad)):
            return not is_cast
        _unpad(match, [*chain, pad], *sides)
        is_cast |= cast is not None


def _fold_repeats(match: Match) -> None:
    source, chain = match.graph.behind_reshapes(match.x.atom)
    pad = match.graph.maker(source, "jit")
    if not pad or not (found := templates.repeating_pad(pad)):
        return
    mode, axis, added = found
    if not match.x.has_axis(match.x.length_axis, source, axis):
        return
    _unpad(match, [*chain, pad], *added)
    match.convolution = match.convolution._replace(padding_mode=mode, added=added)


def _snake_parameters(match: Match, found: Activated) -> dict[str, Any] | None:
    if not found.parameters:
        return {}
    axis, size = match.x.channel_axis_in(found.x), match.x.view[match.x.channel_axis]
    own = [
        None if axis is None else match.graph.per_channel(atom, axis, size)
        for atom in found.parameters[:2]
    ]
    if not own[0] or not own[1]:
        return None
    beta = own[1][0] if len(found.parameters) == 2 else found.parameters[2]
    return {"alpha": own[0][0], "beta": beta} if math.prod(shape_of(beta)) == size else None


def _activation_of(
    match: Match, atom: Any, user: JaxprEqn
) -> tuple[Activated, dict[str, Any]] | None:
    found = match.claims.by_result.get(atom)
    if not found or not match.claims.are_free(found.eqns):
        return None
    if not match.graph.is_private([atom], [user]):
        match.left.append("its input's activation has other users")
    elif (parameters := _snake_parameters(match, found)) is None:
        match.left.append("its snake's parameters are not one for each channel")
    else:
        return found, parameters
    return None


def _fold_prologue(match: Match) -> None:
    graph = match.graph
    source, chain = graph.behind_reshapes(match.x.atom)
    if isinstance(source, Literal):
        return
    between = [eqn for eqn in match.covered[1:] + chain if graph.descends(match.eqn.invars[0], eqn)]
    if not all(graph.only_user(eqn.outvars[0]) for eqn in between):
        return
    user = min([match.eqn, *between], key=graph.places.__getitem__)
    product = None if source in match.claims.by_result else graph.maker(source, "mul")
    if (
        product
        and all(not isinstance(a, Literal) and a.aval == source.aval for a in product.invars)
        and match.claims.are_free([product])
    ):
        if not match.is_depthwise:
            match.left.append("only a depthwise kernel takes a gate")
        elif not graph.is_private([source], [user]):
            match.left.append("its gated input has other users")
        else:
            first, second = product.invars
            source, gate = (second, first) if second in match.claims.by_result else (first, second)
            match.fold("input gate", [*chain, product], input_gate=gate)
            match.x.atom, user, chain = source, product, []
    if source is not match.neighbours.input_gate and (own := _activation_of(match, source, user)):
        found, parameters = own
        match.fold(
            "input activation",
            [*chain, *found.eqns],
            input_activation=found.activation,
            **parameters,
        )
        match.x.atom = found.x


def _channels_of(match: Match, atom: Any) -> tuple[Any, range, JaxprEqn] | None:
    """The array of which `atom` is some channels."""
    eqn = match.graph.maker(atom, "slice", "split")
    if (
        not eqn
        or not (part := sliced(eqn, atom))
        or not match.x.has_axis(match.x.channel_axis, atom, part[0])
    ):
        return None
    return eqn.invars[0], part[1], eqn


def fold_slices(match: Match) -> None:
    """Gates and residuals that are channels of x are read there too."""
    graph, axes = match.graph, match.convolution.axes
    source, chain = graph.behind_reshapes(match.x.atom)
    spans, cuts = {match.x.atom: Span()}, []
    own = _channels_of(match, source) if match.is_depthwise else None
    if (
        own
        and match.claims.are_free([own[2]])
        and graph.is_private([source], match.covered + chain)
    ):
        whole = own[0]
        spans = {}
        for atom in (
            source,
            match.neighbours.input_gate,
            match.neighbours.gate,
            match.neighbours.residual,
        ):
            if atom is not None and (part := _channels_of(match, atom)) and part[0] is whole:
                spans[atom] = Span(part[1].start, part[1].stop)
                cuts.append(part[2])
        match.x.atom = whole
        match.x.view[match.x.channel_axis] = (
            math.prod(shape_of(whole)) * len(own[1]) // math.prod(shape_of(source))
        )
        match.fold("slices", chain, input_slice=spans[source])
        match.covered += cuts  # another convolution may read other parts
    is_alike = (
        axes.lhs_spec == axes.out_spec
        and match.x.view[match.x.length_axis] == match.y.view[match.y.length_axis]
    )
    for name in ["input_gate", *["gate", "residual"] * is_alike]:
        if (atom := getattr(match.neighbours, name)) in spans:
            match.neighbours = match.neighbours.replace(**{name: spans[atom]})


def fold(match: Match) -> bool:
    """Returns whether `fold_slices` may follow."""
    if not _fold_zeros(match):
        return False
    _fold_repeats(match)
    _fold_prologue(match)
    return True
