"""Weak types, signed zeros, NaN, and numbers at the ends of their types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops
from tests.cases.layers import assert_equal
from tests.support import BF16, F16, F32, FLOATS, allowing, integers, with_gradients

KEY = np.array([0, 7], np.uint32)


def convolve(function, x, **kw):
    return function(x[None, None], x[None, None, :2], (1,), "VALID", **kw)


# Ours, and JAX's own.
PAIRS = {
    "clip": (lambda x, **kw: jax_ops.clip(x, 0, 1, **kw), lambda x: jnp.clip(x, 0, 1)),
    "clip-typed": (
        lambda x, **kw: jax_ops.clip(x, F32.type(0), **kw),
        lambda x: jnp.clip(x, F32.type(0)),
    ),
    "clip-bound": (lambda x, **kw: jax_ops.clip(2.0, 0, x, **kw), lambda x: jnp.clip(2.0, 0, x)),
    "expand_as": (
        lambda x, **kw: jax_ops.expand_as(x, (2, 4), **kw),
        lambda x: jnp.broadcast_to(x, (2, 4)),
    ),
    "split": (lambda x, **kw: jax_ops.split(x, 2, **kw)[1], lambda x: jnp.split(x, 2)[1]),
    "dropout": (
        lambda x, **kw: jax_ops.dropout(KEY, x, 0.0, **kw),
        lambda x: jnp.where(np.ones(4, bool), x / 1.0, 0),
    ),
    "hook": (
        lambda x, **kw: convolve(jax_ops.conv_general_dilated, x, **kw),
        lambda x: convolve(lax.conv_general_dilated, x),
    ),
    "accelerate": (
        lambda x, **kw: jax_ops.accelerate(convolve, **kw)(lax.conv_general_dilated, x),
        lambda x: convolve(lax.conv_general_dilated, x),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("dtype", [None, F32], ids=["weak", "strong"])
def test_a_type_is_weak_where_jaxs_own_is(name, dtype, implementation):
    ours, usual = PAIRS[name]
    x, chosen = jnp.full(4, 0.5, dtype), lambda x: ours(x, implementation=implementation)
    assert jax.typeof(chosen(x)) == jax.typeof(jax.jit(chosen)(x)) == jax.typeof(usual(x))
    assert_equal(with_gradients(chosen, [x]), with_gradients(usual, [x]))


def test_a_clipped_number_yields_to_an_array():
    assert (jax_ops.clip(2.0, 0, 1) * jnp.ones(3, BF16)).dtype == BF16
    assert (jax_ops.clip(2, 0, 1) * jnp.ones(3, np.int8)).dtype == np.int8


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_clip_keeps_the_sign_of_zero(dtype, implementation):
    """As in IEEE 754's maximum and minimum, -0 is below +0."""
    x = np.array([-0.0, 0.0], dtype)
    cases = [(-1, 0, [1, 0]), (-0.0, 1, [1, 0]), (0, 1, [0, 0]), (-1, -0.0, [1, 1])]
    with allowing(dtype):
        for *bounds, signs in cases:
            for given in (bounds, [np.full(2, bound, dtype) for bound in bounds]):
                y = jax_ops.clip(x, *given, implementation=implementation)
                assert np.signbit(np.asarray(y)).tolist() == signs, given


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (F16, 0, 1e5),
        (F16, -1e5, 0),
        (F16, 0, np.array([1, 1, 1e5])),
        (F16, 0, [1, 1, 1e5]),
        (BF16, 0, 3.4e38),
        (F32, 0, 10**400),
        (F32, -np.inf, 0),
        (F32, 0, np.nan),
    ],
)
def test_uniform_refuses_bounds_that_are_not_finite(dtype, low, high):
    with pytest.raises(ValueError, match=f"val must be finite in {dtype}"):
        jax_ops.uniform(KEY, 3, dtype, low, high)


def test_also_beside_a_traced_bound():
    with pytest.raises(ValueError, match="maxval must be finite in float16"):
        jax.jit(lambda low: jax_ops.uniform(KEY, 3, F16, low, 1e5))(0.0)
    assert np.isfinite(jax_ops.uniform(KEY, 3, F16, -65504, 65504)).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_traced_rate_of_nan_gives_nan(dtype, implementation):
    drop = lambda x, rate: jax_ops.dropout(KEY, x, rate, implementation=implementation)
    with allowing(dtype):
        x = jnp.ones(100, dtype)
        gradient = jax.grad(lambda *xs: drop(*xs).sum())
        assert all(np.isnan(jax.jit(f)(x, np.nan)).all() for f in (drop, gradient))


def test_lists_of_tracers_are_arrays():
    x, w = integers(0, (2, 3, 8)), integers(1, (3, 4))
    calls = [
        lambda pair: jax_ops.causal_conv1d(x, w, lengths=pair, return_state=True)[1],
        lambda pair: jax_ops.uniform(KEY, 2, minval=pair, maxval=9),
        lambda pair: jax_ops.uniform(KEY, 2, maxval=pair),
        lambda pair: jax_ops.clip(np.int32(4), pair),
    ]
    for call in calls:
        traced = jax.jit(lambda a, call=call: call([a, 5]))(3)
        np.testing.assert_array_equal(traced, call(np.array([3, 5])))
    with pytest.raises(TypeError, match="rate must be a real scalar"):
        jax.jit(lambda rate: jax_ops.dropout(KEY, x, [rate]))(0.5)


@pytest.mark.parametrize(
    ("first", "before", "continues"),
    [
        (np.uint8(255), np.int32(-1), False),
        (np.int32(-1), np.uint8(255), False),
        (np.int8(1), np.int32(257), False),
        (np.uint32(2**32 - 1), np.int32(-1), False),
        (np.uint8(255), np.int32(255), True),
        (np.int8(-1), np.int32(-1), True),
    ],
)
def test_segment_ids_of_two_types_compare_by_value(first, before, continues):
    ones = np.ones((1, 1, 2), F32)
    ids = dict(segment_ids=np.full((1, 2), first), initial_segment_ids=np.full(1, before))
    y = jax_ops.causal_conv1d(ones, np.ones((1, 3), F32), initial_state=ones, **ids)
    assert y.ravel().tolist() == ([3, 3] if continues else [1, 2])


def test_integers_do_not_wrap():
    x, w = integers(0, (1, 2, 4)), integers(1, (2, 3))
    with pytest.raises(ValueError, match="segment_ids holds 0 to 4294967296, which JAX would wrap"):
        jax_ops.causal_conv1d(x, w, segment_ids=np.array([[0, 0, 2**32, 2**32]]))
    state = jax.jit(lambda n: jax_ops.causal_conv1d(x, w, lengths=n, return_state=True)[1])
    np.testing.assert_array_equal(state(np.array([2**32 - 1], np.uint32)), x[..., 2:])
