"""`dropout`: draw, compare, scale and add in one kernel, with no stored mask."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._core import arguments
from jax_ops._core.autodiff import apply
from jax_ops._core.kernel import (
    Arrays,
    Cut,
    Implementation,
    Kernel,
    Result,
    Run,
    Signature,
    Struct,
    accumulator,
)
from jax_ops._random import stream


@dataclasses.dataclass(frozen=True)
class Dropout(stream.RandomKernel):
    operator = "dropout"
    target = "jax_ops_dropout_v1"
    linear_in = (2, 4)

    dtype: np.dtype  # of the result
    rate: float  # unless it is an operand
    return_mask: bool

    def signature(self, key: Struct, origin: Any, x: Struct, *others: Struct | None) -> Signature:
        axes = tuple(range(len(x.shape)))
        mask = Result(x.shape, np.dtype(bool), axes) if self.return_mask else None
        return Signature(
            [(None,), (None,), axes, (), axes], [Result(x.shape, self.dtype, axes), mask]
        )

    def plain(self, key: jax.Array, origin: Any, x: jax.Array, rate: Any, residual: Any) -> Arrays:
        wide = accumulator(x.dtype)
        rate = jnp.asarray(self.rate, wide) if rate is None else rate
        # A rate of NaN keeps every element, and scales it by NaN.
        unit = jnp.where(jnp.isnan(rate), rate, 1)
        rate = jnp.where(rate > 0, jnp.minimum(rate, 1), 0)
        threshold = jnp.rint(rate.astype(np.float32) * 65536).astype(np.uint32)
        draws = self.draw(key, origin, stream.DROPOUT_TAG, x.shape, 16)
        kept = jnp.broadcast_to(draws.astype(np.uint32) >= threshold, x.shape)
        # At rate 1 an infinite scale would turn the gradient's zeros into NaN.
        scale = unit / jnp.where(rate < 1, 1 - rate, 1)
        y = jnp.where(kept, x.astype(wide) * scale, 0)
        return [
            y if residual is None else y + residual.astype(wide),
            kept if self.return_mask else None,
        ]

    def attributes(self, *operands: Struct | None) -> dict[str, Any]:
        return {"strides": self.strides, "rate": self.rate}

    def shard(self, cuts: Mapping[Hashable, Cut], operands: Arrays) -> tuple[Kernel, Arrays]:
        key, origin, x, *others = operands
        shape = x.shape[x.ndim - len(self.strides) :]
        return self, [key, self.origin(shape, cuts, origin), x, *others]

    def forward(self, run: Run, operands: Arrays) -> tuple[Arrays, Any]:
        key, origin, _, rate, _ = operands
        return run(self, *operands), (key, origin, rate)

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        (key, origin, rate), dy, dx = saved, cotangents[0], None
        if wanted[2] is not None:
            kernel = dataclasses.replace(self, dtype=wanted[2].dtype, return_mask=False)
            dx, _ = run(kernel, key, origin, dy, rate, None)
        return [None, None, dx, None, dy]


@functools.partial(jax.jit, static_argnums=(4, 5), inline=True)
def _dropout(
    key: jax.Array,
    x: jax.Array,
    rate: Any,
    residual: Any,
    kernel: Dropout,
    implementation: Implementation,
) -> Arrays:
    if rate is not None:
        rate = lax.stop_gradient(rate).astype(accumulator(x.dtype))
    y, mask = apply(
        kernel, stream.key_words(key), None, x, rate, residual, implementation=implementation
    )
    return arguments.weakened(y, arguments.are_weak(x, residual)), mask


def _rate(rate: Any) -> tuple[float, jax.Array | None]:
    """The rate as a constant, or as an operand."""
    array = None if arguments.is_host_scalar(rate) else arguments.as_array("dropout", "rate", rate)
    if (array is not None and array.ndim) or np.iscomplexobj(rate):
        raise TypeError(f"dropout: rate must be a real scalar, got {rate!r:.80}.")
    if arguments.is_readable(rate) and not 0 <= arguments.rounded(rate, np.float64) <= 1:
        raise ValueError(f"dropout: rate must be in [0, 1], got {rate}.")
    return float(rate) if array is None else 0.0, array


def _residual(residual: Any, x: jax.Array) -> jax.Array:
    array = arguments.float_array("dropout", "residual", residual)
    if array.shape != x.shape:
        raise ValueError(
            f"dropout: residual has shape {array.shape}, but must have x's, {x.shape}."
        )
    if array.dtype not in (x.dtype, accumulator(x.dtype)):
        raise TypeError(
            f"dropout: residual has type {array.dtype}, but must have x's, {x.dtype}, or be "
            "float32 beside a half-precision x."
        )
    return array


@overload
def dropout(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    broadcast_dims: Sequence[int] = ...,
    deterministic: bool = ...,
    residual: ArrayLike | None = ...,
    return_mask: Literal[False] = ...,
    implementation: str | None = ...,
) -> jax.Array: ...


@overload
def dropout(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    broadcast_dims: Sequence[int] = ...,
    deterministic: bool = ...,
    residual: ArrayLike | None = ...,
    return_mask: Literal[True],
    implementation: str | None = ...,
) -> tuple[jax.Array, jax.Array]: ...


def dropout(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    broadcast_dims: Sequence[int] = (),
    deterministic: bool = False,
    residual: ArrayLike | None = None,
    return_mask: bool = False,
    implementation: str | None = "auto",
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Zeroes each element with probability `rate`, and scales the rest by `1 / (1 - rate)`.

    Args:
      key: one typed or raw JAX key; may be None if `deterministic`.
      x: a floating-point array.
      rate: a scalar in [0, 1]. It may be traced, and has no gradient.
      broadcast_dims: the axes along which the mask is shared.
      deterministic: if true, nothing is dropped.
      residual: an array of `x`'s shape to add. It may be float32 beside a half-precision `x`, and
        the result then is too.
      return_mask: if true, the result is `(y, mask)`, with `mask` true where `x` was kept.
      implementation: `"auto"`, `"cuda"` or `"xla"`; all give the same mask.
    """
    x = arguments.float_array("dropout", "x", x)
    chosen = arguments.implementation_of("dropout", implementation)
    constant, traced = _rate(rate)
    dims = broadcast_dims if arguments.is_sequence(broadcast_dims) else [broadcast_dims]
    shared = tuple(arguments.axis_of("dropout", "broadcast_dims", axis, x.shape) for axis in dims)
    added = None if residual is None else _residual(residual, x)
    with_mask = arguments.flag("dropout", "return_mask", return_mask)
    dtype = x.dtype if added is None else added.dtype

    if arguments.flag("dropout", "deterministic", deterministic):
        y = x if added is None else (x if x.dtype == dtype else x.astype(dtype)) + added
        return (y, jnp.ones_like(x, bool)) if with_mask else y
    kernel = Dropout(stream.row_major_strides(x.shape, shared), dtype, constant, with_mask)
    y, mask = _dropout(stream.checked_key("dropout", key), x, traced, added, kernel, chosen)
    return (y, mask) if with_mask else y
