"""What it costs a data-parallel program to be ready for any sharding on an Auto mesh.

One GPU stands for one of eight that share the batch: it runs the pieces of every other axis.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jax_ops
from bench.harness import runner
from bench.harness.batches import Prepared, Trial
from bench.harness.results import Row
from bench.harness.workloads import random
from bench.suites import blocks, models
from jax_ops._core import auto_mesh, lowering

_DEVICES = 8
_choose_pieces, _size_workspace = auto_mesh.choose_pieces, auto_mesh._workspace
# The lowering is patched for the whole process, so nothing else may be lowered meanwhile.
_LOWERING = threading.Lock()

Case = tuple[Callable[..., Any], Any]


def _within_a_device(*args: Any) -> auto_mesh.Pieces:
    return {label: count for label, count in _choose_pieces(*args).items() if label != 0}


def _workspace(call: Any, operands: Any, pieces: auto_mesh.Pieces, devices: int) -> int | None:
    return _size_workspace(call, operands, pieces, 1)


def _layer(data_format: str, shape: tuple[int, ...]) -> Case:
    layer = functools.partial(jax_ops.causal_conv1d, activation="silu", data_format=data_format)
    x, weight = (
        random(0, shape, jnp.bfloat16),
        random(1, (shape[data_format.index("C")], 4), jnp.bfloat16),
    )
    return blocks.both_passes(layer), ([x, weight], [x])


def _prepare(make: Callable[[], Case], row: Row) -> Prepared:
    with _LOWERING:
        function, args = make()
        lower = lambda: jax.jit(lambda *xs: function(*xs)).lower(*args)
        lowered = {"alone": lower()}
        jax.clear_caches()
        with (
            mock.patch.object(lowering, "auto_devices", lambda avals: _DEVICES),
            mock.patch.object(auto_mesh, "choose_pieces", _within_a_device),
            mock.patch.object(auto_mesh, "_workspace", _workspace),
        ):
            lowered["ours"] = lower()
        jax.clear_caches()
    programs = {
        (who, "step"): functools.partial(own.compile(dict(models.OPTIONS)), *args)
        for who, own in lowered.items()
    }
    verify = lambda: runner.check(
        "step", programs["ours", "step"](), programs["alone", "step"](), True
    )
    return Prepared(programs, verify)


def trials(small: bool) -> list[Trial]:
    cases: dict[str, Callable[[], Case]] = {
        "layer-nlc": functools.partial(_layer, "NLC", (2, 64, 16) if small else (4, 4096, 5376)),
        "layer-ncl": functools.partial(_layer, "NCL", (2, 16, 64) if small else (4, 5120, 4096)),
        **{
            f"step-{name}": functools.partial(models.accelerated_step, name, small)
            for name in ("mamba2", "lfm2", "conformer")
        },
    }
    return [
        Trial("mesh", name, functools.partial(_prepare, make), 0) for name, make in cases.items()
    ]
