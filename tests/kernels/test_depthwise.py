import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops
from jax_ops._core.plans import forcing
from tests import checks, fused, reference
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    allowing,
    assert_close,
    cuda_text,
    custom_calls,
    integers,
    normal,
    value_and_gradients,
)

pytestmark = pytest.mark.emulates("H100 reversed")

FORMATS = ["NCL", "NLC"]
ACTIVATIONS = [None, "silu", "relu", "gelu", "gelu_tanh", ("leaky_relu", 0.1)]
COMMON = dict(
    batch=st.integers(1, 3),
    data_format=st.sampled_from(FORMATS),
    bias=st.booleans(),
    activation=st.sampled_from([None, None, "relu", "silu"]),
)


@given(
    channels=st.sampled_from([2, 3, 8, 35]),
    multiplier=st.sampled_from([1, 1, 2, 3]),
    length=st.sampled_from([1, 2, 7, 40, 151, 600]),
    width=st.sampled_from([1, 2, 3, 5, 9, 12, 40]),
    stride=st.sampled_from([1, 1, 2, 3, 7]),
    dilation=st.sampled_from([1, 1, 2, 5, 300]),
    padding=st.tuples(*[st.sampled_from([0, 1, 4, 50, 700, -1, -3])] * 2),
    dtype=st.sampled_from(FLOATS),
    **COMMON,
)
def test_drawn_shapes(implementation, channels, multiplier, **options):
    checks.conv1d(
        channels=channels, outs=channels * multiplier, implementation=implementation, **options
    )


@pytest.mark.parametrize("stride", [1, 2])
@given(
    channels=st.sampled_from([2, 3, 4, 46, 132]),
    length=st.integers(1, 300),
    width=st.integers(1, 33),
    lean=st.integers(-2, 2),
    causal=st.booleans(),
    dtype=st.sampled_from(FLOATS[:3]),
    **COMMON,
)
def test_drawn_shapes_of_the_tiled_kernels(stride, length, width, lean, causal, **options):
    low = width - 1 if causal else width // 2 + lean
    checks.conv1d(
        length=length * stride,
        width=width,
        stride=stride,
        padding=(low, width - 1 - low),
        **options,
    )


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 46, 33, 4), dict(padding=(3, 0))),
        ((1, 1001, 19, 4), dict(padding=(3, 0))),
        ((1, 2, 40_000, 4), dict(padding=(3, 0))),
        ((700, 2, 9, 3), dict(padding=(1, 1))),
        ((2, 4, 1024, 3), dict(padding=(512, 512), dilation=512)),
        ((2, 136, 61, 4), dict(padding=(40, 8), dilation=16)),
        ((2, 4, 500, 9), dict(padding=(40, 3), dilation=7)),
        ((1, 2, 9000, 5), dict(padding=(9000, 9000), dilation=4000, stride=2, activation="silu")),
        ((1, 40, 700, 300), dict(padding=(150, 149), stride=2)),
        ((3, 2, 5000, 3), dict(outs=6, padding=(1, 1))),
        ((0, 2, 9, 3), {}),
        ((2, 2, 0, 3), dict(padding=(4, 4))),
        ((2, 2, 2, 3), {}),
    ],
)
def test_extremes(shape, options, data_format):
    checks.conv1d(*shape, data_format=data_format, dtype=BF16, **options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 35, 151, 8), dict(padding=(4, 3))),
        ((3, 2, 5000, 3), dict(padding=(-2, 700), dilation=400)),
        ((300, 3, 5, 2), dict(padding=(1, 0))),
    ],
)
def test_a_few_taps_in_float64(shape, options, data_format):
    checks.conv1d(*shape, data_format=data_format, dtype=F64, **options)
    checks.conv_transpose1d(*shape, data_format=data_format, dtype=F64)


