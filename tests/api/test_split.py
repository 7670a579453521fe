import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops
from tests import checks
from tests.support import BF16, F32, FLOATS, cuda_text, custom_calls, integers

MOVED = [
    bool,
    jnp.int8,
    jnp.uint16,
    jnp.int32,
    jnp.int64,
    jnp.float8_e4m3fn,
    jnp.complex64,
    jnp.complex128,
]


@given(
    others=st.lists(st.sampled_from([1, 2, 5, 8]), max_size=3),
    sizes=st.lists(st.sampled_from([0, 1, 2, 3, 8, 16, 37, 1025]), min_size=1, max_size=6),
    place=st.integers(0, 3),
    dtype=st.sampled_from(FLOATS + [np.dtype(t) for t in MOVED]),
)
def test_drawn_shapes(others, sizes, place, dtype, implementation):
    axis = min(place, len(others))
    checks.split((*others[:axis], sum(sizes), *others[axis:]), sizes, axis, dtype, implementation)


@pytest.mark.parametrize("dtype", MOVED)
def test_types_that_are_only_moved(dtype, implementation):
    checks.split((3, 40, 3), 40, 1, np.dtype(dtype), implementation)


@pytest.mark.parametrize("implementation", ["cuda", "auto"])
@pytest.mark.parametrize(
    ("shape", "sections", "axis", "dtype"),
    [
        ((9000, 3), 3, -1, BF16),
        ((150, 300), 300, 1, BF16),
        ((70, 1600), 100, 1, F32),
        ((70, 9001), [1] * 40 + [-1, 0, 3], 1, BF16),
        ((50_001,), [7, -1, 20_000], 0, F32),
        ((3, 8401), [4] * 2100 + [1], 1, F32),
        ((5000,), 500, 0, F32),
        ((19, 4001), [1, 1500, 17, -1, 3], 1, np.dtype(np.uint8)),
        ((19, 3003), 3, 1, BF16),
        ((77, 315), 63, 1, BF16),  # rows are staged in vectors, and each begins elsewhere in one
        ((41, 2051), 293, 1, BF16),
        ((67, 533), [3, 10, 1, 27] * 13, 1, np.dtype(np.uint8)),
        ((0, 40), 40, 1, F32),
        ((4, 0), 2, 1, F32),
    ],
    ids=lambda value: str(value)[:20],
)
def test_many_narrow_and_uneven_parts(shape, sections, axis, dtype, implementation):
    checks.split(shape, sections, axis, dtype, implementation)


def test_an_array_that_gets_larger_tiles():
    checks.split((25_001, 90), 6, 1, np.dtype(np.float64))


@pytest.mark.parametrize("width", [3, 4, 301])
def test_parts_with_no_cotangent(width, implementation):
    x = integers(0, (5, 40 * width))
    gradient = jax.grad(
        lambda x: (jax_ops.split(x, 40, 1, implementation=implementation)[1] ** 2).sum()
    )
    np.testing.assert_array_equal(gradient(x), 2 * x * (np.arange(40 * width) // width == 1))


def test_one_custom_call_each_way_and_no_zeros():
    gradient = jax.grad(lambda x: (jax_ops.split(x, 100)[1] ** 2).sum())
    assert custom_calls(gradient, jnp.ones(200)) == ["split", "join"]
    (line,) = (row for row in cuda_text(gradient, jnp.ones(200)).splitlines() if "join" in row)
    assert line.endswith("(tensor<2xf32>) -> tensor<200xf32>")


@pytest.mark.parametrize(("parts", "native"), [(32, False), (33, True)])
def test_the_cpu_has_a_handler_for_many_parts(parts, native):
    traced = jax.jit(lambda x: jax_ops.split(x, parts)).trace(jnp.ones(parts))
    assert (
        "jax_ops_host_split_v1" in traced.lower(lowering_platforms=("cpu",)).as_text()
    ) == native


def test_the_most_parts():
    assert (
        len(jax.eval_shape(lambda x: jax_ops.split(x, np.int64(16384)), jnp.ones(16384))) == 16384
    )


@pytest.mark.parametrize(
    ("sections", "axis", "error", "message"),
    [
        (4, 0, ValueError, "num_or_sections=4 asks for equal parts.* has 6 elements"),
        ([1, 3], 0, ValueError, "adds up to 4.*not jnp.split's cut points"),
        ([7, -1], 0, ValueError, "adds up to 7"),
        ([-1, -1], 0, ValueError, "only one size may be -1"),
        ([8, -2], 0, ValueError, "at least -1, got -2"),
        ([], 0, ValueError, "0 parts"),
        (0, 0, ValueError, "at least 1, got 0"),
        (16385, 0, ValueError, "reshape"),
        (2.0, 0, TypeError, "static int, got 2.0"),
        (2, 1, ValueError, r"axis 1 is out of range for shape \(6,\)"),
    ],
)
def test_errors(sections, axis, error, message):
    with pytest.raises(error, match=f"split: .*{message}"):
        jax_ops.split(np.ones(6), sections, axis)
