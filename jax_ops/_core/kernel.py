"""What an operator declares for each of its kernels. `dispatch` and `autodiff` do the rest."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding

Shape: TypeAlias = tuple[int, ...]
Arrays: TypeAlias = Sequence[Any]  # of jax.Array, with None in each slot that is left out
Implementation: TypeAlias = Literal["auto", "cuda", "xla"]

# One label for each axis. Axes with the same label may be cut across devices together. An axis
# labelled None, or of size 1, stays whole. Label 0 is the batch, the one that Auto meshes cut.
Axes: TypeAlias = tuple[Hashable, ...]


class Struct(NamedTuple):
    """An operand's shape and type within one instance."""

    shape: Shape
    dtype: np.dtype


class Result(NamedTuple):
    """A result. If it lacks a label that is cut, the devices' results are added up.

    A `summed` one can leave its kernel unrounded for that.
    """

    shape: Shape
    dtype: np.dtype
    axes: Axes
    summed: bool = False


class Signature(NamedTuple):
    operands: Sequence[Axes]
    results: Sequence[Result | None]
    sharding: NamedSharding | None = None  # asked for the first result


class Cut(NamedTuple):
    """Which of the `pieces` along a label this device has."""

    pieces: int
    piece: jax.Array


def accumulator(dtype: Any) -> np.dtype:
    """The type in which sums of `dtype` are kept."""
    return np.dtype(np.float32) if np.dtype(dtype).itemsize < 4 else np.dtype(dtype)


def cut_shape(shape: Shape, cuts: Mapping[Hashable, Cut]) -> Shape:
    """One piece of a shape whose axes are labelled with their numbers."""
    return tuple(size // cuts[i].pieces if i in cuts else size for i, size in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A custom call and its static arguments.

    The methods describe one instance. `vmap` and sharding put instance axes in front of every
    operand and result; an operand that the instances share has size 1 there.
    """

    operator: ClassVar[str]  # the name in messages
    target: ClassVar[str]
    # Whether the handler broadcasts each instance axis by itself. If not, an operand that has only
    # some of them is expanded first.
    broadcasts_instances: ClassVar[bool] = False
    has_plans: ClassVar[bool] = False  # to choose from, which `plans` can then name

    def signature(self, *operands: Any) -> Signature:
        raise NotImplementedError

    def plain(self, *operands: Any) -> Arrays:
        """The same results in plain JAX. Summed ones may be left unrounded."""
        raise NotImplementedError

    def attributes(self, *operands: Any) -> dict[str, Any]:
        return {}

    def workspace(self, instances: int, *operands: Any) -> int | None:
        """The bytes of scratch memory, or None if the handler has no slot for any."""
        return None

    def can_share(self, slot: int) -> bool:
        return True

    def obstacle(self, *operands: Any) -> str | None:
        """Why these operands take the plain path under every `implementation`, if they do."""
        return None

    def preference(self, instances: int, *operands: Any) -> str | None:
        """Why `"auto"` leaves these operands to XLA on CUDA, if it does."""
        return None

    def host_target(self) -> str | None:
        """The custom call that `"auto"` makes on CPU, if any."""
        return None

    def shard(self, cuts: Mapping[Hashable, Cut], operands: Arrays) -> tuple["Kernel", Arrays]:
        """The call for one piece, given its pieces of the operands."""
        return self, operands

    def forward(self, run: "Run", operands: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Any]:
        """The results under differentiation, and what `backward` needs.

        `wanted` marks the operands whose gradients may be asked for.
        """
        return run(self, *operands), operands

    def backward(
        self, run: "Run", saved: Any, cotangents: Arrays, wanted: Sequence[Struct | None]
    ) -> Arrays:
        """A gradient for each wanted operand. A cotangent that is all zeros arrives as None."""
        raise NotImplementedError


Run: TypeAlias = Callable[..., Arrays]  # run(kernel, *operands)
