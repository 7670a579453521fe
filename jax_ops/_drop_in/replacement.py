"""The one `jit` equation that stands for a convolution and all that is folded into it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_ops._conv.neighbours import Neighbours, Span
from jax_ops._core.kernel import Implementation
from jax_ops._drop_in.match import Match
from jax_ops._drop_in.translate import Convolution, aval_of, placed


class _Views(NamedTuple):
    """The abstract values that the convolution gives its arrays, and those that the results had."""

    x: Any
    u: Any
    y: Any
    results: tuple[Any, ...]


def _as(array: Any, aval: Any) -> Any:
    if array is None or isinstance(array, Span):
        return array
    if array.shape != aval.shape:
        array = lax.reshape(
            array, aval.shape, out_sharding=aval.sharding if any(aval.sharding.spec) else None
        )
    return array.astype(aval.dtype) if array.dtype != aval.dtype else array


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _accelerated(
    convolution: Convolution,
    views: _Views,
    implementation: Implementation,
    x: jax.Array,
    weight: jax.Array,
    bias: Any,
    neighbours: Neighbours,
) -> list[jax.Array]:
    flat = lambda array: None if array is None else jnp.squeeze(array).reshape(-1)
    neighbours = neighbours.replace(
        input_gate=_as(neighbours.input_gate, views.u),
        gate=_as(neighbours.gate, views.y),
        residual=_as(neighbours.residual, views.y),
        alpha=flat(neighbours.alpha),
        beta=flat(neighbours.beta),
    )
    ys, handed = convolution.apply(_as(x, views.x), weight, flat(bias), neighbours, implementation)
    if len(ys) == 1:
        ys = [placed(ys[0], views.y.sharding.spec, views.y.sharding)]
    arrays = zip([*ys, handed], views.results, strict=False)
    return [placed(_as(array, aval), aval.sharding.spec, aval.sharding) for array, aval in arrays]


def replacement(match: Match, implementation: Implementation) -> JaxprEqn:
    eqn, results = match.eqn, [*match.results, *[match.handed] * match.neighbours.hands_on]
    x, y = aval_of(eqn.invars[0]), aval_of(eqn.outvars[0])
    u, axis = list(match.x.view), match.x.channel_axis
    u[axis] = x.shape[axis]
    views = _Views(
        x.update(shape=tuple(match.x.view)),
        x.update(shape=tuple(u)),
        y.update(shape=tuple(match.y.view)),
        tuple(var.aval for var in results),
    )
    operands = match.x.atom, eqn.invars[1], match.bias, match.neighbours
    with eqn.ctx.manager:
        call = functools.partial(_accelerated, match.convolution, views, implementation)
        (traced,) = jax.make_jaxpr(call)(*jax.tree.map(lambda atom: atom.aval, operands)).eqns
    return traced.replace(
        invars=jax.tree.leaves(operands), outvars=results, source_info=eqn.source_info
    )
