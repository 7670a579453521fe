"""Zeros that keep a mesh and its Explicit axes, which `jnp.zeros_like` can drop."""

from typing import Any

import jax
from jax.interpreters import ad

from jax_ops._core.kernel import Shape


def zeros_of(aval: Any) -> jax.Array:
    return ad.instantiate_zeros(ad.Zero(aval))


def zeros_like(x: jax.Array, shape: Shape | None = None) -> jax.Array:
    """`shape` has x's rank."""
    return zeros_of(jax.typeof(x).update(shape=x.shape if shape is None else tuple(shape)))
