"""The keywords for the work around a convolution."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ops
from tests import fused, reference
from tests.fused import ARRAY
from tests.support import (
    BF16,
    EXAMPLES,
    F16,
    F32,
    F64,
    custom_calls,
    integers,
    value_and_gradients,
    wide,
)

ACTIVATIONS = [None, "silu", "relu", "gelu", "gelu_tanh", "elu", "tanh", "sigmoid"]
ACTIVATIONS += [("leaky_relu", 0.5)]
KINKED = ("relu", ("leaky_relu", 0.5))


@settings(max_examples=4 * EXAMPLES)
@given(st.data())
def test_any_combination(data):
    pick = lambda *values: data.draw(st.sampled_from(values))
    channels, length, width = pick(4, 8, 6), pick(1, 9, 64, 136), pick(1, 3, 4, 7)
    groups, outs = pick(
        (channels, channels), (channels, channels), (channels, 2 * channels), (1, channels), (2, 4)
    )
    stride, dilation, before = pick(1, 1, 2), pick(1, 1, 3), pick(*ACTIVATIONS, "glu", "snake")
    reach, spare = (width - 1) * dilation, pick(0, 3, 2 * channels)
    own = channels * (1 + (before == "glu"))

    def channels_of_x(size):
        start = data.draw(st.integers(0, own + spare - size))
        return slice(start, start + size)

    def signal(size, fits=True):
        kind = pick(None, ARRAY, "slice")
        return (
            kind
            if kind != "slice"
            else channels_of_x(size)
            if fits and size <= own + spare
            else None
        )

    # A rounding of u can move a sum across a kink.
    after = pick(*(name for name in ACTIVATIONS if before in fused.EXACT or name not in KINKED))
    fused.conv1d(
        2,
        channels,
        length,
        width,
        outs=outs,
        groups=groups,
        spare=spare,
        stride=stride,
        dilation=dilation,
        padding=pick((reach, 0), (reach // 2, reach - reach // 2)),
        dtype=pick(F32, BF16, F16, F64),
        data_format=pick("NCL", "NLC"),
        input_slice=channels_of_x(own) if spare else None,
        input_activation=before,
        beta=pick(False, True),
        input_gate=signal(channels),
        activation=after,
        gate=signal(outs, stride == 1),
        residual=signal(outs, stride == 1),
        split=pick(None, None, (1, outs - 1), (1, 0, 1, 1, outs - 3)),
        skip=pick(None, slice(None), slice(None), channels_of_x(pick(0, 1, 3))),
        wanted=pick(None, None, ["x"], ["w"], ["x", "gate", "alpha"]),
        implementation=pick("cuda", "cuda", "cuda", "xla"),
    )


@given(st.data())
def test_any_combination_around_a_transposed_layer(data):
    pick = lambda *values: data.draw(st.sampled_from(values))
    fused.conv1d(
        2,
        8,
        pick(5, 64),
        pick(2, 4),
        groups=pick(1, 2, 8),
        transposed=True,
        stride=pick(1, 2),
        padding=pick((0, 0), (1, 0)),
        dtype=pick(F32, BF16),
        data_format=pick("NCL", "NLC"),
        input_activation=pick(*ACTIVATIONS, "glu", "snake"),
        activation=pick(None, "silu", "tanh"),
        residual=pick(None, ARRAY),
        implementation=pick("cuda", "cuda", "xla"),
    )


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (4, 2)])
@pytest.mark.parametrize("before", [None, "snake"])
def test_repeated_padding_with_no_copy_of_the_signal(mode, groups, stride, before, unpadded):
    options = dict(groups=groups, stride=stride, padding=(3, 2), padding_mode=mode)
    fused.conv1d(2, 4, 401, 5, input_activation=before, **options)


def test_a_gated_layer_is_one_call_each_way_and_keeps_only_its_operands():
    x, w = np.zeros((2, 256, 3 * 64), BF16), np.zeros((64, 3), BF16)
    b, c, h = (slice(64 * i, 64 * (i + 1)) for i in range(3))
    layer = lambda x, w: jax_ops.causal_conv1d(
        x, w, input_slice=h, input_gate=b, gate=c, data_format="NLC"
    )
    step = lambda x, w: (layer(x, w), jax.vjp(layer, x, w)[1](x[..., :64]))
    table = jax_ops.explain(step, x, w)
    assert "XLA" not in table and "fuses input_slice, input_gate, gate" in table
    assert set(custom_calls(step, x, w)) == {"depthwise", "depthwise_backward"}
    kept = {(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(jax.vjp(layer, x, w)[1])}
    assert kept == {(x.shape, BF16), (w.shape, BF16)}


@pytest.mark.parametrize("activation", ["relu", ("snake", np.ones(32, F32))], ids=["relu", "snake"])
def test_a_unit_adds_the_gradient_of_its_skip_path_in_a_kernel(activation):
    conv = functools.partial(jax_ops.conv1d, padding=1, input_activation=activation)

    def unit(x, w):
        y, x = conv(x, w, return_input=True)
        return conv(y, w + 1, residual=x)

    x, w = jax.ShapeDtypeStruct((16, 32, 8192), BF16), np.zeros((32, 32, 3), BF16)
    step = lambda x, w, dy: jax.vjp(unit, x, w)[1](dy)
    assert not re.search(r"\[16,32,8192\] = add_any", str(jax.make_jaxpr(step)(x, w, x)))
    assert "XLA" not in jax_ops.explain(step, x, w, x)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_narrow_layer_takes_in_the_derivative_of_its_activation(dtype):
    x, w = jax.ShapeDtypeStruct((16, 32, 32768), dtype), np.zeros((32, 32, 3), dtype)
    layer = functools.partial(jax_ops.conv1d, padding=1, activation="silu")
    table = jax_ops.explain(lambda x, w: jax.vjp(layer, x, w)[1](x), x, w)
    assert "fuses the derivative of activation" in table and "XLA" not in table


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("skip", [slice(4), slice(1, 3), slice(2, 6), slice(13, 16)], ids=str)
def test_a_slice_beside_the_one_that_is_convolved(skip, groups, data_format, implementation):
    options = dict(data_format=data_format, implementation=implementation, padding=(2, 0))
    fused.conv1d(
        2, 8, 16, 3, groups=groups, spare=8, input_slice=slice(4, 12), skip=skip, **options
    )


def test_the_gradient_of_such_a_slice_is_written_into_dx():
    options = dict(input_slice=slice(64, None), return_input=slice(64), data_format="NLC")
    layer = lambda x: jax_ops.conv1d(
        x, np.ones((64, 1, 4), BF16), groups=64, padding="causal", **options
    )
    step = lambda x: jax.vjp(layer, x)[1](layer(x))
    text = str(jax.make_jaxpr(step)(np.zeros((2, 256, 128), BF16)))
    assert "dynamic_update_slice" in text and "add_any" not in text and " pad[" not in text


@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_input_is_the_last_result(batch):
    x, w = integers(0, (*batch, 4, 9)), integers(1, (4, 4, 3))
    conv = functools.partial(jax_ops.conv1d, x, w, padding="causal")
    for options in ({}, {"split": 2}, {"return_state": True}):
        expected = jax.tree.leaves((conv(**options), x))
        actual = jax.tree.leaves(conv(return_input=True, **options))
        for pair in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_plain_gelu_of_every_16_bit_number(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    x = x[abs(x.astype(F32)) < 1e4].reshape(1, 1, -1)
    gelu = lambda x: jax_ops.conv1d(
        x, np.ones((1, 1, 1), dtype), input_activation="gelu", implementation="xla"
    )
    y, (slope,) = value_and_gradients(gelu, [x], np.ones_like(x))
    for actual, expected in zip((y, slope), reference.activation("gelu", wide(x)), strict=True):
        np.testing.assert_allclose(wide(actual), expected, float(jnp.finfo(dtype).eps), 3e-7)


def test_explain_names_what_runs_beside_a_kernel():
    x, w = integers(0, (2, 4, 9)), integers(1, (4, 4, 1))
    (line,) = (
        line
        for line in jax_ops.explain(jax_ops.conv1d, x, w, gate=x).splitlines()
        if " gate " in line
    )
    assert "XLA" in line and "no kernel fuses it" in line


@pytest.mark.parametrize(
    ("given", "usual"),
    [("NWC", "NLC"), ("channels_last", "NLC"), ("ncw", "NCL"), ("channels_first", "NCL")],
)
def test_other_names(given, usual):
    x, w = integers(0, (2, 4, 4)), integers(1, (4, 4, 3))
    np.testing.assert_array_equal(
        jax_ops.conv1d(x, w, data_format=given, activation="swish"),
        jax_ops.conv1d(x, w, data_format=usual, activation="silu"),
    )


X, W = np.zeros((2, 4, 9), F32), np.zeros((4, 1, 1), F32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(input_slice=2), TypeError, "input_slice must be a slice of x's channels.* got 2"),
        (dict(input_slice=slice(0, 4, 2)), ValueError, "input_slice is .* a step of 1"),
        (dict(input_slice=slice(1, 5)), ValueError, "within the 4 channels"),
        (dict(input_slice=slice(3)), ValueError, "input_slice=.* has 3 channels.* needs 4"),
        (dict(input_activation="glu"), ValueError, "needs 8 before glu halves them"),
        (
            dict(input_activation="snake"),
            ValueError,
            r'input_activation must be .*\("snake", alpha\)',
        ),
        (dict(input_activation=("snake", np.ones(3, F32))), ValueError, r"alpha has shape \(3,\)"),
        (dict(input_activation=("snake", np.ones(4, np.int32))), TypeError, "alpha has type int32"),
        (dict(input_gate=X[:1]), ValueError, r"input_gate has shape \(1, 4, 9\).*\(2, 4, 9\)"),
        (dict(gate=X.astype(F16)), TypeError, "gate has type float16, but must have x's"),
        (dict(residual=slice(2)), ValueError, r"residual has shape \(2, 2, 9\)"),
        (dict(split=[1, 2]), ValueError, r"split=\[1, 2\] adds up to 3"),
        (dict(return_input=slice(9)), ValueError, "return_input is .* within the 4 channels"),
        (dict(return_input="yes"), TypeError, "return_input must be"),
        (dict(activation="glu"), ValueError, "activation must be None"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=f"conv1d: .*{message}"):
        jax_ops.conv1d(X, W, groups=4, **options)
