"""The banded kernel for depthwise filters of any length."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import jax_ops
from tests import checks, emulator, reference
from tests.support import BF16, F16, F32, assert_close, integers, normal, value_and_gradients

pytestmark = [pytest.mark.emulates("H100 reversed"), pytest.mark.forcing("sm90_banded long")]


@hypothesis.given(data=st.data())
def test_any_shape(data):
    draw = lambda *options: data.draw(st.sampled_from(options))
    width, dilation, dtype = (
        draw(146, 300, 1008, 1009, 1100, 2100),
        draw(1, 1, 3),
        draw(F16, BF16, F32),
    )
    reach, length = (width - 1) * dilation, draw(1, 7, 1024, 1025, 2200)
    low = draw(0, reach // 2, reach, reach + 1500, -3 * (length > 3))
    checks.conv1d(
        draw(1, 2),
        2,
        length,
        width,
        dtype=dtype,
        parameter_dtype=draw(dtype, F32),
        data_format=draw("NCL", "NLC"),
        dilation=dilation,
        padding=(low, reach - low + draw(0, 0, 5, 1030)),
        bias=draw(True, False),
    )


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_an_activation(dtype):
    checks.conv1d(2, 3, 400, 200, padding=(199, 0), activation="silu", dtype=dtype)


def test_transposed():
    checks.conv_transpose1d(2, 3, 272, 250, padding=(8, 100), dtype=BF16)


def test_a_state():
    checks.causal_conv1d(2, 3, 100, 200, dtype=BF16)


def test_float32_is_not_rounded():
    inputs, options = (
        [normal(0, (1, 2, 1500)), normal(1, (2, 1, 1200))],
        dict(groups=2, padding=(1199, 0)),
    )
    expected, pull_back = reference.conv1d(*inputs, **options)
    function, dy = (
        lambda *xs: jax_ops.conv1d(*xs, implementation="cuda", **options),
        normal(2, expected.shape),
    )
    y, gradients = value_and_gradients(function, inputs, dy)
    for got, wanted in zip((y, *gradients), (expected, *pull_back(dy)), strict=False):
        assert_close(got, wanted, F32)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("padding", [(70, 79), (0, 0), (149, 0)], ids=str)
def test_a_nan_or_an_infinity_reaches_only_its_windows(padding, wanted):
    inputs = [integers(seed, shape) for seed, shape in enumerate([(2, 6, 1300), (6, 1, 150), (6,)])]
    for channel, position in enumerate([0, 9, 1023, -10, -1]):
        inputs[0][channel % 2, channel, position] = np.nan
    inputs[0][0, 5, 3], inputs[1][5] = np.inf, 1
    positive = lambda *arguments: np.abs(integers(*arguments)) + F32.type(1)
    checks.conv1d_some(inputs, wanted, positive, groups=6, padding=padding)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap(in_axes):
    checks.conv1d_mapped((2, 3, 100), (3, 1, 160), in_axes, groups=3, padding=(80, 80))


@pytest.mark.host
def test_taps_that_meet_only_padding_cost_nothing():
    def work(width):
        before, x, w = emulator.work(), np.ones((1, 1, 1024), BF16), np.ones((1, width), BF16)
        jax_ops.causal_conv1d(x, w, implementation="cuda").block_until_ready()
        return emulator.work() - before

    assert work(50_000) == work(1024)
