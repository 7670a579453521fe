"""The clocks: device time from CUPTI, through JAX's profiler, with a cold L2; and wall time."""

import functools
import itertools
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops

Thunk = Callable[[], Any]  # returns once its work is done, or returns JAX arrays
Launches = list[tuple[str, float]]  # names and microseconds
REPEATS = 9
_SLOW_US, _SLOW_REPEATS = 5000, 3
_FLUSH_BYTES = 192 << 20


class Sample(NamedTuple):
    us: float
    launches: Sequence[tuple[str, float]] = ()


# A thunk that fails gets its exception in place of a sample.
Clock = Callable[[Sequence[Thunk]], Sequence[Sample | Exception]]


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"


@jax.jit
def empty_l2(filler: jax.Array) -> jax.Array:
    return filler.sum(1)


@functools.cache
def _filler() -> jax.Array:
    return jnp.ones((_FLUSH_BYTES // 4096, 1024), jnp.float32)


def _device_events(folder: str) -> list[Any]:
    """Every kernel, copy and memset in the process, whichever library launched it."""
    (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    lines = (
        line for plane in planes if plane.name.startswith("/device:GPU") for line in plane.lines
    )
    events = (event for line in lines if line.name.startswith("Stream") for event in line.events)
    return sorted(events, key=lambda event: event.start_ns)


def total(run: Launches) -> float:
    return sum(us for _, us in run)


def profiled_runs(launch: Thunk, is_flush: Callable[[Any], bool], count: int) -> list[Launches]:
    """What `launch` has the GPU do after each of its `count` flushes of L2."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            launch()
        runs: list[Launches] = []
        busy_until = 0
        for event in _device_events(folder):
            # A dependent launch can start early and wait for the kernel before it.
            start, busy_until = max(event.start_ns, busy_until), max(event.end_ns, busy_until)
            if is_flush(event):
                runs.append([])
            else:
                runs[-1].append((event.name, (busy_until - start) / 1000))
    if len(runs) != count:
        raise RuntimeError(f"the profiler saw {len(runs)} of {count} runs")
    return runs


def _launches(thunks: Sequence[Thunk], counts: Sequence[int]) -> list[Launches]:
    """For each thunk, everything that its median run launched. All share one profiler session."""
    for thunk in (lambda: empty_l2(_filler()), *thunks):
        jax.block_until_ready(thunk())

    def launch() -> None:
        for thunk, count in zip(thunks, counts, strict=True):
            for _ in range(count):
                empty_l2(_filler()).block_until_ready()
                jax.block_until_ready(thunk())

    is_flush = lambda event: dict(event.stats).get("hlo_module") == "jit_empty_l2"
    rest = iter(profiled_runs(launch, is_flush, sum(counts)))
    return [sorted(itertools.islice(rest, count), key=total)[count // 2] for count in counts]


def elapsed(thunk: Thunk) -> float:
    start = time.perf_counter()
    jax.block_until_ready(thunk())
    return (time.perf_counter() - start) * 1e6


def wall_time(thunk: Thunk, repeats: int = REPEATS) -> float:
    """The median microseconds, after one run to warm up."""
    elapsed(thunk)
    return statistics.median(elapsed(thunk) for _ in range(repeats))


def one_by_one(
    measure: Callable[[Thunk], float], thunks: Sequence[Thunk]
) -> list[Sample | Exception]:
    samples: list[Sample | Exception] = []
    for thunk in thunks:
        try:
            samples.append(Sample(measure(thunk)))
        except Exception as error:
            samples.append(error)
    return samples


def _median(samples: Sequence[Sample | Exception]) -> Sample | Exception:
    times = [sample.us for sample in samples if isinstance(sample, Sample)]
    failures = (sample for sample in samples if isinstance(sample, Exception))
    return next(failures, None) or Sample(statistics.median(times))


def wall_clock(thunks: Sequence[Thunk], repeats: int = REPEATS) -> list[Sample | Exception]:
    """The thunks take turns, in both orders, since a GPU slows as it warms up."""
    turns = [
        one_by_one(functools.partial(wall_time, repeats=1), thunks[::step])[::step]
        for step in itertools.islice(itertools.cycle((1, -1)), repeats)
    ]
    return [_median(own) for own in zip(*turns, strict=True)]


def device_clock(thunks: Sequence[Thunk]) -> list[Sample | Exception]:
    """Wall time stands in where there is no GPU."""
    if not has_gpu():
        return wall_clock(thunks)
    # A first run finds the thunks that fail, which would end the session, and those that are slow.
    samples = one_by_one(functools.partial(wall_time, repeats=1), thunks)
    counts = {
        i: _SLOW_REPEATS if sample.us > _SLOW_US else REPEATS
        for i, sample in enumerate(samples)
        if isinstance(sample, Sample)
    }
    try:
        runs = _launches([thunks[i] for i in counts], list(counts.values())) if counts else []
    except Exception as error:
        return [error if i in counts else sample for i, sample in enumerate(samples)]
    for i, run in zip(counts, runs, strict=True):
        samples[i] = Sample(total(run), run) if run else RuntimeError("the profiler saw no launch")
    return samples


class Limits(NamedTuple):
    bytes_per_us: float
    operations_per_us: float
    empty_call_us: float

    def floor(self, moved: float, operations: float) -> float:
        return max(
            moved / self.bytes_per_us, operations / self.operations_per_us, self.empty_call_us
        )


def limits() -> Limits:
    """This machine's copy bandwidth, matrix rate and shortest call."""
    size, dtype = (8192, jnp.bfloat16) if has_gpu() else (1024, jnp.float32)
    key = np.zeros(2, np.uint32)
    big = jax_ops.uniform(key, (4 * size * size,))
    square = jax_ops.uniform(key, (size, size), dtype, -1, 1)
    one, negate = jax.device_put(np.ones(1, np.float32)), jax.jit(jnp.negative)
    # cuBLAS sets the rate, and needs no search through Triton kernels.
    multiply = jax.jit(jnp.matmul, compiler_options={"xla_gpu_enable_triton_gemm": False})
    times = []
    for sample in device_clock(
        [lambda: negate(big), lambda: multiply(square, square), lambda: negate(one)]
    ):
        if isinstance(sample, Exception):
            raise sample
        times.append(sample.us)
    copy, product, empty = times
    return Limits(2 * big.nbytes / copy, 2 * size**3 / product, empty)
