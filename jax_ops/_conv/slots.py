"""Names for the slots of a fused depthwise call. Each holds None if it is left out."""

from typing import Any, NamedTuple

from jax_ops._conv.neighbours import Neighbours, Span
from jax_ops._core.call import present
from jax_ops._core.extension import native
from jax_ops._core.kernel import Arrays

MAX_SPLIT = native.max_split
_NEIGHBOURS = ("input_gate", "gate", "residual", "alpha", "beta")


def part_slots(parts: Arrays) -> list[Any]:
    """The slots for the parts of y, or of dy."""
    return [*parts, *[None] * (MAX_SPLIT - len(parts))]


class Operands(NamedTuple):
    """Those of an unfused call, and then the neighbours that are no slices of x."""

    x: Any = None
    weight: Any = None
    bias: Any = None
    state: Any = None
    taps: Any = None
    input_gate: Any = None
    gate: Any = None
    residual: Any = None
    alpha: Any = None
    beta: Any = None

    @classmethod
    def of_backward(cls, slots: Arrays) -> tuple["Operands", list[Any]]:
        """The inverse of `for_backward`."""
        return cls(*slots[:5], *slots[6:11]), present([slots[5], *slots[11:]])

    def for_backward(self, dys: Arrays) -> list[Any]:
        """dy's first part follows the taps, as in an unfused call, and the others come last."""
        first, *rest = part_slots(dys)
        return [*self[:5], first, *self[5:], *rest]

    def unfused(self, u: Any) -> list[Any]:
        return [u, self.weight, self.bias, self.state, self.taps]

    def taken_from(self, neighbours: Neighbours) -> "Operands":
        """With the arrays of `neighbours`."""
        return self._replace(**{name: getattr(neighbours, name) for name in _apart(neighbours)})

    def put_in(self, neighbours: Neighbours) -> Neighbours:
        """`neighbours` with these arrays."""
        return neighbours.replace(**{name: getattr(self, name) for name in _apart(neighbours)})


STATE = Operands._fields.index("state")  # in a backward call too


def _apart(neighbours: Neighbours) -> list[str]:
    return [name for name in _NEIGHBOURS if not isinstance(getattr(neighbours, name), Span)]


class Gradients(NamedTuple):
    """The results of the backward call. A residual's gradient is dy itself."""

    x: Any = None
    weight: Any = None
    bias: Any = None
    state: Any = None
    input_gate: Any = None
    gate: Any = None
    alpha: Any = None
    beta: Any = None

    @classmethod
    def of(cls, operands: Operands) -> "Gradients":
        return cls(*(getattr(operands, name) for name in cls._fields))

    def only(self, wanted: "Gradients") -> "Gradients":
        return Gradients(*(own if flag else None for own, flag in zip(self, wanted, strict=True)))
