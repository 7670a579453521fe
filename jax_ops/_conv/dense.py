"""The dense and grouped kernels: the convolution, its transpose and its gradients."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._conv import plain
from jax_ops._conv.choice import Layer, Pass, reason_for_xla, shares_backward, usual
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._conv.precision import Precision
from jax_ops._core import plans
from jax_ops._core.call import Call
from jax_ops._core.extension import native
from jax_ops._core.kernel import (
    Arrays,
    Axes,
    Kernel,
    Result,
    Run,
    Signature,
    Struct,
    accumulator,
)
from jax_ops._core.lowering import bounded
from jax_ops._core.reduce import sum_to

_WEIGHT, _BIAS = (None, None, None), (None,)


@dataclasses.dataclass(frozen=True)
class _Dense(Kernel):
    """All of them describe the convolution from x to y, whichever array they make."""

    operator = "conv1d"
    has_plans = True

    geometry: Geometry
    groups: int
    precision: Precision
    # Whether this is a transposed convolution, or one of its gradients.
    upsamples: bool = dataclasses.field(default=False, kw_only=True)
    # Whether this is a gradient of a convolution with an activation.
    activated: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def signal(self) -> Axes:
        return self.geometry.ordered(0, None, None)

    @property
    def shared(self) -> tuple[Geometry, int, Precision]:
        return self.geometry, self.groups, self.precision

    @property
    def is_one_dimensional(self) -> bool:
        """Where "auto" may pick XLA, the usual call is as fast, and cannot lose to itself."""
        return self.groups == 1 and not self.upsamples

    def attributes(self, *operands: Struct | None) -> dict[str, Any]:
        own = {"sets": self.groups, "exact": self.precision.is_exact}
        return self.geometry.attributes(Activation()) | own

    def layer(self, instances: int, x: Struct, weight: Struct) -> Layer:
        x = usual(instances, x, self.geometry)
        call_of = functools.partial(call_for, self.shared, x, weight)
        exact = self.precision.is_exact
        return Layer(x, weight, self.geometry, self.groups, exact, self.activated, call_of)

    def packed_bytes(self, instances: int, signal: Struct, weight: Struct, transposed: bool) -> int:
        sides = weight.shape[0] // self.groups, weight.shape[1]
        outs, channels = sides[::-1] if transposed else sides
        return native.fprop_workspace(
            bounded(instances * self.groups), outs, channels, weight.shape[2], signal.dtype.itemsize
        )

    def linear(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        precision, flat = self.precision.for_lax, self.is_one_dimensional
        return plain.dense(x, weight, self.geometry, self.groups, precision, flat)


def bias_gradient(run: Run, dy: jax.Array, geometry: Geometry, bias: Struct) -> jax.Array:
    wide = dy if bias.dtype == dy.dtype else dy.astype(accumulator(dy.dtype))
    return sum_to(run, wide, geometry.ordered(1, bias.shape[0], 1)).reshape(bias.shape)


@dataclasses.dataclass(frozen=True)
class Dense(_Dense):
    target = "jax_ops_dense_v1"

    activation: Activation = Activation()  # noqa: RUF009
    saves: bool = False  # also gives the activation's input

    def signature(self, x: Struct, weight: Struct, bias: Any) -> Signature:
        y = Result(
            self.geometry.out_shape(x.shape, weight.shape[0], weight.shape[2]), x.dtype, self.signal
        )
        return Signature([self.signal, _WEIGHT, _BIAS], [y, y if self.saves else None])

    def attributes(self, *operands: Struct | None) -> dict[str, Any]:
        return {**super().attributes(), **self.geometry.attributes(self.activation)}

    def layer(self, instances: int, x: Struct, weight: Struct) -> Layer:
        return (
            super().layer(instances, x, weight)._replace(activated=self.activation.name is not None)
        )

    def workspace(self, instances: int, x: Struct, weight: Struct, bias: Any) -> int:
        return self.packed_bytes(instances, x, weight, False)

    def preference(self, instances: int, x: Struct, weight: Struct, bias: Any) -> str | None:
        return reason_for_xla(self.layer(instances, x, weight), Pass.FPROP)

    def plain(self, x: jax.Array, weight: jax.Array, bias: Any) -> Arrays:
        def affine(x: jax.Array, weight: jax.Array, bias: Any) -> jax.Array:
            return plain.add_bias(self.linear(x, weight), bias, self.geometry)

        before = plain.in_working_type(affine, x, weight, bias)
        return [self.activation.apply(before), before if self.saves else None]

    def forward(self, run: Run, operands: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Any]:
        x, weight, _ = operands
        y, before = run(
            dataclasses.replace(self, saves=self.activation.name is not None), *operands
        )
        return [y, None], (x, weight, before)

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        (x, weight, before), dy = saved, cotangents[0]
        if before is not None:
            wide = accumulator(dy.dtype)
            dy = jax.vjp(self.activation.apply, before.astype(wide))[1](dy.astype(wide))[0].astype(
                dy.dtype
            )
        activated = before is not None
        if (
            wanted[0]
            and wanted[1]
            and shares_backward(self.layer(1, wanted[0], Struct(weight.shape, weight.dtype)))
        ):
            return run(Backward(*self.shared, wanted[2], activated=activated), x, weight, dy)
        dx = dweight = dbias = None
        if wanted[0]:
            length = wanted[0].shape[self.geometry.length_axis]
            (dx,) = run(InputGradient(*self.shared, length, activated=activated), dy, weight, None)
        if wanted[1]:
            for_weight = WeightGradient(*self.shared, wanted[1], wanted[2], activated=activated)
            dweight, dbias = run(for_weight, x, dy)
        elif wanted[2]:
            dbias = bias_gradient(run, dy, self.geometry, wanted[2])
        return [dx, dweight, dbias]


@dataclasses.dataclass(frozen=True)
class InputGradient(_Dense):
    """Takes (dy, weight, bias?)."""

    target = "jax_ops_dense_input_gradient_v1"

    length: int

    def input_of(self, dy: Any, weight: Any) -> Struct:
        return Struct(
            self.geometry.ordered(dy.shape[0], self.groups * weight.shape[1], self.length), dy.dtype
        )

    def signature(self, dy: Struct, weight: Struct, bias: Any) -> Signature:
        return Signature(
            [self.signal, _WEIGHT, _BIAS], [Result(*self.input_of(dy, weight), self.signal)]
        )

    def workspace(self, instances: int, dy: Struct, weight: Struct, bias: Any) -> int:
        return self.packed_bytes(instances, dy, weight, True)

    def preference(self, instances: int, dy: Struct, weight: Struct, bias: Any) -> str | None:
        layer = self.layer(instances, self.input_of(dy, weight), weight)
        return reason_for_xla(layer, Pass.DGRAD)

    def plain(self, dy: jax.Array, weight: jax.Array, bias: Any) -> Arrays:
        def transpose(dy: jax.Array, weight: jax.Array, bias: Any) -> jax.Array:
            x = jnp.zeros_like(dy, shape=self.input_of(dy, weight).shape)
            (dx,) = jax.vjp(lambda x: self.linear(x, weight), x)[1](dy)
            return plain.add_bias(dx, bias, self.geometry)

        return [plain.in_working_type(transpose, dy, weight, bias)]


@dataclasses.dataclass(frozen=True)
class DenseTranspose(InputGradient):
    """The input gradient as an operator of its own."""

    operator = "conv_transpose1d"

    upsamples: bool = dataclasses.field(default=True, kw_only=True)

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        (x, weight, _), (dy,) = saved, cotangents
        for_weight = WeightGradient(*self.shared, wanted[1], None, upsamples=True)
        return [
            wanted[0] and run(Dense(*self.shared, upsamples=True), dy, weight, None)[0],
            wanted[1] and run(for_weight, dy, x)[0],
            wanted[2] and bias_gradient(run, dy, self.geometry, wanted[2]),
        ]


@dataclasses.dataclass(frozen=True)
class WeightGradient(_Dense):
    """Takes (x, dy), and gives the bias's gradient too if there is a `bias`."""

    target = "jax_ops_dense_weight_gradient_v1"

    weight: Struct
    bias: Struct | None

    @property
    def is_one_dimensional(self) -> bool:
        return super().is_one_dimensional and self.geometry.dilation == 1

    def signature(self, x: Struct, dy: Struct) -> Signature:
        dbias = Result(*self.bias, _BIAS, summed=True) if self.bias else None
        return Signature([self.signal] * 2, [Result(*self.weight, _WEIGHT, summed=True), dbias])

    def workspace(self, instances: int, x: Struct, dy: Struct) -> int:
        windows = min(bounded(dy.shape[0]) * bounded(dy.shape[self.geometry.length_axis]), 1 << 62)
        sums = math.prod(self.weight.shape) + (self.weight.shape[0] if self.bias else 0)
        return native.wgrad_workspace(windows, bounded(instances * sums), x.dtype.itemsize == 8)

    def preference(self, instances: int, x: Struct, dy: Struct) -> str | None:
        return reason_for_xla(self.layer(instances, x, self.weight), Pass.WGRAD)

    def plain(self, x: jax.Array, dy: jax.Array) -> Arrays:
        def correlate(x: jax.Array, dy: jax.Array) -> jax.Array:
            weight = jnp.zeros_like(dy, shape=self.weight.shape)
            return jax.vjp(functools.partial(self.linear, x), weight)[1](dy)[0]

        wide = dy.astype(accumulator(dy.dtype))
        if plain.is_mixed(x, self.weight):
            x, dy = x.astype(wide.dtype), wide
        return [
            plain.in_working_type(correlate, x, dy),
            wide.sum((0, self.geometry.length_axis)) if self.bias else None,
        ]


