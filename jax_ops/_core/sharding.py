"""Cuts a call along its labelled axes, so that no device needs another's activations.

Explicit axes, and any that a result is asked to have, are known while tracing, and the call goes
into a `shard_map`. Other Auto axes are known only to XLA, which can partition a custom call along
leading axes that all its buffers have.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._core.call import Call, fill
from jax_ops._core.kernel import Arrays, Axes, Cut, Shape

Execute: TypeAlias = Callable[[Call, Arrays], Arrays]
_MeshAxes: TypeAlias = tuple[str, ...]


def varying(x: Any) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which `x` differs."""
    return jax.typeof(x).mat.varying


def _mesh_axes(entry: Any) -> _MeshAxes:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _explicit_part(spec: PartitionSpec, mesh: Any) -> PartitionSpec:
    kept = (tuple(n for n in _mesh_axes(entry) if n in mesh.explicit_axes) for entry in spec)
    return PartitionSpec(*(names or None for names in kept))


def is_sharded(sharding: NamedSharding | None) -> TypeGuard[NamedSharding]:
    return sharding is not None and any(entry is not None for entry in sharding.spec)


def _labelled(call: Call, operands: Arrays) -> list[list[tuple[Axes, Shape]]]:
    """The labels and the shape of each operand, and of each result, instance axes included."""
    signature, instances = call.signature(operands), call.instances(operands)
    leading = tuple(("instance", axis) for axis in range(call.instance_axes))
    own = [axes for axes, filled in zip(signature.operands, call.slots, strict=True) if filled]

    def label(axes: Axes, shape: Shape) -> tuple[Axes, Shape]:
        pairs = zip(leading + axes, shape, strict=True)
        return tuple(None if size == 1 else name for name, size in pairs), shape

    return [
        [label(axes, x.shape) for axes, x in zip(own, operands, strict=True)],
        [label(result.axes, instances + result.shape) for result in call.results(operands)],
    ]


def _choose_cuts(
    offers: Sequence[tuple[Axes, NamedSharding]], arrays: Sequence[tuple[Axes, Shape]]
) -> dict[Hashable, _MeshAxes]:
    """Gives each mesh axis to the first label that is sharded over it and divides evenly."""
    chosen: dict[Hashable, _MeshAxes] = {}
    for axes, sharding in offers:
        for label, entry in zip(axes, sharding.spec, strict=False):
            names = _mesh_axes(entry)
            taken = {name for used in chosen.values() for name in used}
            if label is None or not names or label in chosen or taken.intersection(names):
                continue
            pieces = math.prod(sharding.mesh.shape[name] for name in names)
            if all(shape[own.index(label)] % pieces == 0 for own, shape in arrays if label in own):
                chosen[label] = names
    return chosen


def _piece(call: Call, cuts: Mapping[Hashable, Cut], operands: Arrays) -> tuple[Call, Arrays]:
    kernel, slots = call.kernel.shard(cuts, fill(call.slots, operands))
    # An operand that `shard` adds has no instance axes yet.
    local = [
        x if was_there else lax.expand_dims(x, range(call.instance_axes))
        for x, was_there in zip(slots, call.slots, strict=True)
        if x is not None
    ]
    return call.replace(kernel=kernel, slots=tuple(x is not None for x in slots)), local


