"""Fits each family's rates, and XLA's, to the measurements, and writes them into their tables."""

import math
import pathlib
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import scipy.optimize

from bench.tuning.data import XLA, Record
from jax_ops._conv import choice, xla_rates
from jax_ops._core import gpus, plans
from jax_ops._core.extension import native

RATES = pathlib.Path(__file__).parents[2] / "xla_ext/ops/conv/rates.h"
_NUMBER = re.compile(r"(?<![\w.])\d[\d.]*(?:e[-+]?\d+)?")
_OF_NEIGHBOURS = re.compile(r"\b(source|prologue|pullback)\w* = $")
# A rate that the measurements say little about stays near what it was.
_INERTIA = 0.25
# A pick depends on the errors within a call, and the benchmark's layers are the ones people run.
_WITHIN_A_CALL, _IN_BENCHMARK = 2.0, 8.0
_MOST_GROWTH = 2


def fitted(
    estimate: Callable[[np.ndarray], np.ndarray],
    calls: np.ndarray,
    us: np.ndarray,
    weights: np.ndarray,
    rates: Sequence[float],
    free: Sequence[bool] | None = None,
) -> list[float]:
    """Least squares on the logarithms, of the times and of the rates. A rate of 0 stays 0."""
    calls = np.unique(calls, return_inverse=True)[1]
    basis = np.eye(len(rates))[slice(None) if free is None else np.array(free)]

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = np.log(np.maximum(estimate(rates * np.exp(logs @ basis)), 0.1) / us)
        means = np.bincount(calls, errors * weights) / np.bincount(calls, weights)
        within = _WITHIN_A_CALL * (errors - means[calls])
        return np.concatenate([weights * errors, weights * within, _INERTIA * logs])

    start = np.zeros(len(basis))
    found = scipy.optimize.least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=12)
    return [float(f"{rate:.3g}") for rate in rates * np.exp(found.x @ basis)]


def _block(text: str, family: tuple[str, str]) -> slice:
    """Where the rates of an operator's family stand."""
    operator, name = family
    start = text.index(f"namespace {name} {{", text.index(f"namespace jax_ops::{operator} {{"))
    return slice(start, text.index(f"// namespace {name}", start))


def _weight(record: Record) -> float:
    return 1 if record.layer.is_random else _IN_BENCHMARK


def _fit_families(records: Sequence[Record], wanted: str, rounds: int, fused: bool) -> None:
    timed = [
        (call, "depthwise" if record.layer.is_depthwise else "dense", plan, us)
        for call, record in enumerate(records)
        for plan, us in record.plans()
        if not plan.label.startswith("general")
    ]
    calls, us = np.array([x[0] for x in timed]), np.array([x[3] for x in timed])
    members: dict[tuple[str, str], list[int]] = {}
    for index, (_, operator, plan, _) in enumerate(timed):
        members.setdefault((operator, plan.label.split()[0]), []).append(index)
    best = np.full(len(records), np.inf)
    np.minimum.at(best, calls, us)
    importance = np.array([_weight(record) for record in records])
    # What counts is to tell the good plans apart.
    weights = importance[calls] * best[calls] / us
    text, estimates = RATES.read_text(), np.array([x[2].cycles for x in timed])
    estimates /= plans.CYCLES_OF_MICROSECOND
    members = {name: own for name, own in members.items() if re.search(wanted, " ".join(name))}
    outcomes = []
    for _ in range(rounds):
        for family, own in members.items():
            block, sample = _block(text, family), native.Sample([timed[i][2] for i in own])
            estimate = lambda rates, s=sample: s.cycles(rates) / plans.CYCLES_OF_MICROSECOND
            rates = [float(number) for number in _NUMBER.findall(text[block])]
            before = (text[block][: number.start()] for number in _NUMBER.finditer(text[block]))
            free = [bool(_OF_NEIGHBOURS.search(words)) == fused for words in before]
            rates = fitted(estimate, calls[own], us[own], weights[own], rates, free)
            written = _NUMBER.sub("%g", text[block]) % tuple(rates)
            text = text[: block.start] + written + text[block.stop :]
            estimates[own] = estimate(rates)
        order = np.lexsort((estimates, calls))
        picks = order[np.unique(calls[order], return_index=True)[1]]
        lost = np.zeros(len(records))
        lost[calls[picks]] = np.log(us[picks] / best[calls[picks]])
        outcomes.append((np.sum((importance * lost) ** 2), text, estimates.copy()))
        # A wrong pick and the plan that it displaced count for more in the next round.
        involved = np.union1d(picks, np.flatnonzero(us == best[calls]))
        weights[involved] *= np.minimum(1 + importance * lost, _MOST_GROWTH)[calls[involved]]
    _, text, estimates = min(outcomes, key=lambda outcome: outcome[0])
    for family, own in sorted(members.items()):
        _report(" ".join(family), estimates[own], us[own])
    RATES.write_text(text)


