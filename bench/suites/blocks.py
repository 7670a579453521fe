"""Convolutions with their neighbours: one program that gives the results and every gradient."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from bench.baselines.blocks import BLOCKS, Block, in_jax
from bench.harness import runner
from bench.harness.batches import Prepared, Trial
from bench.harness.results import Row
from bench.harness.workloads import random

# Of a result's norm. The spellings round in different places, and a rounding can flip a slope.
_TOLERANCE = 0.03


def inputs(block: Block, small: bool) -> list[jax.Array]:
    def draw(seed: int, shape: Sequence[int]) -> jax.Array:
        if isinstance(shape, list):
            short = [1, *shape[1:]]
            short[block.data_format.index("L")] = 48
            return random(seed, short if small else shape, block.dtype)
        values = random(seed, shape, block.dtype, math.prod(shape[1:]) ** -0.5)
        return values / 4 + 1 if len(shape) == 1 else values  # a snake divides by it

    return [draw(seed, shape) for seed, shape in enumerate(block.shapes)]


def both_passes(function: Callable[..., Any]) -> Callable[..., Any]:
    def step(inputs: list[jax.Array], cotangents: list[jax.Array]) -> Any:
        results, pull_back = jax.vjp(lambda *xs: jax.tree.leaves(function(*xs)), *inputs)
        return results, pull_back(cotangents)

    return step


def contenders(block: Block, rivals: bool) -> dict[str, Callable[..., Any]]:
    written = lambda spelling: functools.partial(block.written, in_jax(spelling))
    # Shifted slices compile quickly, and so serve as the reference where they can.
    others = ["slices"] if block.is_depthwise else ["usual"]
    others += rivals * (["usual"] if block.is_depthwise else ["height-1"])
    return {(spelling if rivals else "reference"): written(spelling) for spelling in others} | {
        "ours": jax_ops.accelerate(written("usual")),
        "ours, direct": block.direct,
    }


@jax.jit
def _errors(actual: Any, expected: Any) -> list[jax.Array]:
    norm = lambda x: jnp.linalg.norm(x.astype(jnp.float32).ravel())
    return jax.tree.leaves(jax.tree.map(lambda a, b: norm(a - b) / norm(b), actual, expected))


def _verify(row: Row, programs: dict[runner.Key, runner.Program], reference: str) -> None:
    expected = programs[reference, "step"]()
    for who in ("ours", "ours, direct"):
        if (who, "step") in programs:
            errors = [float(error) for error in _errors(programs[who, "step"](), expected)]
            if not all(error <= _TOLERANCE for error in errors):
                row.fail(who, AssertionError(f"the results are off by {errors} of their norms"))


def _prepare(block: Block, small: bool, rivals: bool, row: Row) -> Prepared:
    xs, functions = inputs(block, small), contenders(block, rivals)
    results = jax.tree.leaves(jax.eval_shape(block.direct, *xs))
    args = xs, [random(20 + i, y.shape, y.dtype) for i, y in enumerate(results)]
    calls = {
        (who, "step"): runner.Call(
            both_passes(function), args, runner.UNTUNED if who == "reference" else runner.TUNED
        )
        for who, function in functions.items()
    }
    programs = runner.compile_all(calls, row)
    timed = {key: program for key, program in programs.items() if key[0] != "reference"}
    for (who, _), program in timed.items():
        row.column(who).bytes["step"] = runner.peak_bytes(program)
    row.facts.update(shape=xs[0].shape, floor=[block.floor], target=[block.target])
    return Prepared(timed, lambda: _verify(row, programs, next(iter(functions))))


def trials(small: bool, rivals: bool) -> list[Trial]:
    footprint = 0 if small else 3 << 30
    return [
        Trial("blocks", name, functools.partial(_prepare, block, small, rivals), footprint)
        for name, block in BLOCKS.items()
    ]
