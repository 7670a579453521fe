"""Which parts of a dense convolution "auto" leaves to XLA."""

import jax
import pytest

import jax_ops
from tests.support import BF16, F32, custom_calls

ALL = ["dense", "dense_input_gradient", "dense_weight_gradient"]
AT_ONCE = ["dense", "dense_backward"]
NLC = dict(data_format="NLC")


def kernels(function, x, w, dtype=BF16):
    both = jax.value_and_grad(lambda *xs: function(*xs).sum(), (0, 1))
    return sorted(custom_calls(both, *(jax.ShapeDtypeStruct(shape, dtype) for shape in (x, w))))


@pytest.mark.parametrize(
    ("x", "w", "dtype", "options", "calls"),
    [
        ((16, 3000, 1280), (1280, 1280, 3), BF16, dict(stride=2, padding=1, **NLC), []),
        ((8, 31999, 512), (512, 512, 3), BF16, dict(stride=2, **NLC), []),
        ((16, 3000, 128), (1280, 128, 3), BF16, dict(padding=1, **NLC), ALL[2:]),
        ((6, 112, 380), (216, 112, 3), BF16, dict(stride=2), ALL),
        ((32769, 64, 12), (64, 64, 3), BF16, dict(padding=1), AT_ONCE),
        ((16, 128, 16384), (128, 128, 7), BF16, dict(dilation=3, padding=9), ALL),
        ((39, 40, 919), (751, 40, 2), BF16, dict(stride=2), ALL),
        ((53, 962, 32), (59, 32, 9), BF16, dict(stride=4, padding=4, **NLC), ALL),
        ((9, 30612, 40), (40, 40, 3), F32, dict(padding=(2, 0), **NLC), AT_ONCE),
        ((8, 512, 6249), (512, 512, 3), F32, dict(stride=2, activation="gelu"), ALL),
        ((1, 384, 20372), (400, 384, 4), BF16, dict(dilation=27, padding=(40, 41)), ALL),
        ((6, 80, 89), (80, 80, 5), F32, {}, AT_ONCE),
        ((8, 8448, 192), (192, 192, 7), F32, dict(dilation=3, padding=9, **NLC), ALL[2:]),
        ((8, 3064, 192), (256, 192, 5), BF16, dict(dilation=3, padding=6, **NLC), ALL[2:]),
        ((32, 16277, 192), (128, 192, 9), BF16, dict(stride=8, padding=4, **NLC), []),
        ((8, 384, 3760), (512, 384, 11), F32, dict(dilation=9, padding=45), ALL),
        ((16, 3000, 384), (384, 384, 3), F32, dict(stride=2, padding=1, **NLC), ALL[2:]),
        ((4, 128, 62896), (768, 128, 8), BF16, dict(stride=4, padding=3), ALL[:1]),
    ],
)
def test_the_side_that_is_faster_on_an_h100(x, w, dtype, options, calls):
    assert kernels(lambda *xs: jax_ops.conv1d(*xs, **options), x, w, dtype) == calls


@pytest.mark.parametrize(
    ("w", "groups", "calls"),
    [
        ((1280, 80, 3), 16, ALL),
        ((1, 1280, 3), 1, ALL),
        ((512, 1, 3), 1, AT_ONCE),
    ],
)
def test_groups_and_single_channels_keep_the_kernels(w, groups, calls):
    function = lambda *xs: jax_ops.conv1d(*xs, groups=groups, **NLC)
    assert kernels(function, (16, 3000, groups * w[1]), w) == calls


def test_a_near_tie_on_a_wide_layer_goes_to_xla():
    function = lambda *xs: jax_ops.conv1d(*xs, stride=2, activation="gelu")
    assert "dense" not in kernels(function, (8, 512, 1562), (512, 512, 2), F32)


def test_true_float32_goes_to_xla():
    function = lambda *xs: jax_ops.conv1d(*xs, precision="highest")
    assert kernels(function, (6, 80, 89), (80, 80, 5), F32) == []


def test_vmap_counts_as_more_of_the_batch():
    x, w = (4096, 64, 512), (512, 512, 3)
    function = lambda *xs: jax_ops.conv1d(*xs, **NLC)
    assert "dense" in kernels(function, (1, *x[1:]), w)
    assert kernels(jax.vmap(function, (0, None)), x, w) == []


@pytest.mark.parametrize(
    ("x", "options"),
    [
        ((1 << 30, 64, 1 << 10), {}),
        ((1 << 20, 64, 1 << 14), {}),
        ((1, 64, 1 << 33), dict(stride=1 << 30)),
        ((1, 64, 1 << 33), dict(dilation=1 << 30)),
        ((2, 64, 5), dict(padding=(1 << 30, 0))),
    ],
)
def test_vast_layers_get_an_answer(x, options):
    function = lambda *xs: jax_ops.conv1d(*xs, **options)
    calls = kernels(function, x, (64, 64, 3))
    assert calls == AT_ONCE or set(calls) <= set(ALL)


def test_a_fused_dgrad_that_only_ties_with_xla_is_left_to_it():
    function = lambda *xs: jax_ops.conv1d(*xs, stride=2, input_activation="gelu", **NLC)
    assert kernels(function, (8, 31999, 512), (512, 512, 3)) == []
