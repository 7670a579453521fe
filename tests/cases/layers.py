"""Real Flax and Equinox layers as pure functions, and comparisons with their originals."""

import re

import equinox as eqx
import jax
import numpy as np
from flax import linen, nnx

from tests.support import cuda_text, integers, value_and_gradients


def whole_numbers(tree):
    """Parameters with which every sum is exact, under TF32 too, and no bias is zero."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(integers(i, x.shape, x.dtype) for i, x in enumerate(leaves, 1))


def nnx_layer(kind, *args, **options):
    """(function of parameters and input, parameters)"""
    graph, state = nnx.split(kind(*args, **options, rngs=nnx.Rngs(0)))
    return lambda state, x: nnx.merge(graph, state)(x), whole_numbers(state)


def linen_layer(x, *args, **options):
    layer = linen.Conv(*args, **options)
    return layer.apply, whole_numbers(jax.eval_shape(layer.init, jax.random.key(0), x))


def equinox_layer(kind, *args, **options):
    layer = kind(*args, **options, key=jax.random.key(0))
    arrays, rest = eqx.partition(layer, eqx.is_array)
    return lambda arrays, x: jax.vmap(eqx.combine(arrays, rest))(x), whole_numbers(arrays)


def assert_equal(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def assert_same_function(ours, original, *inputs):
    result = jax.eval_shape(original, *inputs)
    cotangent = integers(99, result.shape, result.dtype)
    # cuDNN may choose an FFT, whose sums of whole numbers are not exact.
    with jax.default_device(jax.devices("cpu")[0]):
        expected = value_and_gradients(original, inputs, cotangent)
    assert_equal(value_and_gradients(ours, inputs, cotangent), expected)


def operations(function, *args):
    """The names of the StableHLO operations in the CUDA lowering."""
    return set(re.findall(r"stablehlo\.(\w+)", cuda_text(function, *args)))
