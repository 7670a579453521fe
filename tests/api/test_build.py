"""The build's choice of toolkit and GPUs, with stand-ins for nvcc and nvidia-smi."""

import os
import pathlib
import subprocess
import sys

import pytest

CUDA_CMAKE = pathlib.Path(__file__).parents[2] / "xla_ext/cuda.cmake"
ALL = "80;90;100;120"


@pytest.fixture
def cmake(tmp_path):
    """Gives what a function of cuda.cmake finds, or its error."""

    def program(name, script):
        (path := tmp_path / "bin" / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def run(function, nvidia_smi="exit 9", **variables):
        program("nvidia-smi", nvidia_smi)
        nvcc = program("nvcc", "printf 'sm_%s\\n' 75 80 86 89 90 100 120")
        script = tmp_path / "script.cmake"
        script.write_text(
            f'cmake_minimum_required(VERSION 3.26)\ninclude("{CUDA_CMAKE}")\n'
            f'{function}(answer)\nmessage("${{answer}}")\n'
        )
        options = [f"-D{k}={v}" for k, v in {"CMAKE_CUDA_COMPILER": nvcc, **variables}.items()]
        folders = [str(nvcc.parent), os.path.dirname(sys.executable), os.environ["PATH"]]
        environment = os.environ | {"PATH": os.pathsep.join(folders)}
        command = ["cmake", *options, "-P", script]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return " ".join(done.stderr.split())

    return run


@pytest.mark.parametrize(
    ("nvidia_smi", "expected"),
    [
        ("echo 8.9", "89"),
        ("printf '9.0\\n9.0\\n8.6\\n'", "90;86"),
        ("printf '7.5\\n12.0\\n'", "120"),
        ("echo 14.0", ""),  # newer than the toolkit: PTX alone
        ("echo 'No devices were found'; exit 6", ALL),
        ("true", ALL),
    ],
)
def test_machine_code_is_for_the_gpus_that_are_found(cmake, nvidia_smi, expected):
    assert cmake("find_architectures", nvidia_smi) == expected


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        *((text, "86;90") for text in ["8.6,9.0", "8.6;9.0a", "8.6 9.0+PTX", "sm_86, sm_90"]),
        *((text, ALL) for text in ["all", "ALL"]),
    ],
)
def test_named_gpus_replace_them(cmake, named, expected):
    assert cmake("find_architectures", "echo 8.9", JAX_OPS_GPUS=named) == expected


@pytest.mark.parametrize("named", ["7.5", "8.5", "H100"])
def test_a_gpu_that_cannot_be_built_for_is_named(cmake, named):
    assert f"such as 8.6,9.0, and not {named}" in cmake("find_architectures", JAX_OPS_GPUS=named)


def test_a_named_toolkit(cmake, tmp_path):
    for spelling in (tmp_path, f"{tmp_path}/", tmp_path / "bin/nvcc"):
        assert cmake("find_toolkit", JAX_OPS_TOOLKIT=spelling) == str(tmp_path)
    assert "a folder with bin/nvcc in it" in cmake("find_toolkit", JAX_OPS_TOOLKIT=tmp_path / "no")
