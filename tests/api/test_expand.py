import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops
from tests import checks, reference
from tests.support import BF16, F16, F32, FLOATS, assert_close, custom_calls, normal


@st.composite
def broadcasts(draw):
    target = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 16, 33, 130]), max_size=5))
    while np.prod(target) > 100_000:
        target.pop(0)
    kept = [size if draw(st.booleans()) else 1 for size in target]
    return tuple(kept[draw(st.integers(0, len(kept))) // 2 :]), tuple(target)


@given(shapes=broadcasts(), dtype=st.sampled_from(FLOATS))
def test_drawn_shapes(shapes, dtype, implementation):
    checks.expand_as(*shapes, dtype, implementation)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("shape", "target"),
    [
        ((1785, 1), (1785, 128)),
        ((5, 1, 1), (5, 128, 128)),
        ((3, 1), (3, 200_001)),
        ((1, 3), (40_000, 3)),
        ((1, 3), (40_001, 3)),
        ((7001, 1), (7001, 3)),
        ((1, 20, 1, 1), (30, 20, 7, 9)),
        ((6, 1, 4), (6, 3000, 4)),
        ((2, 1, 520), (2, 4, 520)),
        ((1001,), (70, 1001)),
        ((37,), (2051, 37)),
        ((40, 1, 33), (40, 9, 33)),
        ((2001, 1, 5), (2001, 7, 5)),
        ((1, 5, 1, 7), (301, 5, 17, 7)),
        ((1, 3, 1), (1003, 3, 49)),
        ((1, 3, 1), (37, 3, 1001)),
        ((1, 3, 1), (3, 3, 20_003)),
        ((2, 1, 3, 1), (2, 30, 3, 520)),
        ((), (70_000,)),
        ((2, 1) * 7, (2,) * 14),
        ((1, 4), (0, 4)),
        ((0, 1), (0, 4)),
    ],
)
def test_kinds_of_axes(shape, target, dtype):
    checks.expand_as(shape, target, dtype)


@pytest.mark.parametrize(("shape", "target"), [((1, 3), (2_900_001, 3)), ((9001, 1), (9001, 807))])
def test_threads_that_write_several_vectors(shape, target):
    checks.expand_as(shape, target)


@pytest.mark.parametrize(
    "dtype",
    [bool, jnp.int8, jnp.uint16, jnp.int64, jnp.float8_e4m3fn, jnp.complex64, jnp.complex128],
)
def test_types_that_are_only_moved(dtype, implementation):
    checks.expand_as((3, 1, 5), (2, 3, 7, 5), np.dtype(dtype), implementation)


@pytest.mark.parametrize("dtype", [jnp.complex64, jnp.float8_e5m2])
def test_gradients_with_no_kernel_take_the_plain_path(dtype, implementation):
    function = lambda x: jax_ops.expand_as(x, (4, 3), implementation=implementation)
    (dx,) = jax.vjp(function, jnp.ones(3, dtype))[1](jnp.ones((4, 3), dtype))
    np.testing.assert_array_equal(dx, np.full(3, 4, dtype), strict=True)


def gradient(dy, shape, implementation):
    function = lambda x: jax_ops.expand_as(x, dy, implementation=implementation)
    return jax.vjp(function, jnp.zeros(shape, dy.dtype))[1](dy)[0]


def test_sums_round_once(implementation):
    assert gradient(np.array([4096, 1, 1, 1, 1, 1, 1, 1, -4096], F16), (), implementation) == 7
    assert gradient(np.ones(1600, BF16), (), implementation) == 1600
    dy = normal(0, (3000, 24), BF16)
    assert_close(gradient(dy, (24,), implementation), reference.sum_to(dy, (24,)), BF16)


def test_a_nan_stays_in_its_row(implementation):
    dy = np.ones((3, 21), F16)
    dy[1, 0], dy[1, -1] = np.nan, np.inf
    np.testing.assert_array_equal(gradient(dy, (3, 1), implementation)[:, 0], [21, np.nan, 21])


def test_kinds_of_target():
    for target in (np.zeros((2, 3), bool), jax.ShapeDtypeStruct((2, 3), F16), [np.int64(2), 3]):
        np.testing.assert_array_equal(
            jax_ops.expand_as(1.5, target), np.full((2, 3), 1.5, F32), strict=True
        )


def test_custom_calls():
    function = lambda x: jnp.sin(jax_ops.expand_as(x, (4, 3))).sum()
    assert custom_calls(jax.grad(function), jnp.ones(3)) == ["broadcast", "reduce"]


@pytest.mark.parametrize(
    ("x", "target", "error", "message"),
    [
        (np.ones(3), (2, 4), ValueError, r"x has shape \(3,\).*\(2, 4\)"),
        (np.ones((1, 3)), (3,), ValueError, "does not broadcast"),
        (np.ones(3), (-1, 3), ValueError, "target must be at least 0, got -1"),
        (np.ones(3), (2.0, 3), TypeError, "static int, got 2.0"),
        (np.ones(3), "ab", TypeError, "target must be"),
        (None, (3,), TypeError, "x must be an array"),
        (np.ones(3, jnp.int4), (3,), TypeError, "int4"),
    ],
)
def test_errors(x, target, error, message):
    with pytest.raises(error, match=f"expand_as: .*{message}"):
        jax_ops.expand_as(x, target)


def test_the_gradient_of_a_python_scalar_without_jit(implementation):
    with jax.disable_jit():
        assert jax.grad(lambda x: jax_ops.expand_as(x, (), implementation=implementation))(2.0) == 1
