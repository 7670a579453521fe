"""The one primitive behind every kernel, with its batching and derivative rules."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._core import lowering, platforms, sharding
from jax_ops._core.arguments import FLOATS
from jax_ops._core.call import Call, fill, present
from jax_ops._core.kernel import Arrays, Implementation, Kernel, struct_of
from jax_ops._core.zeros import zeros_of

kernel_p = Primitive("jax_ops_kernel")
kernel_p.multiple_results = True


def run(
    kernel: Kernel, *slots: Any, implementation: Implementation, unrounded: bool = False
) -> Arrays:
    """Calls `kernel`. Operands and results that are left out are None."""
    call = Call(kernel, implementation, tuple(x is not None for x in slots), unrounded=unrounded)
    operands = present(slots)
    with sharding.on_mesh_of(operands):
        results = sharding.over_explicit_axes(_execute, call, operands)
    return fill(call.signature(operands).results, results)


def _execute(call: Call, operands: Arrays) -> Arrays:
    if call.implementation == "xla":
        return call.plain(*operands)
    if call.instance_axes:
        operands = _expand_instances(call, operands)
    axes = [sharding.varying(x) for x in operands]
    if union := frozenset().union(*axes):
        operands = [
            x if own == union else lax.pcast(x, tuple(sorted(union - own)), to="varying")
            for x, own in zip(operands, axes, strict=True)
        ]
    return kernel_p.bind(*operands, call=call)


def _expand_instances(call: Call, operands: Arrays) -> Arrays:
    """Gives every instance to the operands that the handler cannot read as they are."""
    instances, at = call.instances(operands), call.instance_axes

    def expand(slot: int, x: jax.Array) -> jax.Array:
        readable = call.kernel.broadcasts_instances or all(size == 1 for size in x.shape[:at])
        if readable and call.kernel.can_share(slot):
            return x
        return jnp.broadcast_to(x, instances + x.shape[at:])

    slots = fill(call.slots, operands)
    return [expand(slot, x) for slot, x in enumerate(slots) if x is not None]


@functools.partial(jax.jit, static_argnames="call")
def _compiled(*operands: jax.Array, call: Call) -> Arrays:
    return kernel_p.bind(*operands, call=call)


@kernel_p.def_impl
def _evaluate(*operands: jax.Array, call: Call) -> Arrays:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


@kernel_p.def_abstract_eval
def _abstract(*avals: Any, call: Call) -> list[Any]:
    # Explicit axes are gone by now, and all operands vary alike: any one on the mesh is a model.
    model = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    instances = call.instances(avals)

    @functools.cache
    def like(shape: tuple[int, ...], dtype: Any) -> Any:
        whole = NamedSharding(model.sharding.mesh, PartitionSpec(*[None] * len(shape)))
        return model.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)

    return [like(instances + result.shape, result.dtype) for result in call.results(avals)]


def _batch(operands: Arrays, axes: Sequence[int | None], *, call: Call) -> tuple[Arrays, list[int]]:
    grouped = [
        lax.expand_dims(x, [0]) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    call = call.replace(instance_axes=call.instance_axes + 1)
    results = sharding.over_explicit_axes(_execute, call, grouped)
    return results, [0] * len(results)


def of_some(function: Callable[..., Any], operands: Arrays, chosen: Sequence[bool]) -> Any:
    """`function` of the `chosen` operands alone."""

    def partial(*values: Any) -> Any:
        pairs = zip(fill(chosen, values), operands, strict=True)
        return function(*(old if new is None else new for new, old in pairs))

    return partial


def jvp_of(function: Callable[..., Any], primals: Arrays, tangents: Arrays) -> Arrays:
    """The tangents of the results. One of an operand is None if it is all zeros."""
    live = [tangent is not None for tangent in tangents]
    point = list(itertools.compress(primals, live))
    return jax.jvp(of_some(function, primals, live), point, present(tangents))[1]


def _product_rule(call: Call, primals: Arrays, tangents: Arrays) -> Arrays:
    """One call for the tangents of the signals, and one for the weight's."""
    values, changes = fill(call.slots, primals), fill(call.slots, tangents)
    zeros = lambda x: x if x is None or x.dtype not in FLOATS else zeros_of(jax.typeof(x))
    moved = [zeros(x) if dx is None else dx for x, dx in zip(values, changes, strict=True)]
    terms = []
    if changes[1] is not None:
        terms.append([values[0], *moved[1:3], *values[3:]])
        moved[2], changes[1:3] = zeros(values[2]), [None, None]
    if present(changes):
        terms.append([moved[0], values[1], *moved[2:]])
    first, *rest = (kernel_p.bind(*present(term), call=call)[0] for term in terms)
    return [sum(rest, first)]


def _jvp(primals: Arrays, tangents: Arrays, *, call: Call) -> tuple[Arrays, Arrays]:
    given = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
    if call.kernel.is_bilinear(*call.slots):
        changes = _product_rule(call, primals, given)
    else:
        changes = jvp_of(call.plain, primals, given)
    results = kernel_p.bind(*primals, call=call)
    return results, [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if change.dtype == jax.dtypes.float0 else change
        for y, change in zip(results, changes, strict=True)
    ]


def _transpose(cotangents: Arrays, *operands: Any, call: Call) -> Arrays:
    if all(type(ct) is ad.Zero for ct in cotangents):
        return [None] * len(operands)
    kernel, unknown = call.kernel, list(map(ad.is_undefined_primal, operands))
    slots = {slot for slot, flag in enumerate(fill(call.slots, unknown)) if flag}
    point = [zeros_of(x.aval) if ad.is_undefined_primal(x) else x for x in operands]
    if kernel.is_bilinear(*call.slots):
        is_linear = 1 not in slots or slots <= {1, 2}
    else:
        is_linear = slots <= set(kernel.linear_in)
    if not is_linear:  # the plain path finds out, and fails as `lax` does
        used = [type(ct) is not ad.Zero for ct in cotangents]
        some = lambda *xs: list(itertools.compress(call.plain(*xs), used))
        pull = jax.linear_transpose(
            of_some(some, point, unknown), *itertools.compress(point, unknown)
        )
        return fill(unknown, pull(list(itertools.compress(cotangents, used))))

    given = [None if type(ct) is ad.Zero else ct for ct in cotangents]
    again = functools.partial(run, implementation=call.implementation)

    def backward(*arrays: Any) -> Arrays:
        own = fill(call.slots, arrays[: len(operands)])
        results, saved = kernel.forward(again, own)
        dys = fill([ct is not None for ct in given], arrays[len(operands) :])
        wanted = [struct_of(x) if slot in slots else None for slot, x in enumerate(own)]
        gradients = kernel.backward(
            again, saved, fill([y is not None for y in results], dys), wanted
        )
        return [gradients[slot] for slot in sorted(slots)]

    def summed(gradient: Any, x: jax.Array) -> Any:
        shared = tuple(axis for axis in range(call.instance_axes) if x.shape[axis] == 1)
        return gradient if gradient is None else gradient.sum(shared, keepdims=True).astype(x.dtype)

    gradients = call.mapped(backward, *point, *present(given))
    return fill(unknown, map(summed, gradients, itertools.compress(point, unknown)))


batching.primitive_batchers[kernel_p] = _batch
ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
for _platform in (*platforms.KNOWN, None):
    mlir.register_lowering(
        kernel_p,
        functools.partial(lowering.lower, platform=_platform or "another platform", bind=_execute),
        platform=_platform,
    )
