"""Dense and grouped convolutions, which go to XLA."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._conv import plain
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._core.kernel import Implementation, accumulator


def convolve(
    x: jax.Array,
    weight: jax.Array,
    bias: Any,
    geometry: Geometry,
    groups: int,
    activation: Activation,
    precision: Any,
    implementation: Implementation,
) -> jax.Array:
    if implementation == "cuda":
        raise ValueError(
            'conv1d: implementation="cuda" has no kernel for dense convolutions. Use "auto".'
        )
    wide = accumulator(x.dtype)
    shape = geometry.out_shape(x.shape, weight.shape[0], weight.shape[2])
    if 0 in shape or 0 in x.shape:
        y = jnp.zeros(shape, wide)
    else:
        y = plain.height_one(x.astype(wide), weight.astype(wide), geometry, groups, precision)
    return activation.apply(
        y if bias is None else y + geometry.per_channel(bias.astype(wide))
    ).astype(x.dtype)
