"""Cuts a convolution down to the outputs and taps that meet its input.

What is left has no padding wider than its window or its output, so none of its derivatives has a
negative one. XLA's CPU convolution reads out of bounds under those before JAX 0.12.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._conv.geometry import Geometry
from jax_ops._core.zeros import zeros_like

Convolve: TypeAlias = Callable[[jax.Array, jax.Array, Geometry], jax.Array]


def pad_length(x: jax.Array, axis: int, low: int, high: int) -> jax.Array:
    """Zero padding, or cropping, along one axis. A crop may reach into the other side's padding.

    The two are separate operations: XLA's partitioner drops a `lax.pad` that keeps the shape.
    """
    if low == high == 0:
        return x
    length = x.shape[axis]
    if isinstance(length, int) and min(low, high) <= -length:
        return zeros_like(x, (*x.shape[:axis], length + low + high, *x.shape[axis + 1 :]))
    for part in (min, max) if isinstance(length, int) else (max, min):
        config = [(0, 0, 0)] * x.ndim
        config[axis] = (part(low, 0), part(high, 0), 0)
        if any(config[axis]):
            x = lax.pad(x, jnp.zeros((), x.dtype), config)
    return x


def _meeting(length: int, width: int, geometry: Geometry) -> tuple[range, range]:
    """The outputs and the taps, without those at either end that read only padding."""

    def within(own: range, step: int, others: range, other_step: int) -> range:
        first = -((others[-1] * other_step - geometry.low) // step)
        last = (length - 1 + geometry.low - others[0] * other_step) // step
        return range(max(own.start, first), min(own.stop, last + 1))

    outputs, taps = range(geometry.out_length(length, width)), range(width)
    while outputs := within(outputs, geometry.stride, taps, geometry.dilation):
        taps, before = within(taps, geometry.dilation, outputs, geometry.stride), taps
        if not taps or taps == before:
            break
    return outputs, taps


def trimmed(convolve: Convolve, x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """`convolve`, given no negative padding. `weight` has its outputs first and its taps last."""
    axis, width = geometry.length_axis, weight.shape[-1]
    length, shape = x.shape[axis], geometry.out_shape(x.shape, weight.shape[0], width)
    if 0 in shape or 0 in x.shape:
        return zeros_like(x, shape)
    low, high = geometry.low, geometry.high
    if not isinstance(length, int) or not isinstance(width, int):
        if min(low, high) < 0 or max(low, high) > (width - 1) * geometry.dilation:
            x, geometry = pad_length(x, axis, low, high), geometry._replace(low=0, high=0)
        return convolve(x, weight, geometry)
    outputs, taps = _meeting(length, width, geometry)
    if not outputs or not taps:
        return zeros_like(x, shape)
    low -= outputs.start * geometry.stride + taps.start * geometry.dilation
    high -= (shape[axis] - outputs.stop) * geometry.stride + (width - taps.stop) * geometry.dilation
    y = convolve(
        pad_length(x, axis, min(low, 0), min(high, 0)),
        pad_length(weight, weight.ndim - 1, -taps.start, taps.stop - width),
        geometry._replace(low=max(low, 0), high=max(high, 0)),
    )
    return pad_length(y, axis, outputs.start, shape[axis] - outputs.stop)


def without_tail(x: jax.Array, width: int, geometry: Geometry) -> tuple[jax.Array, Geometry]:
    """Drops the inputs that a stride leaves unread, as the weight gradient's padding would."""
    axis, length = geometry.length_axis, x.shape[geometry.length_axis]
    windows = geometry.out_length(length, width)
    extent = (windows - 1) * geometry.stride + (width - 1) * geometry.dilation + 1
    if not isinstance(length, int):
        x = pad_length(x, axis, geometry.low, geometry.high)
        return lax.dynamic_slice_in_dim(x, 0, extent, axis), geometry._replace(low=0, high=0)
    high = extent - length - geometry.low
    return pad_length(x, axis, 0, min(high, 0)), geometry._replace(high=max(high, 0))
