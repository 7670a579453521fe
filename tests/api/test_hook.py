"""`conv_general_dilated` against `lax`'s, alone and inside Flax's layers."""

import functools
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ops
from tests.cases.layers import (
    assert_equal,
    assert_same_function,
    linen_layer,
    nnx_layer,
    operations,
)
from tests.support import BF16, F32, cuda_text, custom_calls, integers

kernels = functools.partial(jax_ops.conv_general_dilated, implementation="cuda")


def both(function=kernels, strides=(1,), padding="VALID", **options):
    return [
        functools.partial(f, window_strides=strides, padding=padding, **options)
        for f in (function, lax.conv_general_dilated)
    ]


def test_takes_the_arguments_of_lax():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (jax_ops.conv_general_dilated, lax.conv_general_dilated)
    )
    assert ours[:-1] == theirs


ORDERS = list(itertools.permutations(range(3)))


@pytest.mark.parametrize("index", range(6))
def test_any_dimension_numbers(index):
    axes = lax.ConvDimensionNumbers(*(ORDERS[(index + shift) % 6] for shift in (0, 2, 3)))
    x = integers(0, (2, 4, 9)).transpose(np.argsort(axes.lhs_spec))
    weight = integers(1, (8, 1, 3)).transpose(np.argsort(axes.rhs_spec))
    ours, original = both(dimension_numbers=axes, feature_group_count=4)
    assert_same_function(ours, original, x, weight)
    assert custom_calls(ours, x, weight) == ["depthwise"]


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"padding": "SAME", "strides": (2,)},
        {"padding": "SAME_LOWER", "rhs_dilation": (3,)},
        {"padding": [(1, 4)], "strides": [3]},
        {"padding": [(3, 3)], "lhs_dilation": (2,)},
        {"padding": [(9, 0)], "lhs_dilation": (3,), "rhs_dilation": (2,)},
    ],
    ids=str,
)
def test_windows(options, groups):
    x, weight = integers(0, (2, 4, 9)), integers(1, (8, 4 // groups, 4))
    assert_same_function(*both(feature_group_count=groups, **options), x, weight)


@pytest.mark.parametrize("spread", [1, 2])
def test_negative_padding(spread):
    ours, original = both(feature_group_count=4)
    # XLA's own gradient of a negative padding reads out of bounds on CPU.
    padded = lambda x, w: original(lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 0), (-2, 5, spread - 1)]), w)
    ours = functools.partial(ours, padding=[(-2, 5)], lhs_dilation=(spread,))
    assert_same_function(ours, padded, integers(0, (2, 4, 9)), integers(1, (8, 1, 4)))


@pytest.mark.parametrize(
    ("x", "weight", "dtype", "options", "reason"),
    [
        ((1, 2, 5, 5), (3, 2, 2, 2), F32, {"strides": (1, 1)}, "2-D"),
        ((1, 2, 5), (3, 2, 2), np.complex64, {}, "complex64"),
        ((1, 2, 5), (3, 2, 2), BF16, {"preferred_element_type": np.float16}, "gives float16"),
        ((2, 2, 5), (4, 2, 2), F32, {"batch_group_count": 2}, "batch_group_count"),
        ((0, 2, 5), (3, 2, 2), F32, {}, "empty"),
        (
            (1, 2, 5),
            (3, 2, 2),
            F32,
            {"strides": (2,), "lhs_dilation": (3,), "padding": [(0, 0)]},
            "both a stride",
        ),
    ],
)
def test_the_rest_goes_to_lax(x, weight, dtype, options, reason):
    inputs = integers(0, x, dtype), integers(1, weight, dtype)
    ours, original = both(jax_ops.conv_general_dilated, **options)
    assert_equal(ours(*inputs), original(*inputs))
    assert custom_calls(ours, *inputs) == []
    with pytest.raises(ValueError, match=f'conv_general_dilated: implementation="cuda".*{reason}'):
        ours(*inputs, implementation="cuda")


def test_bad_arguments_get_the_errors_of_lax():
    with pytest.raises(ValueError, match="feature dimension"):
        jax_ops.conv_general_dilated(jnp.ones((1, 2, 5)), jnp.ones((3, 4, 2)), (1,), "VALID")


def test_precision_is_passed_on():
    inputs = integers(0, (1, 2, 5)), integers(1, (3, 2, 2))
    plain = functools.partial(jax_ops.conv_general_dilated, implementation="xla")
    assert "HIGHEST" not in cuda_text(both(plain)[0], *inputs)
    assert "HIGHEST" in cuda_text(both(plain, precision="highest")[0], *inputs)
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in cuda_text(both(plain)[0], *inputs)


@pytest.mark.parametrize("library", ["nnx", "linen"])
@pytest.mark.parametrize(
    "options",
    [
        {"feature_group_count": 4, "padding": "CAUSAL"},
        {"feature_group_count": 4, "padding": "CIRCULAR", "dtype": BF16},
        {"kernel_dilation": 2},
        {"feature_group_count": 2, "input_dilation": 2, "padding": [(2, 1)]},
    ],
    ids=str,
)
def test_flax_layers_keep_their_weights(library, options):
    x = integers(0, (2, 9, 4), limit=1)
    if library == "nnx":
        make = functools.partial(nnx_layer, nnx.Conv, 4, 4, 3, **options)
    else:
        make = functools.partial(linen_layer, x, 4, (3,), **options)
    (original, weights), (ours, _) = make(), make(conv_general_dilated=kernels)
    assert_same_function(ours, original, weights, x)
    assert "convolution" not in operations(ours, weights, x)


def test_a_flax_layer_trains_on_the_kernels_by_default():
    hook, x = jax_ops.conv_general_dilated, integers(0, (2, 9, 4))
    layer, weights = nnx_layer(nnx.Conv, 4, 4, 3, feature_group_count=4, conv_general_dilated=hook)
    step = jax.value_and_grad(lambda weights: layer(weights, x).sum())
    assert custom_calls(step, weights) == ["depthwise", "depthwise_backward"]


@pytest.mark.parametrize("manual", [False, True])
def test_with_a_sharded_batch(manual):
    devices = jax.devices()[:2]
    mesh = jax.make_mesh((len(devices),), ("b",), (AxisType.Explicit,), devices=devices)
    ours, original = both(feature_group_count=4)
    if manual:
        ours = jax.shard_map(ours, in_specs=(P("b"), P()), out_specs=P("b"))
    x, weight = integers(0, (2, 4, 9)), integers(1, (4, 1, 3))
    step = lambda f: jax.jit(jax.grad(lambda *xs: (f(*xs) ** 2).sum(), (0, 1)))
    expected = step(original)(x, weight)
    with jax.set_mesh(mesh):
        assert_equal(step(ours)(jax.device_put(x, P("b")), jax.device_put(weight, P())), expected)