def _xla_counts(record: Record) -> list[float]:
    work = choice.xla_work(record.layer.for_choice(), choice.Pass[record.call.upper()])
    return [work[name] for name in xla_rates.RATES]


def side_losses(records: Iterable[Record], columns: Sequence[Sequence[float]]) -> list[float]:
    """The time of the side that `columns` of XLA's rates prefer, over that of the faster side."""
    found = []
    for record in records:
        if XLA in record.us and (timed := record.plans()):
            plan, us = min(timed, key=lambda x: x[0].cycles)
            parts = np.multiply(_xla_counts(record), columns[record.call == "wgrad"])
            kernel = plan.cycles / plans.CYCLES_OF_MICROSECOND
            xla = dict(zip(xla_rates.RATES, parts, strict=True))
            prefers_xla = choice.advantage(record.layer.for_choice(), kernel, xla) < 0
            found.append((record.us[XLA] if prefers_xla else us) / min(us, record.us[XLA]))
    return found


def _fit_xla(records: Sequence[Record]) -> None:
    standing, columns = list(zip(*xla_rates.RATES.values(), strict=True)), []
    for is_wgrad, rates in enumerate(standing):
        own = [r for r in records if XLA in r.us and (r.call == "wgrad") == is_wgrad]
        counts, us = np.array([_xla_counts(r) for r in own]), np.array([r.us[XLA] for r in own])
        weights = np.sqrt([_weight(r) for r in own])
        found = fitted(counts.dot, np.arange(len(own)), us, weights, rates)
        _report("XLA's wgrad" if is_wgrad else "XLA's fprop and dgrad", counts @ found, us)
        weighed = [r for r in own for _ in range(round(_weight(r)))]
        old, new = (geometric_mean(side_losses(weighed, [x, x])) - 1 for x in (rates, found))
        print(
            f"  Wrong sides lose {new:.1%} with these rates, and {old:.1%} with those that stand."
        )
        columns.append(found if new < old else rates)
    path = pathlib.Path(xla_rates.__file__)
    lines = (
        f'    "{name}": ({a:g}, {b:g}),\n'
        for name, a, b in zip(xla_rates.RATES, *columns, strict=True)
    )
    path.write_text(
        path.read_text().partition("RATES = {")[0] + "RATES = {\n" + "".join(lines) + "}\n"
    )


def _mark_as_tuned(gpu: gpus.Gpu) -> None:
    path, fields = pathlib.Path(gpus.__file__), ", ".join(map(str, gpu[1:]))
    line = f'TUNED = Gpu("{gpu.name.upper()}", {fields})'
    path.write_text(re.sub("(?m)^TUNED = .*", line, path.read_text()))


def _report(name: str, estimates: np.ndarray, us: np.ndarray) -> None:
    print(f"{name}: {len(us)} times, median error {np.median(abs(np.log(estimates / us))):.1%}")


def losses(records: Iterable[Record]) -> list[float]:
    """For each call, the time of the timed plan that the built selector prefers, over the best."""
    found = filter(None, (record.plans() for record in records))
    return [
        min(timed, key=lambda x: x[0].cycles)[1] / min(us for _, us in timed) for timed in found
    ]


def geometric_mean(ratios: Sequence[float]) -> float:
    return math.exp(sum(map(math.log, ratios)) / len(ratios))


def run(records: Sequence[Record], wanted: str, rounds: int, fused: bool) -> None:
    """Fits what the regular expression `wanted` finds among "xla" and the families' names."""
    known = [
        r for r in records if not r.layer.is_held_out and bool(r.layer.input_activation) == fused
    ]
    _fit_families(known, wanted, rounds, fused)
    if re.search(wanted, XLA) and not fused:
        _fit_xla(known)
    _mark_as_tuned(records[0].gpu)
