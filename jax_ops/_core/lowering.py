"""Chooses between a custom call and plain JAX, once the platform is known."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_ops._core import auto_mesh, extension, platforms, sharding
from jax_ops._core.call import Call, present
from jax_ops._core.kernel import Arrays

# Stands in for a symbolic size when a workspace is sized: the query then gives its bound.
_ANY_SIZE = 1 << 40


def bounded(size: Any) -> int:
    return size if isinstance(size, int) else _ANY_SIZE


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"jax_ops is using plain JAX instead of its kernels: {obstacle}", stacklevel=1)


def is_symbolic(avals: Sequence[Any]) -> bool:
    return any(not isinstance(size, int) for aval in avals for size in aval.shape)


class Path(NamedTuple):
    """The custom call to make, or None for plain JAX and, if there is one to give, the reason."""

    target: str | None
    reason: str | None = None
    blocked: bool = False  # a kernel was due: an error under "cuda", and a warning under "auto"


def choose_path(call: Call, operands: Sequence[Any], results: Sequence[Any], platform: str) -> Path:
    """Takes abstract values. `explain` reports this same decision."""
    kernel, strict = call.kernel, call.implementation == "cuda"
    structs = call.structs(operands)
    if reason := kernel.obstacle(*structs):
        return Path(None, reason)
    target: str | None = kernel.target
    obstacle = None
    if platform == "cuda":
        instances = math.prod(call.instances(operands))
        if not strict and not call.partition and (reason := kernel.preference(instances, *structs)):
            return Path(None, reason)
        obstacle = extension.cuda_obstacle()
    elif not strict:
        target = kernel.host_target() if platform == "cpu" else None
    elif not (platform == "cpu" and extension.is_emulated(kernel.target)):
        obstacle = f"the program is being lowered for {platform}"
    if target and operands[0].sharding.mesh.manual_axes and is_symbolic(results):
        obstacle = "JAX cannot give a custom call a symbolic shape inside shard_map"
    return Path(None, obstacle, blocked=True) if obstacle else Path(target)


def auto_devices(avals: Sequence[Any]) -> int | None:
    """The number of devices over which XLA is free to partition a call, if its operands say."""
    for aval in avals:
        mesh = aval.sharding.mesh
        if not mesh.empty:
            return math.prod(mesh.shape[name] for name in mesh.auto_axes)
    return None


def _attribute(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return np.float64(value)
    return np.asarray(value, np.int64) if isinstance(value, tuple) else np.int64(value)


def _fenced(values: Arrays) -> Arrays:
    """Keeps XLA from joining a kernel with the slice before it or the update after it.

    The kernel would get parts of other buffers: unaligned, or the same part twice.
    """
    return [stablehlo.OptimizationBarrierOp([value]).results[0] for value in values]


def _custom_call(ctx: Any, operands: Arrays, call: Call, target: str) -> Arrays:
    structs, instances = call.structs(ctx.avals_in), call.instances(ctx.avals_in)
    buffers, slot = call.buffers(ctx.avals_in)
    outputs, at = list(ctx.avals_out), len(present(buffers[:slot]))
    scratch = [jax.core.ShapedArray(*x) for x in present(buffers[slot : slot + 1])]
    outputs[at:at] = scratch

    options: dict[str, Any] = {}
    if updated := call.kernel.in_place(*call.slots):
        options["operand_output_aliases"] = {
            sum(call.slots[:operand]): len(present(buffers[:result]))
            for operand, result in updated.items()
        }
    attributes = {
        "operand_slots": call.slots,
        "result_slots": tuple(x is not None for x in buffers),
        **call.kernel.attributes(*structs),
    }
    if call.partition:
        sides = ctx.avals_in, outputs
        places = [list(call.partition.operands), list(call.partition.results)]
        places[1][at:at] = [(0,) * len(places[0][0])] * len(scratch)
        attributes["merged"] = tuple(place for side in places for own in side for place in own)
        if halos := call.partition.halos:
            attributes["uncut"] = halos.axis, instances[halos.axis]
            attributes |= {"halo_operands": halos.operands, "halo_results": halos.results}
        options["operand_layouts"], options["result_layouts"] = (
            [auto_mesh.layout(own, aval.ndim)[::-1] for own, aval in zip(*pair, strict=True)]
            for pair in zip(places, sides, strict=True)
        )
        rule = auto_mesh.sharding_rule(len(instances), *([x.shape for x in s] for s in sides))
        options["extra_attributes"] = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(instances))}),
            "sdy.sharding_rule": ir.Attribute.parse(rule),
        }
    fenced = _fenced if target == call.kernel.target else list
    results = jax.ffi.ffi_lowering(target, **options)(
        ctx.replace(avals_out=outputs),
        *fenced(operands),
        **{name: _attribute(value) for name, value in attributes.items()},
    )
    return fenced([*results[:at], *results[at + len(scratch) :]])


def lower(ctx: Any, *operands: Any, call: Call, platform: str, bind: sharding.Execute) -> Arrays:
    target, reason, blocked = choose_path(call, ctx.avals_in, ctx.avals_out, platform)
    if blocked and call.implementation == "cuda":
        raise ValueError(
            f'{call.kernel.operator}: implementation="cuda" cannot be used: {reason}. '
            'Pass implementation="auto" to fall back to plain JAX.'
        )
    if blocked:
        _warn_once(reason)
    if target is None:
        with platforms.lowering_for(platform):
            return mlir.lower_fun(call.plain)(ctx, *operands)
    devices = auto_devices(ctx.avals_in) or getattr(
        ctx.module_context.axis_context, "num_devices", 1
    )
    # XLA forgets which buffers are the same when it partitions a call.
    is_whole = call.partition or call.kernel.in_place(*call.slots)
    if devices > 1 and not is_whole and not is_symbolic([*ctx.avals_in, *ctx.avals_out]):
        pieces = auto_mesh.choose_pieces(call, ctx.avals_in, devices)
        if pieces or call.instance_axes:
            grouped = lambda *xs: auto_mesh.over_auto_axes(bind, call, xs, pieces, devices)
            return mlir.lower_fun(grouped)(ctx, *operands)
    return _custom_call(ctx, operands, call, target)
