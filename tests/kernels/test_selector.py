"""Which plan runs: by the estimates, by force, and for which GPU."""

import jax
import numpy as np
import pytest

import jax_ops
from bench.tuning import layers
from jax_ops._core import gpus, plans
from tests import emulator
from tests.support import BF16

LAYER = layers.Layer("", False, "bfloat16", 4, 1, 32, 32, 256, 3, 1, 1, 1, 1, False)
X, W = np.ones((4, 32, 256), BF16), np.ones((32, 32, 3), BF16)


def labels(name="fprop", gpu=gpus.H100):
    return [plan.label for plan in plans.route(*LAYER.calls()[name], gpu)]


def convolve():
    return jax.block_until_ready(jax_ops.conv1d(X, W, padding=1, implementation="cuda"))


def test_the_plan_with_the_least_estimate_is_taken():
    found = plans.candidates(*LAYER.calls()["fprop"], gpus.H100)
    assert labels() == [min(found, key=lambda plan: plan.cycles).label]


def test_any_plan_can_be_forced_by_its_label():
    for name, call in LAYER.calls().items():
        for plan in plans.candidates(*call, gpus.H100)[::37]:
            with plans.forcing(plan.label):
                (forced,) = plans.route(*call, gpus.H100)
            assert (forced.label, forced.cycles) == (plan.label, plan.cycles), name


def test_alternatives_and_seeds():
    with plans.forcing("few_channels, multistage tile=1|general, sm90_specialized"):
        assert labels()[0].startswith("multistage fprop tile=1")
    drawn = set()
    for seed in range(8):
        with plans.forcing(f"sm90_specialized@{seed}"):
            drawn.add(labels()[0])
    assert len(drawn) > 4


def test_a_wish_that_no_plan_meets_is_an_error():
    with (
        plans.forcing("few_channels"),
        pytest.raises((ValueError, RuntimeError), match="no plan meets"),
    ):
        convolve()


@pytest.mark.host
@pytest.mark.parametrize("wish", ["", "multistage", "sm90_specialized", "general"])
def test_the_plan_that_is_named_is_the_one_that_runs(wish):
    before = emulator.launches()
    with plans.forcing(wish):
        convolve()
        family = labels()[0].split()[0]
    assert family == (wish or family)
    assert {name.split("::")[1] for name in emulator.launched_since(before)} == {family}


@pytest.mark.parametrize("model", ["A100", "L4", "B200", "RTX-5090"])
def test_only_hopper_is_offered_its_kernels(model):
    gpu = emulator.GPUS[model]
    calls = [call for layer in layers.drawn(15, 0) for call in layer.calls().values()]
    offered = lambda gpu: {
        plan.label[:4] for call in calls for plan in plans.candidates(*call, gpu)
    }
    assert "sm90" in offered(gpus.H100) - offered(gpu)