def _empty_piece(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    cuts = [_mesh_axes(entry) for entry in spec]
    shape = [size // lax.axis_size(names) for size, names in zip(x.shape, cuts, strict=True)]
    names = sorted(varying(x).union(*cuts))
    return lax.pcast(jnp.zeros(shape, x.dtype), tuple(names), to="varying")


def over_explicit_axes(execute: Execute, call: Call, operands: Arrays) -> Arrays:
    """Runs `execute` on each device's piece."""
    shardings = [jax.typeof(x).sharding for x in operands]
    asked = call.signature(operands).sharding
    sharded = [sharding for sharding in (*shardings, asked) if is_sharded(sharding)]
    if not sharded:
        return execute(call, operands)

    mesh = sharded[0].mesh
    inputs, outputs = _labelled(call, operands)
    offers = [(axes, sharding) for (axes, _), sharding in zip(inputs, shardings, strict=True)]
    if asked is not None:
        offers.append((outputs[0][0][call.instance_axes :], asked))
    chosen = _choose_cuts(offers, inputs + outputs)
    in_specs, out_specs = (
        tuple(PartitionSpec(*map(chosen.get, axes)) for axes, _ in arrays)
        for arrays in (inputs, outputs)
    )
    placed = [
        jax.reshard(x, NamedSharding(mesh, _explicit_part(spec, mesh))) if mesh.explicit_axes else x
        for x, spec in zip(operands, in_specs, strict=True)
    ]
    summed_over = [
        tuple(name for label, names in chosen.items() if label not in axes for name in names)
        for axes, _ in outputs
    ]
    dtypes = [result.dtype for result in call.results(operands)]
    unrounded = call.replace(unrounded=call.unrounded or any(summed_over))

    def on_device(*given: jax.Array | None) -> tuple[jax.Array, ...]:
        pieces = [
            _empty_piece(x, spec) if piece is None else piece
            for piece, x, spec in zip(given, placed, in_specs, strict=True)
        ]
        cuts = {
            label: Cut(lax.axis_size(names), lax.axis_index(names))
            for label, names in chosen.items()
        }
        results = execute(*_piece(unrounded, cuts, pieces))
        results = [lax.stop_gradient(y) if 0 in y.shape else y for y in results]
        return tuple(
            (lax.psum(y, names) if names else y).astype(dtype)
            for y, names, dtype in zip(results, summed_over, dtypes, strict=True)
        )

    manual = {name for names in chosen.values() for name in names}
    if not manual:
        return execute(*_piece(call, {}, placed))
    # JAX 0.11 crashes while compiling a shard_map that is given an empty operand or cotangent.
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=manual
    )(*(None if 0 in x.shape else x for x in placed))


def auto_pieces(call: Call, operands: Arrays, devices: int) -> int:
    """How many pieces the batch is cut into for XLA to place."""
    arrays = [array for side in _labelled(call, operands) for array in side]
    sizes = [shape[axes.index(0)] for axes, shape in arrays if 0 in axes]
    return math.gcd(devices, *sizes) if sizes else 1


def over_auto_axes(execute: Execute, call: Call, operands: Arrays, pieces: int) -> Arrays:
    """Turns the batch into one more instance axis, and gives every operand all such axes."""
    inputs, outputs = _labelled(call, operands)
    at, instances = call.instance_axes, (*call.instances(operands), pieces)
    in_axes = [at if 0 in axes else None for axes, _ in inputs]
    stacked = [
        x.reshape(*shape[:at], pieces, shape[at] // pieces, *shape[at + 1 :]) if 0 in axes else x
        for x, (axes, shape) in zip(operands, inputs, strict=True)
    ]
    calls = []

    def prepare(piece: jax.Array, *own: jax.Array) -> Arrays:
        local, ready = _piece(call, {0: Cut(pieces, piece)} if pieces > 1 else {}, own)
        calls.append(local)
        return ready

    ready = jax.vmap(prepare, (0, *in_axes), at)(jnp.arange(pieces), *stacked)
    local = calls[0].replace(instance_axes=at + 1, unrounded=True, partitioned=True)
    results = execute(local, [jnp.broadcast_to(x, instances + x.shape[at + 1 :]) for x in ready])
    return [
        (y.reshape(shape) if 0 in axes or pieces == 1 else y.sum(at)).astype(result.dtype)
        for y, (axes, shape), result in zip(results, outputs, call.results(operands), strict=True)
    ]


def sharding_rule(instance_axes: int, operands: Sequence[Shape], results: Sequence[Shape]) -> str:
    """The Shardy rule that ties the instance axes of all buffers together, and no others."""
    sizes = list(operands[0][:instance_axes])

    def factor(index: int) -> str:
        beyond = index - (ord("z") - ord("i"))
        return chr(ord("i") + index) if beyond <= 0 else f"z_{beyond}"

    def mapping(shape: Shape) -> str:
        own = range(len(sizes), len(sizes) + len(shape) - instance_axes)
        sizes.extend(shape[instance_axes:])
        return "[" + ", ".join(map(factor, [*range(instance_axes), *own])) + "]"

    left, right = (", ".join(map(mapping, side)) for side in (operands, results))
    factors = ", ".join(f"{factor(index)}={size}" for index, size in enumerate(sizes))
    return f"#sdy.op_sharding_rule<({left})->({right}) {{{factors}}}, custom>"
