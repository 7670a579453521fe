"""Convolutions in plain JAX, each in the spelling that XLA runs fastest."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._conv.geometry import Geometry
from jax_ops._conv.trim import pad_length, trimmed, without_tail
from jax_ops._core.bilinear import bilinear
from jax_ops._core.kernel import Arrays, accumulator, are_positive
from jax_ops._core.platforms import by_platform
from jax_ops._core.zeros import zeros_like

# A wider depthwise kernel is summed in a loop, which compiles in constant time. A CPU turns to it
# sooner, because its gradient of the unrolled sum keeps an array for each tap.
_MAX_UNROLLED_WIDTH, _MAX_UNROLLED_ON_CPU = 32, 4
# On rows up to this long, such as the ends of a padded layer, a launch outweighs the work.
_MAX_FUSED_LENGTH = 256
# Past any of these, a CPU's convolution is faster than a pass over the output for each tap.
_MAX_SLICED_WIDTH, _MAX_SLICED_STRIDE, _MAX_SLICED_MULTIPLIER = 64, 4, 4


def is_mixed(signal: Any, *parameters: Any) -> bool:
    """Whether `signal` has 16 bits, and a parameter's gradient must not pass through its type."""
    others = (x.dtype for x in parameters if x is not None)
    return signal.dtype.itemsize == 2 and any(dtype != signal.dtype for dtype in others)


