"""`split`: all parts from one custom call, and their gradients joined by one more."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_ops._core import arguments
from jax_ops._core.autodiff import apply
from jax_ops._core.call import present
from jax_ops._core.kernel import (
    Arrays,
    Axes,
    Implementation,
    Kernel,
    Result,
    Run,
    Shape,
    Signature,
    Struct,
)
from jax_ops._core.zeros import zeros_like

# XLA's compile time grows faster than the number of results of any program.
MAX_PARTS = 16384
# Beyond this, compiling a fusion for each part costs a CPU more than fusing them saves.
_MAX_FUSED_ON_CPU = 32
# Up to here a kernel gains nothing that would pay for stopping XLA's fusion.
_MAX_FUSED_ON_GPU = 8


@dataclasses.dataclass(frozen=True)
class _Cut(Kernel):
    operator = "split"

    sizes: tuple[int, ...] = dataclasses.field(repr=False)
    axis: int

    def labels(self, shape: Shape) -> Axes:
        return tuple(None if axis == self.axis else axis for axis in range(len(shape)))

    def resized(self, shape: Shape, size: int) -> Shape:
        return (*shape[: self.axis], size, *shape[self.axis + 1 :])

    def attributes(self, *operands: Struct | None) -> dict[str, Any]:
        rank = len(present(operands)[0].shape)
        return {"sizes": self.sizes, "trailing_axes": rank - 1 - self.axis}

    def preference(self, instances: int, *operands: Any) -> str | None:
        is_few = len(self.sizes) <= _MAX_FUSED_ON_GPU
        return (
            f"XLA can fuse up to {_MAX_FUSED_ON_GPU} parts with the work around them"
            if is_few
            else None
        )

    def host_target(self) -> str | None:
        many = len(self.sizes) > _MAX_FUSED_ON_CPU
        return self.target.replace("jax_ops_", "jax_ops_host_") if many else None

    def can_share(self, slot: int) -> bool:
        return False


@dataclasses.dataclass(frozen=True)
class Split(_Cut):
    target = "jax_ops_split_v1"
    linear_in = (0,)

    def signature(self, x: Struct) -> Signature:
        axes = self.labels(x.shape)
        return Signature(
            [axes], [Result(self.resized(x.shape, n), x.dtype, axes) for n in self.sizes]
        )

    def plain(self, x: jax.Array) -> Arrays:
        return lax.split(x, self.sizes, self.axis)

    def forward(self, run: Run, operands: Arrays) -> tuple[Arrays, Any]:
        return run(self, *operands), None

    def backward(self, run: Run, saved: None, cotangents: Arrays, wanted: Arrays) -> Arrays:
        parts = [None if dy is None or 0 in dy.shape else dy for dy in cotangents]
        return run(Join(self.sizes, self.axis), *parts) if present(parts) else [None]


@dataclasses.dataclass(frozen=True)
class Join(_Cut):
    """Parts that are left out join as zeros."""

    target = "jax_ops_join_v1"

    def signature(self, *parts: Struct | None) -> Signature:
        shape, dtype = present(parts)[0]
        axes = self.labels(shape)
        return Signature(
            [axes] * len(parts), [Result(self.resized(shape, sum(self.sizes)), dtype, axes)]
        )

    def plain(self, *parts: jax.Array | None) -> Arrays:
        model = present(parts)[0]
        filled = [
            zeros_like(model, self.resized(model.shape, size)) if part is None else part
            for part, size in zip(parts, self.sizes, strict=True)
        ]
        return [lax.concatenate(filled, self.axis)]


def _check_count(function: str, name: str, count: int) -> None:
    if not 1 <= count <= MAX_PARTS:
        advice = " For more equal parts, reshape x and index the new axis." if count else ""
        raise ValueError(
            f"{function}: {name} asks for {count} parts, but must give 1 to {MAX_PARTS}." + advice
        )


def sizes_of(function: str, name: str, sections: Any, length: int, where: str) -> tuple[int, ...]:
    """`where` says what has that `length`."""
    if not arguments.is_sequence(sections):
        count = arguments.integer(function, name, sections, 1)
        _check_count(function, name, count)
        if length % count:
            raise ValueError(
                f"{function}: {name}={count} asks for equal parts, but {where} elements. "
                "For uneven parts, pass their sizes."
            )
        return (length // count,) * count

    _check_count(function, name, len(sections))
    given = [arguments.integer(function, f"a size in {name}", n, -1) for n in sections]
    if given.count(-1) > 1:
        raise ValueError(f"{function}: only one size may be -1, got {name}={given!r:.200}.")
    known = sum(size for size in given if size != -1)
    if known > length or (known < length and -1 not in given):
        raise ValueError(
            f"{function}: {name}={given!r:.200} adds up to {known}, but {where} elements. "
            "These are the sizes of the parts, not jnp.split's cut points; one may be -1."
        )
    return tuple(length - known if size == -1 else size for size in given)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _split(x: jax.Array, kernel: Split, implementation: Implementation) -> list[jax.Array]:
    weak = arguments.are_weak(x)
    return [arguments.weakened(y, weak) for y in apply(kernel, x, implementation=implementation)]


def split(
    x: ArrayLike,
    num_or_sections: int | Sequence[int],
    axis: int = 0,
    *,
    implementation: str | None = "auto",
) -> list[jax.Array]:
    """Cuts `x` into up to 16,384 parts along `axis`.

    Args:
      x: an array of any type whose elements are whole bytes.
      num_or_sections: the number of equal parts, or their sizes (not `jnp.split`'s cut points).
        One size may be -1, for the rest, and any may be 0.
      axis: the axis to cut.
      implementation: `"auto"`, `"cuda"` or `"xla"`. `"auto"` leaves up to 8 parts to XLA, which
        can fuse them.
    """
    x = arguments.byte_array("split", "x", x)
    chosen = arguments.implementation_of("split", implementation)
    axis = arguments.axis_of("split", "axis", axis, x.shape)
    where = f"axis {axis} of x (shape {x.shape}) has {x.shape[axis]}"
    sizes = sizes_of("split", "num_or_sections", num_or_sections, x.shape[axis], where)
    return _split(x, Split(sizes, axis), chosen)