@pytest.mark.parametrize("data_format", FORMATS)
def test_a_nan_in_float64_meets_no_padding(data_format):
    inputs, options = family_case(data_format, 1, 1, 61, padding=(1, 1))
    inputs = [array.astype(F64) for array in inputs]
    inputs[0][0, 0, 0] = inputs[0][1, -1, -1] = np.nan
    expected, pull_back = reference.conv1d(*inputs, **options)
    dy = normal(3, expected.shape, F64)
    function = functools.partial(jax_ops.conv1d, implementation="cuda", **options)
    with allowing(F64):
        _, gradients = value_and_gradients(function, inputs, dy)
    for gradient, wanted in zip(gradients, pull_back(dy), strict=True):
        assert_close(gradient, wanted, F64)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_activations(activation, dtype, implementation):
    checks.conv1d(
        2,
        4,
        50,
        4,
        padding=(3, 0),
        activation=activation,
        dtype=dtype,
        implementation=implementation,
    )


@pytest.mark.parametrize(
    ("dtype", "parameter_dtype"), [(BF16, F32), (F32, F16), (F16, BF16)], ids=str
)
@pytest.mark.parametrize(("data_format", "stride"), [("NCL", 1), ("NLC", 1), ("NLC", 3)])
def test_mixed_types(dtype, parameter_dtype, data_format, stride, implementation):
    checks.conv1d(
        2,
        4,
        50,
        4,
        padding=(3, 0),
        activation="silu",
        dtype=dtype,
        parameter_dtype=parameter_dtype,
        stride=stride,
        data_format=data_format,
        implementation=implementation,
    )


# Each family of kernels: (data_format, stride, dilation, length).
FAMILIES = [
    ("NCL", 1, 1, 64),
    ("NCL", 1, 1, 61),
    ("NCL", 1, 4, 64),
    ("NCL", 2, 1, 64),
    ("NLC", 1, 2, 61),
    ("NCL", 3, 2, 61),
]


def family_case(data_format, stride, dilation, length, width=3, **options):
    shape = (2, length, 4) if data_format == "NLC" else (2, 4, length)
    options = dict(options, stride=stride, dilation=dilation, groups=4, data_format=data_format)
    options.setdefault("padding", ((width - 1) * dilation, 0))
    return [normal(0, shape), normal(1, (4, 1, width)), normal(2, (4,))], options


@pytest.mark.forcing("warp_shuffle")
@pytest.mark.parametrize("length", [1, 3, 13, 375])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_nan_stays_in_its_row_where_rows_share_a_vector(dtype, length):
    x, w = integers(0, (2, 19, length), dtype), integers(1, (19, 1, 9), dtype)
    x[0, 1, 0] = x[0, 4, -1] = x[1, 7, -1] = x[1, 17, 0] = np.nan

    def draw_dy(*args):
        dy = integers(*args)
        dy[0, 9, -1] = dy[1, 2, 0] = np.nan
        return dy

    checks.conv1d_some([x, w], (0, 1), padding=(4, 4), groups=19)
    checks.conv1d_some([x, w], (0,), draw_dy, padding=(4, 4), groups=19)


@pytest.mark.forcing("warp_shuffle")
@pytest.mark.parametrize("length", [*range(200, 2000, 240), 9000])
@pytest.mark.parametrize("input_activation", [None, "snake"])
def test_any_number_of_warps_and_blocks_share_a_channels_sums(input_activation, length):
    fused.conv1d(1, 3, length, 5, padding=(2, 2), input_activation=input_activation, dtype=F32)


@pytest.mark.parametrize("data_format", FORMATS)
def test_a_lone_position_is_a_step_with_no_state(data_format):
    x = normal(0, (128, 1, 512) if data_format == "NLC" else (128, 512, 1), BF16)
    w, zeros = normal(1, (512, 4), BF16), np.zeros_like(x).repeat(3, data_format.index("L"))
    layer = functools.partial(jax_ops.causal_conv1d, data_format=data_format, implementation="cuda")
    assert "step few_taps fprop" in jax_ops.explain(layer, x, w)
    stepped, _ = layer(x, w, initial_state=zeros, return_state=True)
    np.testing.assert_array_equal(layer(x, w), stepped)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_a_nan_reaches_only_its_windows(family, activation, implementation):
    inputs, options = family_case(*family)
    channels_first = inputs[0].swapaxes(1, 2) if family[0] == "NLC" else inputs[0]
    channels_first[0, 0, -1] = channels_first[1, 1, 0] = channels_first[0, 2, 30] = np.nan
    expected, pull_back = reference.conv1d(*inputs, activation_name=activation, **options)
    dy = normal(3, expected.shape)
    function = functools.partial(
        jax_ops.conv1d, activation=activation, implementation=implementation, **options
    )
    y, gradients = value_and_gradients(function, inputs, dy)
    assert_close(y, expected, F32)
    if implementation == "cuda" or jax.default_backend() == "cpu":  # cuDNN makes no such promise
        # Through an activation the NaN is in a cotangent too, and may meet the padding in dweight.
        compared = 1 if activation else 3
        for gradient, wanted in zip(gradients[:compared], pull_back(dy), strict=False):
            assert_close(gradient, wanted, F32)


