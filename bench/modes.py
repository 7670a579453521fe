"""Runs the modes that the command line asks for, and saves their results as they come."""

import argparse
import os
import re
import sys
import warnings

import jax

from bench.baselines import peers, torch_blocks
from bench.harness import batches, timing
from bench.harness.batches import Trial
from bench.harness.results import Results, Row
from bench.suites import (
    accuracy,
    blocks,
    cases,
    choice,
    cliffs,
    compile_times,
    elementwise,
    micro,
    models,
    partitioned,
    serving,
)


def _stages(args: argparse.Namespace, small: bool) -> list[list[Trial]]:
    chosen = cases.SMALL if small else cases.load()
    # Models compile longest, so they start first and other trials fill the idle cores.
    makers = {
        "models": lambda: models.trials(small, args.rivals),
        "serving": lambda: serving.trials(small),
        "blocks": lambda: blocks.trials(small, args.rivals),
        "elementwise": lambda: elementwise.trials(small, args.rivals),
        "accuracy": lambda: accuracy.trials(small),
        "cases": lambda: micro.trials(chosen, args.rivals),
        "choice": lambda: choice.trials(args.layers, args.seed, args.wide, args.parts, small),
        "cliffs": lambda: cliffs.trials(small),
    }
    stages = [
        [trial for mode, make in makers.items() if mode in args.modes for trial in make()],
        partitioned.trials(small) if "mesh" in args.modes else [],
        compile_times.trials(args.rivals) if "compile" in args.modes else [],
        peers.trials(chosen) if "cases" in args.modes and args.peers else [],
        torch_blocks.trials(small) if "blocks" in args.modes and args.peers else [],
    ]
    if args.only_peers:
        stages = stages[-2:]
    return [[trial for trial in stage if re.search(args.filter, trial.name)] for stage in stages]


def _limits(results: Results) -> timing.Limits | None:
    try:
        limits = timing.limits()
    except Exception as error:
        row = Row("limits", "the machine's limits")
        row.fail("floor", error)
        results.add(row)
        return None
    results.machine["limits"] = limits._asdict()
    return limits


def run(args: argparse.Namespace, deadline: float) -> Results:
    if "compile" in args.modes:
        jax.config.update("jax_enable_compilation_cache", False)
    gpu = timing.has_gpu()
    small = args.small or not gpu
    if gpu:
        # Otherwise the plain path would be timed under our name.
        warnings.filterwarnings("error", "jax_ops is using plain JAX")
    else:
        print("JAX has no GPU here: running small cases on the plain path.", file=sys.stderr)
    stages = _stages(args, small)
    if not any(stages):
        raise ValueError(f"no case to run has a name that matches {args.filter!r}")

    device = jax.local_devices()[0].device_kind if gpu else f"CPU, {os.cpu_count()} cores"
    results = Results({"device": device, "gpu": gpu, "small": small, "jax": jax.__version__})
    results.save(args.json)
    limits = _limits(results) if {"cases", "choice", "cliffs"} & set(args.modes) else None
    for rows in batches.run(*stages, deadline=deadline):
        for row in rows:
            if limits and "work" in row.facts:
                row.facts["floor"] = [round(limits.floor(*work), 2) for work in row.facts["work"]]
            results.add(row)
        results.save(args.json)
    return results
