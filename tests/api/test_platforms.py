"""Which path a call takes on each platform, and what stored programs rely on."""

import os
import subprocess
import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._conv import prologue
from jax_ops._core import extension, lowering
from tests.cases.operators import OPERATORS
from tests.lowered import calls_of
from tests.support import BF16, F32, cuda_text

each_operator = pytest.mark.parametrize("operator", OPERATORS, ids=str)


def test_import_starts_no_backend():
    """The number of devices can only be set before one starts."""
    code = "import jax, jax_ops; jax.config.update('jax_num_cpu_devices', 3); "
    code += "print(jax.device_count())"
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output == "3\n"


def traced(operator, implementation):
    return jax.jit(operator.value_and_gradients(implementation)).trace(*operator.inputs(F32))


def has_kernels(program, platform):
    return "custom_call @jax_ops_" in program.lower(lowering_platforms=(platform,)).as_text()


@each_operator
def test_one_trace_serves_every_platform(operator):
    """Silently: warnings are errors in this suite."""
    program = traced(operator, "auto")
    assert not any(has_kernels(program, platform) for platform in ("cpu", "tpu"))
    assert has_kernels(traced(operator, "cuda"), "cuda")
    assert not has_kernels(traced(operator, "xla"), "cuda")


@pytest.mark.parametrize("groups", [1, 4])
def test_a_cpus_lowering_traces_no_other_platforms_spelling(groups, monkeypatch):
    spy = mock.Mock(wraps=jax.lax.platform_dependent)
    monkeypatch.setattr(jax.lax, "platform_dependent", spy)
    layer = jax.jit(lambda x, w: jax_ops.conv1d(x, w, groups=groups))
    program = layer.trace(np.ones((2, 4, 9), BF16), np.ones((4, 4 // groups, 3), BF16))
    program.lower(lowering_platforms=("cpu",))
    assert not spy.called
    program.lower(lowering_platforms=("tpu",))
    assert spy.called


def clipped(implementation):
    """With a bound that is broadcast, so that "auto" takes the kernel."""
    low = lambda x: np.zeros((2, *[1] * x.ndim), F32)
    return lambda x: jax_ops.clip(x[None], low(x), 1, implementation=implementation).max(0)


@pytest.mark.parametrize("implementation", ["auto", None, "AUTO"])
def test_auto_is_the_kernel_on_cuda_only(implementation):
    program = jax.jit(clipped(implementation)).trace(np.ones(3, F32))
    platforms = ("cpu", "cuda", "rocm", "tpu")
    assert [name for name in platforms if has_kernels(program, name)] == ["cuda"]


@pytest.mark.parametrize("platform", ["cpu", "rocm", "tpu"])
def test_cuda_is_refused_on_other_platforms(platform, monkeypatch):
    monkeypatch.setattr(extension, "_emulated", set())
    program = jax.jit(clipped("cuda")).trace(np.ones(3, F32))
    with pytest.raises(ValueError, match=r'clip: implementation="cuda" .* lowered for .*"auto"'):
        program.lower(lowering_platforms=(platform,))


def test_one_export_for_cpu_and_cuda():
    x = np.arange(-1, 3, dtype=F32)
    options = dict(platforms=("cpu", "cuda"), disabled_checks=jax_ops.export_checks())
    exported = jax.export.export(jax.jit(clipped("auto")), **options)(x)
    assert exported.mlir_module().count("custom_call @jax_ops_") == 1
    np.testing.assert_array_equal(exported.call(x), [0, 0, 1, 1])


class Gpu:
    device_kind = "Test GPU"

    def __init__(self, compute_capability):
        self.compute_capability = compute_capability


@pytest.fixture
def with_gpus(monkeypatch):
    """Describes a machine with GPUs to the package."""

    def describe(built=True, driver=13000, capabilities=("9.0",), toolkit=13000):
        real = jax.local_devices
        gpus = [Gpu(capability) for capability in capabilities]
        monkeypatch.setattr(
            jax,
            "local_devices",
            lambda *args, **kw: gpus if kw == {"backend": "cuda"} else real(*args, **kw),
        )
        monkeypatch.setattr(extension.native, "driver_version", lambda: driver, raising=False)
        monkeypatch.setattr(extension.native, "toolkit_version", toolkit, raising=False)
        monkeypatch.setattr(extension.native, "machine_code", [80, 90, 100, 120], raising=False)
        monkeypatch.setattr(extension.native, "device_targets", {"any": None} if built else {})

    lowering._warn_once.cache_clear()
    return describe


def assert_refused_or_one_warning(lower, cause):
    """`lower` takes an implementation and a size, and gives the program's text."""
    with pytest.raises(ValueError, match=f'clip: implementation="cuda" cannot be used: .*{cause}'):
        lower("cuda", 1)
    assert "@jax_ops_clip" not in lower("xla", 1)
    with pytest.warns(UserWarning, match=f"plain JAX .*{cause}") as warnings:
        texts = [lower("auto", size) for size in (1, 2)]
    assert len(warnings) == 1
    assert not any("custom_call @jax_ops_" in text for text in texts)


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        (dict(built=False), "built without CUDA"),
        (
            dict(driver=12080),
            "supports CUDA 12.8, .* built with CUDA 13.0.* wheel.*JAX_OPS_TOOLKIT",
        ),
        (dict(driver=11080, toolkit=12090), "supports CUDA 11.8, .* built with CUDA 12.9"),
        (
            dict(driver=12080, toolkit=12090, capabilities=("9.0", "11.0")),
            "only PTX for Test GPU, which takes CUDA 12.9",
        ),
        (dict(capabilities=("9.0", "7.5")), "Test GPU has compute capability 7.5, under 8.0"),
    ],
    ids=["build", "driver", "driver-of-wheel", "ptx", "capability"],
)
def test_a_gpu_that_cannot_run_the_kernels(with_gpus, description, cause):
    with_gpus(**description)
    lower = lambda implementation, size: cuda_text(clipped(implementation), np.ones(size + 1, F32))
    assert_refused_or_one_warning(lower, cause)


@pytest.mark.parametrize(
    ("capability", "driver", "code"),
    [
        ("8.0", 12000, "sm_80"),
        ("8.9", 12020, "sm_80"),
        ("9.0", 12000, "sm_90a"),
        ("9.0", 13000, "sm_90a"),
        ("10.3", 12080, "sm_100"),
        ("12.1", 12080, "sm_120"),
        ("11.0", 12090, None),
        ("13.0", 14000, None),
    ],
)
def test_a_gpu_that_can(with_gpus, capability, driver, code):
    with_gpus(capabilities=[capability], driver=driver, toolkit=12090)
    assert extension.machine_code(capability) == code
    assert "custom_call @jax_ops_clip" in cuda_text(clipped("auto"), np.ones(3, F32))


@pytest.mark.parametrize(("driver", "has_room"), [(12000, False), (12010, True)])
def test_sums_with_large_parameters_need_a_driver_of_cuda_12_1(with_gpus, driver, has_room):
    with_gpus(driver=driver, toolkit=12090)
    x = np.ones((2, 8, 64), F32)

    def loss(low):
        return jax_ops.clip(x, low[None, :, None]).sum()

    assert ("@jax_ops_clip_backward" in cuda_text(jax.grad(loss), x[0, :, 0])) == has_room
    assert (prologue.SnakeBackward(True).obstacle() is None) == has_room


@pytest.mark.host
def test_a_symbolic_shape_inside_shard_map(with_gpus):
    with_gpus()
    mesh = jax.make_mesh((jax.device_count(),), ("b",))

    def lower(implementation, size):
        shape = jax.export.symbolic_shape(f"{mesh.size} * n, {size}")
        x = jax.ShapeDtypeStruct(shape, F32, sharding=jax.NamedSharding(mesh, P("b")))
        options = dict(platforms=("cuda",), disabled_checks=jax_ops.export_checks())
        return jax.export.export(jax.jit(clipped(implementation)), **options)(x).mlir_module()

    assert_refused_or_one_warning(lower, "symbolic shape inside shard_map")


@each_operator
@pytest.mark.parametrize("differentiated", [False, True], ids=["forward", "gradients"])
def test_a_repeated_eager_call_neither_traces_nor_compiles(operator, differentiated, caplog):
    """The second call has new values, keys and rates."""
    function = (operator.value_and_gradients if differentiated else operator.function)("cuda")
    first, second = (jax.device_put(operator.inputs(F32, seed)) for seed in range(2))
    jax.clear_caches()
    with jax.log_compiles():
        function(*first)
        assert "Finished tracing" in caplog.text and "Compiling" in caplog.text
        caplog.clear()
        function(*second)
    assert caplog.text == ""


@pytest.mark.host
def test_the_first_split_into_many_parts_is_quick_on_cpu():
    """jax#12999. Processor time, which other work on the machine does not stretch."""
    x, start = jnp.arange(5000.0), time.process_time()
    parts = jax.block_until_ready(jax_ops.split(x, 500))
    assert time.process_time() - start < 1
    np.testing.assert_array_equal(np.concatenate(parts), x)


# Exported programs hold all of this. A call may only gain optional slots and attributes.
# Each is (operand slots, result slots, attributes); those of split count the parts in OPERATORS.
CLIP = "min_bits:i min_absent:i max_bits:i max_absent:i"
CONVOLUTION = "stride:i dilation:i pad:i channels_last:i activation:i slope:f"
SPLIT = "sizes:i[] trailing_axes:i"
DENSE = CONVOLUTION + " sets:i exact:i"
PINNED = {
    "jax_ops_broadcast_v1": (1, 1, ""),
    "jax_ops_reduce_v1": (1, 2, ""),
    "jax_ops_clip_v1": (3, 1, CLIP),
    "jax_ops_clip_backward_v1": (4, 6, CLIP),
    "jax_ops_snake_v1": (3, 1, ""),
    "jax_ops_snake_backward_v1": (5, 4, ""),
    "jax_ops_uniform_v1": (4, 1, "strides:i[] minval:f maxval:f"),
    "jax_ops_dropout_v1": (5, 2, "strides:i[] rate:f"),
    "jax_ops_split_v1": (1, 3, SPLIT),
    "jax_ops_join_v1": (3, 1, SPLIT),
    "jax_ops_dense_v1": (3, 3, DENSE),
    "jax_ops_dense_input_gradient_v1": (3, 2, DENSE),
    "jax_ops_dense_weight_gradient_v1": (2, 3, DENSE),
    "jax_ops_dense_backward_v1": (3, 4, DENSE),
    "jax_ops_depthwise_v1": (5, 2, CONVOLUTION),
    "jax_ops_depthwise_backward_v1": (6, 5, CONVOLUTION),
}
# The longer forms, with the slots and attributes of the neighbours.
ACTIVATED = " input_activation:i input_slope:f"
SLICES, PLACED = " slices:i[] channels:i", " gradient_slices:i[]"
SLICED = CONVOLUTION + ACTIVATED + SLICES
GROWN = {
    "jax_ops_depthwise_v1": [(10, 5, SLICED), (10, 5, CONVOLUTION + SLICES), (13, 5, CONVOLUTION)],
    "jax_ops_depthwise_backward_v1": [
        (14, 9, SLICED + PLACED),
        (14, 9, CONVOLUTION + SLICES + PLACED + " leaves_gaps:i"),
    ],
    "jax_ops_dense_v1": [(3, 3, DENSE + ACTIVATED), (5, 3, DENSE), (5, 3, DENSE + ACTIVATED)],
    "jax_ops_dense_input_gradient_v1": [(5, 2, DENSE), (5, 2, DENSE + ACTIVATED)],
    "jax_ops_dense_backward_v1": [(5, 4, DENSE), (5, 4, DENSE + ACTIVATED)],
}
PINNED_ON_HOST = {"jax_ops_host_split_v1", "jax_ops_host_join_v1"}


def test_the_names_of_the_custom_calls_are_pinned():
    assert set(extension.native.device_targets) == set(PINNED)
    assert set(extension.native.host_targets) == PINNED_ON_HOST
    allowed = {check.is_custom_call() for check in jax_ops.export_checks()}
    assert allowed == {*PINNED, *PINNED_ON_HOST}


@each_operator
def test_their_slots_and_attributes_are_pinned(operator):
    calls = calls_of(operator.value_and_gradients("cuda"), *operator.inputs(F32))
    assert calls
    for target, _, _, attributes in calls:
        slots = [len(attributes.pop(name)) for name in ("operand_slots", "result_slots")]
        assert all(value.dtype.itemsize == 8 for value in attributes.values())
        typed = {f"{name}:{v.dtype.kind}{'[]' * v.ndim}" for name, v in attributes.items()}
        forms = [PINNED[target], *GROWN.get(target, [])]
        assert (slots, typed) in [(counts, set(names.split())) for *counts, names in forms], target