@pytest.mark.parametrize("slot", range(3))
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_one_gradient_alone(family, slot):
    inputs, options = family_case(*family)
    expected, pull_back = reference.conv1d(*inputs, activation_name="silu", **options)
    dy = normal(3, expected.shape)

    def gradient(value):
        function = lambda v: jax_ops.conv1d(
            *inputs[:slot],
            v,
            *inputs[slot + 1 :],
            activation="silu",
            implementation="cuda",
            **options,
        )
        return jax.vjp(function, value)[1](dy)[0]

    assert_close(gradient(inputs[slot]), pull_back(dy)[slot], F32)
    slots = ", ".join(str(int(i == slot)) for i in range(4))
    assert f"result_slots = array<i64: {slots}," in cuda_text(gradient, inputs[slot]).replace(
        "dense<[", "array<i64: "
    )


@pytest.mark.parametrize("data_format", FORMATS)
def test_dx_alone_from_cotangents_that_are_staged_in_turn(data_format):
    shape = (2, 900, 3) if data_format == "NLC" else (2, 3, 900)
    x, w = normal(0, shape), normal(1, (6, 1, 5))
    options = dict(stride=3, dilation=2, groups=3, padding=(4, 4), data_format=data_format)
    expected, pull_back = reference.conv1d(x, w, **options)
    dy = normal(2, expected.shape)
    function = lambda x: jax_ops.conv1d(x, w, implementation="cuda", **options)
    with forcing("general"):
        _, (dx,) = value_and_gradients(function, [x], dy)
        assert_close(dx, pull_back(dy)[0], F32)


@pytest.mark.parametrize("data_format", FORMATS)
def test_the_same_bits_on_every_run(data_format):
    inputs, options = family_case(data_format, 1, 1, 5000)
    function = functools.partial(
        jax_ops.conv1d, activation="silu", implementation="cuda", **options
    )
    dy = normal(3, inputs[0].shape)
    first, second = (value_and_gradients(function, inputs, dy) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_a_bias_gradient_is_summed_in_float32(implementation):
    x, w = jnp.ones((1, 2, 1600), BF16), jnp.ones((2, 1, 1), BF16)
    loss = lambda b: jax_ops.conv1d(x, w, b, groups=2, implementation=implementation).sum()
    np.testing.assert_array_equal(jax.grad(loss)(jnp.zeros(2, BF16)).astype(F32), [1600, 1600])


def test_one_custom_call_each_way_and_no_copies():
    def loss(x, w, b):
        return (
            jax_ops.conv1d(
                x, w, b, groups=4, padding="causal", data_format="NLC", activation="silu"
            )
            ** 2
        ).sum()

    args = jnp.ones((2, 9, 4)), jnp.ones((4, 1, 3)), jnp.ones(4)
    gradient = jax.grad(loss, (0, 1, 2))
    assert custom_calls(gradient, *args) == ["depthwise", "depthwise_backward"]
    assert not any(f"stablehlo.{op}" in cuda_text(gradient, *args) for op in ("transpose", "pad"))


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(
    ("width", "dilation", "padding"),
    [(3, 512, (512, 512)), (7, 8, (48, 0)), (2, 64, (-8, 0)), (3, 16, (40, 40)), (1, 8, (0, 0))],
)
def test_taps_whole_vectors_apart(width, dilation, padding, activation):
    options = dict(dilation=dilation, padding=padding)
    checks.conv1d(3, 2, 1024, width, activation=activation, **options)
    checks.conv_transpose1d(3, 2, 1024, width, **options)
