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

from jax_ops._core import extension, sharding
from jax_ops._core.call import Call
from jax_ops._core.kernel import Arrays

# Stands in for a symbolic size when a workspace is sized: the query then gives its bound.
_ANY_SIZE = 1 << 40


def bounded(size: Any) -> int:
    return size if isinstance(size, int) else _ANY_SIZE


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"jax_ops is using plain JAX instead of its kernels: {obstacle}", stacklevel=1)


def _is_symbolic(avals: Sequence[Any]) -> bool:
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
        if not strict and (reason := kernel.preference(instances, *structs)):
            return Path(None, reason)
        obstacle = extension.cuda_obstacle()
    elif not strict:
        target = kernel.host_target() if platform == "cpu" else None
    elif not (platform == "cpu" and extension.is_emulated(kernel.target)):
        obstacle = f"the program is being lowered for {platform}"
    if target and operands[0].sharding.mesh.manual_axes and _is_symbolic(results):
        obstacle = "JAX cannot give a custom call a symbolic shape inside shard_map"
    return Path(None, obstacle, blocked=True) if obstacle else Path(target)


def _auto_devices(ctx: Any) -> int:
    """The number of devices over which XLA is free to partition this call."""
    for aval in ctx.avals_in:
        mesh = aval.sharding.mesh
        if not mesh.empty:
            return math.prod(mesh.shape[name] for name in mesh.auto_axes)
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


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
    outputs = list(ctx.avals_out)
    result_slots = [result is not None for result in call.signature(ctx.avals_in).results]

    # A partitioned call has a workspace for each instance, so that it is cut with the data.
    leading = instances if call.partitioned else ()
    sharers = 1 if call.partitioned else math.prod(instances)
    size = call.kernel.workspace(sharers, *structs)
    if size is not None:
        result_slots.append(size > 0)
    if size:
        outputs.append(jax.core.ShapedArray((*leading, size), np.dtype(np.uint8)))

    options: dict[str, Any] = {}
    if call.partitioned:
        shapes = ([aval.shape for aval in avals] for avals in (ctx.avals_in, outputs))
        options["extra_attributes"] = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(instances))}),
            "sdy.sharding_rule": ir.Attribute.parse(
                sharding.sharding_rule(len(instances), *shapes)
            ),
        }
    attributes = {
        "operand_slots": call.slots,
        "result_slots": tuple(result_slots),
        **call.kernel.attributes(*structs),
    }
    fenced = _fenced if target == call.kernel.target else list
    results = jax.ffi.ffi_lowering(target, **options)(
        ctx.replace(avals_out=outputs),
        *fenced(operands),
        **{name: _attribute(value) for name, value in attributes.items()},
    )
    return fenced(list(results)[: len(ctx.avals_out)])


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
        return mlir.lower_fun(call.plain)(ctx, *operands)
    devices = _auto_devices(ctx)
    if devices > 1 and not call.partitioned and not _is_symbolic([*ctx.avals_in, *ctx.avals_out]):
        pieces = sharding.auto_pieces(call, ctx.avals_in, devices)
        if pieces > 1 or call.instance_axes:
            grouped = lambda *xs: sharding.over_auto_axes(bind, call, xs, pieces)
            return mlir.lower_fun(grouped)(ctx, *operands)
    return _custom_call(ctx, operands, call, target)
