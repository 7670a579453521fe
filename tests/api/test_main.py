"""`python -m jax_ops`."""

import pathlib
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import jax_ops
from jax_ops import __main__ as command
from jax_ops._core import extension, gpus
from tools.gpus import GPUS


def test_the_command():
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-m", "jax_ops"], capture_output=True, text=True, cwd=root
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"jax {jax.__version__}" in done.stdout
    assert jax.devices()[0].device_kind in done.stdout
    kernels = "in use" if jax.default_backend() == "gpu" else "not in use.*JAX runs on cpu"
    assert re.search(f"kernels: +{kernels}", done.stdout)
    tools = {"accelerate", "conv_general_dilated", "explain", "export_checks"}
    tools.add("convolutions_saveable")
    assert set(re.findall(r"^(\w+).* ok ", done.stdout, re.M)) == set(jax_ops.__all__) - tools


def test_the_kernels_pass(monkeypatch, capsys):
    monkeypatch.setattr(command, "_obstacle", lambda: None)
    monkeypatch.setattr(command, "_describe_kernels", lambda: None)
    assert command._main([]) == 0
    assert "kernels:  in use" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "capability", "code", "tuning"),
    [
        ("H100", "9.0", "native (sm_90a)", "tuned, with"),
        ("H100-PCIe", "9.0", "native (sm_90a)", "not tuned; planned for 114 SMs"),
        ("L4", "8.9", "native (sm_80)", "not tuned; planned for 58 SMs"),
        ("B200", "10.0", "PTX", "not tuned"),
    ],
)
def test_says_which_code_runs(monkeypatch, capsys, model, capability, code, tuning):
    device = types.SimpleNamespace(compute_capability=capability)
    build = dict(machine_code=[80, 90], toolkit_version=12090, driver_version=lambda: 13000)
    monkeypatch.setattr(extension, "native", types.SimpleNamespace(**build))
    monkeypatch.setattr(extension, "local_gpus", lambda: [device])
    monkeypatch.setattr(gpus, "at_hand", lambda: GPUS[model])
    command._describe_kernels()
    said = capsys.readouterr().out
    assert f"code:     {code}" in said and f"tuning:   {tuning}" in said
    assert "built with CUDA 12.9; the driver supports CUDA 13.0" in said


@pytest.fixture
def only_clip(monkeypatch):
    checks = command._checks
    monkeypatch.setattr(command, "_checks", lambda: [c for c in checks() if c.name == "clip"])


def _fail(y):
    raise RuntimeError("launch failed")


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (lambda y: y.at[4, 20].add(1e-3), "MISMATCH"),
        (lambda y: y.at[4, 20].set(jnp.nan), "MISMATCH"),
        (jax.lax.stop_gradient, r"MISMATCH +value error 0e\+00, gradient 1e\+00"),
        (_fail, "FAILED +RuntimeError: launch failed"),
    ],
    ids=["value", "nan", "gradient", "error"],
)
def test_a_fault_is_reported(only_clip, monkeypatch, capsys, fault, report):
    clip = jax_ops.clip
    monkeypatch.setattr(jax_ops, "clip", lambda *args, **kwargs: fault(clip(*args, **kwargs)))
    assert command._main([]) == 1
    assert re.search(f"clip +{report}", capsys.readouterr().out)


def test_says_why_the_kernels_are_not_in_use(only_clip, monkeypatch, capsys):
    monkeypatch.setattr(extension.native, "device_targets", {})
    monkeypatch.setattr("jax_ops._core.lowering._warn_once", lambda obstacle: None)
    assert command._main([]) == 0
    assert re.search("not in use.*built without CUDA", capsys.readouterr().out)
