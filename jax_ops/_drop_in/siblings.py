"""Finds the other slices of an array whose channels a convolution reads in place."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jax_ops._conv.carve import carved, free_channels
from jax_ops._drop_in.match import Match, sliced


def carve(match: Match, swaps: dict[JaxprEqn, list[JaxprEqn]]) -> None:
    """Adds to `swaps`, if `match` reads slices that have siblings."""
    whole, graph = match.x.atom, match.graph
    axis = match.x.channel_axis_in(whole)
    if axis is None or not (free := free_channels(match.neighbours, whole.aval, axis)):
        return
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
                part and part[0] == axis and free.difference(*siblings.values()).issuperset(part[1])
            )
            if part and is_apart and graph.users[var]:
                siblings[var] = part[1]
    if not siblings:
        return
    with cuts[0].ctx.manager:
        (eqn,) = jax.make_jaxpr(lambda x: carved(x, axis, free, [*siblings.values()]))(
            whole.aval
        ).eqns
    results = [eqn.outvars[0], *siblings, *eqn.outvars[1 + len(siblings) :]]
    for cut in cuts:
        swaps[cut] = [
            cut.replace(outvars=[Var(v.aval) if v in siblings else v for v in cut.outvars])
        ]
    swaps[cuts[0]].insert(0, eqn.replace(invars=[whole], outvars=results))
    match.x.atom = results[0]
    match.fold("other slices' gradients", [], leaves_gaps=True)
