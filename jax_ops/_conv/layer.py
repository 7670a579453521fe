"""`conv1d` and `conv_transpose1d` with checked arguments: which kernels run, and on what."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._conv import arguments as checks
from jax_ops._conv import depthwise_choice, plain
from jax_ops._conv.dense import Dense, DenseTranspose
from jax_ops._conv.dense_fused import FusedDense
from jax_ops._conv.depthwise import Depthwise, DepthwiseTranspose
from jax_ops._conv.ends import Pad, Patch, Shorten
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._conv.neighbours import (
    AFTER,
    BEFORE,
    Neighbours,
    Span,
    after_beside,
    before_beside,
    beside,
)
from jax_ops._conv.precision import Precision
from jax_ops._conv.prologue import prologue
from jax_ops._conv.slots import Operands
from jax_ops._core import dispatch
from jax_ops._core.autodiff import apply
from jax_ops._core.kernel import Arrays, Implementation, Struct, are_positive, struct_of

JNP_MODES: dict[str, Any] = {
    "zeros": None,
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}
_FAN_OUT = 8
# Below this many bytes, the launches for the ends take longer than a padded copy.
LEAST_UNPADDED_BYTES = 16 << 20


class Layer(NamedTuple):
    """If it is `transposed`, `geometry` is that of the convolution from y back to x."""

    geometry: Geometry
    groups: int
    activation: Activation
    precision: Precision
    implementation: Implementation
    transposed: bool = False
    # So many positions on each side of x are not the zeros that `geometry` takes them for.
    padding_mode: str = "zeros"
    added: tuple[int, int] = (0, 0)

    def out_length(self, length: int, width: int) -> int:
        stride, dilation, low, high, _ = self.geometry
        if not self.transposed:
            return self.geometry.out_length(length, width)
        return (length - 1) * stride + (width - 1) * dilation + 1 - low - high

    def of_padded(self) -> "Layer":
        """The layer of an x that has been given the `added` positions."""
        geometry, scale = self.geometry, self.geometry.stride if self.transposed else -1
        low, high = geometry.low + scale * self.added[0], geometry.high + scale * self.added[1]
        return self._replace(
            geometry=geometry._replace(low=low, high=high), padding_mode="zeros", added=(0, 0)
        )

    def pad(self, x: jax.Array) -> jax.Array:
        pad = Pad(self.geometry, *self.added, JNP_MODES[self.padding_mode])
        return dispatch.run(pad, x, implementation="xla")[0]

    def takes_state(self, weight: Any) -> bool:
        """Whether it is a causal depthwise layer, whose kernels can read a state."""
        is_depthwise = weight.shape[:2] == (self.groups, 1) and not self.transposed
        is_causal = self.geometry.is_causal(weight.shape[2])
        return is_depthwise and is_causal and self.precision != Precision.DOUBLE

    def halo(self, length: int, width: int) -> tuple[int, int] | None:
        """The inputs that a piece of the length needs of its neighbours, if its outputs line up."""
        stride, dilation, low, high, _ = self.geometry
        if not all(isinstance(n, int) for n in (length, width, low, high)):
            return None
        outputs, sides = self.out_length(length, width), (max(low, 0), max(high, 0))
        if self.transposed:
            sides = (
                max(((width - 1) * dilation - low) // stride, 0),
                max((low - 1) // stride + 1, 0),
            )
        lines_up = outputs == length * stride if self.transposed else outputs * stride == length
        return (
            sides if lines_up and (self.padding_mode != "circular" or sides == self.added) else None
        )

    def is_dense(self, x: Any, weight: Any) -> bool:
        if self.transposed:
            return weight.shape[:2] != (self.groups, 1)
        # One channel fans out faster on tensor cores, wherever they may be used.
        dtype = self.precision.working_type(x, weight, rounds_weight=True)
        unrounded = dtype == np.float64 or (dtype == np.float32 and self.precision.is_exact)
        return weight.shape[1] != 1 or (
            self.groups == 1 and weight.shape[0] >= _FAN_OUT and not unrounded
        )


def _by_copy(
    layer: Layer, x: jax.Array, weight: jax.Array, bias: Any, neighbours: Neighbours
) -> tuple[Arrays, jax.Array]:
    u, handed = prologue(neighbours, x, layer.geometry, layer.implementation)
    rest = neighbours.past_prologue(x, layer.geometry).replace(hands_on=False)
    return on_device(layer.of_padded(), layer.pad(u), weight, bias, rest)[0], handed


def _with_padding_mode(
    layer: Layer, x: jax.Array, weight: jax.Array, bias: Any, neighbours: Neighbours
) -> tuple[Arrays, jax.Array]:
    geometry, width = layer.geometry, weight.shape[2]
    length, stride = x.shape[geometry.length_axis], geometry.stride
    is_linear = not layer.activation.name and set(neighbours.parts) <= {"input_activation"}
    if (
        layer.implementation == "xla"
        or not is_linear
        or not all(isinstance(n, int) for n in (*x.shape, width))
    ):
        return _by_copy(layer, x, weight, bias, neighbours)
    # The outputs that meet the padding are made of fewer inputs than this, and so are those that
    # lie as far again from the end.
    reach = (width - 1) * geometry.dilation + abs(geometry.low) + abs(geometry.high)
    reach = (reach // stride if layer.transposed else reach) + sum(layer.added) + 2
    outputs = reach * stride if layer.transposed else -(-reach // stride)
    inputs = 2 * reach if layer.transposed else 2 * (reach + stride)
    if x.size * x.dtype.itemsize < LEAST_UNPADDED_BYTES or length < 8 * inputs:
        return _by_copy(layer, x, weight, bias, neighbours)
    shorten = Shorten(
        geometry, inputs, inputs + (0 if layer.transposed else (length - 2 * inputs) % stride)
    )
    x, short = apply(shorten, x, implementation=layer.implementation)
    (y,), handed = on_device(layer._replace(padding_mode="zeros"), x, weight, bias, neighbours)
    padded = layer.pad(before_beside(neighbours, short, geometry))
    low, high, axis = *layer.added, geometry.length_axis
    places = lax.broadcasted_iota(np.int32, geometry.ordered(1, 1, padded.shape[axis]), axis)
    padding = jnp.where((places < low) | (places >= padded.shape[axis] - high), padded, 0)
    ends = layer.of_padded()
    # XLA fuses such a layer with all that is around it, where a kernel is a launch more.
    is_fused = not layer.is_dense(x, weight) and plain.fuses_whole(padded, width, geometry)
    if is_fused and layer.implementation == "auto":
        ends = ends._replace(implementation="xla")
    (exact,), _ = on_device(ends, padded, weight, bias, Neighbours())
    (share,), _ = on_device(ends, padding, weight, None, Neighbours())
    patch = Patch(geometry, outputs, outputs)
    return apply(patch, y, exact, share, implementation=layer.implementation), handed


def on_device(
    layer: Layer, x: jax.Array, weight: jax.Array, bias: Any, neighbours: Neighbours
) -> tuple[Arrays, jax.Array]:
    """The parts of y, and x as it is handed on."""
    if layer.padding_mode != "zeros" and any(layer.added):
        return _with_padding_mode(layer, x, weight, bias, neighbours)
    geometry, chosen, is_dense = layer.geometry, layer.implementation, layer.is_dense(x, weight)
    dtype = layer.precision.working_type(x, weight, is_dense)
    _, weight, bias = checks.in_type(dtype, x, weight, bias)
    if not is_dense and not layer.transposed and dtype == x.dtype:
        kernel, given = Depthwise(geometry, layer.activation), Operands(x, weight.squeeze(1), bias)
        ys, _, handed = depthwise_choice.convolve(kernel, given, neighbours, chosen)
        return ys, handed

    length = layer.out_length(x.shape[geometry.length_axis], weight.shape[2])
    base: Dense | DenseTranspose = Dense(
        geometry, layer.groups, layer.precision, activation=layer.activation
    )
    late = Activation()  # no transposed kernel saves what its derivative needs
    if layer.transposed:
        base = DenseTranspose(geometry, layer.groups, layer.precision, length)
        late = layer.activation
    fused, activation = [], neighbours.input_activation or Activation()
    can_fuse = (
        is_dense and chosen != "xla" and dtype == x.dtype and _is_estimable(base, x, weight, length)
    )
    if can_fuse:
        # The padding arrives as zeros, and must stay so.
        fused += ["input_activation"] * (
            activation.name not in ("sigmoid", "glu", "snake") and neighbours.input_gate is None
        )
        fused += ["residual"] * (neighbours.gate is None and not late.name)
    own, rest = neighbours.only(fused), neighbours.only({*BEFORE, *AFTER} - {*fused})
    u, handed = prologue(rest, x, geometry, chosen)
    hands_on = neighbours.hands_on and can_fuse and not rest.only(BEFORE).parts
    if own.parts or hands_on or (can_fuse and base.activation.name):
        residual = own.cut_from(x, geometry.channel_axis).residual
        adds_x = isinstance(own.residual, Span) and residual is u
        joint = FusedDense(base, own.input_activation or Activation(), hands_on, adds_x)
        y, again = apply(joint, u, weight, bias, residual, implementation=chosen)
        handed = again if hands_on else handed
    elif is_dense:
        y = apply(base, u.astype(dtype), weight, bias, implementation=chosen)[0]
    elif layer.transposed:
        operands = [None, jnp.squeeze(weight, 1), bias, None, None, u.astype(dtype)]
        transpose = DepthwiseTranspose(geometry, Activation(), length)
        y = apply(transpose, *operands, implementation=chosen)[0]
    else:
        (y,), _ = on_device(layer, u.astype(dtype), weight, bias, Neighbours())
    y = beside("activation", Activation.rounded, late, y) if late.name else y
    return [part.astype(x.dtype) for part in after_beside(rest, x, y, geometry)], handed


def _is_estimable(base: Dense | DenseTranspose, x: Any, weight: Any, length: Any) -> bool:
    if x.dtype.itemsize == 8 or not are_positive(*x.shape, *weight.shape, length):
        return False
    channels = weight.shape[0] if base.upsamples else weight.shape[1] * base.groups
    shape = base.geometry.ordered(x.shape[0], channels, x.shape[base.geometry.length_axis])
    return base.which(1, Struct(shape, x.dtype), struct_of(weight), None)[0].is_estimable
