"""Checks of public arguments. Each error names the function, the argument and its value."""

import math
import operator
import sys
from collections.abc import Collection
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.kernel import Implementation, Shape

FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def as_array(function: str, name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    try:
        if value is not None and not isinstance(value, str | bytes):
            return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise TypeError(f"{function}: {name} must be an array or a number, got {value!r:.80}.")


def float_array(function: str, name: str, value: Any) -> jax.Array:
    array = as_array(function, name, value)
    if array.dtype not in FLOATS:
        raise TypeError(
            f"{function}: {name} has type {array.dtype}, but must be float16, bfloat16, float32 or "
            "float64. Convert it with astype."
        )
    return array


def byte_array(function: str, name: str, value: Any) -> jax.Array:
    """For operators that only move elements."""
    array = as_array(function, name, value)
    opaque = jnp.issubdtype(array.dtype, jax.dtypes.extended)
    if opaque or jax.dtypes.itemsize_bits(array.dtype) < 8:
        raise TypeError(
            f"{function}: {name} has type {array.dtype}, but needs plain elements of whole bytes. "
            "Convert it with astype, or jax.random.key_data for keys."
        )
    return array


def integer(function: str, name: str, value: Any, low: int | None = None) -> int:
    if isinstance(value, bool | np.bool_ | jax.core.Tracer) or not _is_index(value):
        raise TypeError(f"{function}: {name} must be a static int, got {value!r:.80}.")
    number = operator.index(value)
    if low is not None and number < low:
        raise ValueError(f"{function}: {name} must be at least {low}, got {number}.")
    return number


def _is_index(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return True


def is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim > 0
    return isinstance(value, list | tuple | range)


def shape_of(function: str, name: str, value: Any) -> Shape:
    return tuple(
        cast(int, size)
        if jax.export.is_symbolic_dim(size)
        else integer(function, f"a size in {name}", size, 0)
        for size in (value if is_sequence(value) else [value])
    )


def axis_of(function: str, name: str, value: Any, shape: Shape) -> int:
    axis, rank = integer(function, name, value), len(shape)
    if not -rank <= axis < rank:
        raise ValueError(
            f"{function}: {name} {axis} is out of range for shape {shape}, which has {rank} axes."
        )
    return axis % rank


def flag(function: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{function}: {name} must be a Python bool, got {value!r:.80}.")
    return bool(value)


def option(function: str, name: str, value: Any, choices: Collection[str]) -> str:
    """The one of `choices` that `value` spells, in any letter case."""
    for choice in choices:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    listed = ", ".join(f'"{choice}"' for choice in choices)
    raise ValueError(f"{function}: {name} must be one of {listed}, got {value!r:.80}.")


def implementation_of(function: str, value: Any) -> Implementation:
    value = "auto" if value is None else value
    return cast(Implementation, option(function, "implementation", value, ("auto", "cuda", "xla")))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(own == 1 or own == size for own, size in pairs)


def with_rank(x: Any, rank: int) -> Any:
    """`x` with leading axes of size 1, or None if it is None."""
    return None if x is None else jax.lax.expand_dims(x, range(rank - x.ndim))


def is_host_scalar(value: Any) -> bool:
    """Whether `value` is a number that can be built into the program."""
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind not in "OUS"
    return isinstance(value, int | float | np.generic) and not isinstance(value, str | bytes)


def rounded(value: Any, dtype: Any) -> np.ndarray:
    """A host scalar as `dtype`; one beyond a floating-point type's range becomes infinite."""
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        value = math.inf if value > 0 else -math.inf
    with np.errstate(over="ignore"):
        return np.asarray(float(value)).astype(dtype)


def weakened(y: jax.Array, weak: bool) -> jax.Array:
    """If `weak`, `y` with a type that yields to another array's, as a Python number's does."""
    if not weak:
        return y
    return jax.lax.convert_element_type_p.bind(y, new_dtype=y.dtype, weak_type=True, sharding=None)


def are_weak(*arrays: Any) -> bool:
    return all(x is None or jax.typeof(x).weak_type for x in arrays)


def is_readable(value: Any) -> bool:
    """Whether this process can look at `value` now."""
    if isinstance(value, list | tuple):
        return all(map(is_readable, value))
    if isinstance(value, jax.core.Tracer):
        return False
    return not isinstance(value, jax.Array) or value.is_fully_addressable
