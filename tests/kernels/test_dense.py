"""Dense and grouped convolutions."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jax_ops
from jax_ops._core.extension import native
from jax_ops._core.plans import forcing
from tests import checks, emulator, reference
from tests.support import (
    BF16,
    F16,
    F32,
    FLOATS,
    assert_exact,
    custom_calls,
    fractions,
    integers,
    normal,
    value_and_gradients,
)


def multistage(test):
    """With TMA and without."""
    return pytest.mark.emulates("H100", "L4 reversed")(pytest.mark.forcing("multistage,")(test))


FORMATS = ["NCL", "NLC"]
SPLIT_K = "multistage fprop splits=2|multistage fprop splits=3, multistage"
SIZES = st.sampled_from([1, 2, 3, 4, 8, 12, 16, 17, 24, 40, 48, 70, 136])


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@hypothesis.given(data=st.data())
def test_any_shape(dtype, data_format, data):
    # Weights of another type keep small float32 layers off the single wave.
    parameter_dtype = data.draw(st.sampled_from([F32, BF16])) if dtype == F32 else dtype
    groups = data.draw(st.sampled_from([1, 1, 1, 2, 3]))
    length = data.draw(st.one_of(st.integers(1, 40), st.sampled_from([64, 130, 136, 257, 520])))
    checks.conv1d(
        data.draw(st.integers(1, 3)),
        groups * data.draw(SIZES),
        length,
        data.draw(st.sampled_from([1, 2, 3, 4, 7])),
        outs=groups * data.draw(SIZES),
        groups=groups,
        dtype=dtype,
        data_format=data_format,
        stride=data.draw(st.sampled_from([1, 1, 1, 2, 3, 4])),
        dilation=data.draw(st.sampled_from([1, 1, 2, 3, 8, 70])),
        padding=data.draw(st.tuples(st.integers(-2, 9), st.sampled_from([-1, 0, 1, 4, 150]))),
        bias=data.draw(st.booleans()),
        parameter_dtype=parameter_dtype,
    )


@multistage
@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((300, 16, 5, 3), dict(outs=8, padding=(1, 1))),  # a block takes several tiles
        ((1, 16, 90, 70), dict(outs=48, padding=(35, 34))),  # the taps take several stages
        ((2, 520, 40, 3), dict(outs=24)),  # and the channels
        ((1, 16, 1200, 3), dict(outs=16, dilation=512, padding=(512, 512))),
        ((1, 16, 1200, 3), dict(outs=16, dilation=301, padding=(602, 0))),
        ((2, 1, 3000, 10), dict(outs=40, stride=5)),
        ((1, 9, 9000, 5), dict(outs=8, stride=100)),  # no tile holds the windows' span
        ((1, 9, 30000, 2), dict(outs=8, stride=7000)),
        ((14, 12, 700, 7), dict(outs=1, padding=(3, 3))),  # the taps become columns
        ((14, 1, 701, 4), dict(outs=12, dilation=3)),
        ((1, 16, 540, 501), dict(outs=24, stride=2)),  # dx's short phases take several stages
        ((2, 20, 90, 5), dict(outs=2, stride=2)),  # and cannot be unfolded
        ((2, 8, 2001, 8), dict(outs=16, stride=8)),  # a line of dx is longer than a block stores
    ],
)
def test_plans(shape, options, dtype, data_format):
    checks.conv1d(*shape, groups=1, dtype=dtype, data_format=data_format, **options)


@multistage
@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 328, 30, 9), dict(outs=20, activation="relu")),
        ((1, 712, 20, 9), dict(outs=20)),  # the last block has fewer stages
        ((1, 203, 77, 11), dict(outs=9, stride=2, padding=(5, 5))),
        ((1, 8, 61, 15), dict(outs=400, stride=4)),  # in dx, with two kinds of phases
    ],
)
def test_blocks_share_a_long_sum(shape, options, dtype, data_format):
    before = None if jax.default_backend() == "gpu" else emulator.arrivals()
    checks.conv1d(
        *shape,
        groups=1,
        dtype=dtype,
        parameter_dtype=BF16,
        data_format=data_format,
        plan=SPLIT_K,
        **options,
    )
    assert before is None or emulator.arrivals() > before


@multistage
@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("left", range(9))
def test_lines_that_begin_in_the_middle_of_a_word(left, data_format):
    """Between them, the paddings and sizes end a line at each element of a vector."""
    options = dict(groups=1, dtype=BF16, padding=(left, 2), data_format=data_format)
    checks.conv1d(3, 9 + 2 * left, 35, 3, outs=11, **options)


@pytest.mark.forcing("multistage")
@pytest.mark.emulates("H100", "H100 reversed")
@pytest.mark.parametrize("data_format", FORMATS)
def test_unaligned_lines_that_fill_their_stage(data_format):
    """A write past a line's end spoils the next line in only one order of the threads."""
    options = dict(groups=1, dtype=BF16, padding=(1, 1), data_format=data_format)
    checks.conv1d(3, 33, 301, 3, outs=17, **options)


