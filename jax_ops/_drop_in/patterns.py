"""Finds the convolutions of one jaxpr, each with the work around it."""

from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_ops._conv.neighbours import Span
from jax_ops._drop_in import after, before, siblings, translate
from jax_ops._drop_in.graph import Graph, shape_of
from jax_ops._drop_in.match import Claims, Match


class Found(NamedTuple):
    graph: Graph
    matches: list[Match]
    # Equations beside the layers that change, such as a sum that now takes x from a layer.
    rerouted: dict[JaxprEqn, list[JaxprEqn]]


def obstacle(eqn: JaxprEqn) -> str | None:
    """Why `accelerate` leaves the convolution `eqn` alone, if it does."""
    if reason := translate.obstacle(eqn):
        return reason
    axes = eqn.params["dimension_numbers"]
    width = shape_of(eqn.invars[1])[axes.rhs_spec[2]]
    length = shape_of(eqn.outvars[0])[axes.out_spec[2]]
    if axes.lhs_spec[1] == 0 and isinstance(length, int) and width > length:
        return "it looks like a weight gradient; use grad(accelerate(f)), not accelerate(grad(f))"
    return None


def _hand_on(match: Match, found: Found) -> None:
    """Only to a sum that depends on the layer anyway, so that it gains no new derivative."""
    graph, x = found.graph, match.x.atom
    view = match.eqn.invars[0].aval.update(shape=tuple(match.x.view))
    if not isinstance(x, Var) or x.aval != view:
        return
    if match.neighbours.input_slice or isinstance(match.neighbours.residual, Span):
        return
    handed, is_used = Var(x.aval), False
    is_later = lambda eqn: graph.places[eqn] > graph.places[match.anchor]
    for other in found.matches:
        if (
            other.neighbours.residual is x
            and is_later(other.anchor)
            and graph.descends(other.eqn.invars[0], match.anchor)
        ):
            other.neighbours, is_used = other.neighbours.replace(residual=handed), True
    for eqn in graph.users[x]:
        is_free = (
            eqn
            and eqn.primitive.name == "add"
            and match.claims.are_free([eqn])
            and eqn not in found.rerouted
        )
        if is_free and is_later(eqn) and graph.descends(eqn.outvars[0], match.anchor):
            terms = [handed if atom is x else atom for atom in eqn.invars]
            found.rerouted[eqn], is_used = [eqn.replace(invars=terms)], True
    if is_used:
        match.handed = handed
        match.fold("skip path's gradient", [], hands_on=True)


def find(jaxpr: Any) -> Found | None:
    """The convolutions that have no `obstacle`. Nested jaxprs are not searched."""
    eqns = [eqn for eqn in jaxpr.eqns if translate.is_convolution(eqn) and not obstacle(eqn)]
    if not eqns:
        return None
    claims = Claims(Graph(jaxpr, eqns))
    basic = [
        part for eqn in eqns for part in claims.graph.parts[eqn] if translate.is_convolution(part)
    ]
    found = Found(claims.graph, [Match(claims, eqn) for eqn in basic], {})
    # An activation between two layers costs a depthwise one nothing, while a dense one can fuse its
    # derivative only if it comes before.
    for match in found.matches:
        if match.is_depthwise:
            after.fold(match)
    uncast = [match for match in found.matches if before.fold(match)]
    for match in found.matches:
        if not match.is_depthwise:
            after.fold(match)
    for match in uncast:
        before.fold_slices(match)
    for match in found.matches:
        _hand_on(match, found)
        siblings.carve(match, found.rerouted)
    return found
