"""What a `precision` asks of a convolution."""

import enum
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._core.kernel import accumulator


class Precision(enum.IntEnum):
    """`lax`'s three levels, and one that only a dot algorithm can ask for."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2
    DOUBLE = 3

    @property
    def for_lax(self) -> lax.Precision:
        return lax.Precision[min(self, Precision.HIGHEST).name]

    @property
    def is_exact(self) -> bool:
        """Whether float32 must not be rounded to TF32."""
        return self >= Precision.HIGHEST or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"

    def working_type(self, x: jax.Array, weight: jax.Array, rounds_weight: bool) -> np.dtype:
        """The type that `x` needs. A kernel that `rounds_weight` rounds it to that type."""
        if self == Precision.DOUBLE and jax.config.jax_enable_x64:
            return np.dtype(np.float64)
        widens = self >= Precision.HIGH and rounds_weight and weight.dtype != x.dtype
        return accumulator(x.dtype) if widens else x.dtype


def _of_algorithm(operands: list[Any], total: Any, passes: int) -> Precision:
    """The lowest level that is at least as exact on every platform."""
    bits = max(jnp.finfo(dtype).nmant for dtype in operands)
    if max(bits, jnp.finfo(total).nmant) > 23:
        return Precision.DOUBLE
    if bits > 10 or passes > 1:
        return Precision.HIGHEST
    return Precision.HIGH if bits > 7 else Precision.DEFAULT


# The other presets take several passes, or float32 itself.
_PRESETS = {
    "DEFAULT": Precision.DEFAULT,
    "BF16_BF16_BF16": Precision.DEFAULT,
    "BF16_BF16_F32": Precision.DEFAULT,
    "F16_F16_F16": Precision.HIGH,
    "F16_F16_F32": Precision.HIGH,
    "TF32_TF32_F32": Precision.HIGH,
    "F64_F64_F64": Precision.DOUBLE,
}


def _level(value: Any) -> Precision:
    if isinstance(value, Precision):
        return value
    if isinstance(value, lax.DotAlgorithm):
        operands = [value.lhs_precision_type, value.rhs_precision_type]
        return _of_algorithm(operands, value.accumulation_type, value.num_primitive_operations)
    name = value.name if isinstance(value, lax.DotAlgorithmPreset) else value
    if isinstance(name, str) and (preset := name.upper()) in lax.DotAlgorithmPreset.__members__:
        return Precision.DEFAULT if "_F8_" in preset else _PRESETS.get(preset, Precision.HIGHEST)
    return Precision[lax.Precision(name.lower() if isinstance(name, str) else name).name]


def precision_of(function: str, value: Any) -> Precision:
    """Takes all that `lax` does. None follows `jax.default_matmul_precision`."""
    given = jax.config.jax_default_matmul_precision if value is None else value
    sides = given if isinstance(given, list | tuple) and len(given) == 2 else [given]
    try:
        return max(map(_level, sides))
    except (ValueError, TypeError):
        raise ValueError(
            f'{function}: precision must be None, "default", "high", "highest", a lax.Precision '
            f"or a dot algorithm, got {value!r:.80}."
        ) from None