@dataclasses.dataclass(frozen=True)
class Backward(_Dense):
    """Takes (x, weight, dy), and gives the results of `InputGradient` and `WeightGradient`."""

    target = "jax_ops_dense_backward_v1"

    bias: Struct | None

    def halves(self, x: Any, weight: Any) -> tuple[InputGradient, WeightGradient]:
        return (
            InputGradient(*self.shared, x.shape[self.geometry.length_axis]),
            WeightGradient(*self.shared, Struct(weight.shape, weight.dtype), self.bias),
        )

    def signature(self, x: Struct, weight: Struct, dy: Struct) -> Signature:
        sums = self.halves(x, weight)[1].signature(x, dy).results
        return Signature([self.signal, _WEIGHT, self.signal], [Result(*x, self.signal), *sums])

    def workspace(self, instances: int, x: Struct, weight: Struct, dy: Struct) -> int:
        first, second = self.halves(x, weight)
        return max(first.workspace(instances, dy, weight, None), second.workspace(instances, x, dy))

    def preference(self, instances: int, x: Struct, weight: Struct, dy: Struct) -> str | None:
        return reason_for_xla(self.layer(instances, x, weight), Pass.BACKWARD)

    def plain(self, x: jax.Array, weight: jax.Array, dy: jax.Array) -> Arrays:
        first, second = self.halves(x, weight)
        return [*first.plain(dy, weight, None), *second.plain(x, dy)]


def call_for(
    shared: tuple[Geometry, int, Precision], x: Struct, weight: Struct, which: Pass
) -> tuple[Call, list[Struct]]:
    """One pass of a layer with neither a bias nor an activation."""
    geometry = shared[0]
    y = Struct(geometry.out_shape(x.shape, weight.shape[0], weight.shape[2]), x.dtype)
    match which:
        case Pass.FPROP:
            return plans.call_of(Dense(*shared), x, weight, None)
        case Pass.DGRAD:
            length = x.shape[geometry.length_axis]
            return plans.call_of(InputGradient(*shared, length), y, weight, None)
        case Pass.WGRAD:
            return plans.call_of(WeightGradient(*shared, weight, None), x, y)
    return plans.call_of(Backward(*shared, None), x, weight, y)
