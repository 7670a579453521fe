"""Compiles a workload's functions side by side, and compares their results."""

import concurrent.futures
import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bench.harness.results import DIRECTIONS, Row
from bench.harness.workloads import Function, Workload, random

Key = tuple[str, str]  # who, direction
Program = functools.partial  # an executable and its arguments

# Level 2 times the same candidates as the default, without comparing their outputs.
TUNED = {"xla_gpu_autotune_level": 2}
UNTUNED = {"xla_gpu_autotune_level": 0}

_COMPILERS = concurrent.futures.ThreadPoolExecutor(os.cpu_count())


class Call(NamedTuple):
    function: Function
    args: tuple[Any, ...]
    options: Mapping[str, Any] = TUNED


def backward(function: Function, wanted: slice = slice(None)) -> Function:
    """The gradients of some of the inputs, as a function of (fixed, inputs, cotangents)."""

    def gradients(fixed: Any, inputs: list[jax.Array], cotangents: Any) -> Any:
        def floats(*chosen: jax.Array) -> list[jax.Array]:
            xs = list(inputs)
            xs[wanted] = chosen
            return [y for y in jax.tree.leaves(function(fixed, *xs)) if y.dtype != bool]

        return jax.vjp(floats, *inputs[wanted])[1](cotangents)

    return gradients


def cotangents(workload: Workload) -> list[jax.Array]:
    if len(workload.work) == 1:
        return []
    outputs = jax.tree.leaves(jax.eval_shape(workload.ours, workload.fixed, *workload.inputs))
    return [random(9 + i, y.shape, y.dtype) for i, y in enumerate(outputs) if y.dtype != bool]


def calls(
    workload: Workload, functions: Mapping[str, Function], dy: list[jax.Array]
) -> dict[Key, Call]:
    fixed, inputs = workload.fixed, workload.inputs
    found = {}
    for name, function in functions.items():
        # The reference is never timed, so tuning it would only cost time.
        options = UNTUNED if name == "reference" else TUNED
        found[name, "forward"] = Call(function, (fixed, *inputs), options)
        if dy:
            found[name, "backward"] = Call(backward(function), (fixed, inputs, dy), options)
    return found


def compile_all(wanted: Mapping[Key, Call], row: Row | None = None) -> dict[Key, Program]:
    """Calls of one direction that lower to the same text share one program.

    With a `row`, a call that fails is recorded there and left out. With none, it raises.
    """

    def failed(key: Key, error: Exception) -> None:
        if row is None:
            raise error
        row.fail(key[0], error)

    def build(lowered: Any, call: Call) -> Program:
        return functools.partial(lowered.compile(dict(call.options)), *call.args)

    jobs, distinct, programs = {}, {}, {}
    for key, call in wanted.items():
        try:
            lowered = jax.jit(call.function).lower(*call.args)
        except Exception as error:
            failed(key, error)
            continue
        text = (key[1], str(call.options), lowered.as_text())
        if text not in distinct:
            distinct[text] = _COMPILERS.submit(build, lowered, call)
        jobs[key] = distinct[text]
    for key, job in jobs.items():
        try:
            programs[key] = job.result()
        except Exception as error:
            failed(key, error)
    return programs


def compiled(workload: Workload, functions: Mapping[str, Function]) -> dict[Key, Program]:
    """A thunk for each (function, direction)."""
    return compile_all(calls(workload, functions, cotangents(workload)))


def memory(program: Program) -> Any:
    """XLA's account of the program's buffers."""
    executable: Any = program.func
    return executable.memory_analysis()


def peak_bytes(program: Program) -> int:
    sizes = memory(program)
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes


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


def verify(
    row: Row, programs: Mapping[Key, Program], who: str, reference: str, tensor_cores: bool
) -> None:
    """Fails `who` in `row` if its results are not the reference's, or cannot be compared."""
    for direction in DIRECTIONS:
        if (who, direction) not in programs:
            continue
        try:
            if (reference, direction) not in programs:
                raise RuntimeError(f'unchecked, since "{reference}" did not compile')
            actual, expected = programs[who, direction](), programs[reference, direction]()
            check(direction, actual, expected, tensor_cores)
        except Exception as error:
            row.fail(who, error)
