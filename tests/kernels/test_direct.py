"""The depthwise kernels for 16-bit rows of whole vectors, whose taps lie near their output."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ops._core.plans import forcing
from tests import checks
from tests.support import BF16, F16, integers

pytestmark = pytest.mark.emulates("9.0 reversed")


def only_near():
    return forcing("direct near")


@given(
    batch=st.sampled_from([1, 3, 70]),
    length=st.sampled_from([72, 256, 1048]),
    reach=st.integers(4, 16),
    dilation=st.sampled_from([1, 1, 2, 3]),
    low=st.integers(-2, 8),
    dtype=st.sampled_from([F16, BF16]),
    bias=st.booleans(),
)
def test_drawn_shapes(reach, dilation, low, **options):
    reach -= reach % dilation
    low = max(low, reach - 8)
    options |= dict(width=reach // dilation + 1, dilation=dilation, padding=(low, reach - low))
    with only_near():
        checks.conv1d(channels=3, **options)


def test_threads_that_take_several_vectors():
    with only_near():
        checks.conv1d(3, 70, 21_000, 7, padding=(3, 3), dtype=BF16)


@pytest.mark.parametrize("width", [7, 15])
def test_transposed(width):
    with only_near():
        checks.conv_transpose1d(3, 2, 136, width, padding=(width // 2,) * 2, dtype=BF16)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 1, 2)])
@pytest.mark.parametrize("width", [7, 15])
def test_a_nan_reaches_only_its_windows(width, wanted):
    shapes = [(2, 4, 72), (4, 1, width), (4,)]
    inputs = [integers(seed, shape, F16) for seed, shape in enumerate(shapes)]
    inputs[0][0, 0, -1] = inputs[0][1, 1, 0] = inputs[0][0, 2, 9] = inputs[0][1, 3, -10] = np.nan
    with only_near():
        checks.conv1d_some(inputs, wanted, groups=4, padding=(width // 2,) * 2)
