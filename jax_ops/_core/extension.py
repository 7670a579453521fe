"""Loads the compiled module, registers its custom calls, and says whether they can run."""

import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import pathlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax

_NAME = "jax_ops._native"
_MIN_DRIVER = 13000
_MIN_CAPABILITY = 8.0


def _load() -> ModuleType:
    if importlib.util.find_spec(_NAME):
        return importlib.import_module(_NAME)
    # Python started in a checkout finds the sources first, and the installed module is elsewhere.
    for distribution in importlib.metadata.distributions(name="jax-ops"):
        folder = pathlib.Path(str(distribution.locate_file("jax_ops")))
        spec = importlib.machinery.PathFinder.find_spec(_NAME, [str(folder)])
        if spec and spec.loader:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    raise ImportError("jax_ops is not built for this Python. Run `pip install .` in its checkout.")


def _register(targets: Mapping[str, object], platform: str) -> None:
    for name, handler in targets.items():
        jax.ffi.register_ffi_target(name, handler, platform=platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(name)


native = _load()
_register(native.host_targets, "cpu")
_register(native.device_targets, "CUDA")

_emulated: set[str] = set()


def emulate_on_cpu(targets: Mapping[str, object]) -> None:
    """Lets `implementation="cuda"` run on CPU, through host builds of the CUDA handlers."""
    _register(targets, "cpu")
    _emulated.update(targets)


def is_emulated(target: str) -> bool:
    return target in _emulated


def local_gpus() -> list[Any]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def cuda_obstacle() -> str | None:
    """Why the kernels cannot run on this machine's GPUs, if they cannot. No GPU is no obstacle."""
    if not native.device_targets:
        return "jax-ops was built without CUDA"
    if not (devices := local_gpus()):
        return None
    version = native.driver_version()
    if version < _MIN_DRIVER:
        return f"the driver supports CUDA {version // 1000}.{version % 1000 // 10}, not 13.0"
    for device in devices:
        if float(device.compute_capability) < _MIN_CAPABILITY:
            return (
                f"{device.device_kind} has compute capability {device.compute_capability}, "
                f"under {_MIN_CAPABILITY}"
            )
    return None


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that `jax.export.export` needs for this package's custom calls.

    A process that runs the exported program must import `jax_ops` first.
    """
    names = [*native.host_targets, *native.device_targets]
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]