@pytest.mark.forcing("one_channel_backward,")
@hypothesis.given(
    data_format=st.sampled_from(FORMATS),
    dtype=st.sampled_from([F16, BF16, F32]),
    batch=st.integers(1, 3),
    length=st.sampled_from([20, 64, 131, 512, 1001]),
    width=st.sampled_from([1, 2, 3, 10, 16]),
    outs=st.sampled_from([40, 64, 65, 136, 256, 300, 512]),
    stride=st.sampled_from([1, 1, 2, 5, 23]),
    padding=st.tuples(st.integers(0, 20), st.sampled_from([-3, 0, 1, 150])),
    bias=st.booleans(),
)
def test_one_channel_fanned_out(**options):
    checks.conv1d(channels=1, groups=1, parameter_dtype=BF16, **options)


@multistage
@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("length", [70, 72])
def test_activation_on_tiles_that_no_warpgroups_share(length, data_format):
    checks.conv1d(
        140, 2, length, 1, outs=8, groups=1, dtype=BF16, activation="gelu", data_format=data_format
    )


@pytest.mark.parametrize("data_format", FORMATS)
def test_one_out_for_each_group(data_format):
    checks.conv1d(
        2,
        24,
        300,
        5,
        outs=3,
        groups=3,
        dilation=2,
        dtype=BF16,
        activation="silu",
        data_format=data_format,
    )


@multistage
@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("length", "outs"), [(61, 21), (62, 22), (63, 23), (64, 24)])
def test_activation_of_lines_that_end_within_four_sums(length, outs, dtype, data_format):
    options = dict(outs=outs, groups=1, dtype=dtype, activation="relu", data_format=data_format)
    checks.conv1d(2, 8, length, 1, plan="multistage fprop rows=128 threads=128,", **options)


@pytest.mark.parametrize("activation", ["silu", "relu", "gelu", "gelu_tanh", ("leaky_relu", 0.1)])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations(activation, dtype, implementation):
    checks.conv1d(
        2,
        12,
        40,
        3,
        outs=8,
        groups=2,
        dtype=dtype,
        activation=activation,
        padding=(1, 1),
        implementation=implementation,
    )


@pytest.mark.parametrize(
    ("dtype", "parameter_dtype"), [(BF16, F32), (F16, BF16), (F32, F16)], ids=str
)
@pytest.mark.parametrize("channels", [16, 400])
def test_mixed_types(dtype, parameter_dtype, channels):
    checks.conv1d(
        2, channels, 33, 5, outs=16, groups=1, dtype=dtype, parameter_dtype=parameter_dtype
    )


@pytest.mark.parametrize("channels", [1, 12])
def test_highest_precision_is_float32(channels, implementation):
    case = functools.partial(
        checks.conv1d,
        2,
        channels,
        50,
        3,
        outs=16,
        groups=1,
        activation="silu",
        implementation=implementation,
    )
    case(precision="highest")
    x, w = np.full((1, channels, 4), 1 + 2**-20, F32), np.ones((16, channels, 1), F32)
    with jax.default_matmul_precision("highest"):
        assert (jax_ops.conv1d(x, w, implementation=implementation) > channels).all()


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("shape", "outs", "stride"),
    [
        ((2, 1, 37), 10, 1),
        ((2, 3, 37), 10, 2),
        ((2, 20, 37), 10, 1),
        ((2, 20, 37), 10, 4),
        ((2, 1, 4000), 70, 2),
        ((140, 12, 134), 10, 1),
    ],
)
def test_nan_reaches_only_its_windows(shape, outs, stride, dtype, data_format):
    x, w = integers(0, shape, dtype), integers(1, (outs, shape[1], 3), dtype)
    x[0, 0, 9] = x[1, -1, -1] = np.nan
    x = x.swapaxes(1, 2) if data_format == "NLC" else x
    options = dict(stride=stride, data_format=data_format)
    expected, pull_back = reference.conv1d(x, w, **options)
    dy = integers(2, expected.shape, dtype)
    y, gradients = value_and_gradients(
        functools.partial(jax_ops.conv1d, implementation="cuda", **options), [x, w], dy
    )
    for actual, wanted in zip((y, *gradients), (expected, *pull_back(dy)), strict=False):
        np.testing.assert_array_equal(np.isnan(np.asarray(actual, F32)), np.isnan(wanted))


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((0, 2, 5), (3, 2, 2)),
        ((2, 0, 5), (3, 0, 2)),
        ((2, 2, 0), (3, 2, 2)),
        ((2, 2, 5), (0, 2, 2)),
    ],
)
def test_empty(x, w, implementation):
    inputs = [integers(0, x), integers(1, w), integers(2, w[:1])]
    expected, pull_back = reference.conv1d(*inputs, padding=(2, 1))
    dy = integers(3, expected.shape)
    y, gradients = value_and_gradients(
        functools.partial(jax_ops.conv1d, padding=(2, 1), implementation=implementation), inputs, dy
    )
    for actual, wanted in zip((y, *gradients), (expected, *pull_back(dy)), strict=True):
        np.testing.assert_array_equal(actual, wanted)


