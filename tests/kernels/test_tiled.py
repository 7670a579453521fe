"""The depthwise kernels that stage tiles in shared memory: strides, multipliers and many taps."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops
from jax_ops._core.plans import forcing
from tests import checks, reference
from tests.support import (
    BF16,
    F16,
    F32,
    assert_close,
    assert_exact,
    integers,
    normal,
    value_and_gradients,
)

pytestmark = pytest.mark.emulates("H100 reversed")

FORMATS = ["NCL", "NLC"]
NARROW = [F16, BF16, F32]


def only_tiled():
    return forcing("tiled")


@given(
    data_format=st.sampled_from(FORMATS),
    batch=st.integers(1, 3),
    channels=st.sampled_from([2, 3, 8, 35, 72]),
    multiplier=st.sampled_from([1, 1, 2, 3]),
    length=st.integers(1, 700),
    width=st.sampled_from([1, 2, 3, 5, 12, 17, 18, 19, 36, 70]),
    stride=st.sampled_from([1, 2, 2, 3, 4, 16]),
    padding=st.tuples(*[st.sampled_from([0, 1, 5, 15, 90, -1, -20])] * 2),
    dtype=st.sampled_from(NARROW),
    parameter_dtype=st.sampled_from([None, F32, BF16]),
    bias=st.booleans(),
)
def test_drawn_shapes(channels, multiplier, **options):
    checks.conv1d(channels=channels, outs=channels * multiplier, **options)


@given(
    data_format=st.sampled_from(FORMATS),
    batch=st.integers(1, 2),
    channels=st.sampled_from([2, 5, 16, 67]),
    length=st.integers(31, 400),
    width=st.sampled_from([1, 2, 4, 12, 41]),
    stride=st.sampled_from([2, 3, 8]),
    padding=st.tuples(*[st.sampled_from([0, 1, 15])] * 2),
    output_padding=st.integers(0, 1),
    dtype=st.sampled_from(NARROW),
)
def test_drawn_transposed_shapes(**options):
    checks.conv_transpose1d(**options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 70, 600, 128), dict(padding=(64, 63))),
        ((1, 2, 900, 700), dict(padding=(699, 0))),
        ((1, 9, 20_001, 5), dict(stride=2, padding=(2, 2))),  # many tiles in a row
        ((1700, 8, 9, 3), dict(outs=16, padding=(1, 1))),  # many tiles for a block
        ((2, 301, 12, 3), dict(outs=602, padding=(1, 1))),
        ((1, 8, 300, 3), dict(outs=192)),
        ((2, 9, 9000, 2), dict(stride=3, padding=(-6000, 0))),  # tiles with no output
        ((2, 9, 50, 2), dict(stride=3, padding=(9000, 9000))),  # tiles with no input
    ],
)
def test_extremes(shape, options, dtype, data_format):
    with only_tiled():
        checks.conv1d(*shape, dtype=dtype, data_format=data_format, **options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(("dtype", "run"), [(BF16, 18), (F32, 17)], ids=str)
@pytest.mark.parametrize("beyond", [-1, 0, 1])
def test_rows_that_end_near_the_end_of_a_run(beyond, dtype, run, data_format):
    with only_tiled():
        checks.conv1d(
            2, 3, 4 * run + beyond, 41, padding=(20, 20), dtype=dtype, data_format=data_format
        )


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("multiplier", [1, 2])
@pytest.mark.parametrize("width", [2, 6, 7, 11, 14, 18, 19, 23])
def test_each_count_of_taps_that_one_pass_serves(width, multiplier, data_format):
    options = dict(stride=3, padding=(width // 2, 9), dtype=BF16, data_format=data_format)
    with only_tiled():
        checks.conv1d(2, 35, 1001, width, outs=35 * multiplier, **options)


def test_an_anti_aliased_upsampler():
    with only_tiled():
        checks.conv_transpose1d(2, 5, 1034, 12, stride=2, padding=(15, 15))


def layer(data_format, width, stride, multiplier, draw=normal, groups=()):
    shape = (2, 101, 5) if data_format == "NLC" else (2, 5, 101)
    shapes = [shape, (5 * multiplier, 1, width), (5 * multiplier,)]
    options = dict(stride=stride, groups=5, padding=(width // 2, 0), data_format=data_format)
    return [draw(seed, (*groups, *shape)) for seed, shape in enumerate(shapes)], options


# (width, stride, multiplier). The second skips inputs, and the third ends before its input does.
LAYERS = [(37, 1, 1), (2, 3, 1), (7, 4, 2), (7, 2, 1), (3, 1, 3)]


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("activation", ["silu", "gelu", ("leaky_relu", 0.1)], ids=str)
def test_an_activation_is_fused_forward(activation, data_format):
    inputs, options = layer(data_format, *LAYERS[2])
    expected, _ = reference.conv1d(*inputs, activation_name=activation, **options)
    with only_tiled():
        y = jax_ops.conv1d(*inputs, activation=activation, implementation="cuda", **options)
        assert_close(y, expected, F32)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("shape", LAYERS, ids=str)
@pytest.mark.parametrize("place", [0, 49, 50, 51, 99, 100])
def test_a_nan_reaches_only_its_windows(place, shape, data_format):
    inputs, options = layer(data_format, *shape)
    channels_first = inputs[0].swapaxes(1, 2) if data_format == "NLC" else inputs[0]
    channels_first[0, 1, place] = np.nan
    expected, pull_back = reference.conv1d(*inputs, **options)
    dy = normal(3, expected.shape)
    function = functools.partial(jax_ops.conv1d, implementation="cuda", **options)
    y, gradients = value_and_gradients(function, inputs, dy)
    for actual, wanted in zip((y, *gradients), (expected, *pull_back(dy)), strict=True):
        assert_close(actual, wanted, F32)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("shape", LAYERS, ids=str)
def test_a_nan_in_dy_reaches_only_its_window(shape, data_format):
    inputs, options = layer(data_format, *shape)
    expected, pull_back = reference.conv1d(*inputs, **options)
    dy = normal(3, expected.shape)
    channels_first = dy.swapaxes(1, 2) if data_format == "NLC" else dy
    channels_first[0, 1, 20] = channels_first[1, 4, -1] = np.nan
    function = functools.partial(jax_ops.conv1d, implementation="cuda", **options)
    _, gradients = value_and_gradients(function, inputs, dy)
    for actual, wanted in zip(gradients, pull_back(dy), strict=True):
        assert_close(actual, wanted, F32)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(("width", "stride"), [(7, 2), (2, 3)])
def test_a_transposed_nan_reaches_only_its_windows(width, stride, data_format):
    x, w = np.ones((1, 4, 40), F32), np.ones((4, 1, width), F32)
    x[0, 1, 20] = np.nan
    turn = (lambda a: a.swapaxes(1, 2)) if data_format == "NLC" else (lambda a: a)
    y = jax_ops.conv_transpose1d(
        turn(x), w, stride=stride, groups=4, data_format=data_format, implementation="cuda"
    )
    reached = np.argwhere(np.isnan(turn(np.asarray(y))))
    assert reached.tolist() == [[0, 1, 20 * stride + tap] for tap in range(width)]


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("slots", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)], ids=str)
def test_some_gradients_alone(slots, data_format):
    inputs, options = layer(data_format, *LAYERS[2], integers)
    with only_tiled():
        checks.conv1d_some(inputs, slots, **options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(
    "axes", [(0, None, None, 0), (None, 0, 0, None), (None, None, None, 0), (0, 0, 0, 0)], ids=str
)
def test_vmap_over_groups_that_begin_within_a_vector(axes, data_format):
    inputs, options = layer(data_format, *LAYERS[1], integers, groups=(3,))
    out_shape = reference.conv1d(*(a[0] for a in inputs), **options)[0].shape
    arrays = [*inputs, integers(3, (3, *out_shape))]
    function = functools.partial(jax_ops.conv1d, implementation="cuda", **options)
    both = jax.vmap(lambda x, w, b, dy: value_and_gradients(function, [x, w, b], dy), axes)
    with only_tiled():
        y, gradients = jax.block_until_ready(
            both(*(a if axis == 0 else a[0] for a, axis in zip(arrays, axes, strict=True)))
        )
    for group in range(3):
        *own, dy = (a[group if axis == 0 else 0] for a, axis in zip(arrays, axes, strict=True))
        expected, pull_back = reference.conv1d(*own, **options)
        for actual, wanted in zip((y, *gradients), (expected, *pull_back(dy)), strict=True):
            assert_exact(actual[group], wanted, F32)
