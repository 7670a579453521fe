"""One use of a kernel: the parameter of the primitive, and what follows from it alone."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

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


@dataclasses.dataclass(frozen=True)
class Call:
    """The methods take the operands that are present, or their abstract values."""

    kernel: Kernel
    implementation: Implementation
    slots: tuple[bool, ...] = dataclasses.field(repr=False)
    instance_axes: int = 0
    unrounded: bool = False  # summed results keep the type they were accumulated in
    partitioned: bool = False  # XLA may cut the instance axes across devices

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

    def plain(self, *operands: jax.Array) -> Sequence[jax.Array]:
        if self.instance_axes:
            size = self.instances(operands)[0]
            axes = tuple(0 if x.shape[0] == size else None for x in operands)
            inputs = [x if axis == 0 else x[0] for x, axis in zip(operands, axes, strict=True)]
            return jax.vmap(self.replace(instance_axes=self.instance_axes - 1).plain, axes)(*inputs)
        # A closed-over constant can arrive as a NumPy array, whose arithmetic differs.
        values = present(self.kernel.plain(*fill(self.slots, map(jnp.asarray, operands))))
        return [
            y if y.dtype == result.dtype else y.astype(result.dtype)
            for y, result in zip(values, self.results(operands), strict=True)
        ]
