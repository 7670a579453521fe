"""Device time from CUPTI, through JAX's profiler, with a cold L2; wall time where there is no GPU."""

import functools
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Thunk = Callable[[], Any]  # returns once its work is done, or returns JAX arrays
REPEATS = 9
_FLUSH_BYTES = 192 << 20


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


def launches(thunks: Sequence[Thunk], repeats: int = REPEATS) -> list[list[tuple[str, float]]]:
    """For each thunk, the name and microseconds of everything that its median run launched."""
    for thunk in (lambda: empty_l2(_filler()), *thunks):
        jax.block_until_ready(thunk())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for thunk in thunks:
                for _ in range(repeats):
                    empty_l2(_filler()).block_until_ready()
                    jax.block_until_ready(thunk())
        runs: list[list[tuple[str, float]]] = []
        for event in _device_events(folder):
            if dict(event.stats).get("hlo_module") == "jit_empty_l2":
                runs.append([])
            else:
                runs[-1].append((event.name, event.duration_ns / 1000))
    if len(runs) != len(thunks) * repeats:
        raise RuntimeError(f"the profiler saw {len(runs)} of {len(thunks) * repeats} runs")
    by_time = functools.partial(sorted, key=lambda run: sum(us for _, us in run))
    return [by_time(runs[i : i + repeats])[repeats // 2] for i in range(0, len(runs), repeats)]


def wall_time(thunk: Thunk, repeats: int = REPEATS) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(thunk())
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[1:])


def measure(thunks: Sequence[Thunk]) -> list[float]:
    """The median microseconds of each thunk."""
    if not has_gpu():
        return [wall_time(thunk) for thunk in thunks]
    return [sum(us for _, us in run) for run in launches(thunks)]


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
    key = jax.random.key(0)
    big, square = (
        jax.random.bits(key, (4 * size * size,)),
        jax.random.normal(key, (size, size), dtype),
    )
    one, invert, multiply = big[:1], jax.jit(jnp.invert), jax.jit(jnp.matmul)
    copy, product, empty = measure(
        [lambda: invert(big), lambda: multiply(square, square), lambda: invert(one)]
    )
    return Limits(2 * big.nbytes / copy, 2 * size**3 / product, empty)