def in_working_type(
    function: Callable[..., jax.Array], signal: jax.Array, *others: Any
) -> jax.Array:
    """`function`, computed in the accumulator's type and left unrounded.

    A GPU computes in the signal's type instead: only then does cuDNN run at full speed and take in
    the bias. The gradients of parameters of another type are still computed wide.
    """
    wide = accumulator(signal.dtype)

    def in_type(dtype: Any, *arrays: Any) -> jax.Array:
        return function(*jax.tree.map(lambda x: x.astype(dtype), arrays)).astype(wide)

    if signal.dtype == wide:
        return in_type(wide, signal, *others)
    narrow, widely = (functools.partial(in_type, dtype) for dtype in (signal.dtype, wide))
    mixed = jax.custom_jvp(lambda *arrays: narrow(*arrays))

    @mixed.defjvp
    def derivative(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        y, by_signal = jax.jvp(lambda x: narrow(x, *primals[1:]), primals[:1], tangents[:1])
        _, by_others = jax.jvp(functools.partial(widely, primals[0]), primals[1:], tangents[1:])
        return y, by_signal + by_others

    on_gpu = mixed if is_mixed(signal, *others) else narrow
    return by_platform(signal, *others, cuda=on_gpu, rocm=on_gpu, default=widely)


def add_bias(y: jax.Array, bias: jax.Array | None, geometry: Geometry) -> jax.Array:
    return y if bias is None else y + geometry.per_channel(bias.astype(y.dtype))


def add_dense_bias(y: jax.Array, bias: jax.Array | None, geometry: Geometry) -> jax.Array:
    """Given a float32 bias, cuDNN is 2 to 7 times slower on 6 of 76 random wide layers.

    XLA does not hand it a subtraction. With channels first, that joins y's transposition for free.
    """
    if bias is None or y.dtype != jnp.float32 or geometry.channels_last:
        return add_bias(y, bias, geometry)
    return y - geometry.per_channel(-bias.astype(y.dtype))


def breaks_groups(*arrays: jax.Array) -> bool:
    """Whether XLA may mishandle the weight gradient of a convolution with groups.

    On an Auto mesh it gathers the activations, or before JAX 0.12 may add the gradient up over axes
    that the batch is not sharded over.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)


def _tap_by_tap(
    x: jax.Array, weight: jax.Array, geometry: Geometry, groups: int, precision: Any
) -> jax.Array:
    """A product of matrices for each tap, with the groups as its batch."""
    axis, (outs, ins, width) = geometry.length_axis, weight.shape
    shape = geometry.out_shape(x.shape, outs, width)
    extent, at = (shape[axis] - 1) * geometry.stride + 1, geometry.channel_axis
    x = pad_length(x, axis, geometry.low, geometry.high)
    x = x.reshape(*x.shape[:at], groups, ins, *x.shape[at + 1 :])
    weight = weight.reshape(groups, outs // groups, ins, width)
    terms = [
        jnp.einsum(
            "nlgi,goi->nlgo" if geometry.channels_last else "ngil,goi->ngol",
            lax.slice_in_dim(x, start, start + extent, geometry.stride, axis + (axis > at)),
            weight[..., tap],
            precision=precision,
            preferred_element_type=accumulator(x.dtype),
        )
        for tap, start in enumerate(range(0, width * geometry.dilation, geometry.dilation))
    ]
    return sum(terms[1:], terms[0]).reshape(shape).astype(x.dtype)


def _lax_convolution(
    x: jax.Array, weight: jax.Array, geometry: Geometry, groups: int, precision: Any, flat: bool
) -> jax.Array:
    """If not `flat`, as a 2-D convolution of height 1."""
    if groups > 1 and breaks_groups(x, weight):
        if groups > weight.shape[2]:
            return _tap_by_tap(x, weight, geometry, groups, precision)
        axis = geometry.channel_axis
        pairs = zip(jnp.split(x, groups, axis), jnp.split(weight, groups), strict=True)
        pieces = [_lax_convolution(*pair, geometry, 1, precision, flat) for pair in pairs]
        return jnp.concatenate(pieces, axis)
    height, axes = ((), "W") if flat else ((1,), "HW")
    layout = f"N{axes}C" if geometry.channels_last else f"NC{axes}"
    y = lax.conv_general_dilated(
        x if flat else jnp.expand_dims(x, geometry.length_axis),
        weight if flat else jnp.expand_dims(weight, 2),
        window_strides=(*height, geometry.stride),
        padding=[(0, 0)] * len(height) + [(geometry.low, geometry.high)],
        rhs_dilation=(*height, geometry.dilation),
        dimension_numbers=(layout, f"OI{axes}", layout),
        feature_group_count=groups,
        precision=precision,
    )
    return y if flat else jnp.squeeze(y, geometry.length_axis)


def _has_vast_padding(x: jax.Array, geometry: Geometry) -> bool:
    """Whether the bytes that it stands for overflow in JAX 0.10's CPU convolution."""
    pads = (pad for pad in (geometry.low, geometry.high) if isinstance(pad, int))
    return max(pads, default=0) * x.shape[geometry.channel_axis] >= 1 << 28


def _on_cpu(
    x: jax.Array, weight: jax.Array, geometry: Geometry, groups: int, precision: Any
) -> jax.Array:
    """Group by group: XLA would multiply each by all the others, and let a NaN through."""
    if _has_vast_padding(x, geometry):  # a tap by itself needs none
        alone = functools.partial(_on_cpu, groups=groups, precision=precision)
        reach, terms = (weight.shape[2] - 1) * geometry.dilation, []
        for tap, offset in enumerate(range(0, reach + 1, geometry.dilation)):
            own = geometry._replace(low=geometry.low - offset, high=geometry.high - reach + offset)
            terms.append(trimmed(alone, x, weight[..., tap : tap + 1], own))
        return sum(terms[1:], terms[0])
    x, geometry = without_tail(x, weight.shape[2], geometry)
    convolve = functools.partial(
        _lax_convolution, geometry=geometry, groups=1, precision=precision, flat=True
    )
    if groups == 1:
        return convolve(x, weight)
    axis, outs = geometry.channel_axis, weight.shape[0] // groups

    def add_group(y: jax.Array, group: Arrays) -> tuple[jax.Array, None]:
        index, *operands = group
        return lax.dynamic_update_slice_in_dim(y, convolve(*operands), index * outs, axis), None

    inputs = x.reshape(*x.shape[:axis], groups, weight.shape[1], *x.shape[axis + 1 :])
    each = (
        jnp.arange(groups),
        jnp.moveaxis(inputs, axis, 0),
        weight.reshape(groups, outs, *weight.shape[1:]),
    )
    y = zeros_like(x, geometry.out_shape(x.shape, groups * outs, weight.shape[2]))
    return lax.scan(add_group, y, each)[0]


def _in_turn_on_cpu(x: jax.Array, weight: jax.Array, *, geometry: Geometry) -> jax.Array:
    return _on_cpu(x, weight, geometry, x.shape[geometry.channel_axis], lax.Precision.HIGHEST)


@functools.partial(jax.jit, static_argnames="geometry", inline=True)
def _at_once_on_cpu(x: jax.Array, weight: jax.Array, *, geometry: Geometry) -> jax.Array:
    """The loop of `_in_turn_on_cpu` can be 25 times slower than one convolution of all groups.

    So the groups are done again in turn only if `x` has a NaN to let through.
    """
    axis, precision = geometry.channel_axis, lax.Precision.HIGHEST
    x, own = without_tail(x, weight.shape[2], geometry)
    groups, outs = x.shape[axis], weight.shape[0] // x.shape[axis]

    def redo(group: jax.Array, y: jax.Array) -> jax.Array:
        inputs = lax.dynamic_slice_in_dim(x, group, 1, axis)
        weights = lax.dynamic_slice_in_dim(weight, group * outs, outs)
        part = _lax_convolution(inputs, weights, own, 1, precision, flat=True)
        return lax.dynamic_update_slice_in_dim(y, part, group * outs, axis)

    y = _lax_convolution(x, weight, own, groups, precision, flat=True)
    return lax.fori_loop(0, jnp.where(jnp.isfinite(x).all(), 0, groups), redo, y)


# JAX cannot see that this is bilinear, and the loop has the faster derivatives.
_depthwise_on_cpu = bilinear("jax_ops_depthwise_on_cpu", _at_once_on_cpu, _in_turn_on_cpu)


def dense(
    x: jax.Array, weight: jax.Array, geometry: Geometry, groups: int, precision: Any, flat: bool
) -> jax.Array:
    """A GPU runs a convolution with groups, or one that upsamples, far faster if not `flat`."""

    def convolve(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
        options = {"geometry": geometry, "groups": groups, "precision": precision}
        return by_platform(
            x,
            weight,
            cpu=functools.partial(_on_cpu, **options),
            default=functools.partial(_lax_convolution, **options, flat=flat),
        )

    return trimmed(convolve, x, weight, geometry)


def _shifted_slices(
    x: jax.Array, weight: jax.Array, geometry: Geometry, taps: jax.Array | None, unrolled: int
) -> jax.Array:
    """A depthwise convolution as a sum over its taps, in a loop if it has over `unrolled`."""
    axis, (channels, width) = geometry.length_axis, weight.shape
    multiplier = channels // x.shape[geometry.channel_axis]
    extent = (geometry.out_length(x.shape[axis], width) - 1) * geometry.stride + 1
    x = pad_length(x, axis, geometry.low, geometry.high)

    def term(tap: Any, span: jax.Array, weights: jax.Array) -> jax.Array:
        inputs = lax.slice_in_dim(span, 0, None, geometry.stride, axis)
        if taps is not None:
            counts = jnp.expand_dims(taps.astype(jnp.int32), geometry.channel_axis)
            inputs = jnp.where(counts >= width - tap, inputs, 0)
        if multiplier > 1:
            inputs = jnp.repeat(inputs, multiplier, geometry.channel_axis)
        return inputs * geometry.per_channel(weights)

    def fixed(tap: int) -> jax.Array:
        start = tap * geometry.dilation
        return term(tap, lax.slice_in_dim(x, start, start + extent, 1, axis), weight[:, tap])

    if width <= unrolled:
        return sum(map(fixed, range(1, width)), fixed(0))

    @jax.checkpoint
    def add(total: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        tap, weights = step
        span = lax.dynamic_slice_in_dim(x, tap * geometry.dilation, extent, axis)
        return total + term(tap, span, weights), None

    return lax.scan(add, fixed(0), (jnp.arange(1, width, dtype=jnp.int32), weight.T[1:]))[0]


def fuses_whole(x: Any, width: Any, geometry: Geometry) -> bool:
    """Whether a depthwise layer is so short that a GPU takes it as one fusion of shifted slices."""
    length = x.shape[geometry.length_axis]
    is_known = are_positive(length, width)
    return is_known and width <= _MAX_UNROLLED_WIDTH and length <= _MAX_FUSED_LENGTH


def depthwise(
    x: jax.Array, weight: jax.Array, geometry: Geometry, taps: jax.Array | None
) -> jax.Array:
    """`weight` is [channels, width], and `taps` how many of each window's last taps count."""

    def convolve(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
        groups, (outs, width) = x.shape[geometry.channel_axis], weight.shape
        needs_slices = taps is not None or breaks_groups(x, weight)

        def slices(x: jax.Array, weight: jax.Array) -> jax.Array:
            return _shifted_slices(x, weight, geometry, taps, _MAX_UNROLLED_WIDTH)

        def on_cpu(x: jax.Array, weight: jax.Array) -> jax.Array:
            is_light = width <= _MAX_SLICED_WIDTH and outs <= _MAX_SLICED_MULTIPLIER * groups
            if needs_slices or (is_light and geometry.stride <= _MAX_SLICED_STRIDE):
                unrolled = _MAX_UNROLLED_ON_CPU * groups // outs
                return _shifted_slices(x, weight, geometry, taps, max(unrolled, 1))
            convolve = _in_turn_on_cpu if _has_vast_padding(x, geometry) else _depthwise_on_cpu
            return convolve(x, weight[:, None], geometry=geometry)

        def on_gpu(x: jax.Array, weight: jax.Array) -> jax.Array:
            # cuDNN is slow on a dilated layer, and spreads a NaN to the channels beside it.
            if needs_slices or geometry.dilation > 1 or fuses_whole(x, width, geometry):
                return slices(x, weight)
            precision = lax.Precision.HIGHEST
            return _lax_convolution(x, weight[:, None], geometry, groups, precision, flat=False)

        return by_platform(x, weight, cpu=on_cpu, cuda=on_gpu, rocm=on_gpu, default=slices)

    return trimmed(convolve, x, weight, geometry)
