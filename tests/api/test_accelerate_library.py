"""`accelerate` around the functions that JAX itself builds on a convolution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import signal

import jax_ops
from tests.support import F32, custom_calls, integers

_ROWS, _FILTERS = (2, 3, 9), (4, 3, 3)


def _patches(x, scale):
    return lax.conv_general_dilated_patches(x * scale, [3], [2], "SAME", rhs_dilation=[2])


FUNCTIONS = {
    "convolve": (jnp.convolve, (9,), (4,)),
    "convolve-longer": (functools.partial(jnp.convolve, mode="same"), (3,), (8,)),
    "correlate": (functools.partial(jnp.correlate, mode="valid"), (9,), (9,)),
    "polymul": (jnp.polymul, (3,), (5,)),
    "signal": (functools.partial(signal.correlate, mode="same", method="direct"), (9,), (4,)),
    "column": (signal.convolve2d, (7, 3), (4, 1)),
    "mapped": (jax.vmap(jnp.convolve), (3, 9), (3, 4)),
    "conv": (
        functools.partial(lax.conv, window_strides=[2], padding="SAME_LOWER"),
        _ROWS,
        _FILTERS,
    ),
    "conv_transpose": (lambda x, w: lax.conv_transpose(x, w, [3], "SAME"), _ROWS, (2, 9, 4)),
    "patches": (_patches, _ROWS, _ROWS),
    "local": (
        lambda x, w: lax.conv_general_dilated_local(x, w, [1], "VALID", [3]),
        _ROWS,
        (4, 9, 7),
    ),
}


def derivatives(function, *args):
    """Each order of the two modes, to the second. All sums are of small whole numbers."""
    forward = lambda f: lambda *xs: jax.jvp(f, xs, tuple(-x for x in args))
    loss = lambda f: lambda *xs: sum(y.sum() + y.ravel()[0] for y in jax.tree.leaves(f(*xs)))
    reverse = lambda f: jax.grad(loss(f), (0, 1))
    modes = forward, reverse
    return [outer(inner(function))(*args) for outer in modes for inner in modes]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_derivatives_are_those_of_lax(name):
    function, *shapes = FUNCTIONS[name]
    args = [integers(seed, shape, F32) for seed, shape in enumerate(shapes)]
    ours = jax_ops.accelerate(function, implementation="cuda")
    assert custom_calls(ours, *args)
    actual, expected = (jax.jit(derivatives, static_argnums=0)(f, *args) for f in (ours, function))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)
