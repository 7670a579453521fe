"""Inputs, comparisons and looks at compiled programs."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np

FLOATS = [np.dtype(t) for t in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)]
F16, BF16, F32, F64 = FLOATS
EXAMPLES = int(os.environ.get("JAX_OPS_EXAMPLES", "25"))  # of each test that draws its cases


def allowing(dtype):
    """Enables 64-bit types only where a test needs them."""
    dtype = np.dtype(dtype)
    return jax.enable_x64(dtype.itemsize // (2 if dtype.kind == "c" else 1) == 8)


def integers(seed, shape, dtype=F32, limit=3):
    """Small whole numbers, whose sums are exact in any order."""
    return np.asarray(np.random.default_rng(seed).integers(-limit, limit + 1, shape)).astype(dtype)


def fractions(seed, shape, dtype=F32):
    """Numbers with all 11 bits of float16 and TF32.

    Sums of them, and of their products with `integers`, are exact in float32 and not in float16.
    """
    return (integers(seed, shape, limit=2047) / 512).astype(dtype)


def normal(seed, shape, dtype=F32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def wide(x):
    return None if x is None else np.asarray(x).astype(np.float64)


def assert_exact(actual, expected, dtype):
    """`actual` is the float64 result, rounded once."""
    assert (actual.shape, actual.dtype) == (np.shape(expected), dtype)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(wide(actual), wide(np.asarray(expected).astype(dtype)))


def assert_close(actual, expected, dtype, operand_error=0.0):
    """Within one rounding to `dtype` of each value, plus the accumulator's error at their scale.

    `operand_error` is the relative error of products whose factors the contract lets be rounded.
    """
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), 1)
    summing = 16 * np.finfo(F64 if dtype == F64 else F32).eps + operand_error
    rounding = float(jnp.finfo(dtype).eps) / 2
    np.testing.assert_allclose(wide(actual), expected, rtol=rounding, atol=summing * scale)


def with_gradients(function, inputs, dy=None):
    """The result and all gradients. The cotangent is the result itself, unless given."""
    y, pull_back = jax.vjp(function, *inputs)
    return y, *pull_back(y if dy is None else dy)


def value_and_gradients(function, inputs, cotangent):
    @jax.jit
    def both(inputs, cotangent):
        value, pull_back = jax.vjp(function, *inputs)
        return value, pull_back(cotangent)

    return both(inputs, cotangent)


def cuda_text(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def custom_calls(function, *args):
    """This package's custom calls in the CUDA lowering, without prefix and version."""
    return re.findall(r"custom_call @jax_ops_(\w+)_v\d+", cuda_text(function, *args))
