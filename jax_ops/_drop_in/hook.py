"""`conv_general_dilated`: `lax`'s function, on this package's kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_ops._conv.neighbours import Neighbours
from jax_ops._core import arguments
from jax_ops._drop_in.accelerate import accelerate
from jax_ops._drop_in.translate import (
    Convolution,
    aval_of,
    is_basic,
    is_convolution,
    obstacle,
    placed,
    through_basic,
)


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    *,
    implementation: str | None = "auto",
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, for the argument of that name in Flax's `Conv` layers.

    A 1-D floating-point convolution, with any dimension numbers, becomes `conv1d` or, if it has an
    `lhs_dilation`, `conv_transpose1d`. So does a 2-D one whose kernel is `(K, 1)` or `(1, K)`.
    Anything else goes to `lax`, or is an error under `implementation="cuda"`.
    """
    chosen = arguments.implementation_of("conv_general_dilated", implementation)
    original = functools.partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    # Tracing the original leaves it to `lax` to check the arguments and spell them one way.
    (eqn,) = filter(is_convolution, jax.make_jaxpr(original)(lhs, rhs).eqns)
    reason = obstacle(eqn)
    if reason is None and not is_basic(eqn):
        spelled = functools.partial(through_basic, eqn)
        return accelerate(spelled, implementation=chosen)(jnp.asarray(lhs), jnp.asarray(rhs))
    if reason is None:
        (y,), _ = Convolution.of(eqn).apply(
            jnp.asarray(lhs), jnp.asarray(rhs), None, Neighbours(), chosen
        )
        sharding = aval_of(eqn.outvars[0]).sharding
        return placed(y, sharding.spec, sharding)
    if chosen == "cuda":
        raise ValueError(
            f'conv_general_dilated: implementation="cuda" cannot be used for lhs {lhs.shape} and '
            f'rhs {rhs.shape}: {reason}. Pass implementation="auto" to leave it to lax.'
        )
    return original(lhs, rhs)
