"""Padding, strides and dilations far beyond the input: the results, and what they cost."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops
from tests import checks, emulator
from tests.support import BF16, F32, F64, allowing, integers, with_gradients

# (length, width, stride, dilation, padding)
WIDELY_PADDED = [
    (8, 2, 1, 1, (2, 0)),
    (8, 2, 1, 1, (0, 5)),
    (8, 1, 1, 1, (3, 3)),
    (9, 3, 2, 1, (7, 6)),
    (10, 3, 4, 1, (0, 0)),
    (7, 3, 3, 2, (9, -2)),
    (8, 9, 1, 2, (12, 0)),
    (3, 70, 1, 1, (69, 0)),
    (6, 2, 5, 1, (-3, 11)),
    (2, 2, 5, 1, (3, 3)),
]
widely_padded = pytest.mark.parametrize(
    ("length", "width", "stride", "dilation", "padding"), WIDELY_PADDED
)
each_kind = pytest.mark.parametrize(("outs", "groups"), [(4, 1), (4, 2), (4, 4), (32, 4)])


@widely_padded
@each_kind
def test_the_plain_path(length, width, stride, dilation, padding, outs, groups):
    options = dict(stride=stride, dilation=dilation, padding=padding, outs=outs, groups=groups)
    with jax.default_device(jax.devices("cpu")[0]):
        checks.conv1d(2, 4, length, width, implementation="auto", **options)


def derived(function):
    return lambda *xs: with_gradients(function, xs)


def paddings(function, *args):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cpu",)).as_text()
    return re.findall(r"stablehlo\.convolution.*pad = (\[\[.*?\]\])", text)


@widely_padded
@pytest.mark.parametrize("chosen", ["auto", "xla"])
def test_xla_gets_no_negative_padding(length, width, stride, dilation, padding, chosen):
    """In either direction, nor in a second derivative."""
    options = dict(stride=stride, dilation=dilation, implementation=chosen)
    w = np.ones((4, 4, width), F32)
    layers = [functools.partial(jax_ops.conv1d, padding=padding, **options)]
    if (length - 1) * stride + (width - 1) * dilation >= sum(padding):
        layers.append(functools.partial(jax_ops.conv_transpose1d, padding=padding, **options))
    for layer in layers:
        assert "-" not in "".join(
            paddings(derived(derived(layer)), np.ones((2, 4, length), F32), w)
        )


def test_lax_itself_would_give_it_some():
    usual = lambda x, w: lax.conv_general_dilated(x, w, (1,), [(2, 0)])
    x, w = np.ones((2, 4, 8), F32), np.ones((4, 4, 2), F32)
    gradient = lambda f: jax.grad(lambda x: f(x, w).sum())
    assert "-" in "".join(paddings(gradient(usual), x))
    for ours in (jax_ops.accelerate(usual), functools.partial(jax_ops.conv1d, padding=(2, 0))):
        np.testing.assert_array_equal(gradient(ours)(x)[0, 0], [8] * 7 + [4])


def test_nor_at_a_symbolic_length():
    layer = functools.partial(jax_ops.conv1d, padding=(5, 0))
    both = jax.jit(lambda x, w: with_gradients(layer, [x, w]))
    x, w = integers(0, (2, 4, 11)), integers(1, (4, 4, 3))
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, 4, n"), F32)
    exported = jax.export.export(both, platforms=["cpu"])(any_length, w)
    assert not re.search(r"stablehlo\.convolution.*pad = [^}]*-", exported.mlir_module())
    with jax.default_device(jax.devices("cpu")[0]):
        jax.tree.map(np.testing.assert_array_equal, exported.call(x, w), both(x, w))


def by_pairs(x, w, b, dy, stride, dilation, low):
    """A depthwise layer with ReLU and its gradients, one output and one tap at a time."""
    pairs = itertools.product(range(dy.shape[2]), range(w.shape[2]))
    pairs = [
        (t, k, p) for t, k in pairs if 0 <= (p := t * stride + k * dilation - low) < x.shape[2]
    ]
    y, dx, dw = np.zeros(dy.shape) + b[None, :, None], np.zeros(x.shape), np.zeros(w.shape)
    for t, k, p in pairs:
        y[..., t] += x[..., p] * w[:, 0, k]
    dy = dy * (y > 0)
    for t, k, p in pairs:
        dx[..., p] += dy[..., t] * w[:, 0, k]
        dw[:, 0, k] += (dy[..., t] * x[..., p]).sum(0)
    return np.maximum(y, 0), dx, dw, dy.sum((0, 2))


@pytest.mark.parametrize(
    ("stride", "dilation", "padding"),
    [
        (1, 2**28, (2**29, 0)),
        (1, 2**28, (2**28, 2**28)),
        (1, 2**20, (0, 2**21)),
        (1, 1, (2**40, -(2**40))),
        (1, 1, (-(2**40), 2**40)),
        (1, 1, (2**26, -(2**26))),
        (2, 1, (-(2**26), 2**26)),
        (2**28, 1, (2**30, 2**30)),
        (2**28 + 1, 2**28, (2**30, 2**30)),
        (3, 1, (7000, 7000)),
        (2100, 2, (9000, 9000)),
    ],
)
@pytest.mark.parametrize(("dtype", "data_format"), [(F32, "NCL"), (F32, "NLC"), (F64, "NCL")])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_the_cost_follows_the_real_work(
    stride, dilation, padding, dtype, data_format, activation, implementation
):
    if implementation == "xla" and jax.default_backend() == "gpu":
        pytest.skip("cuDNN has limits of its own")
    turn = lambda a: a.swapaxes(1, 2) if data_format == "NLC" else a
    options = dict(stride=stride, dilation=dilation, padding=padding, activation=activation)
    options |= dict(groups=2, data_format=data_format, implementation=implementation)
    layer = lambda x, w, b: turn(jax_ops.conv1d(turn(x), w, b, **options))
    # A large bias makes ReLU the identity.
    inputs = integers(0, (1, 2, 32), dtype), integers(1, (2, 1, 3), dtype)
    inputs += (np.array([1, 2] if activation else [30, 31], dtype),)
    with allowing(dtype):
        dy = integers(2, jax.eval_shape(layer, *inputs).shape, dtype)
        program = jax.jit(functools.partial(with_gradients, layer)).lower(inputs, dy).compile()
        assert program.memory_analysis().temp_size_in_bytes < 1 << 20
        counts = implementation == "cuda" and jax.default_backend() != "gpu"
        before = counts and emulator.work()
        results = jax.block_until_ready(program(inputs, dy))
    assert not counts or emulator.work() - before < 1_000_000
    for actual, expected in zip(
        results, by_pairs(*inputs, dy, stride, dilation, padding[0]), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.host
def test_a_dense_layer_under_a_vast_padding(implementation):
    x, w = integers(0, (1, 2, 32)), integers(1, (2, 2, 3))
    stride, dilation, padding = 2**28 + 1, 2**28, 2**30
    y = jax_ops.conv1d(
        x, w, stride=stride, dilation=dilation, padding=padding, implementation=implementation
    )
    expected = np.zeros(y.shape)
    for t, k in itertools.product(range(y.shape[2]), range(3)):
        if 0 <= (position := t * stride + k * dilation - padding) < 32:
            expected[0, :, t] += w[:, :, k] @ x[0, :, position]
    np.testing.assert_array_equal(y, expected)


def test_segments_under_a_vast_dilation(implementation):
    x, w, ids = integers(0, (1, 2, 32)), integers(1, (2, 3)), np.arange(32)[None] // 5
    layer = lambda x: jax_ops.causal_conv1d(
        x, w, dilation=2**30, segment_ids=ids, implementation=implementation
    )
    y, dx = with_gradients(layer, [x])
    np.testing.assert_array_equal(y, x * w[None, :, 2:])
    np.testing.assert_array_equal(dx, x * w[None, :, 2:] ** 2)


@pytest.mark.parametrize("dtype", [BF16, F32, F64])
@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
def test_a_long_stride(dtype, data_format):
    options = dict(stride=20, padding=(7, 3), dtype=dtype, data_format=data_format)
    checks.conv1d(2, 3, 150, 45, outs=6, **options)
    checks.conv1d(2, 3, 150, 18, dilation=6, activation="relu", **options)
    checks.conv_transpose1d(2, 3, 7, 18, **options)
    checks.conv1d_mapped((2, 3, 99), (3, 1, 40), (0, None), groups=3, stride=17)


@pytest.mark.host
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_longer_stride_is_less_work(activation):
    def work(stride):
        options = dict(stride=stride, groups=2, activation=activation, implementation="cuda")
        inputs = [jnp.ones((1, 2, 8192)), jnp.ones((2, 1, 128))]
        before = emulator.work()
        jax.block_until_ready(with_gradients(functools.partial(jax_ops.conv1d, **options), inputs))
        return emulator.work() - before

    assert work(128) < work(32) / 2


@pytest.mark.parametrize(
    ("x", "w", "stride"),
    [
        ((4, 2, 32000), (128, 1, 32), 16),
        ((4, 2, 32000), (514, 1, 512), 128),
        ((2, 256, 512), (256, 1, 4), 1),
        ((2, 256, 512), (256, 1, 31), 1),
        ((2, 64, 2048), (64, 1, 12), 2),
        ((2, 64, 2048), (128, 1, 2), 1),
        ((2, 64, 2048), (256, 1, 7), 1),
        ((2, 64, 2048), (256, 1, 64), 4),
        ((2, 16, 4096), (16, 1, 127), 1),
    ],
)
@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.host
def test_a_cpu_needs_at_most_twice_the_memory_of_lax(x, w, stride, data_format):
    groups, layout = x[1], data_format.replace("L", "W")
    x = x if data_format == "NCL" else (x[0], x[2], x[1])
    ours = functools.partial(
        jax_ops.conv1d, stride=stride, padding=1, groups=groups, data_format=data_format
    )
    usual = lambda x, w: lax.conv_general_dilated(
        x, w, (stride,), [(1, 1)], None, None, (layout, "OIW", layout), groups
    )

    def memory(function):
        structs = (jax.ShapeDtypeStruct(shape, F32) for shape in (x, w))
        used = jax.jit(function).lower(*structs).compile().memory_analysis()
        return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes

    gradients = lambda f: jax.grad(lambda *xs: (f(*xs) ** 2).sum(), (0, 1))
    assert memory(ours) <= 2 * memory(usual)
    assert memory(gradients(ours)) <= 2 * memory(gradients(usual))
