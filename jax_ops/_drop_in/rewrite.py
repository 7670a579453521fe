"""Swaps each matched convolution of a jaxpr, at any depth, for one `jit` equation."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxpr_as_fun, jaxprs_in_params

from jax_ops._conv.checkpoint import AsForLax
from jax_ops._core.autodiff import PLAIN_PREFIX
from jax_ops._core.kernel import Implementation
from jax_ops._drop_in import modules, patterns, translate
from jax_ops._drop_in.replacement import replacement

# The primitives whose jaxprs are known to be programs like any other.
_ENTERED = {
    *("jit", "scan", "while", "cond", "remat2", "shard_map", "closed_call", "eval_jaxpr"),
    *("custom_jvp_call", "custom_vjp_call", "custom_linear_solve"),
}

# JAX finds compiled programs by the identity of their jaxprs, so each is rewritten only once.
# None stands for "unchanged": a value that held its own key would never be collected.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Implementation, Any]] = weakref.WeakKeyDictionary()


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a call of an operator with `implementation="xla"`."""
    return eqn.primitive.name == "jit" and eqn.params["name"].startswith(PLAIN_PREFIX)


def enters(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _ENTERED and not is_plain_call(eqn)


def rewrite(jaxpr: Any, implementation: Implementation) -> Any:
    """A `Jaxpr` or `ClosedJaxpr` of the same type; `jaxpr` itself if nothing in it changes."""
    known = _rewritten.setdefault(jaxpr, {})
    if implementation not in known:
        known[implementation] = _rewrite(jaxpr, implementation)
    return jaxpr if known[implementation] is None else known[implementation]


def _swaps(
    found: patterns.Found, outputs: Any, implementation: Implementation
) -> dict[JaxprEqn, list[JaxprEqn]]:
    """What takes the place of each equation that changes."""
    swaps = dict(found.rerouted)
    for match in found.matches:
        swaps |= {eqn: [] for var in match.results if (eqn := found.graph.maker(var))}
        swaps[match.anchor] = [replacement(match, implementation)]
    covered = {eqn for match in found.matches for eqn in match.covered}
    used = {atom for atom in outputs if isinstance(atom, Var)}
    for eqn in reversed(found.graph.eqns):
        if eqn in covered and used.isdisjoint(eqn.outvars):
            swaps.setdefault(eqn, [])
        used.update(
            atom for own in swaps.get(eqn, [eqn]) for atom in own.invars if isinstance(atom, Var)
        )
    return {
        eqn: [new for part in parts for new in swaps.get(part, [part])]
        for eqn, parts in found.graph.parts.items()
        if any(part in swaps for part in parts)
    }


def _rewrite(jaxpr: Any, implementation: Implementation) -> Any:
    found = patterns.find(jaxpr)
    swaps = _swaps(found, jaxpr.outvars, implementation) if found else {}
    for eqn in filter(enters, jaxpr.eqns):
        if eqn not in swaps and (changed := _nested(eqn, implementation)):
            swaps[eqn] = [eqn.replace(params=eqn.params | changed | _rules(eqn, implementation))]
    if not swaps:
        return None
    eqns = [new for eqn in jaxpr.eqns for new in swaps.get(eqn, [eqn])]
    if isinstance(jaxpr, Jaxpr):
        return jaxpr.replace(eqns=eqns)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=eqns))


def _convolutions(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    yield from [eqn] * translate.is_convolution(eqn)
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from _convolutions(inner)


def _rules(eqn: JaxprEqn, implementation: Implementation) -> dict[str, Any]:
    """The functions among `eqn`'s parameters, for when its jaxprs have changed."""

    def traced(rule: Any, *zeros: bool) -> tuple[Any, ...]:
        jaxpr, *rest = rule.call_wrapped(*zeros)
        return rewrite(jaxpr, implementation), *rest

    def untraced(rule: Any, *args: Any) -> Any:
        puts = []

        def tracers() -> list[jax.Array]:
            is_tracer = lambda leaf: isinstance(leaf, jax.core.Tracer)
            values, put = modules.take(rule.call_wrapped(*args), is_tracer)
            puts.append(put)
            return values

        values = jaxpr_as_fun(rewrite(jax.make_jaxpr(tracers)(), implementation))()
        return puts[0](values)

    if eqn.primitive.name == "remat2" and (policy := eqn.params["policy"]):
        return {"policy": AsForLax(policy, tuple(_convolutions(eqn)))}
    return {
        name: linear_util.wrap_init(functools.partial(wrap, rule), debug_info=rule.debug_info)
        for name, wrap in (
            ("jvp_jaxpr_fun", traced),
            ("fwd_jaxpr_thunk", traced),
            ("bwd", untraced),
        )
        if (rule := eqn.params.get(name))
    }


def _nested(eqn: JaxprEqn, implementation: Implementation) -> dict[str, Any]:
    """The parameters of `eqn` that change."""
    changed: dict[str, Any] = {}

    def visit() -> None:
        for name, value in eqn.params.items():
            old = value if isinstance(value, tuple) else (value,)
            if all(isinstance(part, Jaxpr | ClosedJaxpr | None) for part in old):
                new = tuple(part and rewrite(part, implementation) for part in old)
                if any(a is not b for a, b in zip(old, new, strict=True)):
                    changed[name] = getattr(value, "_make", tuple)(new) if old is value else new[0]

    if eqn.primitive.name != "shard_map":
        visit()
        return changed
    # Replacements must be traced with the same manual axes in scope as the body was.
    manual: Any = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes"))
    with eqn.ctx.manager:
        scope = jax.shard_map(
            visit,
            mesh=eqn.params["mesh"],
            in_specs=(),
            out_specs=None,
            axis_names=manual,
            check_vma=eqn.params["check_vma"],
        )
        jax.make_jaxpr(scope)()
    return changed
