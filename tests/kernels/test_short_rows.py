"""The depthwise kernels for short rows with channels first."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops
from jax_ops._core.plans import forcing
from tests import checks
from tests.support import (
    BF16,
    F16,
    F32,
    integers,
    value_and_gradients,
)

pytestmark = pytest.mark.emulates("H100 reversed")

SHAPES = dict(
    batch=st.sampled_from([1, 3, 70]),
    channels=st.sampled_from([2, 5, 67, 131]),
    length=st.sampled_from([9, 10, 12, 15, 20]),
    dtype=st.sampled_from([F16, BF16, F32]),
)


def only_short():
    return forcing("short_rows")


@given(width=st.integers(1, 9), lean=st.integers(0, 8), high=st.integers(-1, 4), **SHAPES)
def test_drawn_shapes(width, lean, high, **options):
    low = max(4 - lean, width - 5)
    if options["length"] + low + high >= width:
        with only_short():
            checks.conv1d(width=width, padding=(low, high), **options)


@given(width=st.integers(1, 5), **SHAPES)
def test_drawn_transposed_shapes(width, **options):
    checks.conv_transpose1d(width=width, padding=(width // 2, 0), **options)


@pytest.mark.parametrize("shape", [(9001, 67, 3), (2201, 260, 4), (5, 2, 1)])
def test_blocks_that_take_several_spans_and_tiles(shape):
    with only_short():
        checks.conv1d(*shape, 3, padding=(1, 1), dtype=BF16)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 1, 2)])
@pytest.mark.parametrize("length", [11, 12])
def test_a_nan_reaches_only_its_windows(length, wanted):
    inputs = [integers(0, (2, 4, length)), integers(1, (4, 1, 3)), integers(2, (4,))]
    inputs[0][0, 0, -1] = inputs[0][1, 1, 0] = np.nan
    with only_short():
        checks.conv1d_some(inputs, wanted, groups=4, padding=(2, 0))


@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
def test_groups_that_begin_within_a_vector(axes):
    shapes = [(3, 5, 7), (5, 1, 3)]
    inputs = [integers(i, (3,) * (axes[i] == 0) + shapes[i], BF16) for i in range(2)]
    dy = integers(2, (3, 3, 5, 7), BF16)
    conv = functools.partial(jax_ops.conv1d, groups=5, padding=1)
    ours, plain = (
        jax.vmap(functools.partial(conv, implementation=i), axes) for i in ("cuda", "xla")
    )
    with only_short():
        actual = jax.block_until_ready(value_and_gradients(ours, inputs, dy))
    jax.tree.map(np.testing.assert_array_equal, actual, value_and_gradients(plain, inputs, dy))
