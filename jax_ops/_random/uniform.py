"""`uniform`: draws on [minval, maxval), after rounding, in every floating-point type."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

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
from jax_ops._random import stream


def _round_down(value: jax.Array, dtype: np.dtype) -> jax.Array:
    """Works on the bits, because XLA may drop a round trip through a narrower type."""
    if dtype.itemsize > 2:
        return value
    dropped = np.uint32((1 << (23 - jnp.finfo(dtype).nmant)) - 1)
    bits = lax.bitcast_convert_type(value, np.uint32)
    floor = lax.bitcast_convert_type(
        (bits + (bits >> np.uint32(31)) * dropped) & ~dropped, np.float32
    )
    if dtype == np.float16:
        return jnp.where(abs(value) < 2.0**-14, jnp.floor(value * 2.0**24) * 2.0**-24, floor)
    return floor


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scale(dtype: np.dtype, unit: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    factor = jnp.where(jnp.isinf(high - low), 2, 1).astype(unit.dtype)
    value = (low / factor + unit * (high / factor - low / factor)) * factor
    below = lax.nextafter(high, jnp.full_like(high, -np.inf))
    return _round_down(jnp.where(high <= low, low, jnp.clip(value, low, below)), dtype)


def _high_share(unit: jax.Array, low: Any, high: Any) -> jax.Array:
    """The derivative by maxval; that by minval is 1 minus this."""
    return jnp.where(high < low, 0, unit)


@_scale.defjvp
def _scale_jvp(dtype: np.dtype, primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    unit, low, high = primals
    share = _high_share(_round_down(unit, dtype), low, high)
    return _scale(dtype, *primals), (1 - share) * tangents[1] + share * tangents[2]


@dataclasses.dataclass(frozen=True)
class Uniform(stream.RandomKernel):
    operator = "uniform"
    target = "jax_ops_uniform_v1"

    shape: Shape
    dtype: np.dtype
    constants: tuple[float, float] = (0.0, 1.0)  # for the bounds that are not operands
    sharding: NamedSharding | None = None

    def signature(self, *operands: Struct | None) -> Signature:
        axes = tuple(range(len(self.shape)))
        result = Result(self.shape, self.dtype, axes)
        return Signature([(None,), (None,), axes, axes], [result], self.sharding)

    def bounds(self, *operands: jax.Array | None) -> list[jax.Array]:
        pairs = zip(operands, self.constants, strict=True)
        return [jnp.asarray(c if x is None else x, accumulator(self.dtype)) for x, c in pairs]

    def plain(self, key: jax.Array, origin: Any, low: Any, high: Any) -> Arrays:
        wide, bits = accumulator(self.dtype), 8 * self.dtype.itemsize
        used = min(bits, jnp.finfo(wide).nmant + 1)
        draws = self.draw(key, origin, stream.UNIFORM_TAG, self.shape, bits)
        unit = (draws >> draws.dtype.type(bits - used)).astype(wide) * 2.0**-used
        unit = jnp.broadcast_to(unit, self.shape)
        if low is None and high is None and self.constants == (0.0, 1.0):
            return [_round_down(unit, self.dtype)]
        return [_scale(self.dtype, unit, *self.bounds(low, high))]

    def attributes(self, *operands: Struct | None) -> dict[str, Any]:
        return {"strides": self.strides, "minval": self.constants[0], "maxval": self.constants[1]}

    def shard(self, cuts: Mapping[Hashable, Cut], operands: Arrays) -> tuple[Kernel, Arrays]:
        key, origin, *bounds = operands
        shape = cut_shape(self.shape, cuts)
        piece = dataclasses.replace(self, shape=shape, sharding=None)
        return piece, [key, self.origin(shape, cuts, origin), *bounds]

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        key, origin, *bounds = saved
        (unit,) = run(dataclasses.replace(self, constants=(0.0, 1.0)), key, origin, None, None)
        wide = accumulator(self.dtype)
        share = _high_share(unit.astype(wide), *self.bounds(*bounds))
        dy = cotangents[0].astype(wide)
        return [None, None] + [
            None if bound is None else sum_to(run, dy * weight, bound.shape)
            for bound, weight in zip(wanted[2:], (1 - share, share), strict=True)
        ]


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _uniform(
    key: jax.Array,
    bounds: Arrays,
    kernel: Uniform,
    placement: NamedSharding | None,
    implementation: Implementation,
) -> jax.Array:
    rank = len(kernel.shape)
    ready = [
        None if x is None else arguments.with_rank(x.astype(kernel.dtype), rank) for x in bounds
    ]
    (y,) = apply(kernel, stream.key_words(key), None, *ready, implementation=implementation)
    if placement is None:
        return y
    if placement.mesh.explicit_axes:
        return jax.reshard(y, placement)
    return lax.with_sharding_constraint(y, placement)


def _placement(out_sharding: Any, shape: Shape) -> NamedSharding | None:
    if isinstance(out_sharding, PartitionSpec) and not jax.sharding.get_abstract_mesh().empty:
        out_sharding = NamedSharding(jax.sharding.get_abstract_mesh(), out_sharding)
    if out_sharding is None:
        return None
    if not isinstance(out_sharding, NamedSharding):
        raise TypeError(
            "uniform: out_sharding must be a NamedSharding, or a PartitionSpec under jax.set_mesh, "
            f"got {out_sharding!r:.80}."
        )
    try:
        out_sharding.check_compatible_aval(shape)
        out_sharding.shard_shape(shape)
    except ValueError as error:
        raise ValueError(
            f"uniform: out_sharding {out_sharding.spec} does not fit shape {shape}: {error}"
        ) from None
    return out_sharding


def _float_type(dtype: Any) -> np.dtype:
    try:
        canonical = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
    except TypeError:
        canonical = None
    if canonical is None or canonical not in arguments.FLOATS:
        raise TypeError(
            f"uniform: dtype must be float16, bfloat16, float32 or float64, got {dtype!r}."
        )
    return np.dtype(canonical)


def _finite(name: str, bound: Any, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        is_number = arguments.is_host_scalar(bound)
        value = arguments.rounded(bound, dtype) if is_number else np.asarray(bound).astype(dtype)
    if not np.isfinite(value).all():
        raise ValueError(
            f"uniform: {name} must be finite in {dtype}, whose largest value is "
            f"{float(jnp.finfo(dtype).max):g}, got {bound!r:.80}. Pass a smaller bound or a wider "
            "dtype."
        )
    return value


def uniform(
    key: ArrayLike,
    shape: int | Sequence[int] = (),
    dtype: DTypeLike = jnp.float32,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: str | None = "auto",
) -> jax.Array:
    """Uniform draws in `[minval, maxval)`. This is not `jax.random`'s stream.

    Args:
      key: one typed or raw JAX key.
      shape: the result's shape.
      dtype: float16, bfloat16, float32 or float64.
      minval, maxval: scalars or arrays that broadcast to `shape`. They are rounded to `dtype`, in
        which they must be finite, and are differentiable. `minval > maxval` is an error, or gives
        `minval` if either is traced.
      out_sharding: the result's sharding. Each device draws only its own part, and the values are
        those of one device.
      implementation: `"auto"`, `"cuda"` or `"xla"`; all give the same draws on [0, 1).
    """
    key = stream.checked_key("uniform", key)
    chosen = arguments.implementation_of("uniform", implementation)
    sizes, kind = arguments.shape_of("uniform", "shape", shape), _float_type(dtype)

    constants, arrays, values = [], [], []
    for name, bound in (("minval", minval), ("maxval", maxval)):
        fixed = arguments.is_host_scalar(bound) and not np.iscomplexobj(bound)
        value: Any = (
            arguments.rounded(bound, kind) if fixed else arguments.as_array("uniform", name, bound)
        )
        if value.dtype.kind == "c":
            raise TypeError(f"uniform: {name} has type {value.dtype}, but must be real.")
        if not arguments.broadcasts_to(value.shape, sizes):
            raise ValueError(
                f"uniform: {name} has shape {value.shape}, which does not broadcast to "
                f"shape {sizes}."
            )
        constants.append(float(value) if fixed else 0.0)
        arrays.append(None if fixed else value)
        if arguments.is_readable(bound):
            values.append(_finite(name, bound, kind))
    if len(values) == 2 and (values[0] > values[1]).any():
        raise ValueError(f"uniform: minval must not exceed maxval, got {minval} and {maxval}.")

    placement = _placement(out_sharding, sizes)
    if placement and isinstance(placement.mesh, Mesh) and jax.sharding.get_abstract_mesh().empty:
        # With no mesh set, only an operand can tell `jit` which devices to use.
        key = jax.device_put(key, NamedSharding(placement.mesh, PartitionSpec()))
    asked = placement and placement.update(mesh=placement.mesh.abstract_mesh, memory_kind=None)
    kernel = Uniform(
        stream.row_major_strides(sizes), sizes, kind, (constants[0], constants[1]), asked
    )
    return _uniform(key, arrays, kernel, placement, chosen)
