"""The microbenchmark as a chart: each time as a multiple of its floor."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from bench.harness.results import DIRECTIONS, PEERS, Results, Row
from bench.report import tables, verdicts

Series = Callable[[Row, str], float | None]


def _fact(name: str, row: Row, direction: str) -> float | None:
    return dict(zip(DIRECTIONS, row.facts.get(name, ()), strict=False)).get(direction)


def _column(who: str, row: Row, direction: str) -> float | None:
    return None if who in row.columns and row.columns[who].failure else row.us(who, direction)


def _series(results: Results) -> list[tuple[str, Series, dict[str, Any]]]:
    column = lambda who: functools.partial(_column, who)
    series: list[tuple[str, Series, dict[str, Any]]] = [
        ("JAX as usually written", column("usual"), {"marker": "s", "color": "#999999"}),
        ("JAX, best spelling", verdicts.best_spelling, {"marker": "D", "color": "#e69f00"}),
    ]
    for peer, marker, color in zip(PEERS, "^v<", ("#cc79a7", "#009e73", "#56b4e9"), strict=True):
        series.append((peer, column(peer), {"marker": marker, "color": color}))
    series.append(("jax_ops", column("ours"), {"marker": "o", "color": "#0050b0"}))
    if tables.has_targets(results):
        target = functools.partial(_fact, "target")
        series.append(("target", target, {"marker": "|", "color": "black", "s": 90}))
    return series


def draw(results: Results, path: pathlib.Path) -> bool:
    """Returns whether there was anything to draw."""
    rows = [row for row in results.of("cases") if "floor" in row.facts]
    if not rows:
        return False
    figure = Figure(figsize=(11, 1.8 + 0.19 * len(rows)), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, direction in zip(panels, DIRECTIONS, strict=True):
        for label, series, style in _series(results):
            points = [
                (us / floor, position)
                for position, row in enumerate(rows)
                if (us := series(row, direction)) and (floor := _fact("floor", row, direction))
            ]
            if points:
                panel.scatter(*zip(*points, strict=True), label=label, **({"s": 22} | style))
        panel.axvline(1, color="black", linewidth=0.6)
        panel.set(xscale="log", title=direction, xlabel="time / floor (lower is better)")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        panel.xaxis.set_minor_formatter(NullFormatter())
        panel.set_axisbelow(True)
        panel.grid(color="#e8e8e8")
    panels[0].set_yticks(range(len(rows)), [row.name for row in rows], fontsize=8)
    panels[0].set_ylim(len(rows) - 0.4, -0.6)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    machine = results.machine
    plain = "" if machine["gpu"] else ": the plain path, with no GPU"
    figure.suptitle(f"{machine['device']}, jax {machine['jax']}{plain}")
    figure.savefig(path, dpi=110)
    return True
