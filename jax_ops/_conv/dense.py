"""The dense and grouped kernels: the convolution, its transpose and its gradients."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jax_ops._conv import plain
from jax_ops._conv.choice import Layer, Pass, reason_for_xla, shares_backward, usual
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._conv.neighbours import beside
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
    struct_of,
)
from jax_ops._core.lowering import bounded
from jax_ops._core.reduce import sum_to
from jax_ops._core.zeros import zeros_like

_WEIGHT, _BIAS = (None, None, None), (None,)
_DERIVATIVE = "the derivative of activation"


@dataclasses.dataclass(frozen=True)
class _Dense(Kernel):
    """All of them describe the convolution from x to y, whichever array they make."""

    operator = "conv1d"
    has_plans = True

    geometry: Geometry
    groups: int
    precision: Precision
    # Of y. A backward call takes dy back through it.
    activation: Activation = dataclasses.field(default=Activation(), kw_only=True)
    # Whether this is a transposed convolution, or one of its gradients.
    upsamples: bool = dataclasses.field(default=False, kw_only=True)
    # Whether this is a gradient of a convolution with an activation.
    activated: bool = dataclasses.field(default=False, kw_only=True)
    # Of the first operand. A call that may go on with (residual?, inputs?) and has `inputs` instead
    # takes its sums back through this activation of those.
    input_activation: Activation = dataclasses.field(default=Activation(), kw_only=True)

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
        return self.geometry.attributes(self.activation) | self.input_activation.as_input() | own

    def can_share(self, slot: int) -> bool:
        return slot < 3

    def fused(self, *filled: bool) -> Sequence[str]:
        added = "the skip path" if isinstance(self, Backward) or any(filled[4:]) else "residual"
        return ["input_activation"] * bool(self.input_activation.name) + [added] * any(filled[3:4])

    def which(self, instances: int, *operands: Any) -> tuple[Layer, Pass]:
        raise NotImplementedError

    def preference(self, instances: int, *operands: Any) -> str | None:
        is_fused = self.input_activation.name or len(operands) > 3
        return None if is_fused else reason_for_xla(*self.which(instances, *operands))

    def prologue(self, x: jax.Array, residual: Any = None, inputs: Any = None) -> jax.Array:
        return self.input_activation.rounded(x) if inputs is None else x

    def with_sources(self, sums: jax.Array, residual: Any = None, inputs: Any = None) -> jax.Array:
        sums = sums if inputs is None else self.input_activation.pull_back(inputs, sums)
        return sums if residual is None else sums + residual.astype(sums.dtype)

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


def _pulled_back(activation: Activation, x: jax.Array, dy: jax.Array) -> jax.Array:
    return activation.pull_back(x, dy).astype(dy.dtype)


def bias_gradient(run: Run, dy: jax.Array, geometry: Geometry, bias: Struct) -> jax.Array:
    wide = dy if bias.dtype == dy.dtype else dy.astype(accumulator(dy.dtype))
    return sum_to(run, wide, geometry.ordered(1, bias.shape[0], 1)).reshape(bias.shape)


@dataclasses.dataclass(frozen=True)
class Dense(_Dense):
    target = "jax_ops_dense_v1"

    saves: bool = False  # also gives the activation's input

    def signature(self, x: Struct, weight: Struct, bias: Any, *sources: Any) -> Signature:
        y = Result(
            self.geometry.out_shape(x.shape, weight.shape[0], weight.shape[2]), x.dtype, self.signal
        )
        return Signature(
            [self.signal, _WEIGHT, _BIAS, *[self.signal] * len(sources)],
            [y, y if self.saves else None],
        )

    def layer(self, instances: int, x: Struct, weight: Struct) -> Layer:
        return (
            super().layer(instances, x, weight)._replace(activated=self.activation.name is not None)
        )

    def workspace(self, instances: int, x: Struct, weight: Struct, *others: Any) -> int:
        return self.packed_bytes(instances, x, weight, False)

    def which(self, instances: int, x: Struct, weight: Struct, bias: Any) -> tuple[Layer, Pass]:
        return self.layer(instances, x, weight), Pass.FPROP

    def plain(self, x: jax.Array, weight: jax.Array, bias: Any, *sources: Any) -> Arrays:
        def affine(x: jax.Array, weight: jax.Array, bias: Any) -> jax.Array:
            return plain.add_dense_bias(self.linear(x, weight), bias, self.geometry)

        before = plain.in_working_type(affine, self.prologue(x, *sources), weight, bias)
        return [
            self.with_sources(self.activation.apply(before, x.dtype), *sources),
            before if self.saves else None,
        ]

    def is_bilinear(self, *filled: bool) -> bool:
        return len(filled) == 3 and not (self.activation.name or self.input_activation.name)

    def unfused(self, run: Run, *operands: Any) -> Arrays:
        y, _ = run(dataclasses.replace(self, activation=Activation()), *operands)
        return [self.activation.rounded(y), None]

    def forward(self, run: Run, operands: Arrays) -> tuple[Arrays, Any]:
        x, weight, _ = operands
        y, before = run(
            dataclasses.replace(self, saves=self.activation.name is not None), *operands
        )
        return [y, None], (x, weight, before)

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        (x, weight, before), dy = saved, cotangents[0]
        return self.gradients(run, x, weight, self.through_activation(before, dy), wanted)

    def through_activation(self, before: Any, dy: jax.Array) -> jax.Array:
        if before is None:
            return dy
        return beside(_DERIVATIVE, _pulled_back, self.activation, before, dy)

    def gradients(
        self, run: Run, x: jax.Array, weight: jax.Array, dy: jax.Array, wanted: Arrays
    ) -> Arrays:
        """Given the cotangent of the sums."""
        activated = self.activation.name is not None
        if wanted[0] and wanted[1] and shares_backward(self.layer(1, wanted[0], struct_of(weight))):
            return run(Backward(*self.shared, wanted[2], activated=activated), x, weight, dy)
        dx = dweight = dbias = None
        if wanted[0]:
            length = wanted[0].shape[self.geometry.length_axis]
            (dx,) = run(InputGradient(*self.shared, length, activated=activated), dy, weight, None)
        if wanted[1]:
            for_weight = WeightGradient(*self.shared, wanted[1], wanted[2], activated=activated)
            dweight, dbias = run(for_weight, x, dy)
        if wanted[2] and dbias is None:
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

    def signature(self, dy: Struct, weight: Struct, bias: Any, *sources: Any) -> Signature:
        return Signature(
            [self.signal, _WEIGHT, _BIAS, *[self.signal] * len(sources)],
            [Result(*self.input_of(dy, weight), self.signal)],
        )

    def workspace(self, instances: int, dy: Struct, weight: Struct, *others: Any) -> int:
        return self.packed_bytes(instances, dy, weight, True)

    def which(self, instances: int, dy: Struct, weight: Struct, bias: Any) -> tuple[Layer, Pass]:
        return self.layer(instances, self.input_of(dy, weight), weight), Pass.DGRAD

    def plain(self, dy: jax.Array, weight: jax.Array, bias: Any, *sources: Any) -> Arrays:
        def transpose(dy: jax.Array, weight: jax.Array, bias: Any) -> jax.Array:
            x = zeros_like(dy, self.input_of(dy, weight).shape)
            (dx,) = jax.vjp(lambda x: self.linear(x, weight), x)[1](dy)
            return plain.add_bias(dx, bias, self.geometry)

        dx = plain.in_working_type(transpose, self.prologue(dy, *sources), weight, bias)
        return [self.with_sources(dx, *sources)]


@dataclasses.dataclass(frozen=True)
class DenseTranspose(InputGradient):
    """The input gradient as an operator of its own."""

    operator = "conv_transpose1d"

    upsamples: bool = dataclasses.field(default=True, kw_only=True)

    def is_bilinear(self, *filled: bool) -> bool:
        return len(filled) == 3 and not self.input_activation.name

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        return self.gradients(run, saved[0], saved[1], cotangents[0], wanted)

    def gradients(
        self, run: Run, x: jax.Array, weight: jax.Array, dy: jax.Array, wanted: Arrays
    ) -> Arrays:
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

    def which(self, instances: int, x: Struct, dy: Struct) -> tuple[Layer, Pass]:
        return self.layer(instances, x, self.weight), Pass.WGRAD

    def plain(self, x: jax.Array, dy: jax.Array) -> Arrays:
        def correlate(x: jax.Array, dy: jax.Array) -> jax.Array:
            weight = zeros_like(dy, self.weight.shape)
            return jax.vjp(functools.partial(self.linear, x), weight)[1](dy)[0]

        x, wide = self.prologue(x), dy.astype(accumulator(dy.dtype))
        if plain.is_mixed(x, self.weight):
            x, dy = x.astype(wide.dtype), wide
        return [
            plain.in_working_type(correlate, x, dy),
            wide.sum((0, self.geometry.length_axis)) if self.bias else None,
        ]


@dataclasses.dataclass(frozen=True)
class Backward(_Dense):
    """Takes (x, weight, dy), and gives what `InputGradient` and `WeightGradient` do.

    It may go on with (residual?, before?). With `before`, dy first goes through `activation`.
    """

    target = "jax_ops_dense_backward_v1"

    bias: Struct | None

    def halves(self, x: Any, weight: Any) -> tuple[InputGradient, WeightGradient]:
        return (
            InputGradient(*self.shared, x.shape[self.geometry.length_axis]),
            WeightGradient(*self.shared, struct_of(weight), self.bias),
        )

    def can_share(self, slot: int) -> bool:
        activation = {0: self.input_activation, 2: self.activation}.get(slot, Activation())
        return super().can_share(slot) and not activation.name

    def fused(self, *filled: bool) -> Sequence[str]:
        return [*super().fused(*filled), *[_DERIVATIVE] * bool(self.activation.name)]

    def signature(self, x: Struct, weight: Struct, dy: Struct, *sources: Any) -> Signature:
        sums = self.halves(x, weight)[1].signature(x, dy).results
        return Signature(
            [self.signal, _WEIGHT, *[self.signal] * (1 + len(sources))],
            [Result(*x, self.signal), *sums],
        )

    def workspace(
        self, instances: int, x: Struct, weight: Struct, dy: Struct, *sources: Any
    ) -> int:
        first, second = self.halves(x, weight)
        return max(first.workspace(instances, dy, weight, None), second.workspace(instances, x, dy))

    def which(self, instances: int, x: Struct, weight: Struct, dy: Struct) -> tuple[Layer, Pass]:
        return self.layer(instances, x, weight), Pass.BACKWARD

    def plain(
        self,
        x: jax.Array,
        weight: jax.Array,
        dy: jax.Array,
        residual: Any = None,
        before: Any = None,
    ) -> Arrays:
        first, second = self.halves(x, weight)
        dy = dy if before is None else _pulled_back(self.activation, before, dy)
        dx = self.with_sources(first.plain(dy, weight, None)[0], residual, x)
        return [dx, *second.plain(self.prologue(x), dy)]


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
