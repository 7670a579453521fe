"""One use of a kernel: the parameter of the primitive, and what follows from it alone."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.kernel import (
    Arrays,
    Implementation,
    Kernel,
    Result,
    Shape,
    Signature,
    Struct,
    accumulator,
)


def present(slots: Iterable[Any]) -> list[Any]:
    return [value for value in slots if value is not None]


def fill(pattern: Iterable[object], values: Iterable[Any]) -> list[Any]:
    """Puts `values` into the slots where `pattern` is true, and None into the others."""
    rest = iter(values)
    return [next(rest) if filled else None for filled in pattern]


@functools.lru_cache(maxsize=256)
def _signature(kernel: Kernel, structs: tuple[Struct | None, ...]) -> Signature:
    return kernel.signature(*structs)


class HaloSlots(NamedTuple):
    """What a call has gained for an exchange. A device with the whole length does without."""

    axis: int  # the one that counts the pieces of the length
    operands: tuple[bool, ...]  # a flag for each slot
    results: tuple[bool, ...]


class Partition(NamedTuple):
    """The first instance axes count pieces, which the handler joins again on each device."""

    # For each buffer but the workspace, the axis that each kind of piece is cut from, or -1.
    operands: tuple[tuple[int, ...], ...]
    results: tuple[tuple[int, ...], ...]
    workspace: int | None  # the bytes for each instance
    halos: HaloSlots | None


@dataclasses.dataclass(frozen=True)
class Call:
    """The methods take the operands that are present, or their abstract values."""

    kernel: Kernel
    implementation: Implementation
    slots: tuple[bool, ...] = dataclasses.field(repr=False)
    instance_axes: int = 0
    unrounded: bool = False  # summed results keep the type they were accumulated in
    partition: Partition | None = None  # if XLA may cut the instance axes across devices

    def replace(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)

    def structs(self, operands: Arrays) -> tuple[Struct | None, ...]:
        inner = (Struct(x.shape[self.instance_axes :], x.dtype) for x in operands)
        return tuple(fill(self.slots, inner))

    def instances(self, operands: Arrays) -> Shape:
        return tuple(
            next((x.shape[axis] for x in operands if x.shape[axis] != 1), 1)
            for axis in range(self.instance_axes)
        )

    def signature(self, operands: Arrays) -> Signature:
        return _signature(self.kernel, self.structs(operands))

    def results(self, operands: Arrays) -> list[Result]:
        """The results that are present, within one instance."""
        return [
            r._replace(dtype=accumulator(r.dtype)) if r.summed and self.unrounded else r
            for r in present(self.signature(operands).results)
        ]

    def buffers(self, operands: Arrays) -> tuple[list[Struct | None], int]:
        """The handler's results, with None in the empty slots, and the slot of the workspace."""
        instances = self.instances(operands)
        made = (Struct(instances + y.shape, y.dtype) for y in self.results(operands))
        results = fill(self.signature(operands).results, made)
        slot = self.kernel.workspace_slot or len(results)
        if self.partition:  # the workspace is cut with the data
            leading, size = instances, self.partition.workspace
        else:
            leading, size = (), self.kernel.workspace(math.prod(instances), *self.structs(operands))
        if size is not None:
            results.insert(slot, Struct((*leading, size), np.dtype(np.uint8)) if size else None)
        return results, slot

    def mapped(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function` of each instance. A result has the instance axes too."""
        if not self.instance_axes:
            return function(*operands)
        size = self.instances(operands)[0]
        axes = tuple(0 if x.shape[0] == size else None for x in operands)
        inputs = [x if axis == 0 else x[0] for x, axis in zip(operands, axes, strict=True)]
        inner = self.replace(instance_axes=self.instance_axes - 1)
        return jax.vmap(functools.partial(inner.mapped, function), axes)(*inputs)

    def plain(self, *operands: jax.Array) -> Sequence[jax.Array]:
        if self.instance_axes:
            return self.mapped(self.replace(instance_axes=0).plain, *operands)
        # A closed-over constant can arrive as a NumPy array, whose arithmetic differs.
        values = present(self.kernel.plain(*fill(self.slots, map(jnp.asarray, operands))))
        return [
            y if y.dtype == result.dtype else y.astype(result.dtype)
            for y, result in zip(values, self.results(operands), strict=True)
        ]
