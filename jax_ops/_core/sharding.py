"""Cuts a call along its labelled axes, so that no device needs another's activations.

Explicit axes, and any that a result is asked to have, are known while tracing, and the call goes
into a `shard_map`. `auto_mesh` has the others.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._core.call import Call, fill, present
from jax_ops._core.kernel import HALOS, LENGTH, Arrays, Axes, Cut, Shape

Execute: TypeAlias = Callable[[Call, Arrays], Arrays]
MeshAxes: TypeAlias = tuple[str, ...]


def varying(x: Any) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which `x` differs."""
    return jax.typeof(x).mat.varying


def mesh_axes(entry: Any) -> MeshAxes:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _explicit_part(spec: PartitionSpec, mesh: Any) -> PartitionSpec:
    kept = (tuple(n for n in mesh_axes(entry) if n in mesh.explicit_axes) for entry in spec)
    return PartitionSpec(*(names or None for names in kept))


def is_sharded(sharding: NamedSharding | None) -> TypeGuard[NamedSharding]:
    return sharding is not None and any(entry is not None for entry in sharding.spec)


def on_mesh_of(operands: Arrays) -> contextlib.AbstractContextManager[Any]:
    """Where the user set no mesh, JAX makes arrays on none, and then refuses to mix some in."""
    meshes = [jax.typeof(x).sharding.mesh for x in operands if isinstance(x, jax.core.Tracer)]
    explicit = [mesh for mesh in meshes if mesh.explicit_axes]
    if explicit and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(explicit[0])
    return contextlib.nullcontext()


def _label(axes: Axes, shape: Shape) -> tuple[Axes, Shape]:
    """An axis of one element may be broadcast, so it has no label."""
    return tuple(None if size == 1 else name for name, size in zip(axes, shape, strict=True)), shape


def labelled(call: Call, operands: Arrays) -> list[list[tuple[Axes, Shape]]]:
    """The labels and the shape of each operand, and of each result, instance axes included."""
    signature, instances = call.signature(operands), call.instances(operands)
    leading = tuple(("instance", axis) for axis in range(call.instance_axes))
    own = [axes for axes, filled in zip(signature.operands, call.slots, strict=True) if filled]
    return [
        [_label(leading + axes, x.shape) for axes, x in zip(own, operands, strict=True)],
        [_label(leading + y.axes, instances + y.shape) for y in call.results(operands)],
    ]


def _choose_cuts(
    offers: Sequence[tuple[Axes, NamedSharding]], arrays: Sequence[tuple[Axes, Shape]]
) -> dict[Hashable, MeshAxes]:
    """Gives each mesh axis to the first label that is sharded over it and divides evenly."""
    chosen: dict[Hashable, MeshAxes] = {}
    for axes, sharding in offers:
        for label, entry in zip(axes, sharding.spec, strict=False):
            names = mesh_axes(entry)
            taken = {name for used in chosen.values() for name in used}
            if (
                label in (None, LENGTH, HALOS)
                or not names
                or label in chosen
                or taken.intersection(names)
            ):
                continue
            pieces = math.prod(sharding.mesh.shape[name] for name in names)
            if all(shape[own.index(label)] % pieces == 0 for own, shape in arrays if label in own):
                chosen[label] = names
    return chosen


def agreed(arrays: Any, labels: Any) -> Any:
    """A tree of arrays, sharded over Explicit axes as one call with those `labels` would take them.

    Plain JAX, unlike a call, refuses operands whose shardings differ.
    """
    tree: Any
    leaves, tree = jax.tree.flatten(arrays, lambda x: x is None)
    operands = present(leaves)
    shardings = [jax.typeof(x).sharding for x in operands]
    if not (sharded := list(filter(is_sharded, shardings))):
        return arrays
    pairs = zip(leaves, tree.flatten_up_to(labels), strict=True)
    inputs = [_label(axes[: x.ndim], x.shape) for x, axes in pairs if x is not None]
    chosen = _choose_cuts([(a, s) for (a, _), s in zip(inputs, shardings, strict=True)], inputs)
    placed = [
        jax.reshard(x, NamedSharding(sharded[0].mesh, PartitionSpec(*map(chosen.get, axes))))
        for x, (axes, _) in zip(operands, inputs, strict=True)
    ]
    return tree.unflatten(fill([x is not None for x in leaves], placed))


def piece_of(call: Call, cuts: Mapping[Hashable, Cut], operands: Arrays) -> tuple[Call, Arrays]:
    kernel, slots = call.kernel.shard(cuts, fill(call.slots, operands))
    # An operand that `shard` adds has no instance axes yet.
    local = [
        x if was_there else lax.expand_dims(x, range(call.instance_axes))
        for x, was_there in zip(slots, call.slots, strict=True)
        if x is not None
    ]
    return call.replace(kernel=kernel, slots=tuple(x is not None for x in slots)), local


def _empty_piece(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    cuts = [mesh_axes(entry) for entry in spec]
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
    inputs, outputs = labelled(call, operands)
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
        results = execute(*piece_of(unrounded, cuts, pieces))
        results = [lax.stop_gradient(y) if 0 in y.shape else y for y in results]
        return tuple(
            (lax.psum(y, names) if names else y).astype(dtype)
            for y, names, dtype in zip(results, summed_over, dtypes, strict=True)
        )

    manual = {name for names in chosen.values() for name in names}
    if not manual:
        return execute(*piece_of(call, {}, placed))
    # JAX 0.11 crashes while compiling a shard_map that is given an empty operand or cotangent.
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=manual
    )(*(None if 0 in x.shape else x for x in placed))
