"""The arguments of conv1d, on both of its paths."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests import checks, reference
from tests.support import F32, assert_exact, cuda_text, integers

X, W = integers(0, (2, 4, 11)), integers(1, (4, 1, 4))


@pytest.mark.parametrize(
    ("given", "options", "sides"),
    [
        (2, {}, (2, 2)),
        (np.int32(-1), {}, (-1, -1)),
        ([2], {}, (2, 2)),
        ([1, 3], {}, (1, 3)),
        ([(1, 3)], {}, (1, 3)),
        ("Valid", {}, (0, 0)),
        ("SAME", {}, (1, 2)),
        ("same", dict(stride=2), (1, 2)),
        ("same", dict(stride=3, dilation=2), (2, 3)),
        ("same", dict(stride=6), (0, 0)),
        ("causal", dict(stride=2, dilation=3), (9, 0)),
    ],
)
def test_padding(given, options, sides):
    expected, _ = reference.conv1d(X, W, padding=sides, groups=4, **options)
    assert_exact(jax_ops.conv1d(X, W, padding=given, groups=4, **options), expected, F32)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize(("padding", "data_format"), [((2, 1), "NCL"), ((17, -2), "NLC")])
@pytest.mark.parametrize("groups", [4, 1])
def test_padding_modes(mode, padding, data_format, groups, implementation):
    checks.conv1d(
        2,
        4,
        6,
        3,
        groups=groups,
        padding=padding,
        padding_mode=mode,
        data_format=data_format,
        precision="highest",
        implementation=implementation,
    )


def test_other_spellings(implementation):
    expected, _ = reference.conv1d(X, W, stride=2, dilation=3, groups=4, activation_name="relu")
    y = jax_ops.conv1d(
        X[0].T,
        W,
        stride=[2],
        dilation=(np.int8(3),),
        groups=np.int64(4),
        data_format="nlc",
        activation="ReLU",
        padding_mode="Zeros",
        implementation=implementation.upper(),
    )
    assert_exact(y, expected[0].T, F32)


def test_the_jacobian_of_an_empty_output(implementation):
    function = lambda x, w: jax_ops.conv1d(x, w, implementation=implementation)
    dx, dw = jax.jacrev(function, (0, 1))(jnp.ones((1, 1, 1)), jnp.ones((1, 1, 2)))
    assert (dx.shape, dw.shape) == ((1, 1, 0, 1, 1, 1), (1, 1, 0, 1, 1, 2))


@pytest.mark.parametrize("weight", [W, integers(1, (6, 2, 3))], ids=["depthwise", "grouped"])
def test_xla_gets_a_convolution_of_height_one(weight):
    function = lambda x: jax_ops.conv1d(
        x, weight, groups=4 // weight.shape[1], implementation="xla"
    )
    text = cuda_text(function, integers(0, (2, 4, 300)))
    assert re.search(r"stablehlo.convolution.*\(tensor<2x4x1x300xf32>", text)


def test_xla_gets_short_depthwise_rows_as_slices_that_it_can_fuse():
    function = lambda x: jax_ops.conv1d(x, W, groups=4, implementation="xla")
    assert "stablehlo.convolution" not in cuda_text(function, X)


def test_xla_gets_an_ungrouped_convolution_as_it_is():
    function = lambda x: jax_ops.conv1d(x, integers(1, (6, 4, 3)), stride=2, implementation="xla")
    assert re.search(r"stablehlo.convolution.*\(tensor<2x4x11xf32>", cuda_text(function, X))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(x=X.swapaxes(1, 2)), ValueError, r'x has 11 channels.*needs 4\. .*data_format="NLC"'),
        (dict(x=X[0, 0]), ValueError, r"x has shape \(11,\)"),
        (dict(x=X.astype(np.int32)), TypeError, "x has type int32"),
        (dict(weight=W[:, 0]), ValueError, r"weight has shape \(4, 4\)"),
        (dict(weight=W[..., :0]), ValueError, "a width of 1 or more"),
        (dict(weight=W.astype(np.float64)), TypeError, "float64 mixes with no other"),
        (dict(bias=np.ones(3, F32)), ValueError, r"bias has shape \(3,\), but must be \(4,\)"),
        (dict(groups=3), ValueError, "groups=3 must divide the 4"),
        (dict(groups=0), ValueError, "groups must be at least 1, got 0"),
        (dict(stride=0), ValueError, "stride must be at least 1, got 0"),
        (dict(stride=(1, 1)), TypeError, r"stride must be a static int, got \(1, 1\)"),
        (dict(dilation=2**40), ValueError, "dilation must be at most"),
        (dict(padding=1.5), TypeError, "padding must be a static int, got 1.5"),
        (dict(padding=(1, 2, 3)), ValueError, r"padding must be .* got \(1, 2, 3\)"),
        (dict(padding="full"), ValueError, "padding must be one of .* got 'full'"),
        (dict(padding_mode="edge"), ValueError, 'padding_mode must be one of .*"replicate"'),
        (dict(x=X[..., :0], padding=1, padding_mode="reflect"), ValueError, "nothing to repeat"),
        (dict(data_format="NHWC"), ValueError, "data_format must be one of"),
        (dict(activation="leaky_relu"), ValueError, r'\("leaky_relu", slope\)'),
        (dict(precision="best"), ValueError, "precision must be .* got 'best'"),
        (dict(implementation="triton"), ValueError, "implementation must be one of"),
    ],
)
def test_errors(changes, error, message, x64):
    with pytest.raises(error, match=f"conv1d: .*{message}"):
        jax_ops.conv1d(**(dict(x=X, weight=W, groups=4) | changes))


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_a_filter_bank_under_vmap_shard_map_and_second_derivatives(implementation):
    """A CPU convolves all of its groups at once, and again in turn only for the row with a NaN."""
    options = dict(groups=2, stride=5)
    x, w = integers(0, (2, 1, 2, 40)), integers(1, (12, 1, 7))
    layer = lambda x, w: jax_ops.conv1d(x, w, implementation=implementation, **options)
    of_weight = lambda dy: jax.vjp(lambda w: layer(x[0], w), w)[1](dy)[0]
    expected = reference.conv1d(x[0], w, **options)[0]
    (twice,) = jax.jit(lambda dy: jax.vjp(of_weight, dy)[1](w))(expected.astype(F32))
    assert_exact(twice, expected, F32)

    x[1, 0, 0, 3] = np.nan
    expected = reference.conv1d(x[:, 0], w, **options)[0]
    assert_exact(jax.jit(jax.vmap(layer, (0, None)))(x, w)[:, 0], expected, F32)
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("b",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("b"), jax.P()), out_specs=jax.P("b"))
    assert_exact(jax.jit(sharded)(x[:, 0], w), expected, F32)
