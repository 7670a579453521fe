"""The one primitive behind every kernel, with its batching and derivative rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._core import lowering, sharding
from jax_ops._core.call import Call, fill, present
from jax_ops._core.kernel import Arrays, Implementation, Kernel

kernel_p = Primitive("jax_ops_kernel")
kernel_p.multiple_results = True


def run(
    kernel: Kernel, *slots: Any, implementation: Implementation, unrounded: bool = False
) -> Arrays:
    """Calls `kernel`. Operands and results that are left out are None."""
    call = Call(kernel, implementation, tuple(x is not None for x in slots), unrounded=unrounded)
    operands = present(slots)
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


def _jvp(primals: Arrays, tangents: Arrays, *, call: Call) -> tuple[Arrays, Arrays]:
    """Only second derivatives come here, and they are those of the plain path."""
    live = [type(tangent) is not ad.Zero for tangent in tangents]

    def of_live(*values: jax.Array) -> Arrays:
        pairs = zip(fill(live, values), primals, strict=True)
        return call.plain(*(primal if value is None else value for value, primal in pairs))

    point, direction = (
        tuple(x for x, used in zip(side, live, strict=True) if used) for side in (primals, tangents)
    )
    _, changes = jax.jvp(of_live, point, direction)
    results = kernel_p.bind(*primals, call=call)
    return results, [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if change.dtype == jax.dtypes.float0 else change
        for y, change in zip(results, changes, strict=True)
    ]


batching.primitive_batchers[kernel_p] = _batch
ad.primitive_jvps[kernel_p] = _jvp
for _platform in ("cuda", "cpu", None):
    mlir.register_lowering(
        kernel_p,
        functools.partial(lowering.lower, platform=_platform or "another platform", bind=_execute),
        platform=_platform,
    )
