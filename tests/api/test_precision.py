"""What `precision` and the parameters' types promise, on every path."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops
from tests import reference
from tests.support import BF16, F16, F32, F64, cuda_text, custom_calls, normal, with_gradients

Preset = lax.DotAlgorithmPreset
FINE = 1 + 2.0**-20  # TF32 makes it 1


def layer(precision, implementation="cuda"):
    return functools.partial(jax_ops.conv1d, precision=precision, implementation=implementation)


def is_exact(function):
    """Whether a dense float32 layer keeps all the bits of its input."""
    y = np.asarray(function(np.full((1, 8, 32), FINE, F32), np.ones((8, 8, 1), F32)))
    assert set(y.flat) in ({8}, {8 * FINE})
    return y.flat[0] != 8


def usual(x, w, convolve=lax.conv_general_dilated, **options):
    return convolve(x, w, (1,), "VALID", **options)


@pytest.mark.parametrize("preset", Preset, ids=str)
def test_every_preset_is_taken_and_none_gets_less_than_it_asks(preset):
    exact = bool(re.search(r"_X\d|^F32|^F64", preset.name))
    for spelling in (preset, preset.name, preset.name.lower()):
        assert is_exact(layer(spelling)) == exact
    hook = functools.partial(jax_ops.conv_general_dilated, implementation="cuda")
    with jax.default_matmul_precision("default" if preset == Preset.DEFAULT else preset.name):
        assert is_exact(layer(None)) == exact
        assert is_exact(functools.partial(usual, convolve=hook)) == exact
        assert is_exact(jax_ops.accelerate(usual, implementation="cuda")) == exact


@pytest.mark.parametrize(
    ("precision", "exact"),
    [
        *[(name, False) for name in ("DEFAULT", "Default", "HIGH", "bfloat16", "tensorfloat32")],
        *[(name, True) for name in ("HIGHEST", "float32", ("default", "highest"))],
        (lax.DotAlgorithm(F16, F16, F32), False),
        (lax.DotAlgorithm(F32, F32, F32), True),
        (lax.DotAlgorithm(BF16, BF16, F32, 1, 1, 3), True),
    ],
    ids=str,
)
def test_the_other_spellings(precision, exact):
    assert is_exact(layer(precision)) == exact


@pytest.mark.parametrize(
    ("precision", "level"),
    [("high", "HIGH"), ("TF32_TF32_F32", "HIGH"), ("highest", "HIGHEST"), ("DEFAULT", "DEFAULT")],
)
def test_a_tpu_gets_the_level(precision, level):
    both = functools.partial(with_gradients, layer(precision, "auto"))
    traced = jax.jit(both).trace([np.ones((2, 8, 32), F32), np.ones((8, 8, 3), F32)])
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert set(re.findall(r"precision (\w+)", text)) == {level}


@pytest.mark.parametrize("function", [jax_ops.conv1d, jax_ops.conv_transpose1d])
@pytest.mark.parametrize("groups", [1, 2])
def test_the_float64_preset_sums_in_float64(function, groups, implementation, x64):
    x = np.tile(np.array([2**30, 1, -(2**30)], F32), (1, 2, 1))
    options = dict(groups=groups, precision="F64_F64_F64", implementation=implementation)
    y = function(
        x, np.ones((2, 2 // groups, 3), F32), padding=2 * (function != jax_ops.conv1d), **options
    )
    np.testing.assert_array_equal(y, np.full((1, 2, 1), 2 // groups, F32), strict=True)


@pytest.mark.parametrize("function", [jax_ops.conv1d, jax_ops.conv_transpose1d])
@pytest.mark.parametrize("precision", ["high", "highest"])
def test_float32_weights_are_not_rounded_to_half_precision_when_more_is_asked(
    function, precision, implementation
):
    w = np.array([[1 + 2.0**-9, -1], [-1, 1 + 2.0**-9]], F32)[..., None]
    y = function(np.ones((1, 2, 8), BF16), w, precision=precision, implementation=implementation)
    np.testing.assert_array_equal(y, np.full((1, 2, 8), 2.0**-9, BF16), strict=True)


def test_nvidias_switch_turns_tf32_off(monkeypatch):
    x, w = np.full((1, 8, 32), FINE, F32), np.ones((8, 8, 1), F32)
    built_before = jax.jit(layer(None)).lower(x, w).compile()
    assert not is_exact(built_before)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    jax.clear_caches()
    try:
        assert is_exact(built_before) and is_exact(layer(None))
        assert custom_calls(layer(None, "auto"), x, w) == []
    finally:
        jax.clear_caches()


def test_tf32_has_no_error_to_one_side():
    x, w, dy = normal(0, (2, 512, 64)), normal(1, (64, 64, 3)), normal(2, (2, 510, 64))
    y, pull_back = reference.conv1d(x, w, data_format="NLC")
    ours = with_gradients(functools.partial(layer(None), data_format="NLC"), [x, w], dy)
    for actual, expected in zip(ours, (y, *pull_back(dy)), strict=False):
        gain = np.vdot(np.asarray(actual, F64), expected) / np.vdot(expected, expected)
        assert abs(gain - 1) < 2e-5


def scaled_gradients(function, **options):
    loss = lambda x, *parameters: 1024 * function(x, *parameters, **options).astype(F32).sum()
    return jax.grad(loss, (1, 2))


@pytest.mark.parametrize("chosen", ["auto", "xla"])
@pytest.mark.parametrize("function", [jax_ops.conv1d, jax_ops.conv_transpose1d])
@pytest.mark.parametrize(("dtype", "parameters"), [(F16, F32), (BF16, F32), (F16, BF16)])
def test_cudnn_gets_no_parameter_gradient_in_a_narrower_type(chosen, function, dtype, parameters):
    arrays = [((16, 2048, 1024), dtype), ((1024, 1024, 3), parameters), ((1024,), parameters)]
    gradients = scaled_gradients(function, data_format="NLC", implementation=chosen)
    text = cuda_text(gradients, *(jax.ShapeDtypeStruct(*array) for array in arrays))
    sums = re.findall(r"stablehlo\.(?:convolution|reduce).*-> tensor<[\dx]*x(\w+)>", text)
    assert set(sums) == ({"f32"} if chosen == "xla" else set())


@pytest.mark.parametrize("chosen", ["auto", "xla", "cuda"])
def test_a_float32_gradient_has_float32s_range(chosen):
    batch, length, channels = (16, 2048, 1024) if jax.default_backend() == "gpu" else (2, 64, 8)
    x, w = jnp.ones((batch, length, channels), F16), jnp.zeros((channels, channels, 3))
    gradients = scaled_gradients(jax_ops.conv1d, data_format="NLC", implementation=chosen)
    for gradient in jax.jit(gradients)(x, w, w[0, :, 0]):
        np.testing.assert_allclose(gradient, 1024.0 * batch * (length - 2), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "precision"), [(F64, None), (F32, "highest")])
@pytest.mark.parametrize("weight", [(8, 2, 3), (8, 1, 3), (64, 1, 9)], ids=str)
@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
def test_a_nan_stays_in_its_group(dtype, precision, weight, data_format, x64):
    groups, turn = 8 // weight[1], (lambda a: a.swapaxes(1, 2) if data_format == "NLC" else a)
    function = lambda x, w: turn(
        layer(precision, "auto")(turn(x), w, groups=groups, data_format=data_format)
    )
    x, w = np.ones((2, 8, 32), dtype), np.ones(weight, dtype)
    x[:, 0] = np.nan
    y, dx, dw = map(np.isnan, with_gradients(function, [x, w]))
    outs = weight[0] // groups
    assert y[:, :outs].all() and not y[:, outs:].any()
    assert not dx[:, weight[1] :].any() and not dw[outs:].any()
    assert "convolution" not in cuda_text(functools.partial(with_gradients, function), [x, w])
