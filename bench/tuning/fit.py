"""Fits each family's rates, and XLA's, to the measurements, and writes them into their tables."""

import math
import pathlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from bench.tuning.data import XLA, Record
from jax_ops._conv import choice, xla_rates
from jax_ops._core import plans
from jax_ops._core.extension import native

RATES = pathlib.Path(__file__).parents[2] / "xla_ext/ops/conv/rates.h"
_NUMBER = re.compile(r"(?<![\w.])\d[\d.]*(?:e[-+]?\d+)?")
# A rate that the measurements say little about stays near what it was.
_INERTIA = 0.25
# A pick depends on the errors within a call, and the benchmark's layers are the ones people run.
_WITHIN_A_CALL, _IN_BENCHMARK = 2.0, 3.0


class Point(NamedTuple):
    call: int
    us: float
    weight: float


def _fitted(
    estimate: Callable[[np.ndarray], np.ndarray], points: Sequence[Point], rates: Sequence[float]
) -> list[float]:
    """Least squares on the logarithms, of the times and of the rates. A rate of 0 stays 0."""
    calls, us, weights = map(np.array, zip(*points, strict=True))
    calls = np.unique(calls, return_inverse=True)[1]

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = np.log(np.maximum(estimate(rates * np.exp(logs)), 0.1) / us)
        means = np.bincount(calls, errors * weights) / np.bincount(calls, weights)
        within = _WITHIN_A_CALL * (errors - means[calls])
        return np.concatenate([weights * errors, weights * within, _INERTIA * logs])

    start = np.zeros(len(rates))
    found = scipy.optimize.least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=30)
    return [float(f"{rate:.3g}") for rate in rates * np.exp(found.x)]


def _block(text: str, family: tuple[str, str]) -> slice:
    """Where the rates of an operator's family stand."""
    operator, name = family
    start = text.index(f"namespace {name} {{", text.index(f"namespace jax_ops::{operator} {{"))
    return slice(start, text.index(f"// namespace {name}", start))


def _weight(record: Record) -> float:
    return 1 if record.layer.is_random else _IN_BENCHMARK


def _fit_families(records: Sequence[Record]) -> None:
    families: dict[tuple[str, str], list[tuple[Any, Point]]] = {}
    for index, record in enumerate(records):
        timed = record.plans()
        for plan, us in timed:
            family = "depthwise" if record.layer.is_depthwise else "dense", plan.label.split()[0]
            # What counts is to tell the good plans apart.
            weight = _weight(record) * min(us for _, us in timed) / us
            families.setdefault(family, []).append((plan, Point(index, us, weight)))
    text = RATES.read_text()
    for family, members in sorted(families.items()):
        if family[1] == "general":
            continue
        block, (found, points) = _block(text, family), zip(*members, strict=True)
        sample = native.Sample(found)
        estimate = lambda rates, s=sample: s.cycles(rates) / plans.CYCLES_OF_MICROSECOND
        rates = _fitted(estimate, points, list(map(float, _NUMBER.findall(text[block]))))
        written = _NUMBER.sub(lambda _, rest=iter(rates): f"{next(rest):g}", text[block])  # type: ignore[misc] # noqa: B008
        text = text[: block.start] + written + text[block.stop :]
        _report(" ".join(family), estimate(rates), points)
    RATES.write_text(text)


def _fit_xla(records: Sequence[Record]) -> None:
    columns = []
    for is_wgrad in (False, True):
        own = [r for r in records if XLA in r.us and (r.call == "wgrad") == is_wgrad]
        works = [choice.xla_work(r.layer.for_choice(), choice.Pass[r.call.upper()]) for r in own]
        counts = np.array([[work[name] for name in xla_rates.RATES] for work in works])
        points = [Point(index, r.us[XLA], _weight(r)) for index, r in enumerate(own)]
        columns.append(
            _fitted(counts.dot, points, [pair[is_wgrad] for pair in xla_rates.RATES.values()])
        )
        _report(
            "XLA's wgrad" if is_wgrad else "XLA's fprop and dgrad", counts @ columns[-1], points
        )
    path = pathlib.Path(xla_rates.__file__)
    lines = (
        f'    "{name}": ({a:g}, {b:g}),\n'
        for name, a, b in zip(xla_rates.RATES, *columns, strict=True)
    )
    path.write_text(
        path.read_text().partition("RATES = {")[0] + "RATES = {\n" + "".join(lines) + "}\n"
    )


def _report(name: str, estimates: np.ndarray, points: Sequence[Point]) -> None:
    errors = abs(np.log(estimates / [point.us for point in points]))
    print(f"{name}: {len(points)} times, median error {np.median(errors):.1%}")


def losses(records: Iterable[Record]) -> list[float]:
    """For each call, the time of the timed plan that the built selector prefers, over the best."""
    found = filter(None, (record.plans() for record in records))
    return [
        min(timed, key=lambda x: x[0].cycles)[1] / min(us for _, us in timed) for timed in found
    ]


def geometric_mean(ratios: Sequence[float]) -> float:
    return math.exp(sum(map(math.log, ratios)) / len(ratios))


def run(records: Sequence[Record]) -> None:
    fitted = [record for record in records if not record.layer.is_held_out]
    _fit_families(fitted)
    _fit_xla(fitted)
