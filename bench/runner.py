"""Checks one workload's results, then times it beside its rivals."""

import concurrent.futures
import functools
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench import timing
from bench.workloads import Function, Workload, random

DIRECTIONS = ("forward", "backward")


def _backward(function: Function) -> Function:
    def gradients(fixed: Any, inputs: Any, cotangents: Any) -> Any:
        floats = lambda *xs: [y for y in jax.tree.leaves(function(fixed, *xs)) if y.dtype != bool]
        return jax.vjp(floats, *inputs)[1](cotangents)

    return gradients


def compiled(
    workload: Workload, functions: Mapping[str, Function]
) -> dict[tuple[str, str], timing.Thunk]:
    """A thunk for each (function, direction). They are compiled side by side."""
    fixed, inputs = workload.fixed, workload.inputs
    outputs = jax.tree.leaves(jax.eval_shape(workload.ours, fixed, *inputs))
    cotangents = [random(9 + i, y.shape, y.dtype) for i, y in enumerate(outputs) if y.dtype != bool]
    jobs = {}
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, function in functions.items():
            passes = [
                (function, (fixed, *inputs)),
                (_backward(function), (fixed, inputs, cotangents)),
            ]
            # The reference is never timed, so tuning it would only cost time.
            options = {"xla_gpu_autotune_level": 0} if name == "reference" else None
            for direction, (each, args), _ in zip(DIRECTIONS, passes, workload.work, strict=False):
                jobs[name, direction] = (
                    pool.submit(jax.jit(each).lower(*args).compile, options),
                    args,
                )
    return {key: functools.partial(job.result(), *args) for key, (job, args) in jobs.items()}


@jax.jit
def _error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return abs(actual - expected).max() / abs(expected).max()


def check(name: str, actual: Any, expected: Any, tensor_cores: bool) -> None:
    """Compares every element; the tests have the tight bounds."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        rounding = 0 if got.dtype == bool else 4 * float(jnp.finfo(got.dtype).eps)
        error = float(_error(got, wanted))
        if not error <= max(rounding, 4e-3 if tensor_cores else 1e-4):
            raise AssertionError(
                f"{name}: a result of shape {got.shape} is off by {error:.2g} of its range"
            )


def run(
    name: str,
    workload: Workload,
    rivals: Mapping[str, Function],
    peers: Mapping[tuple[str, str], timing.Thunk],
) -> dict[str, list[float]]:
    """The microseconds of "ours", of each rival and of each peer, forward and backward."""
    thunks = compiled(workload, {"reference": workload.reference, "ours": workload.ours, **rivals})
    for direction, work in zip(DIRECTIONS, workload.work, strict=False):
        expected = thunks.pop(("reference", direction))()
        check(f"{name} {direction}", thunks["ours", direction](), expected, work.operations > 0)
    thunks.update(peers)
    times: dict[str, list[float]] = {}
    for (who, _), us in zip(thunks, timing.measure(list(thunks.values())), strict=True):
        times.setdefault(who, []).append(float(np.round(us, 2)))
    return times
