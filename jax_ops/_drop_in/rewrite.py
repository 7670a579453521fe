"""Swaps each matched convolution of a jaxpr, at any depth, for one `jit` equation."""

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jax_ops._core.autodiff import PLAIN_PREFIX
from jax_ops._core.kernel import Implementation
from jax_ops._drop_in import patterns
from jax_ops._drop_in.translate import Convolution

# The other primitives that hold a jaxpr may transpose it or differentiate it forwards, and a
# `custom_vjp` allows neither.
_ENTERED = {"jit", "scan", "while", "cond", "remat2", "shard_map", "closed_call", "eval_jaxpr"}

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


def _rewrite(jaxpr: Any, implementation: Implementation) -> Any:
    swaps: dict[JaxprEqn, list[JaxprEqn]] = {}
    for match in patterns.matches(jaxpr):
        # The replacement goes where the `add` was, since the bias may be made just before it.
        eqns = [*match.before, match.eqn, *match.after]
        swaps.update({eqn: [] for eqn in eqns})
        swaps[eqns[-1]] = _replacement(match, implementation)
    for eqn in filter(enters, jaxpr.eqns):
        if eqn not in swaps and (changed := _nested(eqn, implementation)):
            swaps[eqn] = [eqn.replace(params={**eqn.params, **changed})]
    if not swaps:
        return None
    eqns = [new for eqn in jaxpr.eqns for new in swaps.get(eqn, [eqn])]
    if isinstance(jaxpr, Jaxpr):
        return jaxpr.replace(eqns=eqns)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=eqns))


def _nested(eqn: JaxprEqn, implementation: Implementation) -> dict[str, Any]:
    """The parameters of `eqn` that change."""
    changed: dict[str, Any] = {}

    def visit() -> None:
        for name, value in eqn.params.items():
            old = value if isinstance(value, tuple) else (value,)
            if all(isinstance(part, Jaxpr | ClosedJaxpr) for part in old):
                new = tuple(rewrite(part, implementation) for part in old)
                if any(a is not b for a, b in zip(old, new, strict=True)):
                    changed[name] = new if isinstance(value, tuple) else new[0]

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


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _accelerated(
    convolution: Convolution,
    view: Any,
    implementation: Implementation,
    x: jax.Array,
    weight: jax.Array,
    bias: Any = None,
) -> jax.Array:
    if x.shape != view.shape:
        x = lax.reshape(
            x, view.shape, out_sharding=view.sharding if any(view.sharding.spec) else None
        )
    if bias is not None:
        bias = jnp.squeeze(bias).reshape(-1)
    return convolution.apply(x, weight, bias, implementation)


def _replacement(match: patterns.Match, implementation: Implementation) -> list[JaxprEqn]:
    eqn, (low, high) = match.eqn, match.padding
    convolution = Convolution.of(eqn)
    convolution = convolution._replace(
        padding=(convolution.padding[0] + low, convolution.padding[1] + high)
    )
    padded: Any = eqn.invars[0].aval
    shape = list(padded.shape)
    shape[convolution.axes.lhs_spec[2]] -= low + high
    view = padded.update(shape=tuple(shape))

    operands = [match.x, eqn.invars[1], *([] if match.bias is None else [match.bias])]
    with eqn.ctx.manager:
        call = functools.partial(_accelerated, convolution, view, implementation)
        (traced,) = jax.make_jaxpr(call)(*(atom.aval for atom in operands)).eqns
    eqns = [
        traced.replace(invars=operands, outvars=eqn.outvars, source_info=eqn.source_info),
        *match.after[:-1],
    ]
    if match.after:
        eqns[-1] = eqns[-1].replace(outvars=match.after[-1].outvars)
    return eqns
