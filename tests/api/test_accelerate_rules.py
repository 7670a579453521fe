"""`accelerate` in custom derivative rules, under checkpoint policies, and past 1-D."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops
from tests.cases.layers import assert_equal, assert_same_function, operations
from tests.support import BF16, F16, F32, custom_calls, integers, normal

accelerate = functools.partial(jax_ops.accelerate, implementation="cuda")
hook = functools.partial(jax_ops.conv_general_dilated, implementation="cuda")
X, W = integers(0, (2, 4, 9)), integers(1, (4, 1, 3))
policies = jax.checkpoint_policies


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=4)


def gradient(function):
    return jax.grad(lambda x, w: (function(x, w) ** 2).sum(), (0, 1))


def test_a_custom_jvp_keeps_its_rule():
    doubled = jax.custom_jvp(conv)
    doubled.defjvp(lambda xs, dxs: (doubled(*xs), 2 * conv(dxs[0], xs[1])))
    assert_same_function(accelerate(doubled), doubled, X, W)
    assert "convolution" not in operations(gradient(accelerate(doubled)), X, W)


def test_a_custom_vjp_keeps_its_rules():
    odd = jax.custom_vjp(conv)
    odd.defvjp(lambda x, w: (conv(x, w), w), lambda w, dy: (conv(dy, 3 * w), None))
    assert_same_function(accelerate(odd), odd, X, W)
    assert "convolution" not in operations(gradient(accelerate(odd)), X, W)


def test_a_linear_solve_is_entered():
    solve = lambda x, w: jax.scipy.sparse.linalg.bicgstab(lambda v: v + conv(v, w / 20), x)[0]
    assert "convolution" not in operations(accelerate(solve), X, W)
    for got, wanted in zip(gradient(accelerate(solve))(X, W), gradient(solve)(X, W), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("solver", [diffrax.Heun, diffrax.Kvaerno3])
def test_a_model_inside_a_diffrax_solve(solver):
    def solve(x, w):
        term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(conv(y, w)))
        controller = diffrax.PIDController(rtol=1e-4, atol=1e-4)
        return diffrax.diffeqsolve(
            term, solver(), 0, 0.2, 0.1, x, args=w, stepsize_controller=controller, max_steps=64
        ).ys

    x, w = normal(0, (1, 4, 3)), W / 4
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        table = jax_ops.explain(accelerate(solve), x, w)
        assert "conv1d (depthwise)" in table and "would replace" not in table
        results = [jax.jit(gradient(f))(x, w) for f in (accelerate(solve), solve)]
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=2e-3)


def convolutions(function):
    """How many forward passes of a depthwise kernel `function` makes."""
    lines = jax_ops.explain(function, X, W).splitlines()
    return sum(int(line.split()[0]) for line in lines if "conv1d (depthwise)" in line)


def two_layers(convolve, policy):
    return jax.checkpoint(lambda x, w: jnp.sin(convolve(jnp.sin(convolve(x, w)), w)), policy=policy)


@pytest.mark.parametrize(
    ("policy", "forward_calls"),
    [
        (policies.dots_saveable, 2),
        (policies.everything_saveable, 2),
        (policies.dots_with_no_batch_dims_saveable, 4),
        (None, 4),
    ],
)
def test_accelerate_saves_what_lax_would(policy, forward_calls):
    function = two_layers(jax.jit(conv), policy)
    assert convolutions(gradient(accelerate(function))) == forward_calls
    np.testing.assert_allclose(
        gradient(accelerate(function))(X, W)[0], gradient(function)(X, W)[0], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("policy", "forward_calls"), [(jax_ops.convolutions_saveable, 2), (policies.dots_saveable, 4)]
)
def test_the_policy_for_direct_calls(policy, forward_calls):
    function = two_layers(functools.partial(jax_ops.conv1d, groups=4, padding=1), policy)
    assert convolutions(gradient(function)) == forward_calls


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "HCWN"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("stride", "spread", "groups"), [(3, 1, 1), (1, 2, 1), (1, 1, 4)])
def test_a_2d_kernel_of_one_column(layout, axis, stride, spread, groups):
    along = lambda value, other: (value, other) if axis == 0 else (other, value)
    sizes = dict(N=2, C=4) | dict(zip("HW", along(11, 3), strict=True))
    x, w = (
        integers(0, [sizes[name] for name in layout]),
        integers(1, (*along(5, 1), 4 // groups, 8)),
    )
    options = dict(
        window_strides=along(stride, 1),
        padding=along((2, 1), (0, 0)),
        lhs_dilation=along(spread, 1),
        dimension_numbers=(layout, "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    original = functools.partial(lax.conv_general_dilated, **options)
    for ours in (accelerate(original), functools.partial(hook, **options)):
        assert_same_function(ours, original, x, w)
        assert "convolution" not in operations(ours, x, w)


@pytest.mark.parametrize(
    ("kernel", "strides", "padding"),
    [
        ((3, 3), (1, 1), "SAME"),
        ((1, 1), (1, 1), "SAME"),
        ((3, 1), (1, 2), "SAME"),
        ((3, 1), (1, 1), [(1, 1)] * 2),
    ],
)
def test_other_2d_convolutions_are_left(kernel, strides, padding):
    x, w = integers(0, (2, 4, 6, 6)), integers(1, (4, 4, *kernel))
    function = lambda x, w: lax.conv_general_dilated(x, w, strides, padding)
    assert custom_calls(accelerate(function), x, w) == []


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("groups", [1, 4])
def test_half_precision_operands_with_a_float32_result(dtype, groups):
    x, w = integers(0, (2, 4, 9), dtype, 250), integers(1, (4, 4 // groups, 3), dtype, 250)
    options = dict(window_strides=(1,), padding="SAME", feature_group_count=groups)
    mixed = dict(options, preferred_element_type=F32)
    expected = lax.conv_general_dilated(
        x.astype(F32), w.astype(F32), **options, precision="highest"
    )
    for function in (accelerate(lax.conv_general_dilated), hook):
        assert_equal(function(x, w, **mixed), expected)
        assert "convolution" not in operations(functools.partial(function, **mixed), x, w)


@pytest.mark.parametrize(
    ("call", "weight", "advice"),
    [
        (lambda w: jax_ops.conv1d(X, w, groups=4), (3, 1, 4), r"transpose\(2, 1, 0\)"),
        (lambda w: jax_ops.conv1d(X, w, np.zeros(8, F32)), (3, 4, 8), r"transpose\(2, 1, 0\)"),
        (lambda w: jax_ops.causal_conv1d(X, w), (3, 1, 4), r"weight\.T"),
        (lambda w: jax_ops.conv_transpose1d(X, w), (3, 4, 8), r"transpose\(1, 2, 0\)"),
    ],
)
def test_a_weight_in_the_order_of_flax(call, weight, advice):
    with pytest.raises(ValueError, match=f"Flax's order.*{advice}"):
        call(np.zeros(weight, F32))
    with pytest.raises(ValueError) as error:
        call(np.zeros((7, 1, 5), F32))
    assert "Flax" not in str(error.value)
