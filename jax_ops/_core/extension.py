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


def cuda_version(number: int) -> str:
    return f"CUDA {number // 1000}.{number % 1000 // 10}"


def machine_code(capability: str) -> str | None:
    """What the module holds for such a GPU. None if the driver must compile its PTX."""
    major, minor = map(int, capability.split("."))
    best = max((n for n in native.machine_code if 10 * major <= n <= 10 * major + minor), default=0)
    return "sm_90a" if best == 90 else f"sm_{best}" if best else None


def _obstacle_of(device: Any, driver: int) -> str | None:
    if float(device.compute_capability) < _MIN_CAPABILITY:
        return (
            f"{device.device_kind} has compute capability {device.compute_capability}, "
            f"under {_MIN_CAPABILITY}"
        )
    # Machine code runs under any driver of its toolkit's major version, but PTX does not.
    toolkit, has = native.toolkit_version, f"the driver supports {cuda_version(driver)}"
    if driver // 1000 < toolkit // 1000:
        return (
            f"{has}, but jax-ops was built with {cuda_version(toolkit)}. Install its wheel, which "
            "serves CUDA 12.0 and newer, or build it with JAX_OPS_TOOLKIT set to an older toolkit"
        )
    if driver < toolkit and not machine_code(device.compute_capability):
        return (
            f"{has}, but this build has only PTX for {device.device_kind}, which takes "
            f"{cuda_version(toolkit)}. Update the driver, or build jax-ops on this machine"
        )
    return None


def cuda_obstacle() -> str | None:
    """Why the kernels cannot run on this machine's GPUs, if they cannot. No GPU is no obstacle."""
    if not native.device_targets:
        return "jax-ops was built without CUDA"
    found = (_obstacle_of(device, native.driver_version()) for device in local_gpus())
    return next(filter(None, found), None)


def parameter_obstacle() -> str | None:
    """Why a kernel with over 4 KiB of parameters cannot run, if it cannot."""
    if native.device_targets and local_gpus() and native.driver_version() < 12010:
        return "a driver of CUDA 12.0 has no room for this kernel's parameters"
    return None


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that `jax.export.export` needs for this package's custom calls.

    A process that runs the exported program must import `jax_ops` first.
    """
    names = [*native.host_targets, *native.device_targets]
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]
