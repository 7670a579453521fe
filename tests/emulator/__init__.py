"""Builds the host emulator and makes `implementation="cuda"` run on it.

With AddressSanitizer preloaded, a sanitized build is used. The C++ runtime must be preloaded too,
or the sanitizer cannot pass exceptions on:

    LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \\
        ASAN_OPTIONS=detect_leaks=0 pytest -s tests/kernels/test_handlers.py
"""

import contextlib
import ctypes
import fcntl
import functools
import os
import pathlib
import subprocess
import sys

import jax

from jax_ops._core import extension
from tools.gpus import GPUS

_PARAMETER_BYTES = 32764
SOURCE = pathlib.Path(__file__).parent
BUILD = SOURCE.parents[1] / "build"
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")


def build(sanitized):
    name = f"jax-{jax.__version__}"
    folder = BUILD / ("emulator-asan" if sanitized else "emulator")
    folder.mkdir(parents=True, exist_ok=True)
    tools = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "PATH": tools, "LD_PRELOAD": ""}
    configure = ["cmake", "-G", "Ninja", "-S", SOURCE, "-B", folder, f"-DSANITIZE={sanitized}"]
    commands = [
        [*configure, f"-DNAME={name}", f"-DFFI_INCLUDE={jax.ffi.include_dir()}"],
        ["cmake", "--build", folder, "--parallel", str(os.cpu_count())],
    ]
    with open(folder / "lock", "w") as lock:  # test workers start together
        fcntl.flock(lock, fcntl.LOCK_EX)
        for command in commands:
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"the emulator did not build:\n{done.stdout}{done.stderr}")
    return folder / f"lib{name}.so"


@functools.cache
def load():
    library = ctypes.CDLL(str(build(SANITIZED)))
    library.target_name.restype = library.kernel_name.restype = ctypes.c_char_p
    library.target_entry.restype = ctypes.c_void_p
    library.kernel_launches.restype = library.work_done.restype = ctypes.c_int64
    library.set_gpu(*GPUS["H100"][1:])
    library.set_parameter_bytes(_PARAMETER_BYTES)
    extension.emulate_on_cpu(
        {
            library.target_name(i).decode(): jax.ffi.pycapsule(
                ctypes.CFUNCTYPE(None)(library.target_entry(i))
            )
            for i in range(library.target_count())
        }
    )
    return library


def targets():
    library = load()
    return [library.target_name(i).decode() for i in range(library.target_count())]


def launches():
    """How often each kernel instantiation has run in this process."""
    library = load()
    return {
        library.kernel_name(i).decode().replace("jax_ops::", ""): library.kernel_launches(i)
        for i in range(library.kernel_count())
    }


def parameter_sizes():
    return {name: load().kernel_parameter_bytes(i) for i, name in enumerate(launches())}


def launched_since(before):
    """The instantiations that have run since `launches` gave `before`."""
    return [name for name, count in launches().items() if count > before[name]]


def work():
    """A count of the threads that have run, and of their accesses and barriers."""
    return load().work_done()


def arrivals():
    """A count that grows with each launch whose blocks share a sum."""
    return launches()["device::Arrival*"]


def exchanges():
    """Likewise for the blocks of a cluster."""
    return launches()["device::Exchange*"]


def set_gpu(model, old_driver=False):
    """An `old_driver` is one of CUDA 12.0."""
    load().set_gpu(*GPUS[model][1:])
    load().set_parameter_bytes(4096 if old_driver else _PARAMETER_BYTES)


def set_reversed(value):
    load().set_reversed(value)


@contextlib.contextmanager
def sampling(accesses):
    """Each launch runs a few blocks, for so many accesses each, on blank memory.

    A buffer of shape (0, *shape) stands for one of `shape`, which may be larger than the machine.
    """
    load().sample(accesses)
    try:
        yield
    finally:
        load().sample(0)
