"""What XLA makes of a program for H100s. The real CUDA plugin compiles it, with or without one."""

import functools
import importlib
import os
import pathlib
import re
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_ops._core import extension

_COMPILER = pathlib.Path(sys.prefix) / "compiler"  # see the Makefile
_TOOLKIT = _COMPILER / "nvidia" / "cu13"
_OPTIONS = {"xla_gpu_autotune_level": 0}


@functools.cache
def h100s():
    if jax.default_backend() != "gpu":
        if not _TOOLKIT.exists():
            pytest.skip("needs the CUDA plugin, which `make test` installs on Linux")
        if not hasattr(extension.native, "driver_version"):
            pytest.skip("needs a build with CUDA")
        sys.path.append(str(_COMPILER))
        with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
            importlib.import_module("jax_plugins.xla_cuda13").initialize()
        sys.path.remove(str(_COMPILER))
        for target in extension.native.device_targets:  # the import told only earlier plugins
            jax.ffi.register_ffi_target_as_batch_partitionable(target)
        _OPTIONS["xla_gpu_cuda_data_dir"] = str(_TOOLKIT)
    config = pathlib.Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x4").devices


def final_hlo(function, *args, specs=None, axis_type=jax.sharding.AxisType.Auto, **jit_options):
    """On one GPU or, given each argument's `specs` over the axis "b", on four."""
    mesh = Mesh(np.array(h100s()[: 4 if specs else 1]), ("b",), axis_types=(axis_type,))
    structs = [
        jax.ShapeDtypeStruct(np.shape(x), x.dtype, sharding=NamedSharding(mesh, spec))
        for x, spec in zip(args, specs or [PartitionSpec()] * len(args), strict=True)
    ]
    traced = jax.jit(function, **jit_options).trace(*structs)
    return traced.lower(lowering_platforms=("cuda",)).compile(_OPTIONS).as_text()


def kernel_calls(hlo):
    """The lines that call this package's kernels."""
    return re.findall(r'.*custom_call_target="jax_ops_.*', hlo)


def fused_kernel_calls(hlo):
    """Those inside a fusion, which hands them parts of other buffers."""
    fusions = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", hlo))
    computations = re.findall(r"^(%[\w.-]+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    return [line for name, body in computations if name in fusions for line in kernel_calls(body)]


def count(hlo, operation):
    """How many instructions of a kind there are, such as "copy" or "all-gather"."""
    return len(re.findall(rf" {operation}(?:-start)?\(", hlo))
