"""Dense backward kernels that take dy back through the layer's activation as they read it."""

import functools
from unittest import mock

import jax
import pytest

import jax_ops
from jax_ops._conv import dense, dense_fused
from jax_ops._core.plans import forcing
from tests import checks, fused, reference
from tests.support import BF16, F16, F32, assert_exact, integers, value_and_gradients

pytestmark = pytest.mark.emulates("H100 reversed")

each_family = pytest.mark.parametrize(
    ("plan", "dtype"),
    [
        ("sm90_resident_16bit", BF16),
        ("sm90_resident_16bit", F16),
        ("sm90_resident_tf32", F32),
        ("general", BF16),
    ],
    ids=str,
)
each_format = pytest.mark.parametrize("data_format", ["NCL", "NLC"])
ACTIVATIONS = ["relu", ("leaky_relu", 0.5), "silu", "gelu", "gelu_tanh", "elu", "tanh", "sigmoid"]


@pytest.fixture(autouse=True)
def whatever_the_estimates():
    jax.clear_caches()
    with mock.patch.object(dense_fused.FusedDense, "pulls_back", return_value=True) as asked:
        yield
    jax.clear_caches()
    assert asked.called


@each_family
@each_format
def test_every_activation(plan, dtype, data_format):
    options = dict(groups=1, padding=(2, 0), dtype=dtype, data_format=data_format, plan=plan)
    for activation in ACTIVATIONS:
        fused.conv1d(2, 16, 72, 3, outs=24, activation=activation, **options)


@each_family
@each_format
def test_with_every_other_neighbour(plan, dtype, data_format):
    options = dict(groups=1, padding=(3, 3), dtype=dtype, data_format=data_format, plan=plan)
    around = dict(input_activation="relu", activation=("leaky_relu", 0.5), residual=slice(None))
    fused.conv1d(2, 24, 136, 3, dilation=3, **around, **options)


@pytest.mark.parametrize(
    ("plan", "data_format"), [("sm90_resident_16bit", "NLC"), ("general", "NCL")]
)
def test_strides_and_groups(plan, data_format):
    options = dict(dtype=BF16, data_format=data_format, activation="relu", plan=plan)
    checks.conv1d(3, 32, 144, 4, groups=2, stride=2, padding=(1, 1), **options)


@each_family
@each_format
def test_one_block_goes_round_its_stages(plan, dtype, data_format):
    options = dict(dtype=dtype, data_format=data_format, activation="relu", plan=plan)
    with mock.patch.object(dense.Backward, "workspace", lambda *_: 0):
        checks.conv1d(3, 8, 712, 3, outs=16, groups=1, padding=(1, 1), **options)


@each_family
def test_instances_that_share_dy(plan, dtype):
    xs, w = integers(0, (3, 2, 8, 64), dtype), integers(1, (8, 8, 1), dtype)
    dy = integers(2, xs.shape[1:], dtype)
    layer = functools.partial(jax_ops.conv1d, activation="relu", implementation="cuda")
    with forcing(plan):
        _, found = jax.vmap(lambda x: value_and_gradients(layer, [x, w], dy))(xs)
    for i, x in enumerate(xs):
        expected = reference.conv1d(x, w, activation_name="relu")[1](dy)
        for actual, wanted in zip(found, expected, strict=False):
            assert_exact(actual[i], wanted, dtype)
