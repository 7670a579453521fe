"""The derivative rules that every public function goes through."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jax_ops._core import dispatch, sharding
from jax_ops._core.call import fill, present
from jax_ops._core.handed import handed_on
from jax_ops._core.kernel import Arrays, Implementation, Kernel, accumulator, struct_of
from jax_ops._core.tangent import LinearMap, tangent_p
from jax_ops._core.zeros import zeros_of

# The prefix of the nested `jit` by which `explain` finds a call that asked for plain JAX.
PLAIN_PREFIX = "jax_ops_xla_"


def apply(kernel: Kernel, *operands: Any, implementation: Implementation) -> Arrays:
    """Calls `kernel`, differentiably. Operands and results that are left out are None."""
    if implementation == "xla":
        return _plain_function(kernel.operator)(kernel, *operands)
    return _differentiable(kernel, implementation, *operands)


@functools.cache
def _plain_function(operator: str) -> Callable[..., Arrays]:
    def plain(kernel: Kernel, *operands: Any) -> Arrays:
        return kernel.evaluate(functools.partial(dispatch.run, implementation="xla"), operands)

    plain.__name__ = PLAIN_PREFIX + operator
    return jax.jit(plain, static_argnums=0)


def _evaluate(kernel: Kernel, implementation: Implementation, *operands: Any) -> Arrays:
    run = functools.partial(dispatch.run, implementation=implementation)
    return handed_on(kernel.evaluate(run, operands), operands)


_differentiable = jax.custom_jvp(_evaluate, nondiff_argnums=(0, 1))
_reversible = jax.custom_vjp(_evaluate, nondiff_argnums=(0, 1))


def _is_float(x: Any) -> bool:
    return x is not None and jnp.issubdtype(x.dtype, jnp.inexact)


def _jvp(
    kernel: Kernel, implementation: Implementation, primals: Arrays, tangents: Arrays
) -> tuple[Arrays, Arrays]:
    # Under `disable_jit` a Python scalar arrives as it is.
    operands = [x if x is None else jnp.asarray(x) for x in primals]
    live = [_is_float(dx) and not isinstance(dx, SymbolicZero) for dx in tangents]
    reversible = functools.partial(_reversible, kernel, implementation)
    results, linearized = jax.linearize(
        dispatch.of_some(reversible, operands, live), *itertools.compress(operands, live)
    )
    residuals, tree = jax.tree.flatten(linearized)
    floats = list(map(_is_float, results))
    count, avals = len(residuals), [x if x is None else jax.typeof(x) for x in operands]
    # Whatever the tangent reads is kept for the backward pass too.
    is_read = [x is not None and slot not in kernel.linear_in for slot, x in enumerate(operands)]

    def push(fixed: Arrays, directions: Arrays) -> Arrays:
        pairs = zip(fill(is_read, fixed[count:]), avals, strict=True)
        point = [zeros_of(aval) if x is None and aval else x for x, aval in pairs]
        run = functools.partial(dispatch.run, implementation=implementation)
        unfused = lambda *xs: list(itertools.compress(kernel.unfused(run, *xs), floats))
        return dispatch.jvp_of(unfused, point, fill(live, directions))

    def pull(fixed: Arrays, cotangents: Arrays) -> Arrays:
        function = jax.tree.unflatten(tree, fixed[:count])
        used = [ct is not None for ct in fill(floats, cotangents)]
        structs = [aval.to_tangent_aval() for aval in present(itertools.compress(avals, live))]
        some = lambda *directions: list(itertools.compress(function(*directions), used))
        return jax.linear_transpose(some, *structs)(present(cotangents))

    fixed = [*residuals, *itertools.compress(operands, is_read)]
    changed = tuple(jax.typeof(y).to_tangent_aval() for y in itertools.compress(results, floats))
    changes = tangent_p.bind(
        *fixed,
        *itertools.compress(tangents, live),
        linear=LinearMap(push, pull, len(fixed), changed),
    )
    return results, [
        zero_from_primal(y, symbolic_zeros=True) if dy is None and y is not None else dy
        for y, dy in zip(results, fill(floats, changes), strict=True)
    ]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    """The abstract value of each operand whose gradient is asked for."""

    avals: tuple[Any, ...]


def _forward(kernel: Kernel, implementation: Implementation, *primals: Any) -> tuple[Arrays, Any]:
    wanted = tuple(jax.typeof(x.value) if x is not None and x.perturbed else None for x in primals)
    run = functools.partial(dispatch.run, implementation=implementation)
    operands = [x if x is None else x.value for x in primals]
    results, saved = kernel.forward(run, operands)
    return handed_on(results, operands), (_Wanted(wanted), saved)


def _backward(
    kernel: Kernel, implementation: Implementation, residuals: Any, cotangents: Arrays
) -> tuple[Any, ...]:
    wanted, saved = residuals[0].avals, residuals[1]
    cotangents = [None if isinstance(ct, SymbolicZero) else ct for ct in cotangents]
    given = [ct for ct in cotangents if ct is not None]
    avals = [aval for aval in wanted if aval is not None]
    if not given or not avals:
        return (None,) * len(wanted)
    # Inside shard_map, the gradient of a parameter that devices share is added up before rounding.
    unrounded = any(sharding.varying(given[0]) - aval.mat.varying for aval in avals)
    run = functools.partial(dispatch.run, implementation=implementation, unrounded=unrounded)
    structs = [None if aval is None else struct_of(aval) for aval in wanted]
    gradients = kernel.backward(run, saved, cotangents, structs)
    return tuple(
        None if aval is None or gradient is None else _conform(gradient, aval)
        for gradient, aval in zip(gradients, wanted, strict=True)
    )


def _conform(gradient: jax.Array, aval: Any) -> jax.Array:
    """Gives a gradient its operand's type and sharding."""
    if shared := sharding.varying(gradient) - aval.mat.varying:
        gradient = lax.psum(gradient.astype(accumulator(gradient.dtype)), tuple(sorted(shared)))
    gradient = gradient.astype(aval.dtype)
    own = jax.typeof(gradient).sharding
    if own.spec == aval.sharding.spec:
        return gradient
    return jax.reshard(
        gradient, aval.sharding.update(mesh=own.mesh) if aval.sharding.mesh.empty else aval.sharding
    )


_differentiable.defjvp(_jvp, symbolic_zeros=True)
_reversible.defvjp(_forward, _backward, symbolic_zeros=True)
