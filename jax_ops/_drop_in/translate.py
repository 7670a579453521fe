"""A `lax.conv_general_dilated` equation, spelled with this package's convolutions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._conv.arguments import MAX_STEP
from jax_ops._conv.conv1d import conv1d
from jax_ops._conv.transpose import conv_transpose1d
from jax_ops._core.arguments import FLOATS
from jax_ops._core.kernel import Implementation


def is_convolution(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.conv_general_dilated_p


def obstacle(eqn: JaxprEqn) -> str | None:
    """Why no function of this package computes `eqn`, if none does."""
    params = eqn.params
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    x, weight, y = avals
    if x.ndim != 3:
        return f"it is {x.ndim - 2}-D"
    if x.dtype not in FLOATS:
        return f"no kernel convolves {x.dtype}"
    if y.dtype != x.dtype:
        return f"it takes {x.dtype} and gives {y.dtype}"
    if params["batch_group_count"] != 1:
        return "it has a batch_group_count, as weight gradients do"
    (stride,), (spread,) = params["window_strides"], params["lhs_dilation"]
    if stride != 1 and spread != 1:
        return "it has both a stride and an input dilation"
    steps = (stride, spread, *params["rhs_dilation"])
    if any(map(jax.export.is_symbolic_dim, (*steps, *params["padding"][0], *weight.shape))):
        return "its window or padding is symbolic"
    if max(steps) > MAX_STEP:
        return "its stride or dilation is over 2**30"
    if any(0 in aval.shape for aval in avals):
        return "it has an empty operand or result"
    if x.sharding.spec[params["dimension_numbers"].lhs_spec[2]] is not None:
        return "its input is sharded along the length, which the kernels would gather"
    if any(aval.sharding.spec.unreduced or aval.sharding.spec.reduced for aval in avals):
        return "it has unreduced or reduced mesh axes"
    return None


class Convolution(NamedTuple):
    """The static part of an equation that has no `obstacle`."""

    axes: lax.ConvDimensionNumbers
    stride: int
    padding: tuple[int, int]
    spread: int  # lhs_dilation
    dilation: int
    groups: int
    precision: Any
    sharding: NamedSharding  # of the result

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
            eqn.outvars[0].aval.sharding,  # type: ignore[attr-defined]
        )

    @property
    def operator(self) -> str:
        return "conv1d" if self.spread == 1 else "conv_transpose1d"

    def apply(
        self, x: jax.Array, weight: jax.Array, bias: Any, implementation: Implementation
    ) -> jax.Array:
        """`x`, `weight` and the result have their axes in the equation's order."""
        channels_last = self.axes.lhs_spec[1] == 2
        order = (0, 2, 1) if channels_last else (0, 1, 2)
        x = lax.transpose(x, [self.axes.lhs_spec[role] for role in order])
        weight = lax.transpose(weight, self.axes.rhs_spec)
        options: dict[str, Any] = {
            "dilation": self.dilation,
            "groups": self.groups,
            "data_format": "NLC" if channels_last else "NCL",
            "precision": self.precision,
            "implementation": implementation,
        }
        if self.spread == 1:
            y = conv1d(x, weight, bias, stride=self.stride, padding=self.padding, **options)
        else:
            reach = (weight.shape[2] - 1) * self.dilation
            trimmed = [reach - side for side in self.padding]
            weight = _for_transpose(weight, self.groups)
            y = conv_transpose1d(x, weight, bias, stride=self.spread, padding=trimmed, **options)
        y = lax.transpose(y, [order[self.axes.out_spec.index(axis)] for axis in range(3)])
        return _placed(y, self.sharding.spec, self.sharding)


def _placed(x: jax.Array, spec: PartitionSpec, on: NamedSharding) -> jax.Array:
    return x if jax.typeof(x).sharding.spec == spec else jax.reshard(x, on.update(spec=spec))


def _for_transpose(weight: jax.Array, groups: int) -> jax.Array:
    """`[O, C / groups, K]` as `[C, O / groups, K]`, with the taps reversed."""
    outputs, inputs, width = weight.shape
    if groups == 1:
        weight = jnp.swapaxes(weight, 0, 1)
    elif (outputs, inputs) != (groups, 1):
        # Explicit mesh axes do not survive the regrouping.
        weight = _placed(weight, PartitionSpec(None, None, None), jax.typeof(weight).sharding)
        grouped = weight.reshape(groups, outputs // groups, inputs, width)
        weight = jnp.swapaxes(grouped, 1, 2).reshape(groups * inputs, outputs // groups, width)
    return lax.rev(weight, [2])