@multistage
def test_weights_that_outgrow_their_workspace_take_narrower_tiles(monkeypatch):
    """Tiles pad few outs most, and the general kernel is many times slower."""
    whole = native.fprop_workspace
    monkeypatch.setattr(native, "fprop_workspace", lambda *sizes: whole(*sizes) // 4)
    options = dict(stride=2, groups=4, data_format="NLC")
    x, w = integers(0, (3, 6000, 492), BF16), integers(1, (64, 123, 3), BF16)
    with forcing("multistage"):
        y = jax_ops.conv1d(x, w, implementation="cuda", **options)
    assert_exact(y, reference.conv1d(x, w, **options)[0], BF16)


@multistage
@pytest.mark.host
def test_blocks_share_no_sum_that_the_workspace_cannot_hold(monkeypatch):
    x, w = integers(0, (2, 328, 30), F16), integers(1, (20, 328, 9), BF16)
    monkeypatch.setattr(native, "fprop_workspace", lambda *sizes: 3 * w.nbytes // 2)
    before = emulator.arrivals()
    with forcing("multistage"):
        y = jax_ops.conv1d(x, w, implementation="cuda")
        assert_exact(y, reference.conv1d(x, w)[0], F16)
    assert emulator.arrivals() == before


@multistage
@pytest.mark.parametrize("data_format", FORMATS)
def test_weights_that_fit_no_workspace_take_the_general_kernel(data_format, monkeypatch):
    """Only weights of another type need one. Otherwise it takes hundreds of megabytes of them."""
    monkeypatch.setattr(native, "fprop_workspace", lambda *sizes: 0)
    options = dict(stride=2, padding=(2, 1), groups=2, data_format=data_format)
    x = fractions(0, (2, 50, 18) if data_format == "NLC" else (2, 18, 50), F16)
    w, b = integers(1, (22, 9, 3), F32), integers(2, (22,), F32)
    with forcing("multistage, general"):
        y = jax_ops.conv1d(x, w, b, implementation="cuda", **options)
        assert_exact(y, reference.conv1d(x, w, b, **options)[0], F16)


def test_a_kernel_wider_than_its_rows():
    """tensorflow#55633. The emulator takes two of its 44 rows and 2 of its 16 groups."""
    batch, groups = (44, 16) if jax.default_backend() == "gpu" else (2, 2)
    checks.conv1d(batch, 48 * groups, 49, 128, groups=groups, dtype=F16, padding=(64, 64))


@pytest.mark.parametrize(
    ("argnums", "calls"),
    [
        (0, ["dense_input_gradient"]),
        (1, ["dense_weight_gradient"]),
        (2, ["reduce"]),
        ((1, 2), ["dense_weight_gradient"]),
        ((0, 2), ["dense_input_gradient", "reduce"]),
        ((0, 1, 2), ["dense_backward"]),
    ],
)
def test_only_the_wanted_gradients_are_made(argnums, calls):
    loss = lambda *xs: jax_ops.conv1d(*xs, implementation="cuda").sum()
    assert (
        custom_calls(
            jax.grad(loss, argnums), normal(0, (2, 4, 9)), normal(1, (6, 4, 3)), normal(2, (6,))
        )
        == calls
    )
