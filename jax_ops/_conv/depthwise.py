"""The depthwise kernels. Their operands are (x, weight [O, K], bias?, state?, taps?)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._conv import halo, plain
from jax_ops._conv.dense import bias_gradient
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._conv.neighbours import Neighbours
from jax_ops._conv.trim import pad_length
from jax_ops._core.call import fill, present
from jax_ops._core.dispatch import of_some
from jax_ops._core.extension import native
from jax_ops._core.kernel import (
    HALOS,
    LENGTH,
    Arrays,
    Axes,
    Kernel,
    Result,
    Run,
    Shape,
    Signature,
    Struct,
    accumulator,
)
from jax_ops._core.lowering import bounded
from jax_ops._core.zeros import zeros_like

# However short a row is, it is as much work as so many positions.
_ROW_POSITIONS = 8


@dataclasses.dataclass(frozen=True)
class _Depthwise(Kernel):
    operator = "conv1d"
    has_plans = True

    geometry: Geometry
    activation: Activation

    def labels(self) -> list[Axes]:
        signal, state = (self.geometry.ordered(0, "channel", length) for length in (LENGTH, HALOS))
        return [signal, ("channel", None), ("channel",), state, (0, LENGTH)]

    def halo(self, *operands: Any) -> int | None:
        if operands[0] is None:
            return None
        channels = operands[0].shape[self.geometry.channel_axis]
        return halo.positions(self, self.geometry, channels, *operands)

    def attributes(self, *operands: Struct | None) -> dict[str, Any]:
        return self.geometry.attributes(self.activation)

    def partial_bytes(self, sums: int, x: Struct, dy: Struct) -> int:
        length = max(bounded(signal.shape[self.geometry.length_axis]) for signal in (x, dy))
        positions = min(bounded(x.shape[0]) * max(length, _ROW_POSITIONS), 1 << 62)
        return native.depthwise_workspace(positions, sums, x.dtype.itemsize == 8)

    def convolve(self, *operands: Any) -> jax.Array:
        """The output, unrounded."""
        x, weight, bias, state = (
            None if a is None else a.astype(accumulator(a.dtype)) for a in operands[:4]
        )
        assert x is not None and weight is not None
        geometry, taps = self.geometry, operands[4]
        if state is not None:
            x = jnp.concatenate([state, x], geometry.length_axis)
            geometry = geometry._replace(low=0)
        y = plain.depthwise(x, weight, geometry, taps)
        return self.activation.apply(plain.add_bias(y, bias, geometry))


@dataclasses.dataclass(frozen=True)
class Depthwise(_Depthwise):
    target = "jax_ops_depthwise_v1"

    # For a causal convolution of one position: also give the state that follows it.
    step: bool = False

    def signature(self, x: Struct, weight: Struct, bias: Any, state: Any, taps: Any) -> Signature:
        labels = self.labels()
        y = Result(self.geometry.out_shape(x.shape, *weight.shape), x.dtype, labels[0])
        return Signature(
            labels, [y, Result(state.shape, x.dtype, labels[3]) if self.step else None]
        )

    def plain(self, x: jax.Array, weight: jax.Array, bias: Any, state: Any, taps: Any) -> Arrays:
        axis, following = self.geometry.length_axis, None
        if self.step:
            following = lax.slice_in_dim(jnp.concatenate([state, x], axis), 1, None, 1, axis)
        return [self.convolve(x, weight, bias, state, taps), following]

    def with_halos(self, run: Run, count: int, operands: Arrays) -> Arrays:
        x, weight, bias, state, taps = operands
        states = halo.Halos(self.geometry, count, x, Neighbours()).states(state)
        return run(self, x, weight, bias, states, taps)

    def is_bilinear(self, *filled: bool) -> bool:
        return not (self.activation.name or self.step)

    def unfused(self, run: Run, x: jax.Array, *others: Any) -> Arrays:
        y, _ = run(Depthwise(self.geometry, Activation()), x, *others)
        return [self.activation.rounded(y), run(self, x, *others)[1] if self.step else None]

    def undoes_activation(self, width: int, state: Any, taps: Any) -> bool:
        """The backward kernels for a long stride or filter take none, so it is undone unrounded."""
        is_long = width >= native.least_long_width and state is None and taps is None
        return is_long or min(self.geometry.stride, width) > native.tiled_stride

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        dy, dfollowing = cotangents
        gradients: list[Any] = [None] * 4
        if dy is not None:
            activation, (x, weight, *others) = self.activation, saved
            if activation.name and self.undoes_activation(weight.shape[1], *others[1:]):
                activation, x = Activation(), x.astype(accumulator(x.dtype))
                before, _ = run(Depthwise(self.geometry, activation), x, weight, *others)
                dy = self.activation.pull_back(before, dy)
            kernel = DepthwiseBackward(self.geometry, activation, tuple(map(bool, wanted[:4])))
            gradients = list(run(kernel, x, weight, *others, dy))
        if dfollowing is not None:
            axis, kept = self.geometry.length_axis, self.geometry.low
            moved = lax.split(pad_length(dfollowing, axis, 1, 0), (kept, 1), axis)
            for slot, extra in zip((3, 0), moved, strict=True):
                gradients[slot] = extra if gradients[slot] is None else gradients[slot] + extra
        return [*gradients, None]


@dataclasses.dataclass(frozen=True)
class DepthwiseBackward(_Depthwise):
    """Takes dy as one more operand."""

    target = "jax_ops_depthwise_backward_v1"

    wanted: tuple[bool, ...]  # of x, weight, bias and state

    def signature(self, *operands: Any) -> Signature:
        labels = self.labels()
        results = [
            Result(x.shape, x.dtype, labels[slot], summed=slot in (1, 2)) if wanted else None
            for slot, (x, wanted) in enumerate(zip(operands, self.wanted, strict=False))
        ]
        return Signature([*labels, labels[0]], results)

    def plain(self, *operands: Any) -> Arrays:
        *inputs, taps, dy = operands
        of_wanted = of_some(self.convolve, [*inputs, taps], [*self.wanted, False])
        wide = accumulator(dy.dtype)
        chosen = [x.astype(wide) for x, wanted in zip(inputs, self.wanted, strict=True) if wanted]
        return fill(self.wanted, jax.vjp(of_wanted, *chosen)[1](dy.astype(wide)))

    def with_halos(self, run: Run, count: int, operands: Arrays) -> Arrays:
        x, weight, bias, state, *others = operands
        ends = halo.Halos(self.geometry, count, x, Neighbours())
        kernel = dataclasses.replace(
            self, wanted=(*self.wanted[:3], self.wanted[0] or self.wanted[3])
        )
        dx, dweight, dbias, dstate = run(kernel, x, weight, bias, ends.states(state), *others)
        if dstate is not None:
            dstate, dend, _ = ends.gradients(state, dstate)
            dx = dx if dx is None else ends.add(dx, dend)
        return [dx, dweight, dbias, dstate if self.wanted[3] else None]

    def workspace(self, instances: int, *operands: Any) -> int:
        sums = present(operands[slot] if self.wanted[slot] else None for slot in (1, 2))
        count = sum(math.prod(parameter.shape) for parameter in sums)
        return self.partial_bytes(instances * count, operands[0], operands[-1])


@dataclasses.dataclass(frozen=True)
class DepthwiseTranspose(_Depthwise):
    """The backward kernel with no x, which makes dx alone and adds the bias to it."""

    operator = "conv_transpose1d"
    target = DepthwiseBackward.target

    length: int

    def out_shape(self, signal: Any) -> Shape:
        return self.geometry.ordered(
            signal.shape[0], signal.shape[self.geometry.channel_axis], self.length
        )

    def signature(self, *operands: Any) -> Signature:
        labels, signal = self.labels(), operands[-1]
        return Signature(
            [*labels, labels[0]],
            [Result(self.out_shape(signal), signal.dtype, labels[0]), None, None, None],
        )

    def workspace(self, instances: int, *operands: Any) -> int:
        return 0

    def is_bilinear(self, *filled: bool) -> bool:
        return True

    def plain(self, *operands: Any) -> Arrays:
        _, weight, bias, _, _, signal = operands
        wide = signal.astype(accumulator(signal.dtype))
        zeros = zeros_like(wide, self.out_shape(signal))
        (y,) = jax.vjp(lambda x: self.convolve(x, weight, None, None, None), zeros)[1](wide)
        return [plain.add_bias(y, bias, self.geometry), None, None, None]

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        weight, signal, dy = saved[1], saved[-1], cotangents[0]
        operands = dy, weight, None, None, None
        wgrad = DepthwiseBackward(self.geometry, self.activation, (False, True, False, False))
        return [
            None,
            wanted[1] and run(wgrad, *operands, signal)[1],
            wanted[2] and bias_gradient(run, dy, self.geometry, wanted[2]),
            None,
            None,
            wanted[-1] and run(Depthwise(self.geometry, self.activation), *operands)[0],
        ]
