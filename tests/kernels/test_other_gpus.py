"""The GPUs that the rest of the suite does not emulate.

Their plans follow the number of SMs and the size of shared memory and of clusters, and their copies
the presence of TMA.
"""

import functools
import re

import jax
import numpy as np
import pytest

import jax_ops
from bench.tuning import layers
from jax_ops._conv import choice
from jax_ops._core import gpus, plans
from tests import checks, emulator
from tests.cases.operators import OPERATORS
from tests.support import BF16, F32
from tools.gpus import GPUS

pytestmark = pytest.mark.host

OTHERS = [model for model in GPUS if model != "H100"]
on_each = pytest.mark.emulates(
    "A100 old-driver", "L4", "H100-PCIe old-driver", "MIG reversed", "B200 reversed", "RTX-5090"
)

# (batch, channels, length, width) and options.
LAYERS = {
    "many-channels": ((2, 520, 40, 3), dict(outs=24)),
    "many-taps": ((1, 16, 96, 70), dict(outs=48, padding=(35, 34))),
    "many-tiles": ((140, 32, 72, 3), dict(outs=40, padding=(1, 1))),
    "dilated": ((1, 16, 1200, 3), dict(outs=16, dilation=512, padding=(512, 512))),
    "strided": ((2, 24, 2000, 5), dict(outs=32, stride=4)),
    "one-channel": ((2, 1, 3000, 10), dict(outs=40, stride=5)),
    "one-out": ((14, 16, 704, 7), dict(outs=1, padding=(3, 3))),
}


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.emulates("A100 old-driver", "MIG reversed", "RTX-5090")
def test_dense(layer, dtype, data_format):
    shape, options = LAYERS[layer]
    checks.conv1d(*shape, groups=1, dtype=dtype, data_format=data_format, **options)


@on_each
@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize("groups", [1, 96])
def test_a_layer_of_several_waves(groups, data_format):
    options = dict(groups=groups, padding=(2, 2), dtype=BF16, data_format=data_format)
    checks.conv1d(9, 96, 1000, 5, **options)


@pytest.mark.emulates("MIG reversed", "RTX-5090")
@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_every_operator(operator):
    args = operator.inputs(F32)
    ours, plain = (jax.jit(operator.value_and_gradients(name))(*args) for name in ("cuda", "xla"))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(a, b, atol=4e-3 * np.abs(b).max(initial=0))


def test_only_the_kernels_that_an_old_driver_is_spared_have_large_parameters():
    large = [name for name, size in emulator.parameter_sizes().items() if size > 4096]
    spared = r"split::.*2048>|reduce::\w+<(clip|snake)::"
    assert large and [name for name in large if not re.match(spared, name)] == []


@pytest.mark.emulates("A100 old-driver")
def test_a_split_into_more_parts_than_an_old_driver_has_room_for():
    x = np.arange(3 * 400, dtype=F32).reshape(3, 400)
    parts, pull_back = jax.vjp(lambda x: jax_ops.split(x, 200, 1, implementation="cuda"), x)
    np.testing.assert_array_equal(parts, np.split(x, 200, 1))
    np.testing.assert_array_equal(pull_back(parts)[0], x)


@functools.cache
def labels(gpu):
    calls = [call for layer in layers.drawn(60, 0) for call in layer.calls().values()]
    return [" + ".join(plan.label for plan in plans.route(*call, gpu)) for call in calls]


@pytest.mark.parametrize("model", OTHERS)
def test_no_layer_falls_to_a_general_kernel_for_the_gpus_size(model):
    pairs = zip(labels(GPUS[model].at_tuned_size()), labels(GPUS[model]), strict=True)
    assert [own for usual, own in pairs if "general" in own and "general" not in usual] == []


@pytest.mark.parametrize("model", GPUS)
def test_a_persistent_grid_is_whole_waves_of_the_gpu(model):
    layer = layers.Layer("large", False, "bfloat16", 32, 1, 256, 256, 8192, 3, 1, 1, 1, 1, True)
    (plan,) = plans.route(*layer.calls()["fprop"], GPUS[model])
    assert int(re.search(r"blocks=(\d+)", plan.label)[1]) % GPUS[model].multiprocessors == 0


def test_clusters_stay_within_the_gpus_limit():
    largest = lambda model: max(
        map(int, re.findall(r"cluster=(\d)", " ".join(labels(GPUS[model]))))
    )
    assert largest("MIG") <= GPUS["MIG"].max_cluster < largest("H100")


@pytest.mark.parametrize("model", OTHERS)
def test_an_untuned_gpu_keeps_a_dense_pass_only_by_a_wide_margin(model, monkeypatch):
    monkeypatch.setattr(gpus, "at_hand", lambda: GPUS[model])
    dense = [x.for_choice() for x in layers.drawn(60, 1) if not x.is_depthwise]
    margins = {True: [], False: []}
    for layer in filter(lambda layer: layer.has_rival(choice.Pass.FPROP), dense):
        xla = choice._xla_microseconds(layer, choice.Pass.FPROP)
        is_kept = choice.reason_for_xla(layer, choice.Pass.FPROP) is None
        margins[is_kept].append(xla / plans.estimate(*layer.call_of(choice.Pass.FPROP)))
    assert min(margins[True]) >= 1.5 > max(margins[False]) > 1
