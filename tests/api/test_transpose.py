"""conv_transpose1d."""

import functools
import re

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jax_ops
from tests import checks
from tests.support import BF16, F32, FLOATS, cuda_text, custom_calls, integers, value_and_gradients


@pytest.mark.parametrize("depthwise", [False, True])
@hypothesis.given(data=st.data())
def test_any_shape(depthwise, implementation, data):
    sizes, groups = st.sampled_from([1, 2, 5, 8, 20]), data.draw(st.integers(1, 4))
    channels, outs = (groups if depthwise else groups * data.draw(sizes) for _ in range(2))
    length, width = (
        data.draw(st.sampled_from([1, 3, 8, 33, 140])),
        data.draw(st.sampled_from([1, 2, 3, 4, 7, 12])),
    )
    stride, dilation = (
        data.draw(st.sampled_from([1, 2, 3, 4, 8])),
        data.draw(st.sampled_from([1, 1, 2, 3, 16])),
    )
    padding = data.draw(st.tuples(st.integers(-2, 6), st.integers(-2, 6)))
    hypothesis.assume(sum(padding) <= (length - 1) * stride + (width - 1) * dilation + 1)
    checks.conv_transpose1d(
        2,
        channels,
        length,
        width,
        outs=outs,
        groups=groups,
        stride=stride,
        dilation=dilation,
        padding=padding,
        output_padding=data.draw(st.integers(0, max(stride, dilation) - 1)),
        dtype=data.draw(st.sampled_from(FLOATS)),
        data_format=data.draw(st.sampled_from(["NCL", "NLC"])),
        implementation=implementation,
    )


@pytest.mark.usefixtures("unpadded")
@hypothesis.given(data=st.data())
def test_padding_modes_are_those_of_a_padded_input(implementation, data):
    pick = lambda *values: data.draw(st.sampled_from(values))
    mode, name = pick(("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap"))
    stride, groups, length, width = pick(1, 2, 3), pick(1, 4), pick(6, 20, 400), pick(1, 4, 5)
    low, high, more = pick(-1, 0, 3), pick(0, 2), 12
    conv = functools.partial(
        jax_ops.conv_transpose1d,
        stride=stride,
        dilation=pick(1, 2),
        groups=groups,
        output_padding=pick(0, stride - 1),
    )
    ours = functools.partial(
        conv, padding=(low, high), padding_mode=mode, implementation=implementation
    )

    def padded(x, w):
        x = jax.numpy.pad(x, [(0, 0), (0, 0), (more, more)], name)
        return conv(x, w, padding=(low + more * stride, high + more * stride), implementation="xla")

    inputs = [integers(0, (2, 4, length)), integers(1, (4, 1, width))]
    dy = integers(2, jax.eval_shape(padded, *inputs).shape)
    actual = value_and_gradients(ours, inputs, dy)
    jax.tree.map(np.testing.assert_array_equal, actual, value_and_gradients(padded, inputs, dy))


def test_a_stream_begins_with_its_padding_mode(implementation):
    x, w = integers(0, (2, 4, 12)), integers(1, (4, 3, 6))
    options = dict(padding="causal", padding_mode="replicate", implementation=implementation)
    conv = functools.partial(jax_ops.conv_transpose1d, weight=w, stride=2, **options)
    first, state = conv(x[..., :1], return_state=True)
    rest = conv(x[..., 1:], initial_state=state)
    np.testing.assert_array_equal(np.concatenate([first, rest], 2), conv(x))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_upsamplers(dtype):
    checks.conv_transpose1d(2, 32, 70, 16, outs=24, groups=1, stride=8, padding=(4, 4), dtype=dtype)
    checks.conv_transpose1d(2, 3, 304, 12, stride=2, padding=(5, 5), dtype=dtype)


@pytest.mark.parametrize(
    ("padding", "expected"),
    [("valid", [1, 2, 13, 24, 35, 40, 50]), ("same", [2, 13, 24, 35]), ("causal", [1, 2, 13, 24])],
)
def test_named_padding(padding, expected, implementation):
    x, w = np.array([[1, 10]], F32), np.array([[[1, 2, 3, 4, 5]]], F32)
    y = jax_ops.conv_transpose1d(x, w, stride=2, padding=padding, implementation=implementation)
    np.testing.assert_array_equal(y, [expected])


def test_same_padding_with_a_kernel_shorter_than_the_stride(implementation):
    y = jax_ops.conv_transpose1d(
        np.array([[1, 2]], F32),
        np.ones((1, 1, 1), F32),
        stride=3,
        padding="same",
        implementation=implementation,
    )
    np.testing.assert_array_equal(y, [[1, 0, 0, 2, 0, 0]])


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize("channels", [4, 40])
def test_nan_reaches_only_its_taps(groups, width, channels):
    x, w = np.ones((1, channels, 9), F32), np.ones((channels, 4 // groups, width), F32)
    x[:, :, 4] = np.nan
    y = jax_ops.conv_transpose1d(x, w, stride=3, groups=groups, implementation="cuda")
    assert np.flatnonzero(np.isnan(y).any((0, 1))).tolist() == list(range(12, 12 + width))


@pytest.mark.parametrize(
    ("groups", "call"), [(1, "dense_input_gradient"), (4, "depthwise_backward")]
)
def test_one_call_with_its_bias(groups, call):
    function = lambda *xs: jax_ops.conv_transpose1d(
        *xs, stride=2, groups=groups, implementation="cuda"
    )
    assert custom_calls(
        function, integers(0, (2, 4, 8)), integers(1, (4, 4 // groups, 4)), integers(2, (4,))
    ) == [call]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(groups=3), "groups=3 must divide the 4 input channels"),
        (dict(stride=2, output_padding=2), "output_padding=2 must be less than stride=2"),
        (dict(stride=2, output_padding=1, padding="same"), "output_padding must be 0"),
        (dict(padding=9), "trims 18 positions.*only 10"),
        (dict(bias=np.ones(4, F32)), r"must be \(2,\)"),
        (dict(data_format="NLC"), 'pass data_format="NCL"'),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=f"conv_transpose1d: .*{message}"):
        jax_ops.conv_transpose1d(np.ones((1, 4, 8), F32), np.ones((4, 2, 3), F32), **options)


def test_xla_gets_a_wide_upsampler_at_height_one():
    loss = lambda x, w: jax_ops.conv_transpose1d(x, w, stride=8).sum()
    x, w = (jax.ShapeDtypeStruct(shape, BF16) for shape in [(16, 512, 256), (512, 256, 16)])
    text = cuda_text(jax.value_and_grad(loss, (0, 1)), x, w)
    operands = re.findall(r"stablehlo.convolution.*\(tensor<(\w+)>", text)
    assert {operand.count("x") for operand in operands} == {4}
