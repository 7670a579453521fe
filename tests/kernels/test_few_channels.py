"""Dense layers with very few channels on one side."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from jax_ops._core.plans import forcing
from tests import checks
from tests.support import BF16, F16, F32, integers

pytestmark = [pytest.mark.emulates("H100 reversed"), pytest.mark.forcing("few_channels,")]

FORMATS = ["NCL", "NLC"]
WIDE = st.sampled_from([12, 24, 32, 36, 64, 72, 136, 300, 512, 532])
LENGTHS = st.sampled_from([20, 64, 132, 256, 520])
PADDINGS = st.tuples(st.integers(-2, 20), st.sampled_from([-3, 0, 1, 4, 150]))
# Channels and taps.
THIN = st.sampled_from([(1, 1), (1, 3), (1, 10), (1, 16), (2, 2), (2, 7), (3, 5), (4, 1), (4, 4)])
COMMON = dict(
    data_format=st.sampled_from(FORMATS),
    dtype=st.sampled_from([F16, BF16, F32]),
    batch=st.integers(1, 3),
    length=LENGTHS,
    padding=PADDINGS,
    dilation=st.sampled_from([1, 1, 1, 2, 9]),
    bias=st.booleans(),
    activation=st.sampled_from([None, None, "relu", "silu"]),
)


@hypothesis.given(thin=THIN, outs=WIDE, stride=st.sampled_from([1, 1, 2, 5, 23]), **COMMON)
def test_few_channels_in(thin, **options):
    checks.conv1d(channels=thin[0], width=thin[1], groups=1, parameter_dtype=BF16, **options)


@hypothesis.given(thin=THIN, channels=WIDE, **COMMON)
def test_few_channels_out(thin, **options):
    checks.conv1d(outs=thin[0], width=thin[1], groups=1, parameter_dtype=BF16, **options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("channels", "outs"), [(2, 40), (40, 2)])
@pytest.mark.parametrize("rows", [2, 300], ids=["one tile a block", "several"])
def test_these_kernels_do_all_the_work(rows, channels, outs, dtype, data_format):
    options = dict(groups=1, padding=(3, 3), parameter_dtype=F16, data_format=data_format)
    with forcing("few_channels"):
        checks.conv1d(rows, channels, 136, 7, outs=outs, dtype=dtype, **options)


@pytest.mark.parametrize(("channels", "outs", "length"), [(1, 33, 380), (2, 72, 292), (13, 1, 388)])
def test_rows_that_begin_halfway_through_a_sector(channels, outs, length):
    """So many that squares overlap. With an odd number of channels, batch rows alternate too."""
    options = dict(groups=1, padding=(1, 1), activation="relu", parameter_dtype=F16)
    with forcing("few_channels"):
        checks.conv1d(140, channels, length, 3, outs=outs, **options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(("outs", "width", "stride"), [(1, 16, 8), (2, 5, 3), (3, 2, 4)])
def test_upsampling_to_few_channels(outs, width, stride, data_format):
    options = dict(outs=outs, groups=1, stride=stride, dtype=BF16, data_format=data_format)
    with forcing("few_channels"):
        checks.conv_transpose1d(2, 72, 200, width, **options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("padding", [(0, 0), (2, 2), (4, 0)], ids=str)
@pytest.mark.parametrize("position", [0, 1, 70, 134, 135])
@pytest.mark.parametrize(("channels", "outs"), [(2, 40), (40, 2)])
def test_nan_reaches_only_its_windows_and_taps(channels, outs, position, padding, data_format):
    x, w = integers(0, (2, channels, 136), BF16), integers(1, (outs, channels, 5), BF16)
    x[1, -1, position] = np.nan
    x = x.swapaxes(1, 2) if data_format == "NLC" else x
    checks.conv1d_some([x, w], (0, 1), padding=padding, data_format=data_format)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)], ids=str)
@pytest.mark.parametrize(("channels", "outs"), [(2, 40), (40, 2)])
def test_vmap(channels, outs, in_axes):
    with forcing("few_channels"):
        checks.conv1d_mapped((2, channels, 136), (outs, channels, 3), in_axes, padding=(1, 1))
