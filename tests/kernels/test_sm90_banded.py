"""The depthwise kernels that make many 16-bit taps on tensor cores."""

import functools

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import jax_ops
from jax_ops._core.plans import forcing
from tests import checks, reference
from tests.support import (
    BF16,
    F16,
    F32,
    assert_exact,
    integers,
)

pytestmark = [pytest.mark.emulates("H100 reversed"), pytest.mark.forcing("sm90_banded,")]

FORMATS = ["NCL", "NLC"]
only_banded = functools.partial(forcing, "sm90_banded")


@pytest.mark.parametrize("data_format", FORMATS)
@hypothesis.given(data=st.data())
def test_any_shape(data_format, data):
    draw = lambda *options: data.draw(st.sampled_from(options))
    dilation, dtype = draw(1, 1, 1, 3), draw(F16, BF16)
    width = draw(1, 8, 17, 26, 31, 33, 57, 64, 100, 121) // dilation + 1
    reach = (width - 1) * dilation
    low = draw(0, reach // 2, reach, data.draw(st.integers(0, reach)))
    first = data_format == "NCL"
    high = reach - low + (draw(0, 0, -8, 264) if first else draw(0, 0, -5, 300))
    hypothesis.assume(width > 4 or (low, high) != (reach, 0))  # those keep one order of sums
    hypothesis.assume(reach >= 4 or not first)
    with only_banded():
        checks.conv1d(
            draw(1, 2),
            draw(3, 33) if first else draw(8, 40),
            draw(16, 256, 264, 520) if first else draw(9, 256, 257, 515),
            width,
            dtype=dtype,
            parameter_dtype=F16 if dtype == F16 else draw(BF16, F32, F16),
            data_format=data_format,
            dilation=dilation,
            padding=(low, high),
            bias=draw(True, False),
        )


@pytest.mark.parametrize("data_format", FORMATS)
def test_blocks_that_take_several_tiles(data_format):
    with only_banded():
        checks.conv1d(270, 8, 264, 9, padding=(4, 4), dtype=BF16, data_format=data_format)


@pytest.mark.parametrize("data_format", FORMATS)
def test_transposed(data_format):
    with only_banded():
        checks.conv_transpose1d(2, 8, 272, 25, padding=(8, 8), dtype=BF16, data_format=data_format)


def test_an_activation_is_applied_forward():
    x, w = integers(0, (2, 3, 264), BF16), integers(1, (3, 1, 31), BF16)
    options = dict(groups=3, padding=(15, 15))
    with only_banded():
        y = jax_ops.conv1d(x, w, activation="relu", implementation="cuda", **options)
        assert_exact(y, reference.conv1d(x, w, activation_name="relu", **options)[0], BF16)


def test_float32_weights_are_not_rounded():
    """Pairs of taps differ in their last bit alone, and meet inputs of opposite signs."""
    x = np.tile(np.array([1, -1], BF16), (1, 2, 136))
    large = np.random.default_rng(0).integers(1 << 20, 1 << 21, (2, 1, 4, 1))
    w = (large + np.arange(2)).reshape(2, 1, 8).astype(F32)
    options = dict(groups=2, padding=(4, 3))
    with only_banded():
        y = jax_ops.conv1d(x, w, implementation="cuda", **options)
        assert_exact(y, reference.conv1d(x, w, **options)[0], BF16)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("padding", [(12, 12), (0, 0), (24, 0)], ids=str)
def test_a_nan_or_an_infinity_reaches_only_its_windows(padding, wanted, data_format):
    shapes = [(2, 8, 776), (8, 1, 25), (8,)]
    inputs = [integers(seed, shape, F16) for seed, shape in enumerate(shapes)]
    for channel, position in enumerate([0, 9, 255, 400, -10, -1]):
        inputs[0][channel % 2, channel, position] = np.nan
    inputs[0][0, 6, 3], inputs[1][6] = np.inf, 1
    if data_format == "NLC":
        inputs[0] = inputs[0].swapaxes(1, 2)
    positive = lambda *arguments: np.abs(integers(*arguments)) + F16.type(1)
    with only_banded():
        checks.conv1d_some(
            inputs, wanted, positive, groups=8, padding=padding, data_format=data_format
        )


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap(in_axes):
    with only_banded():
        checks.conv1d_mapped((2, 5, 264), (5, 1, 21), in_axes, groups=5, padding=(10, 10))
