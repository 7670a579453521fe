"""Convolutions in plain JAX, each in the spelling that XLA runs fastest."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._conv.geometry import Geometry

# A wider depthwise kernel is summed in a loop, which compiles in constant time.
_MAX_UNROLLED_WIDTH = 32


def pad_length(x: jax.Array, axis: int, low: int, high: int) -> jax.Array:
    """Zero padding, or cropping, along one axis. A crop may reach into the other side's padding."""
    for part in (max, min):
        config = [(0, 0, 0)] * x.ndim
        config[axis] = (part(low, 0), part(high, 0), 0)
        if any(config[axis]):
            x = lax.pad(x, jnp.zeros((), x.dtype), config)
    return x


def add_bias(y: jax.Array, bias: jax.Array | None, geometry: Geometry) -> jax.Array:
    return y if bias is None else y + geometry.per_channel(bias.astype(y.dtype))


def breaks_groups(*arrays: jax.Array) -> bool:
    """Whether XLA may mishandle the weight gradient of a convolution with groups.

    On an Auto mesh it gathers the activations, or before JAX 0.12 may add the gradient up over axes
    that the batch is not sharded over.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)


def height_one(
    x: jax.Array,
    weight: jax.Array,
    geometry: Geometry,
    groups: int,
    precision: Any,
) -> jax.Array:
    """As a 2-D convolution, which XLA runs far faster if it has groups or upsamples."""
    if groups > 1 and breaks_groups(x, weight):
        pairs = zip(
            jnp.split(x, groups, geometry.channel_axis), jnp.split(weight, groups), strict=True
        )
        return jnp.concatenate(
            [height_one(*pair, geometry, 1, precision) for pair in pairs], geometry.channel_axis
        )
    layout = "NHWC" if geometry.channels_last else "NCHW"
    low, high = geometry.low, geometry.high
    if min(low, high) < 0:
        x, low, high = pad_length(x, geometry.length_axis, low, high), 0, 0
    y = lax.conv_general_dilated(
        jnp.expand_dims(x, geometry.length_axis),
        jnp.expand_dims(weight, 2),
        window_strides=(1, geometry.stride),
        padding=((0, 0), (low, high)),
        rhs_dilation=(1, geometry.dilation),
        dimension_numbers=(layout, "OIHW", layout),
        feature_group_count=groups,
        precision=precision,
    )
    return jnp.squeeze(y, geometry.length_axis)


def one_dimensional(
    x: jax.Array, weight: jax.Array, geometry: Geometry, precision: Any
) -> jax.Array:
    """The call as users write it, for a layer with no groups and no cropping."""
    layout = "NWC" if geometry.channels_last else "NCW"
    return lax.conv_general_dilated(
        x,
        weight,
        window_strides=(geometry.stride,),
        padding=((geometry.low, geometry.high),),
        rhs_dilation=(geometry.dilation,),
        dimension_numbers=(layout, "OIW", layout),
        precision=precision,
    )


def shifted_slices(
    x: jax.Array, weight: jax.Array, geometry: Geometry, taps: jax.Array | None = None
) -> jax.Array:
    """A depthwise convolution as a sum over its taps; `weight` is [channels, width].

    `taps` is [batch, length]: how many of each window's last taps count.
    """
    axis, (channels, width) = geometry.length_axis, weight.shape
    extent = (geometry.out_length(x.shape[axis], width) - 1) * geometry.stride + 1
    x = pad_length(x, axis, geometry.low, geometry.high)
    if channels != x.shape[geometry.channel_axis]:
        x = jnp.repeat(x, channels // x.shape[geometry.channel_axis], geometry.channel_axis)

    def term(tap: Any, span: jax.Array, weights: jax.Array) -> jax.Array:
        inputs = lax.slice_in_dim(span, 0, None, geometry.stride, axis)
        if taps is not None:
            counts = jnp.expand_dims(taps.astype(jnp.int32), geometry.channel_axis)
            inputs = jnp.where(counts >= width - tap, inputs, 0)
        return inputs * geometry.per_channel(weights)

    def fixed(tap: int) -> jax.Array:
        start = tap * geometry.dilation
        return term(tap, lax.slice_in_dim(x, start, start + extent, 1, axis), weight[:, tap])

    if width <= _MAX_UNROLLED_WIDTH:
        return sum(map(fixed, range(1, width)), fixed(0))

    @jax.checkpoint
    def add(total: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        tap, weights = step
        span = lax.dynamic_slice_in_dim(x, tap * geometry.dilation, extent, axis)
        return total + term(tap, span, weights), None

    return lax.scan(add, fixed(0), (jnp.arange(1, width, dtype=jnp.int32), weight.T[1:]))[0]
