"""A convolution of a jaxpr, with all that has been folded into it so far."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_ops._conv.neighbours import Neighbours
from jax_ops._core.kernel import are_positive
from jax_ops._drop_in.graph import Graph, is_same_axis, shape_of
from jax_ops._drop_in.templates import Activated, activations
from jax_ops._drop_in.translate import Convolution


class Claims:
    """What the matches of one graph share. Each equation goes to the first that folds it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.taken = graph, set[JaxprEqn]()
        found = activations(graph)
        self.by_result = {own.y: own for own in found}
        self.by_input: dict[Any, Activated] = {
            own.x: own for own in found if graph.is_private([own.x], own.eqns)
        }
        self.inputs = {own.x for own in found}

    def are_free(self, eqns: Sequence[JaxprEqn]) -> bool:
        return self.taken.isdisjoint(eqns)


@dataclasses.dataclass
class Side:
    """The signal on one side. Its `view` has the convolution's axes, which a reshape may hide."""

    atom: Any
    view: list[int]
    channel_axis: int
    length_axis: int

    def has_axis(self, axis: int, atom: Any, candidate: int) -> bool:
        return is_same_axis(self.view, axis, shape_of(atom), candidate)

    def channel_axis_in(self, atom: Any) -> int | None:
        axes = range(len(shape_of(atom)))
        return next((axis for axis in axes if self.has_axis(self.channel_axis, atom, axis)), None)


def sliced(eqn: JaxprEqn, var: Any) -> tuple[int, range] | None:
    """The one axis along which `var` is a part of `eqn`'s operand, and which part."""
    whole, part = shape_of(eqn.invars[0]), shape_of(var)
    if not are_positive(*whole, *part):
        return None
    if eqn.primitive.name == "split":
        axis = eqn.params["axis"]
        start = int(sum(eqn.params["sizes"][: eqn.outvars.index(var)]))
        return axis, range(start, start + part[axis])
    axes = [axis for axis, size in enumerate(whole) if size != part[axis]]
    if len(axes) != 1 or any(step != 1 for step in eqn.params["strides"] or ()):
        return None
    return axes[0], range(
        eqn.params["start_indices"][axes[0]], eqn.params["limit_indices"][axes[0]]
    )


class Match:
    """The arrays of `neighbours` are atoms of the graph."""

    def __init__(self, claims: Claims, eqn: JaxprEqn) -> None:
        self.claims, self.graph, self.eqn = claims, claims.graph, eqn
        self.convolution, self.neighbours = Convolution.of(eqn), Neighbours()
        axes, (x, weight), (y,) = self.convolution.axes, eqn.invars, eqn.outvars
        self.x = Side(x, list(shape_of(x)), *axes.lhs_spec[1:])
        self.y = Side(y, list(shape_of(y)), *axes.out_spec[1:])
        self.is_depthwise = (
            shape_of(weight)[axes.rhs_spec[1]] == 1 < self.convolution.groups
            and self.convolution.spread == 1
        )
        self.bias: Any = None
        self.anchor = eqn  # where the replacement goes: all its operands exist by then
        self.results = [y]
        self.handed: Any = None  # x, for the paths around the layer
        self.covered = [eqn]  # each goes, unless something else uses it
        self.folded: list[str] = []
        self.left: list[str] = []

    def fold(self, what: str, eqns: Sequence[JaxprEqn], **neighbours: Any) -> None:
        self.covered += eqns
        self.claims.taken.update(eqns)
        self.folded += [what] * (what not in self.folded)
        self.neighbours = self.neighbours.replace(**neighbours)

    def pad(self, low: int, high: int) -> None:
        own = self.convolution
        self.convolution = own._replace(padding=(own.padding[0] + low, own.padding[1] + high))
