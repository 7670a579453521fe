"""Runs trials in batches: compile side by side, then check, then time with nothing else running."""

import concurrent.futures
import dataclasses
import gc
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import tqdm

from bench.harness import timing
from bench.harness.results import Row

_BATCH_TRIALS = 36
_HOST_BYTES = 4 << 30
_LISTED_LAUNCHES = 48


class Prepared(NamedTuple):
    thunks: Mapping[tuple[str, str], timing.Thunk]  # by (who, direction)
    # Runs once the whole batch is compiled, so that it cannot disturb XLA's autotuning.
    verify: Callable[[], None] = lambda: None


@dataclasses.dataclass(frozen=True)
class Trial:
    mode: str
    name: str
    prepare: Callable[[Row], Prepared]
    footprint: int  # bytes of device memory, roughly
    clock: timing.Clock = timing.device_clock
    subject: str = "ours"  # the column that fails if the whole trial does
    x64: bool = False


def batched(trials: Sequence[Trial], budget: int) -> Iterator[list[Trial]]:
    batch: list[Trial] = []
    for trial in trials:
        full = sum(each.footprint for each in batch) + trial.footprint > budget
        if batch and (full or len(batch) == _BATCH_TRIALS):
            yield batch
            batch = []
        batch.append(trial)
    if batch:
        yield batch


class _Run:
    """One trial on its way through a batch."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.row, self.prepared = trial, Row(trial.mode, trial.name), Prepared({})

    def _within(self, step: Callable[[], Any]) -> Any:
        if not self.trial.x64:
            return step()
        with jax.enable_x64():
            return step()

    def prepare(self, deadline: float) -> None:
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("not started within the time limit")
            self.prepared = self._within(lambda: self.trial.prepare(self.row))
        except Exception as error:
            self.row.fail(self.trial.subject, error)

    def verify(self) -> None:
        try:
            self._within(self.prepared.verify)
        except Exception as error:
            self.row.fail(self.trial.subject, error)

    def thunk(self, thunk: timing.Thunk) -> timing.Thunk:
        return (lambda: self._within(thunk)) if self.trial.x64 else thunk

    def record(self, samples: Mapping[int, timing.Sample | Exception]) -> None:
        for (who, direction), thunk in self.prepared.thunks.items():
            sample = samples[id(thunk)]
            if isinstance(sample, Exception):
                self.row.fail(who, sample)
                continue
            column = self.row.column(who)
            column.us[direction] = round(sample.us, 2)
            if sample.launches and self.trial.mode == "blocks":
                outside = (us for name, us in sample.launches if "jax_ops" not in name)
                column.outside_us[direction] = round(sum(outside), 2)
            if 0 < len(sample.launches) <= _LISTED_LAUNCHES:
                column.launches[direction] = [
                    (name[:100], round(us, 2)) for name, us in sample.launches
                ]


def _run_batch(batch: Sequence[Trial], deadline: float, bar: tqdm.tqdm) -> Iterator[list[Row]]:
    runs = [_Run(trial) for trial in batch]
    with concurrent.futures.ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 2)) as pool:
        bar.set_description("compiling")
        for _ in pool.map(lambda run: run.prepare(deadline), runs):
            bar.update()
        bar.set_description("checking")
        list(pool.map(_Run.verify, runs))
    bar.set_description("timing")
    for clock in dict.fromkeys(trial.clock for trial in batch):
        group = [run for run in runs if run.trial.clock is clock]
        thunks = {id(t): run.thunk(t) for run in group for t in run.prepared.thunks.values()}
        samples = dict(zip(thunks, clock(list(thunks.values())), strict=True))
        for run in group:
            run.record(samples)
        yield [run.row for run in group]


def run(*stages: Sequence[Trial], deadline: float = math.inf) -> Iterator[list[Row]]:
    """Yields rows as they are measured. No batch mixes stages.

    No trial starts after `deadline`, a `time.monotonic()`; those under way are finished.
    """
    budget = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or _HOST_BYTES
    # A log file gets a line now and then, and a terminal a moving bar.
    interval = 0.1 if os.isatty(2) else 15
    with tqdm.tqdm(total=sum(map(len, stages)), unit="case", mininterval=interval) as bar:
        for stage in stages:
            for batch in batched(stage, budget):
                yield from _run_batch(batch, deadline, bar)
                gc.collect()
