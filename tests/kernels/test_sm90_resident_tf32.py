"""TF32 layers with stride 1 whose weights stay in shared memory, on plans drawn at random."""

from unittest import mock

import hypothesis
import hypothesis.strategies as st
import pytest

import jax_ops
from jax_ops._conv import dense
from jax_ops._core.plans import forcing
from tests import checks, reference
from tests.cases.resident import IN_TF32
from tests.support import F32, assert_exact, integers

pytestmark = pytest.mark.emulates("H100 reversed")

FORMATS = ["NCL", "NLC"]
SIZES = st.sampled_from([8, 12, 32, 36, 64])


def resident(seed, others=""):
    return forcing(f"sm90_resident_tf32{others}@{seed}")


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("name", IN_TF32)
def test_the_kernel_does_all_the_work(name, data_format):
    shape, options = IN_TF32[name]
    with resident(len(name)):
        checks.conv1d(*shape, **{"groups": 1, **options}, data_format=data_format)


@pytest.mark.parametrize("data_format", FORMATS)
@hypothesis.given(data=st.data())
def test_any_shape(data_format, data):
    draw = lambda *options: data.draw(st.sampled_from(options))
    groups, width, dilation = draw(1, 1, 1, 2), draw(1, 2, 3, 3, 5), draw(1, 1, 2, 7, 64)
    reach = (width - 1) * dilation
    low = draw(0, reach // 2, reach)
    with resident(data.draw(st.integers(0, 1000))):
        checks.conv1d(
            draw(1, 2, 3),
            groups * data.draw(SIZES),
            reach // 4 * 4 + draw(4, 12, 64, 136),
            width,
            outs=groups * data.draw(SIZES),
            groups=groups,
            data_format=data_format,
            dilation=dilation,
            padding=(low, draw(0, 0, 8, 72) + (reach - low) % draw(4, 1 << 10)),
            bias=draw(True, False),
            activation=draw(None, None, "relu"),
        )


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("groups", "channels", "outs", "length"),
    [(67, 8, 9, 1092), (1, 24, 150, 132), (1, 136, 37, 68), (2, 8, 264, 68)],
    ids=["warpgroups take turns", "tiles of outs", "chunks", "whole vectors of outs"],
)
def test_fprop_alone(groups, channels, outs, length, seed, data_format):
    """With 67 groups each has one block, whose tiles go round the ring more than once."""
    x = integers(0, (1, groups * channels, length))
    x = x.swapaxes(1, 2) if data_format == "NLC" else x
    inputs = x, integers(1, (groups * outs, channels, 2)), integers(2, groups * outs)
    options, activation = dict(groups=groups, data_format=data_format), [None, "relu"][seed]
    expected, _ = reference.conv1d(*inputs, activation_name=activation, **options)
    with resident(seed):
        y = jax_ops.conv1d(*inputs, activation=activation, implementation="cuda", **options)
        assert_exact(y, expected, F32)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_one_block_takes_dozens_of_tiles(seed, data_format):
    """With no workspace, there is no room for the sums of a second block."""
    with resident(seed), mock.patch.object(dense.Backward, "workspace", lambda *_: 0):
        checks.conv1d(5, 8, 324, 3, outs=68, groups=1, padding=(1, 1), data_format=data_format)


@pytest.mark.parametrize("data_format", FORMATS)
def test_a_transposed_convolution_with_a_bias(data_format):
    with resident(1, ", multistage"):
        checks.conv_transpose1d(
            2, 40, 72, 3, outs=24, groups=1, padding=(1, 1), data_format=data_format
        )


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(
    ("length", "options"),
    [
        (128, dict(padding=(0, 2))),
        (12, dict(padding=(1, 1))),
        (392, dict(padding=(0, 0), dilation=2)),
        (600, dict(padding=(288, 288), dilation=288)),
    ],
    ids=["ahead", "short", "valid", "dilated"],
)
def test_nan_reaches_only_its_windows_and_taps(length, options, data_format):
    with resident(length):
        checks.conv1d_nans(12, length, F32, data_format, **options)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("data_format", FORMATS)
def test_vmap(data_format, in_axes):
    shape = (2, 136, 16) if data_format == "NLC" else (2, 16, 136)
    with resident(1):
        checks.conv1d_mapped(
            shape, (24, 16, 3), in_axes, F32, padding=(1, 1), data_format=data_format
        )
