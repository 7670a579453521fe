"""Transposition, linear solvers, users' own rules, and what a backward pass keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops
from tests.support import F32, cuda_text, custom_calls, integers, normal

X, KEY = integers(0, (2, 4, 160)), jax.random.key(0)
DENSE, DEPTHWISE, LONG = integers(1, (4, 4, 3)), integers(2, (4, 1, 3)), integers(3, (4, 1, 70))
IDS = np.arange(320, dtype=np.int32).reshape(2, 160) // 7
conv, transposed = jax_ops.conv1d, jax_ops.conv_transpose1d

LINEAR = {
    "expand_as": (X, lambda x, **kw: jax_ops.expand_as(x, (3, *x.shape), **kw)),
    "split": (X, lambda x, **kw: jax_ops.split(x, [1, 3], 1, **kw)[1]),
    "dropout": (X, lambda x, **kw: jax_ops.dropout(KEY, x, 0.5, residual=x, **kw)),
    "dense": (X, lambda x, **kw: conv(x, DENSE, stride=2, padding=1, **kw)),
    "dense weight": (DENSE, lambda w, **kw: conv(X, w, dilation=2, **kw)),
    "grouped": (X, lambda x, **kw: conv(x, DENSE[:, :2], groups=2, **kw)),
    "grouped weight": (DENSE[:, :2], lambda w, **kw: conv(X, w, groups=2, **kw)),
    "residual": (X, lambda x, **kw: conv(x, DENSE, padding=1, residual=x, **kw)),
    "reflected": (X, lambda x, **kw: conv(x, DENSE, padding=1, padding_mode="reflect", **kw)),
    "depthwise": (X, lambda x, **kw: conv(x, DEPTHWISE, groups=4, **kw)),
    "depthwise weight": (DEPTHWISE, lambda w, **kw: conv(X, w, groups=4, **kw)),
    "ten taps": (X, lambda x, **kw: conv(x, LONG[..., :10], groups=4, **kw)),
    "long": (X, lambda x, **kw: conv(x, LONG, groups=4, **kw)),
    "gated": (X, lambda x, **kw: conv(x, DEPTHWISE, groups=4, padding=1, gate=X, **kw)),
    "transposed": (X, lambda x, **kw: transposed(x, DENSE, stride=2, **kw)),
    "upsampled": (X, lambda x, **kw: transposed(x, DEPTHWISE, stride=2, groups=4, **kw)),
    "packed": (X, lambda x, **kw: jax_ops.causal_conv1d(x, DEPTHWISE, segment_ids=IDS, **kw)),
    "mapped": (DENSE, lambda w, **kw: jax.vmap(lambda x: conv(x, w, **kw))(X)),
    "pullback": (
        X,
        lambda dy, **kw: jax.vjp(lambda x: conv(x, DENSE, padding=1, **kw), X)[1](dy)[0],
    ),
}


@pytest.mark.parametrize("name", LINEAR)
def test_linear_transpose(name, implementation):
    x, function = LINEAR[name]
    y, pull_back = jax.vjp(functools.partial(function, implementation="xla"), x)
    dy = integers(4, y.shape)
    transpose = jax.linear_transpose(functools.partial(function, implementation=implementation), x)
    np.testing.assert_array_equal(jax.jit(transpose)(dy)[0], pull_back(dy)[0], strict=True)


@pytest.mark.parametrize(
    ("weight", "groups"), [(DENSE, 1), (DEPTHWISE, 4)], ids=["dense", "depthwise"]
)
def test_the_ends_of_a_long_layer_under_every_derivative(weight, groups, implementation, unpadded):
    def derivatives(implementation, x, w):
        options = dict(padding=1, padding_mode="reflect", groups=groups)
        layer = functools.partial(conv, implementation=implementation, **options)
        gradient = jax.grad(lambda x, w: (layer(x, w) * X).sum(), (0, 1))
        return (
            jax.linear_transpose(lambda x: layer(x, w), x)(X),
            jax.linear_transpose(lambda w: layer(x, w), w)(X),
            jax.jvp(layer, (x, w), (x, w)),
            jax.jvp(gradient, (x, w), (x, w)),
            jax.vmap(gradient, (0, None))(x[None].repeat(2, 0), w),
        )

    actual, expected = (
        jax.jit(functools.partial(derivatives, name))(X, weight) for name in (implementation, "xla")
    )
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax_ops.clip(x, 0, 1),
        lambda x: conv(x, DENSE, activation="silu"),
        lambda x: conv(x, x[:, :, :3]),
    ],
)
def test_what_is_not_linear_cannot_be_transposed(function):
    with pytest.raises((NotImplementedError, AssertionError, TypeError, ValueError)):
        jax.linear_transpose(function, X)(function(X))


@pytest.mark.parametrize(
    ("weight", "groups", "target"), [(DENSE, 1, "dense"), (DEPTHWISE, 4, "depthwise")]
)
def test_tangents_and_transposes_run_on_the_kernels(weight, groups, target):
    function = functools.partial(conv, groups=groups, implementation="cuda")
    tangent = lambda x, w: jax.jvp(function, (x, w), (x, w))
    assert set(custom_calls(tangent, X, weight)) == {target}
    assert "stablehlo.convolution" not in cuda_text(tangent, X, weight)
    activated = lambda x, w: jax.jvp(functools.partial(function, activation="silu"), (x, w), (x, w))
    assert "stablehlo.convolution" not in cuda_text(activated, X, weight)
    transpose = jax.linear_transpose(lambda x: function(x, weight), X)
    assert len(custom_calls(transpose, function(X, weight))) == 1


def smoothing(convolve):
    return lambda w, x: x + convolve(x, w / 20, (1,), "SAME", precision="highest")


@pytest.mark.parametrize(
    "smooth",
    [
        smoothing(functools.partial(jax_ops.conv_general_dilated, implementation="cuda")),
        jax_ops.accelerate(smoothing(lax.conv_general_dilated), implementation="cuda"),
    ],
    ids=["hook", "accelerate"],
)
def test_gmres_and_its_gradient(smooth):
    def loss(w, smooth):
        solution, _ = jax.scipy.sparse.linalg.gmres(functools.partial(smooth, w), X[:1, :, :9])
        return (solution**2).sum()

    results = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    expected = results(DENSE, smoothing(lax.conv_general_dilated))
    for got, wanted in zip(results(DENSE, smooth), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3)


def test_an_operator_in_a_rule_of_the_user(implementation):
    linear = lambda x: conv(x, DENSE, implementation=implementation)
    function = jax.custom_jvp(linear)
    function.defjvp(lambda xs, dxs: (function(*xs), 2 * linear(*dxs)))
    gradient = lambda f: jax.grad(lambda x: f(x).sum())(X)
    np.testing.assert_array_equal(gradient(function), 2 * gradient(linear))


@pytest.mark.parametrize("name", ["expand_as", "split", "dropout"])
def test_a_linear_operator_keeps_no_signal(name):
    _, pull_back = jax.vjp(LINEAR[name][1], normal(0, X.shape))
    assert sum(leaf.size for leaf in jax.tree.leaves(pull_back)) < 10


def test_a_convolution_keeps_only_its_operands():
    function = lambda x, w, r: conv(x, w, padding=1, input_activation="relu", residual=r)
    arrays = [jnp.asarray(a, F32) for a in (X, DENSE, X + 1)]
    _, pull_back = jax.vjp(function, *arrays)
    kept = {leaf.unsafe_buffer_pointer(): leaf.size for leaf in jax.tree.leaves(pull_back)}
    assert sum(kept.values()) == X.size + DENSE.size
