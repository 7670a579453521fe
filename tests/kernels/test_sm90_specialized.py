"""The warp-specialized kernel, on plans that are drawn at random from its candidates."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jax_ops
from jax_ops._core.plans import forcing
from tests import checks, reference
from tests.support import BF16, F16, F32, assert_exact, integers, value_and_gradients

pytestmark = pytest.mark.emulates("H100 reversed")

FORMATS = ["NCL", "NLC"]
SIZES = st.sampled_from([2, 3, 8, 9, 16, 17, 24, 42, 48, 64, 90, 128])
SEEDS = st.integers(1, 1000)


def specialized(seed):
    """The general kernel fills the positions that no tap reaches."""
    return forcing(f"sm90_specialized, general fprop|multistage wgrad@{seed}")


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@hypothesis.given(data=st.data())
def test_any_shape(dtype, data_format, data):
    groups, width = (
        data.draw(st.sampled_from([1, 1, 2])),
        data.draw(st.sampled_from([1, 2, 3, 4, 7])),
    )
    stride = data.draw(st.sampled_from([1, 1, 2, 3, 4]))
    dilation = data.draw(st.sampled_from([1, 1, 2, 3, 20]))
    with specialized(data.draw(SEEDS)):
        checks.conv1d(
            data.draw(st.sampled_from([1, 2, 7])),
            groups * data.draw(SIZES),
            (width - 1) * dilation + data.draw(st.sampled_from([5, 8, 12, 33, 64, 70])),
            width,
            outs=groups * data.draw(SIZES),
            groups=groups,
            dtype=dtype,
            parameter_dtype=data.draw(st.sampled_from([dtype, dtype, F32, BF16])),
            data_format=data_format,
            stride=stride,
            dilation=dilation,
            padding=data.draw(st.tuples(st.integers(-2, 5), st.sampled_from([-1, 0, 1, 4]))),
            bias=data.draw(st.booleans()),
            activation=data.draw(st.sampled_from([None, None, "relu"])),
        )


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("seed", [1, 3, 4, 5])
def test_blocks_that_take_several_items(seed, data_format):
    """Each group has biases of its own. Five do not divide the grid, so blocks change groups."""
    with specialized(seed):
        checks.conv1d(
            2,
            5 * 7,
            11700,
            3,
            outs=5 * 4,
            groups=5,
            stride=1 + seed % 2,
            dtype=BF16,
            data_format=data_format,
        )


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("seed", range(1, 5))
def test_many_taps(seed, data_format):
    with specialized(seed):
        checks.conv1d(
            3,
            24,
            90,
            67,
            outs=24,
            groups=1,
            stride=1 + seed % 2,
            padding=(30, 9),
            dtype=F16,
            data_format=data_format,
        )


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("channels", "stride"), [(8, 1), (20, 1), (8, 2), (5, 4)])
def test_what_is_not_finite_reaches_only_its_windows(channels, stride, value, data_format):
    """An odd number of terms leaves half a step, and rows that share a tile end side by side."""
    x, w = integers(0, (3, channels, 13), BF16), np.ones((10, channels, 3), BF16)
    x[0, 0, 4] = x[1, -1, -1] = x[2, 1, -1] = value
    x = x.swapaxes(1, 2) if data_format == "NLC" else x
    options = dict(stride=stride, data_format=data_format)
    expected, pull_back = reference.conv1d(x, w, **options)
    dy = np.ones(expected.shape, BF16)
    with specialized(channels):
        y, gradients = value_and_gradients(
            functools.partial(jax_ops.conv1d, implementation="cuda", **options), [x, w], dy
        )
    for actual, wanted in zip((y, *gradients), (expected, *pull_back(dy)), strict=False):
        np.testing.assert_array_equal(wanted[~np.isfinite(wanted)], value)
        np.testing.assert_array_equal(np.asarray(actual, F32), wanted)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(
    "axes", [(0, 0, 0), (0, None, 0), (None, 0, None), (0, None, None)], ids=str
)
def test_operands_that_vmap_shares(axes, data_format):
    shapes = [(2, 21, 24) if data_format == "NLC" else (2, 24, 21), (40, 24, 3), (40,)]
    inputs = [
        integers(i, shape if axis is None else (3, *shape), F16)
        for i, (shape, axis) in enumerate(zip(shapes, axes, strict=True))
    ]

    def both(implementation, *xs):
        function = functools.partial(
            jax_ops.conv1d, data_format=data_format, implementation=implementation
        )
        y, pull_back = jax.vjp(function, *xs)
        return y, *pull_back(integers(9, y.shape, F16))

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.vmap(functools.partial(both, "xla"), axes)(*inputs)
    for seed in range(1, 5):
        with specialized(seed):
            actual = jax.block_until_ready(jax.vmap(functools.partial(both, "cuda"), axes)(*inputs))
        for got, wanted in zip(actual, expected, strict=True):
            assert_exact(got, np.asarray(wanted, np.float64), F16)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(
    ("width", "stride", "dilation"), [(16, 8, 1), (7, 3, 1), (2, 4, 1), (3, 2, 3)]
)
def test_transposed(width, stride, dilation, data_format):
    for seed in (1, 2):
        with specialized(seed):
            checks.conv_transpose1d(
                3,
                24,
                17,
                width,
                outs=16,
                groups=1,
                stride=stride,
                dilation=dilation,
                padding=(1, 0),
                output_padding=1,
                dtype=BF16,
                data_format=data_format,
            )


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@hypothesis.given(data=st.data())
def test_long_rows_come_in_runs(dtype, data):
    """A tile may end in the next row, and the last stage have fewer strips than the others."""
    pick = lambda *values: data.draw(st.sampled_from(values))
    groups, (stride, width) = pick(1, 2), pick((1, 1), (1, 3), (1, 7), (2, 3), (4, 8), (8, 9))
    checks.conv1d(
        pick(1, 3),
        groups * pick(8, 24, 40),
        pick(290, 301, 515) * stride,
        width,
        outs=groups * pick(90, 128),
        groups=groups,
        dtype=dtype,
        stride=stride,
        dilation=pick(1, 4) if stride == 1 else 1,
        padding=(pick(-2, 0, 1, 300), pick(-1, 0, 3)),
        plan=f"sm90_specialized runs, multistage, general@{data.draw(SEEDS)}",
    )
