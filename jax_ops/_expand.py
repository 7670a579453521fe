"""`expand_as`: a broadcast forward, a sum backward."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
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
    Shape,
    Signature,
    Struct,
    accumulator,
    cut_shape,
)
from jax_ops._core.reduce import sum_to
from jax_ops._core.sharding import is_sharded


@dataclasses.dataclass(frozen=True)
class Broadcast(Kernel):
    operator = "expand_as"
    target = "jax_ops_broadcast_v1"
    broadcasts_instances = True
    linear_in = (0,)

    shape: Shape
    sharding: NamedSharding | None = None

    def signature(self, x: Struct) -> Signature:
        axes = tuple(range(len(self.shape)))
        return Signature([axes], [Result(self.shape, x.dtype, axes)], self.sharding)

    def plain(self, x: jax.Array) -> Arrays:
        return [_broadcast(x, self.shape)]

    def shard(self, cuts: Mapping[Hashable, Cut], operands: Arrays) -> tuple[Kernel, Arrays]:
        return Broadcast(cut_shape(self.shape, cuts)), operands

    def forward(self, run: Run, operands: Arrays) -> tuple[Arrays, Any]:
        return run(self, *operands), None

    def backward(self, run: Run, saved: None, cotangents: Arrays, wanted: Arrays) -> Arrays:
        return [sum_to(run, cotangents[0], wanted[0].shape)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _broadcast(x: jax.Array, shape: Shape) -> jax.Array:
    return jnp.broadcast_to(x, shape)


@_broadcast.defjvp
def _broadcast_jvp(shape: Shape, primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    # Widening the tangent makes the transposed sum a wide one, and leaves the values' bits alone.
    (x,), (dx,) = primals, tangents
    dy = jnp.broadcast_to(dx.astype(accumulator(dx.dtype)), shape)
    return _broadcast(x, shape), dy.astype(dx.dtype)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _expand(x: jax.Array, kernel: Broadcast, implementation: Implementation) -> jax.Array:
    (y,) = apply(kernel, arguments.with_rank(x, len(kernel.shape)), implementation=implementation)
    return arguments.weakened(y, arguments.are_weak(x))


def expand_as(
    x: ArrayLike,
    target: ArrayLike | jax.ShapeDtypeStruct | Sequence[int],
    *,
    implementation: str | None = "auto",
) -> jax.Array:
    """Broadcasts `x` to the shape of `target`, and writes the result out.

    Args:
      x: an array of any type whose elements are whole bytes.
      target: an array, a `ShapeDtypeStruct` or a shape. Its values and type do not count. If it is
        sharded over Explicit mesh axes, the result is too.
      implementation: `"auto"`, `"cuda"` or `"xla"`. Between elementwise operations `"xla"` is
        faster, because XLA then never writes the result out.
    """
    x = arguments.byte_array("expand_as", "x", x)
    chosen = arguments.implementation_of("expand_as", implementation)
    if isinstance(target, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        shape = tuple(target.shape)
    elif isinstance(target, list | tuple):
        shape = arguments.shape_of("expand_as", "target", target)
    elif isinstance(target, float | complex):
        shape = ()
    else:
        raise TypeError(
            "expand_as: target must be an array, a ShapeDtypeStruct or a shape tuple such as "
            f"(3,), got {target!r:.80}."
        )
    if not arguments.broadcasts_to(x.shape, shape):
        raise ValueError(
            f"expand_as: x has shape {x.shape}, which does not broadcast to target's {shape}. "
            "Counted from the right, each size of x must be 1 or equal to target's."
        )
    typed = isinstance(target, jax.Array | jax.ShapeDtypeStruct)
    sharding = jax.typeof(target).sharding if typed else None
    return _expand(x, Broadcast(shape, sharding if is_sharded(sharding) else None), chosen)
