"""The time to trace and compile each operator with its gradient."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

import jax

from bench.harness import runner, timing, workloads
from bench.harness.batches import Prepared, Trial
from bench.harness.results import Row
from bench.harness.workloads import Function, Workload
from bench.suites.cases import Case

_SIGNAL = [4, 128, 1024]
_CONV = {"padding": [3, 0], "bias": True, "activation": "silu"}
_OPERATORS = [
    Case("expand_as", "expand_as", "bfloat16", [128, 1], {"target": _SIGNAL}),
    Case(
        "conv1d-depthwise",
        "conv1d",
        "bfloat16",
        _SIGNAL,
        {"weight": [128, 1, 4], "groups": 128, **_CONV},
    ),
    Case("conv1d-dense", "conv1d", "bfloat16", _SIGNAL, {"weight": [128, 128, 4], **_CONV}),
    Case(
        "causal_conv1d",
        "causal_conv1d",
        "bfloat16",
        _SIGNAL,
        {"width": 4, "data_format": "NCL", "documents": 8},
    ),
    Case(
        "conv_transpose1d",
        "conv_transpose1d",
        "bfloat16",
        _SIGNAL,
        {"weight": [128, 64, 4], "stride": 2, "padding": 1},
    ),
    Case("clip", "clip", "bfloat16", _SIGNAL, {"min": [1024], "max": [1024]}),
    Case("dropout", "dropout", "bfloat16", _SIGNAL, {"rate": 0.1}),
    Case("uniform", "uniform", "bfloat16", _SIGNAL, {}),
    Case("split", "split", "bfloat16", _SIGNAL, {"num_or_sections": 4, "axis": 2}),
]
_KERNEL_LIMIT_S = 0.5
# These have a native handler on CPU too, so their limits hold on every machine.
_SPLIT_LIMITS_S = {512: 0.5, 2048: 2.0}


def _cold_time(thunk: timing.Thunk) -> float:
    """The median of three, or a single time of over a second."""
    times: list[float] = []
    while len(times) < 3 and sum(times[:1]) < 1e6:
        jax.clear_caches()
        times.append(timing.elapsed(thunk))
    return statistics.median(times)


def _clock(thunks: Sequence[timing.Thunk]) -> Sequence[timing.Sample | Exception]:
    return timing.one_by_one(_cold_time, thunks)


def _compile(function: Function, workload: Workload, dy: list[jax.Array]) -> None:
    def both(inputs: list[jax.Array], fixed: Any, dy: list[jax.Array]) -> Any:
        if not dy:
            return function(fixed, *inputs)
        y, pullback = jax.vjp(lambda *xs: jax.tree.leaves(function(fixed, *xs)), *inputs)
        return y, pullback(dy)

    jax.jit(both).lower(workload.inputs, workload.fixed, dy).compile()


def _prepare(case: Case, limit: float | None, rivals: bool, row: Row) -> Prepared:
    workload = workloads.build(case)
    row.facts.update(limit_s=limit)
    implementation = "cuda" if timing.has_gpu() else "auto"
    functions: dict[str, Function] = {
        "ours": functools.partial(workload.ours, implementation=implementation)
    }
    if rivals:
        functions["usual"] = workload.jax_spellings["usual"]
    dy = runner.cotangents(workload)
    return Prepared(
        {
            (who, "compile"): functools.partial(_compile, function, workload, dy)
            for who, function in functions.items()
        }
    )


def trials(rivals: bool) -> list[Trial]:
    def trial(case: Case, limit: float | None, rivals: bool) -> Trial:
        prepare = functools.partial(_prepare, case, limit, rivals)
        return Trial("compile", case.name, prepare, case.footprint, _clock)

    found = [
        trial(case, _KERNEL_LIMIT_S if timing.has_gpu() else None, False) for case in _OPERATORS
    ]
    for parts, limit in _SPLIT_LIMITS_S.items():
        options = {"num_or_sections": parts, "axis": 1}
        case = Case(f"split-{parts}", "split", "float32", [64, 8192], options)
        found.append(trial(case, limit, rivals))
    return found
