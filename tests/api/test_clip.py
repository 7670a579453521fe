import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops
from tests import checks
from tests.support import (
    BF16,
    F16,
    F32,
    FLOATS,
    allowing,
    cuda_text,
    custom_calls,
    integers,
    value_and_gradients,
)


@st.composite
def operands(draw):
    whole = draw(st.lists(st.sampled_from([1, 2, 3, 8, 21, 40]), max_size=3))
    part = st.tuples(*(st.sampled_from([size, 1]) for size in whole))
    bound = st.one_of(part, part.map(lambda shape: shape[1:]), st.none(), st.integers(-2, 2))
    return draw(st.one_of(st.just(tuple(whole)), part)), draw(bound), draw(bound)


@given(shapes=operands(), dtype=st.sampled_from([*FLOATS, np.dtype(np.int8), np.dtype(np.int64)]))
def test_drawn_shapes(shapes, dtype, implementation):
    checks.clip(*shapes, dtype, implementation)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3000, 24), (24,), (24,)),
        ((40, 6, 9, 11), (6, 1, 1), (6, 1, 1)),
        ((1003, 5, 49), (5, 1), 1),
        ((1003, 5, 49), (5, 1), (49,)),
        ((9, 3, 5001), (3, 1), (3, 1)),
        ((9, 3, 5001), (3, 1), (5001,)),
        ((3001, 3), (3,), (3,)),
        ((3001, 3), (3001, 1), 1),
        ((3000, 24), (24,), ()),
        ((50, 37), (50, 1), (37,)),
        ((50, 37), (50, 37), (37,)),
        ((90_001,), (), None),
        ((0, 3), (3,), (1, 1)),
    ],
)
def test_kinds_of_bounds(shapes):
    checks.clip(*shapes, BF16)


def test_ties_share_the_gradient(implementation):
    loss = lambda x: jax_ops.clip(x, -1, 1, implementation=implementation).sum()
    np.testing.assert_array_equal(jax.grad(loss)(jnp.arange(-2.0, 3)), [0, 0.5, 1, 0.5, 0])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("used", [(0, 1, 2), (0, 1), (0, 2)])
def test_special_values_agree_with_jnp(dtype, used, implementation):
    values = np.array([-np.inf, -1, 0, 1, np.inf, np.nan], dtype)
    grids = [grid.ravel() for grid in np.meshgrid(values, values, values)]
    inputs = [grid if slot in used else None for slot, grid in enumerate(grids)]
    ours = lambda *xs: jax_ops.clip(*xs, implementation=implementation)
    with allowing(dtype):
        results = [value_and_gradients(f, inputs, np.ones_like(grids[0])) for f in (ours, jnp.clip)]
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.float64(a), np.float64(b)), *results)


def test_a_constant_nan_bound(implementation):
    assert jnp.isnan(jax_ops.clip(0.0, float("nan"), implementation=implementation))


@pytest.mark.parametrize("implementation", ["cuda", "auto"])
def test_a_clipped_element_drops_an_infinite_cotangent(implementation):
    function = lambda x: jax_ops.clip(x, -1, 1, implementation=implementation)
    _, (dx,) = value_and_gradients(function, [jnp.array([5.0, 0])], jnp.full(2, np.inf))
    np.testing.assert_array_equal(dx, [0, np.inf])


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (np.int32, 0.5, 2),
        (np.int8, np.int32(-1), None),
        (BF16, -0.3, 1e40),
        (F16, np.float32(0.1), np.ones(5, BF16)),
        (np.uint8, 1, np.full(5, 2, np.int8)),
        (bool, 0, 0.5),
    ],
)
def test_promotion(dtype, low, high, implementation):
    x = integers(0, (5,), dtype)
    with jax.numpy_dtype_promotion("standard"), np.errstate(over="ignore"):
        y, expected = (
            jax_ops.clip(x, low, high, implementation=implementation),
            jnp.clip(x, low, high),
        )
    np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64])
def test_python_integers_saturate(dtype, implementation):
    x = np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    function = lambda x, low, high: jax_ops.clip(x, low, high, implementation=implementation)
    with allowing(dtype):
        np.testing.assert_array_equal(function(x, -(2**70), 2**70), x, strict=True)
        np.testing.assert_array_equal(
            jax.jit(function)(x, -1000, 1000), np.clip(x, -1000, 1000), strict=True
        )


def test_constant_bounds_are_no_operands():
    text = cuda_text(
        lambda x: jax_ops.clip(x, -0.5, np.float32(2), implementation="cuda"), jnp.ones(4)
    )
    assert "@jax_ops_clip_v1(%0)" in text and "stablehlo.constant" not in text


def test_one_backward_pass():
    loss = lambda *xs: (jax_ops.clip(*xs) ** 2).sum()
    args = jnp.ones((5, 4)), jnp.ones(4), jnp.ones(4)
    assert custom_calls(jax.grad(loss, (0, 1, 2)), *args) == ["clip", "clip_backward"]
    (line,) = (
        row for row in cuda_text(jax.grad(loss, 1), *args).splitlines() if "clip_backward" in row
    )
    assert line.endswith("-> tensor<1x4xf32>")


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((np.ones(3, F32), np.ones(4, F32)), ValueError, r"x \(3,\), min \(4,\)"),
        ((np.ones(3, np.complex64), 0), TypeError, "promote to complex64"),
        ((np.ones(3, F32), "0"), TypeError, "min must be an array or a number, got '0'"),
    ],
)
def test_errors(args, error, message):
    with pytest.raises(error, match=f"clip: .*{message}"):
        jax_ops.clip(*args)
