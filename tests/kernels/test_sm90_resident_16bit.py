"""16-bit dense layers with few channels in a group, on plans that are drawn at random."""

import functools
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jax_ops
from jax_ops._conv import dense
from jax_ops._core.plans import forcing
from tests import checks
from tests.cases.resident import IN_16_BITS
from tests.support import BF16, F16, F32, assert_exact, integers

pytestmark = pytest.mark.emulates("H100 reversed")

FORMATS = ["NCL", "NLC"]
SIZES = st.sampled_from([5, 8, 9, 16, 16, 22, 24, 32, 45, 48, 64])


def resident(seed, others=""):
    return forcing(f"sm90_resident_16bit{others}@{seed}")


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("name", IN_16_BITS)
def test_the_kernel_does_all_the_work(name, data_format):
    shape, options = IN_16_BITS[name]
    with resident(len(name)):
        checks.conv1d(*shape, **{"groups": 1, **options}, dtype=BF16, data_format=data_format)


@pytest.mark.parametrize("data_format", FORMATS)
@hypothesis.given(data=st.data())
def test_any_shape(data_format, data):
    draw = lambda *options: data.draw(st.sampled_from(options))
    groups, width, stride = draw(1, 1, 1, 2, 4), draw(1, 2, 3, 3, 4), draw(1, 1, 1, 2, 3)
    dilation = draw(1, 1, 2, 16, 64) if stride == 1 else 1
    reach, dtype = (width - 1) * dilation, draw(F16, BF16)
    with resident(data.draw(st.integers(0, 1000))):
        checks.conv1d(
            draw(1, 2, 7),
            groups * data.draw(SIZES),
            reach + draw(1, 8, 12, 33, 64, 136, 203),
            width,
            outs=groups * data.draw(SIZES),
            groups=groups,
            dtype=dtype,
            parameter_dtype=draw(dtype, F32, BF16),
            data_format=data_format,
            stride=stride,
            dilation=dilation,
            padding=(draw(0, reach // 2, reach), draw(0, 0, reach // 2, 8, 70)),
            bias=draw(True, False),
            activation=draw(None, None, "relu"),
        )


@pytest.mark.parametrize("data_format", FORMATS)
@hypothesis.given(data=st.data())
def test_any_shape_whose_jobs_can_share_x(data_format, data):
    draw = lambda *options: data.draw(st.sampled_from(options))
    channels, width = draw((8, 19), (13, 9), (16, 16), (27, 5), (32, 8), (32, 13), (59, 3), (64, 6))
    dilation = draw(1, 1, 2, 7)
    reach = (width - 1) * dilation
    with resident(data.draw(st.integers(0, 1000))):
        checks.conv1d(
            draw(1, 2, 7),
            channels,
            reach + draw(1, 12, 64, 127, 256, 579),
            width,
            outs=draw(5, 16, 23, 32),
            groups=1,
            dtype=draw(F16, BF16),
            data_format=data_format,
            dilation=dilation,
            padding=(draw(0, 1, reach // 2, reach), draw(0, reach // 2, reach, 70)),
            bias=draw(True, False),
        )


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("shape", [(37, 8, 520, 3), (301, 9, 9, 3)], ids=["long", "short"])
def test_one_block_takes_dozens_of_tiles(shape, data_format):
    """With no workspace, there is no room for the sums of a second block."""
    with resident(1), mock.patch.object(dense.Backward, "workspace", lambda *_: 0):
        checks.conv1d(*shape, groups=1, padding=(1, 1), dtype=BF16, data_format=data_format)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("seed", range(4))
def test_a_block_that_begins_at_the_end_of_a_row(seed, data_format):
    """With 44 groups, three blocks share each. Some warpgroups idle in the first tile."""
    options = dict(groups=44, padding=(1, 1), bias=True, dtype=BF16, data_format=data_format)
    with resident(seed):
        checks.conv1d(3, 44 * 8, 265, 3, **options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(
    ("channels", "outs", "width", "stride"), [(128, 64, 4, 2), (40, 9, 16, 8), (16, 32, 5, 3)]
)
def test_upsampling(channels, outs, width, stride, data_format):
    options = dict(outs=outs, groups=1, stride=stride, padding=(1, 2), data_format=data_format)
    with resident(width, ", multistage wgrad|multistage fprop"):
        checks.conv_transpose1d(2, channels, 72, width, dtype=F16, **options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(
    ("length", "options"),
    [
        (136, dict(padding=(0, 0))),
        (131, dict(padding=(2, 0), stride=2)),
        (12, dict(padding=(1, 1))),
        (1200, dict(padding=(576, 576), dilation=576)),
    ],
    ids=["valid", "strided", "short", "dilated"],
)
def test_nan_reaches_only_its_windows_and_taps(length, options, data_format):
    with resident(length):
        checks.conv1d_nans(9, length, BF16, data_format, **options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.parametrize(("length", "low"), [(131, 0), (128, 2), (12, 1)])
@pytest.mark.parametrize(("channels", "width"), [(64, 3), (32, 7), (16, 11)])
def test_nan_reaches_only_its_taps_of_several_jobs(channels, width, length, low, seed, data_format):
    """Some of these plans read x once for all of a warpgroup's jobs."""
    with resident(seed):
        checks.conv1d_nans(channels, length, F16, data_format, width, padding=(low, low))


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("shape", [(2, 136, 16), (5, 11, 16), (3, 37, 7)], ids=str)
def test_vmap(shape, in_axes):
    options = dict(padding=(1, 1), data_format="NLC")
    with resident(shape[1]):
        checks.conv1d_mapped(shape, (shape[2], shape[2], 3), in_axes, **options)


@pytest.mark.parametrize("data_format", FORMATS)
def test_the_gradient_of_an_input_that_no_window_fits_is_zero(data_format):
    x = integers(0, (2, 8, 8), BF16)
    function = functools.partial(
        jax_ops.conv1d,
        weight=integers(1, (8, 8, 9), BF16),
        data_format=data_format,
        implementation="cuda",
    )
    with resident(1, ","):
        y, pull_back = jax.vjp(function, x)
        assert_exact(*pull_back(y), np.zeros(x.shape), BF16)
