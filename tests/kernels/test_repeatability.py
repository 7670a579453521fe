"""A sum that spans blocks has the same bits whichever block finishes first."""

import functools

import jax
import numpy as np
import pytest

import jax_ops
from jax_ops._core.plans import forcing
from tests import emulator
from tests.support import F32, normal

ON_GPU = jax.default_backend() == "gpu"
NLC = dict(data_format="NLC")


def schedules():
    """A GPU orders blocks as it likes, and the emulator forward or backward."""
    for index in range(100 if ON_GPU else 2):
        if not ON_GPU:
            emulator.set_reversed(index)
        yield


def assert_repeats(function, inputs):
    """The operands are float32, since a rounding to 16 bits would hide most differences."""

    @jax.jit
    def run(*inputs):
        y, pull_back = jax.vjp(functools.partial(function, implementation="cuda"), *inputs)
        return y, *pull_back(normal(9, y.shape, F32))

    first, *others = [jax.device_get(run(*inputs)) for _ in schedules()]
    assert all(np.isfinite(array).all() for array in first)
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other, first)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (functools.partial(jax_ops.expand_as, target=(2500, 16)), [(1, 16)]),
        (jax_ops.clip, [(2500, 16), (16,), (16,)]),
        (functools.partial(jax_ops.conv1d, groups=6), [(9, 6, 2000), (6, 1, 7), (6,)]),
        (functools.partial(jax_ops.conv1d, groups=6, **NLC), [(9, 2000, 6), (6, 1, 7), (6,)]),
        (functools.partial(jax_ops.conv1d, stride=5), [(9, 1, 5005), (72, 1, 10), (72,)]),
        (functools.partial(jax_ops.conv1d, stride=5), [(9, 1, 5005), (136, 1, 10), (136,)]),
        (jax_ops.conv1d, [(24, 32, 1000), (2, 32, 5), (2,)]),
        (jax_ops.conv1d, [(24, 24, 1000), (24, 24, 3), (24,)]),
    ],
    ids=[
        "expand_as",
        "clip",
        "depthwise-ncl",
        "depthwise-nlc",
        "few-in",
        "one-in",
        "few-out",
        "dense",
    ],
)
def test_gradients_of_parameters(function, shapes):
    assert_repeats(function, [normal(seed, shape, F32) for seed, shape in enumerate(shapes)])


@pytest.mark.parametrize(
    ("plan", "count"),
    [
        ("multistage fprop splits=2,", emulator.arrivals),
        ("sm90_specialized fprop cluster=2,", emulator.exchanges),
    ],
)
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 328, 30), (20, 328, 9), {}),
        ((1, 77, 203), (9, 203, 11), dict(stride=2, **NLC)),
        ((1, 8, 61), (800, 8, 15), dict(stride=4)),  # in dx
    ],
)
def test_fprops_whose_blocks_share_a_sum(x, w, options, plan, count):
    before = ON_GPU or count()
    with forcing(plan):
        assert_repeats(functools.partial(jax_ops.conv1d, **options), [normal(0, x), normal(1, w)])
    assert ON_GPU or count() > before
