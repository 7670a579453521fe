"""Lets XLA partition a call over Auto mesh axes, whose shardings only it knows.

It can partition a custom call only along leading axes that all buffers have. So each labelled axis
is cut into as many pieces as there are devices, and the pieces are counted on a leading axis. Its
place in memory stays what it was, so nothing is copied, and the handler joins a device's pieces.
"""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jax_ops._core.call import Call, HaloSlots, Partition, fill, present
from jax_ops._core.kernel import HALOS, LENGTH, Arrays, Axes, Cut, Kernel, Shape
from jax_ops._core.sharding import Execute, labelled, piece_of

Pieces: TypeAlias = Mapping[Hashable, int]

# An array that lacks a label is repeated for each of its pieces, and each piece of a length has a
# halo. Each device may spend on either so many elements, or this share of its largest array.
_FREE_ELEMENTS, _FREE_SHARE = 1 << 19, 1 / 32


def choose_pieces(call: Call, operands: Arrays, devices: int) -> Pieces:
    """How many pieces each label is cut into. The batch comes first, and is always cut."""
    arrays = [array for side in labelled(call, operands) for array in side]
    labels = {label for axes, _ in arrays for label in axes[call.instance_axes :]} - {None, HALOS}
    largest = max(math.prod(shape) for _, shape in arrays) / devices
    budget = max(_FREE_ELEMENTS, _FREE_SHARE * largest)

    def repeated(pieces: Pieces) -> float:
        copies = lambda axes: math.prod(n for label, n in pieces.items() if label not in axes) - 1
        return sum(math.prod(shape) * copies(axes) for axes, shape in arrays) / devices

    chosen: dict[Hashable, int] = {}
    for label in sorted(labels, key=str):
        sizes = [shape[axes.index(label)] for axes, shape in arrays if label in axes]
        count = math.gcd(devices, *sizes)
        if label == LENGTH:
            halo, piece = call.kernel.halo(*call.structs(operands)), sizes[0] // count
            if halo is None or halo > piece or largest * halo > budget * piece:
                continue
        more = chosen | {label: count}
        if count > 1 and (label == 0 or repeated(more) - repeated(chosen) <= budget):
            chosen = more
    return chosen


def _places(axes: Axes, pieces: Pieces) -> tuple[int, ...]:
    """The axis that each kind of piece is cut from, or -1."""
    return tuple(axes.index(label) if label in axes else -1 for label in pieces)


def _cut(axes: Axes) -> Axes:
    """Each piece has a halo of its own, though a device needs only that of its first."""
    return tuple(LENGTH if label == HALOS else label for label in axes)


def layout(places: Sequence[int], rank: int) -> tuple[int, ...]:
    """The axes of a buffer, from the outermost in memory."""
    own = range(rank - len(places))
    return tuple(sorted(range(rank), key=[*places, *own].__getitem__))


def _stacked(x: jax.Array, axes: Axes, pieces: Pieces) -> jax.Array:
    places, counts = _places(axes, pieces), pieces.values()
    shape = [n if place >= 0 else 1 for n, place in zip(counts, places, strict=True)]
    shape += [size // pieces.get(label, 1) for label, size in zip(axes, x.shape, strict=True)]
    order = layout(places, len(shape))
    parted = x.reshape([shape[axis] for axis in order])
    return parted.transpose([order.index(axis) for axis in range(len(shape))])


def _joined(y: jax.Array, axes: Axes, shape: Shape, pieces: Pieces) -> jax.Array:
    places = _places(axes, pieces)
    if lacking := [axis for axis, place in enumerate(places) if place < 0]:
        y = y.sum(lacking, keepdims=True)
    return y.transpose(layout(places, y.ndim)).reshape(shape)


def _workspace(call: Call, operands: Arrays, pieces: Pieces, devices: int) -> int | None:
    """So that the pieces on any one device have enough together for the whole call."""
    size = call.kernel.workspace(1, *call.structs(operands))
    return size and -(-size // max(math.prod(pieces.values()) // devices, 1))


def _partitioned(
    execute: Execute,
    call: Call,
    operands: Arrays,
    pieces: Pieces,
    devices: int,
    halos: HaloSlots | None = None,
) -> Arrays:
    inputs, outputs = labelled(call, operands)
    counts, rank = tuple(pieces.values()), len(pieces) + call.instance_axes
    leading = counts + call.instances(operands)
    spread = lambda x: jnp.broadcast_to(x, leading + x.shape[rank:])
    calls = []

    def prepare(indices: Arrays, *own: jax.Array) -> Arrays:
        cuts = {label: Cut(n, i) for (label, n), i in zip(pieces.items(), indices, strict=True)}
        local, ready = piece_of(call, cuts, own)
        calls.append(local)
        return ready

    for _ in pieces:
        prepare = jax.vmap(prepare)
    stacked = [_stacked(x, _cut(a), pieces) for x, (a, _) in zip(operands, inputs, strict=True)]
    ready = prepare(list(jnp.indices(counts)), *map(spread, stacked))
    # An operand that `shard` adds is cut from no axis.
    labels = itertools.compress(fill(call.slots, inputs), calls[0].slots)
    partition = Partition(
        tuple(_places(own[0] if own else (), pieces) for own in labels),
        tuple(_places(axes, pieces) for axes, _ in outputs),
        _workspace(call, operands, pieces, devices),
        halos,
    )
    local = calls[0].replace(instance_axes=rank, unrounded=True, partition=partition)
    results = execute(local, list(map(spread, ready)))
    return [
        _joined(y, _cut(axes), shape, pieces).astype(result.dtype)
        for y, (axes, shape), result in zip(results, outputs, call.results(operands), strict=True)
    ]


def _gained(before: Sequence[Any], after: Sequence[Any]) -> tuple[bool, ...]:
    return tuple(bool(new) and not old for old, new in zip(before, after, strict=True))


def over_auto_axes(
    execute: Execute, call: Call, operands: Arrays, pieces: Pieces, devices: int
) -> Arrays:
    if LENGTH not in pieces or not call.kernel.halo(*call.structs(operands)):
        return _partitioned(execute, call, operands, pieces or {"nothing": 1}, devices)

    def run(kernel: Kernel, *slots: Any) -> Arrays:
        own = call.replace(kernel=kernel, slots=tuple(x is not None for x in slots), unrounded=True)
        given = present(slots)
        gained = _gained(call.slots, own.slots)
        made = _gained(call.buffers(operands)[0], own.buffers(given)[0])
        halos = HaloSlots(list(pieces).index(LENGTH), gained, made) if any(gained) else None
        results = _partitioned(execute, own, given, pieces, devices, halos)
        return fill(own.signature(given).results, results)

    instances = call.instances(operands)
    whole = (jnp.broadcast_to(x, instances + x.shape[len(instances) :]) for x in operands)
    results = present(call.kernel.with_halos(run, pieces[LENGTH], fill(call.slots, whole)))
    return [y.astype(own.dtype) for y, own in zip(results, call.results(operands), strict=True)]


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
