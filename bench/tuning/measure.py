"""Times plans as the benchmark times cases, but calls their handlers without XLA."""

import concurrent.futures
import functools
import itertools
import math
import multiprocessing
import os
import pathlib
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tqdm

import jax_ops
from bench import NO_COMMAND_BUFFERS
from bench.harness import runner, timing, workloads
from bench.tuning import data, layers
from bench.tuning.data import Record
from bench.tuning.layers import Layer
from jax_ops._conv.choice import Pass
from jax_ops._core import gpus, plans
from jax_ops._core.call import present
from jax_ops._core.extension import native
from jax_ops._core.kernel import Struct

_ARENA_BYTES, _FLUSH_ROWS = 3 << 30, 48 << 10
_REPEATS, _BATCH_LAYERS = 3, 16
# Of each kernel: the plans with the best estimates, some from the best tenth, and some of any.
_BEST, _BEST_IN_BENCHMARK, _GOOD, _ANY = 4, 16, 3, 1
_HOPELESS = 6  # times the best estimate


def _labels(layer: Layer, gpu: gpus.Gpu) -> dict[str, list[str]]:
    draw, chosen = random.Random(layer.name), {}
    for name, call in layer.calls().items():
        found = sorted((plan.cycles, plan.label) for plan in plans.candidates(*call, gpu))
        kernels: dict[str, list[str]] = {}
        for cycles, label in found:
            if cycles <= min(_HOPELESS * found[0][0], 1e9):
                kernels.setdefault(plans.name_of(label), []).append(label)
        labels = []
        for ranked in kernels.values():
            labels += ranked[: _BEST if layer.is_random else _BEST_IN_BENCHMARK]
            labels += draw.choices(ranked[: len(ranked) // 10 + 10], k=_GOOD)
            labels += draw.choices(ranked, k=_ANY)
        chosen[name] = list(dict.fromkeys(labels))
    return chosen


@functools.cache
def _arena(dtype: Any, _purpose: str = "operands") -> jax.Array:
    if dtype == jnp.uint8:
        return jnp.full(_ARENA_BYTES, 2, dtype).block_until_ready()  # valid as tap counts
    count = _ARENA_BYTES // dtype.itemsize
    return jax_ops.uniform(jax.random.key(0), count, dtype, -1, 1).block_until_ready()


def _addresses(operands: Sequence[Struct], results: Sequence[Struct]) -> Iterator[int]:
    for side, arenas in (
        (operands, [_arena(x.dtype) for x in operands]),
        (results, [_arena(jnp.dtype(jnp.uint8), "results")] * len(results)),
    ):
        offset = 0
        for x, arena in zip(side, arenas, strict=True):
            yield arena.unsafe_buffer_pointer() + offset
            offset += -(-math.prod(x.shape) * x.dtype.itemsize // 512) * 512
        if offset > _ARENA_BYTES:
            raise ValueError(f"{side} do not fit")


@functools.cache
def _flush() -> Any:
    """A read that empties L2, by a kernel that no convolution launches."""
    shapes = [Struct((_FLUSH_ROWS, n), jnp.dtype(jnp.float32)) for n in (1024, 1)]
    pairs = zip(shapes, _addresses(shapes[:1], shapes[1:]), strict=True)
    rows, sums = ((x.shape, "float32", 4, address) for x, address in pairs)
    # The end of the arena, where no operand lies.
    rows = (*rows[:3], rows[3] + _ARENA_BYTES - _FLUSH_ROWS * 4096)
    return native.Call([rows], [sums, None], {})


def _time_plans(batch: Sequence[tuple[Layer, dict[str, list[str]]]]) -> list[Record]:
    records, calls = [], []
    for layer, chosen in batch:
        for name, (call, operands) in layer.calls().items():
            addresses = list(_addresses(*map(present, plans.buffers(call, operands))))
            records.append(Record(layer, name, {}, gpus.at_hand()))
            for label in chosen[name]:
                with plans.forcing(label):
                    direct = plans.direct(call, operands, addresses)
                calls.append((records[-1].us, label, call.kernel.target, direct))
    flush = _flush()

    def launch() -> None:
        for *_, target, direct in calls:
            for _ in range(_REPEATS):
                native.run("jax_ops_reduce_v1", flush)
                native.run(target, direct)
        native.synchronize()

    is_flush = lambda event: "Rows" in event.name and "reduce" in event.name
    runs = timing.profiled_runs(launch, is_flush, _REPEATS * len(calls))
    for index, (us, label, *_) in enumerate(calls):
        own = runs[_REPEATS * index : _REPEATS * (index + 1)]
        us[label] = round(statistics.median(map(timing.total, own)), 2)
    return records


def _time_xla(batch: Sequence[Layer]) -> list[Record]:
    calls = {}
    # Most layers have a bias, whose gradient costs XLA another pass. It can fuse an activation.
    batch = [layer._replace(bias=True, activation=None) for layer in batch]
    for index, layer in enumerate(batch):
        for which in filter(layer.for_choice().has_rival, (Pass.FPROP, Pass.DGRAD, Pass.WGRAD)):
            call, operands = layer.calls()[which.name.lower()]
            arrays = tuple(workloads.random(0, *x) for x in operands)
            calls[str(index), which.name.lower()] = runner.Call(call.plain, arrays)
    programs = runner.compile_all(calls)
    pairs = zip(programs, timing.device_clock(list(programs.values())), strict=True)
    return [
        Record(batch[int(index)], name, {data.XLA: round(sample.us, 2)}, gpus.at_hand())
        for (index, name), sample in pairs
        if isinstance(sample, timing.Sample)
    ]


def _batches(items: Sequence[Any], seconds: float) -> Iterator[Sequence[Any]]:
    deadline = time.monotonic() + seconds
    starts = tqdm.trange(0, len(items), _BATCH_LAYERS, mininterval=15)
    for start in itertools.takewhile(lambda _: time.monotonic() < deadline, starts):
        yield items[start : start + _BATCH_LAYERS]


def run(path: pathlib.Path, commit: str, count: int, seed: int, seconds: float, kind: str) -> None:
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {NO_COMMAND_BUFFERS}"
    chosen = list(layers.KINDS[kind](count, seed))
    device, gpu = jax.devices("cuda")[0], gpus.at_hand()
    # JAX has started its threads, so a fork would not be safe.
    with concurrent.futures.ProcessPoolExecutor(
        mp_context=multiprocessing.get_context("spawn")
    ) as pool:
        labels = pool.map(_labels, chosen, itertools.repeat(gpu), chunksize=8)
        labelled = list(zip(chosen, labels, strict=True))
    path.unlink(missing_ok=True)
    limits = dict(zip(gpu._fields[1:], gpu[1:], strict=True))
    machine = {"device": device.device_kind, "gpu": limits, "jax": jax.__version__}
    data.append(path, [machine | {"commit": commit, "layer": Layer._fields}])
    for batch in _batches(labelled, seconds):
        data.append(path, [record[:3] for record in _time_plans(batch)])
    rivalled = [x for x in chosen if not x.is_depthwise and x.for_choice().has_rival(Pass.FPROP)]
    for batch in _batches(rivalled if kind != "fused" else [], seconds):
        data.append(path, [record[:3] for record in _time_xla(batch)])
