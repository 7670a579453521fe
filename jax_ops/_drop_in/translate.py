"""A `lax.conv_general_dilated` equation, spelled with this package's convolutions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._conv.arguments import MAX_STEP
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._conv.layer import Layer
from jax_ops._conv.mesh import along_length, convolve
from jax_ops._conv.neighbours import Neighbours, Span
from jax_ops._conv.precision import precision_of
from jax_ops._core.arguments import FLOATS
from jax_ops._core.kernel import Implementation, accumulator

_WINDOW = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")


def aval_of(atom: Any) -> Any:
    """JAX declares a type that has no shape."""
    return atom.aval


def is_convolution(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.conv_general_dilated_p


def _long_axis(eqn: JaxprEqn) -> int | None:
    """Which spatial axis a convolution runs along, if any other is only more of the batch."""
    params, weight = eqn.params, aval_of(eqn.invars[1]).shape
    widths = [weight[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
    steps = zip(params["window_strides"], params["lhs_dilation"], params["padding"], strict=True)
    idle = [
        width == 1 and step == (1, 1, (0, 0)) for width, step in zip(widths, steps, strict=True)
    ]
    if len(widths) == 1:
        return 0
    return idle.index(False) if sorted(idle) == [False, True] and widths != [1, 1] else None


def obstacle(eqn: JaxprEqn) -> str | None:
    """Why no function of this package computes `eqn`, if none does."""
    params, axis = eqn.params, _long_axis(eqn)
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    x, weight, y = avals
    if axis is None:
        return f"it is {x.ndim - 2}-D"
    if x.dtype not in FLOATS:
        return f"no kernel convolves {x.dtype}"
    if y.dtype not in (x.dtype, accumulator(x.dtype)):
        return f"it takes {x.dtype} and gives {y.dtype}"
    if params["batch_group_count"] != 1:
        return "it has a batch_group_count, as weight gradients do"
    stride, spread = params["window_strides"][axis], params["lhs_dilation"][axis]
    if stride != 1 and spread != 1:
        return "it has both a stride and an input dilation"
    steps = (stride, spread, params["rhs_dilation"][axis])
    if any(map(jax.export.is_symbolic_dim, (*steps, *params["padding"][axis], *weight.shape))):
        return "its window or padding is symbolic"
    if max(steps) > MAX_STEP:
        return "its stride or dilation is over 2**30"
    if any(0 in aval.shape for aval in avals):
        return "it has an empty operand or result"
    lhs, _, out = params["dimension_numbers"]
    if x.ndim > 3 and any(a.sharding.spec[i] for a, own in ((x, lhs), (y, out)) for i in own[2:]):
        return "it is 2-D, and sharded along a spatial axis"
    if x.sharding.spec[lhs[2]] is not None and not _exchanges_halos(eqn):
        return "its input is sharded along the length, which the kernels would gather"
    if any(aval.sharding.spec.unreduced or aval.sharding.spec.reduced for aval in avals):
        return "it has unreduced or reduced mesh axes"
    return None


def _exchanges_halos(eqn: JaxprEqn) -> bool:
    convolution, (x, weight) = Convolution.of(eqn), map(aval_of, eqn.invars)
    width = weight.shape[convolution.axes.rhs_spec[2]]
    layer, lhs = convolution.layer(width, "auto"), convolution.axes.lhs_spec
    order = layer.geometry.ordered(*lhs)
    spec = PartitionSpec(*(x.sharding.spec[axis] for axis in order))
    shape, sharding = [x.shape[axis] for axis in order], x.sharding.update(spec=spec)
    ours = jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)
    return bool(along_length(layer, ours, width).length)


def is_basic(eqn: JaxprEqn) -> bool:
    """Whether a convolution is 1-D, and gives its operands' type."""
    x, y = aval_of(eqn.invars[0]), aval_of(eqn.outvars[0])
    return x.ndim == 3 and x.dtype == y.dtype


def through_basic(eqn: JaxprEqn, x: jax.Array, weight: jax.Array) -> jax.Array:
    """A convolution that has no `obstacle`, spelled with one that `is_basic`."""
    params, y, axis = eqn.params, aval_of(eqn.outvars[0]), _long_axis(eqn) or 0
    # Tensor cores round neither of the half-precision types when they take it as float32.
    x, weight = x.astype(y.dtype), weight.astype(y.dtype)
    if x.ndim == 3:
        return lax.conv_general_dilated_p.bind(x, weight, **params)
    lhs, rhs, out = params["dimension_numbers"]
    roles = (0, 3 - axis, *((2 + axis, 1) if lhs[1] > lhs[2 + axis] else (1, 2 + axis)))
    layout, spec = "NWC" if roles[3] == 1 else "NCW", [y.sharding.spec[out[role]] for role in roles]
    sharded = lambda *spec: y.sharding.update(spec=PartitionSpec(*spec)) if any(spec) else None
    x = lax.transpose(x, [lhs[role] for role in roles])
    window: dict[str, Any] = {name: [params[name][axis]] for name in _WINDOW}
    rows = lax.conv_general_dilated(
        lax.collapse(x, 0, 2),
        lax.transpose(weight, [rhs[role] for role in (0, 1, 2 + axis, 3 - axis)]).squeeze(3),
        **window,
        dimension_numbers=(layout, "OIW", layout),
        feature_group_count=params["feature_group_count"],
        precision=params["precision"] or lax.Precision.DEFAULT,
        out_sharding=sharded(spec[0], *spec[2:]),
    )
    parted = lax.reshape(rows, (*x.shape[:2], *rows.shape[1:]), out_sharding=sharded(*spec))
    return lax.transpose(parted, [roles.index(out.index(axis)) for axis in range(4)])


