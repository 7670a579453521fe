"""The warp-specialized wgrad for TF32, on plans that are drawn at random from its candidates."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from jax_ops._core.extension import native
from jax_ops._core.plans import forcing
from tests import checks
from tests.support import BF16, F32, integers

pytestmark = [
    pytest.mark.emulates("H100 reversed"),
    pytest.mark.parametrize("data_format", ["NCL", "NLC"]),
]


def wish(seed):
    return f"sm90_specialized wgrad|multistage fprop, general fprop@{seed}"


@hypothesis.given(data=st.data())
def test_any_shape(data_format, data):
    pick = lambda *values: data.draw(st.sampled_from(values))
    groups, width, dilation = pick(1, 1, 2), pick(1, 2, 3, 4, 7, 13), pick(1, 1, 2, 3, 9)
    stride = pick(1, 1, 2, 3, 4, 8)
    # The taps then lie apart, and at a stride of 8 no stage has room for them.
    dilation *= pick(1, 1, 30) if data_format == "NLC" and stride < 8 else 1
    checks.conv1d(
        pick(1, 2, 5),
        groups * pick(24, 32, 36, 64, 100, 132),
        (width - 1) * dilation + pick(21, 24, 30, 63, 131),
        width,
        outs=groups * pick(32, 44, 64, 96, 100, 136),
        groups=groups,
        parameter_dtype=pick(F32, F32, BF16),
        data_format=data_format,
        stride=stride,
        dilation=dilation,
        padding=(pick(-2, 0, 1, 2, 3, 40), pick(-1, 0, 1, 19)),
        bias=pick(True, False),
        plan=wish(data.draw(st.integers(1, 1000))),
    )


@pytest.mark.parametrize(
    ("length", "padding"), [(1, (1, 1)), (2, (2, 2)), (3, (0, 0)), (9, (-3, 0))]
)
def test_rows_shorter_than_a_step(length, padding, data_format):
    options = dict(outs=32, groups=1, padding=padding, data_format=data_format, plan=wish(1))
    checks.conv1d(7, 28, length, 3, **options)


@pytest.mark.parametrize(("width", "stride", "dilation"), [(3, 8, 9), (16, 8, 1), (3, 4, 60)])
def test_windows_that_fill_a_stage(width, stride, dilation, data_format):
    dilation = dilation if data_format == "NLC" else min(dilation, 9)
    options = dict(outs=96, groups=1, data_format=data_format, plan=wish(1))
    checks.conv1d(2, 100, 300, width, stride=stride, dilation=dilation, **options)


@pytest.mark.parametrize("shrunk", [False, True])
@pytest.mark.parametrize("seed", [1, 2])
def test_a_block_that_goes_round_its_ring(seed, shrunk, data_format, monkeypatch):
    monkeypatch.setattr(native, "wgrad_workspace", lambda *_: 0)
    options = dict(outs=72, groups=1, padding=(1, 1), data_format=data_format, plan=wish(seed))
    checks.conv1d(5, 56, 403, 3, shrunk=shrunk, **options)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_nan_stays_out_of_the_rows_beside_it(stride, data_format):
    """With channels first, TMA brings the ends of those in place of padding."""
    x, w = integers(0, (2, 24, 37), F32), integers(1, (32, 24, 3), F32)
    x[0, 1, 0] = x[0, 5, -1] = x[1, 10, 1] = x[1, 14, -2] = np.nan
    x = x.swapaxes(1, 2) if data_format == "NLC" else x
    with forcing(wish(1)):
        checks.conv1d_some([x, w], (1,), stride=stride, padding=(2, 1), data_format=data_format)


@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0), (0, None)], ids=str)
def test_operands_that_vmap_shares(in_axes, data_format):
    shape = (2, 21, 24) if data_format == "NLC" else (2, 24, 21)
    with forcing(wish(1)):
        checks.conv1d_mapped(shape, (40, 24, 3), in_axes, F32, data_format=data_format)
