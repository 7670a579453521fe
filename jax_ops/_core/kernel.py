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
# labelled None, or of size 1, stays whole. Label 0 is the batch.
Axes: TypeAlias = tuple[Hashable, ...]
# The labels of an axis whose pieces each need a `halo` of the piece before, and of those halos.
LENGTH, HALOS = "length", "halos"


class Struct(NamedTuple):
    """An operand's shape and type within one instance."""

    shape: Shape
    dtype: np.dtype


def struct_of(x: Any) -> Struct:
    return Struct(x.shape, x.dtype)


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


def are_positive(*sizes: Any) -> bool:
    """Whether no size is 0 or symbolic."""
    return all(isinstance(size, int) and size > 0 for size in sizes)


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
    # The slots of the operands that it is linear in, and whose values no derivative reads.
    linear_in: ClassVar[tuple[int, ...]] = ()
    # The workspace is the last result, unless the call has gained others since it was released.
    workspace_slot: ClassVar[int | None] = None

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

    def in_place(self, *filled: bool) -> dict[int, int]:
        """For each operand that the call overwrites, by slot, the result that it becomes."""
        return {}

    def obstacle(self, *operands: Any) -> str | None:
        """Why these operands take the plain path under every `implementation`, if they do."""
        return None

    def preference(self, instances: int, *operands: Any) -> str | None:
        """Why `"auto"` leaves these operands to XLA on CUDA, if it does."""
        return None

    def fused(self, *filled: bool) -> Sequence[str]:
        """For `explain`: the neighbours that it takes in, given which slots are filled."""
        return ()

    def host_target(self) -> str | None:
        """The custom call that `"auto"` makes on CPU, if any."""
        return None

    def shard(self, cuts: Mapping[Hashable, Cut], operands: Arrays) -> tuple["Kernel", Arrays]:
        """The call for one piece, given its pieces of the operands."""
        return self, operands

    def halo(self, *operands: Any) -> int | None:
        """The positions that a piece needs of the one before it, if LENGTH may be cut."""
        return None

    def with_halos(self, run: "Run", count: int, operands: Arrays) -> Arrays:
        """The results, instance axes included, from a `run` that cuts LENGTH into `count`."""
        raise NotImplementedError

    def evaluate(self, run: "Run", operands: Arrays) -> Arrays:
        """The results. A kernel that is made of others has no custom call, and runs those."""
        return run(self, *operands)

    def unfused(self, run: "Run", *operands: Any) -> Arrays:
        """What `evaluate` gives, from plain JAX and bilinear kernels. A tangent is made of this."""
        return self.evaluate(run, operands)

    def is_bilinear(self, *filled: bool) -> bool:
        """Whether it multiplies its signals with operand 1, adds operand 2, and does no more."""
        return False

    def forward(self, run: "Run", operands: Arrays) -> tuple[Arrays, Any]:
        """The results under differentiation, and what `backward` needs."""
        return self.evaluate(run, operands), operands

    def backward(
        self, run: "Run", saved: Any, cotangents: Arrays, wanted: Sequence[Struct | None]
    ) -> Arrays:
        """A gradient for each wanted operand. A cotangent that is all zeros arrives as None."""
        raise NotImplementedError


Run: TypeAlias = Callable[..., Arrays]  # run(kernel, *operands)
