"""One suite for the plain path, the emulator and the GPU.

`implementation="cuda"` runs the real kernels either way: on the GPU if JAX has one, and on the
emulator if not.
"""

import gc
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # 1 gives the meshes of a machine with one GPU

import hypothesis
import jax
import pytest

from jax_ops._core import extension, plans
from tests import emulator
from tests.support import EXAMPLES

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

ON_GPU = jax.default_backend() == "gpu"
# On the host, the suite spends most of its time compiling programs that run once.
jax.config.update("jax_disable_most_optimizations", not ON_GPU)
if not ON_GPU:
    jax.config.update("jax_compilation_cache_dir", str(emulator.BUILD / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=EXAMPLES,
    suppress_health_check=list(hypothesis.HealthCheck),
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("host") and ON_GPU:
            item.add_marker(
                pytest.mark.skip(reason="needs the emulator; run with JAX_PLATFORMS=cpu")
            )


@pytest.fixture(autouse=True, scope="session")
def _device_targets():
    """Lowering for CUDA needs only the handlers' names, so a build without nvcc can test it."""
    if not ON_GPU and not extension.native.device_targets:
        extension.native.device_targets = dict.fromkeys(emulator.targets())


def pytest_generate_tests(metafunc):
    if not ON_GPU and (marked := metafunc.definition.get_closest_marker("emulates")):
        metafunc.parametrize("machine", marked.args, indirect=True)


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage walks through every module and test


@pytest.fixture(autouse=True)
def machine(request):
    """The emulated GPU, "reversed" if threads run from last to first, and "old-driver"."""
    if not ON_GPU:
        model, *traits = getattr(request, "param", "H100").split()
        emulator.set_gpu(model, "old-driver" in traits)
        emulator.set_reversed("reversed" in traits)


@pytest.fixture(autouse=True)
def _forced_plans(request):
    marked = request.node.get_closest_marker("forcing")
    with plans.forcing(marked.args[0] if marked else ""):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()


# On a GPU, "auto" is the kernel again, but for the choice that dense convolutions make.
@pytest.fixture(params=["cuda", "xla"] if ON_GPU else ["cuda", "auto", "xla"])
def implementation(request):
    return request.param


@pytest.fixture
def unpadded(monkeypatch):
    """Small layers too get their repeated ends with no padded copy, whatever was traced before."""
    monkeypatch.setattr("jax_ops._conv.layer.LEAST_UNPADDED_BYTES", 0)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