class Convolution(NamedTuple):
    """The static part of an equation that `is_basic` and has no `obstacle`."""

    axes: lax.ConvDimensionNumbers
    stride: int
    padding: tuple[int, int]
    spread: int  # lhs_dilation
    dilation: int
    groups: int
    precision: Any
    # What `accelerate` has folded in. `padding` counts the `added` positions too.
    padding_mode: str = "zeros"
    added: tuple[int, int] = (0, 0)
    scale: float = 1
    activation: Activation = Activation()

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Convolution":
        params = eqn.params
        low, high = params["padding"][0]
        return cls(
            params["dimension_numbers"],
            int(params["window_strides"][0]),
            (int(low), int(high)),
            int(params["lhs_dilation"][0]),
            int(params["rhs_dilation"][0]),
            int(params["feature_group_count"]),
            # The default precision in force when the equation was traced is already in it.
            params["precision"] or lax.Precision.DEFAULT,
        )

    @property
    def operator(self) -> str:
        return "conv1d" if self.spread == 1 else "conv_transpose1d"

    def layer(self, width: int, implementation: Implementation) -> Layer:
        geometry = Geometry(self.stride, self.dilation, *self.padding, self.axes.lhs_spec[1] == 2)
        if self.spread > 1:
            reach = (width - 1) * self.dilation
            geometry = geometry._replace(
                stride=self.spread, low=reach - geometry.low, high=reach - geometry.high
            )
        return Layer(
            geometry,
            self.groups,
            self.activation,
            precision_of(self.operator, self.precision),
            implementation,
            self.spread > 1,
            self.padding_mode,
            self.added,
        )

    def apply(
        self,
        x: jax.Array,
        weight: jax.Array,
        bias: Any,
        neighbours: Neighbours,
        implementation: Implementation,
    ) -> tuple[list[jax.Array], Any]:
        """The parts of y, and x if it is handed on. All have their axes in the equation's order."""
        lhs, rhs, out = self.axes
        layer = self.layer(weight.shape[rhs[2]], implementation)
        order = layer.geometry.ordered(0, 1, 2)
        ours = lambda array, spec: (
            array
            if array is None or isinstance(array, Span)
            else lax.transpose(array, [spec[role] for role in order])
        )
        theirs = lambda array, spec: lax.transpose(
            array, [order[spec.index(axis)] for axis in range(3)]
        )
        neighbours = neighbours.replace(
            input_gate=ours(neighbours.input_gate, lhs),
            gate=ours(neighbours.gate, out),
            residual=ours(neighbours.residual, out),
        )
        weight = lax.transpose(weight, rhs)
        if self.scale != 1:
            weight, bias = jax.tree.map(lambda array: self.scale * array, (weight, bias))
        weight = _for_transpose(weight, self.groups) if self.spread > 1 else weight
        ys, handed = convolve(layer, ours(x, lhs), weight, bias, neighbours)
        ys = [theirs(y, out) for y in jax.tree.leaves(ys)]
        return ys, None if handed is None else theirs(handed, lhs)


def placed(x: jax.Array, spec: PartitionSpec, on: NamedSharding) -> jax.Array:
    return x if jax.typeof(x).sharding.spec == spec else jax.reshard(x, on.update(spec=spec))


def _for_transpose(weight: jax.Array, groups: int) -> jax.Array:
    """`[O, C / groups, K]` as `[C, O / groups, K]`, with the taps reversed."""
    outputs, inputs, width = weight.shape
    if groups == 1:
        weight = jnp.swapaxes(weight, 0, 1)
    elif (outputs, inputs) != (groups, 1):
        # Explicit mesh axes do not survive the regrouping.
        weight = placed(weight, PartitionSpec(None, None, None), jax.typeof(weight).sharding)
        grouped = weight.reshape(groups, outputs // groups, inputs, width)
        weight = jnp.swapaxes(grouped, 1, 2).reshape(groups * inputs, outputs // groups, width)
    return lax.rev(weight, [2])
