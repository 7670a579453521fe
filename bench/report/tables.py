"""Results as Markdown: one table a mode."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tabulate

from bench.harness.results import COMPILED_PEER, DIRECTIONS, PEERS, Column, Results, Row
from bench.report import verdicts

Line = dict[str, str]  # cells by heading


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 99.95 else f"{value:.1f}"


def _pair(values: Iterable[float | None]) -> str:
    cells = [_number(value) for value in values]
    while cells and cells[-1] == "-":
        cells.pop()
    return " / ".join(cells)


def _times(row: Row, who: str) -> str:
    return _pair(row.us(who, direction) for direction in DIRECTIONS)


def _memory_ratio(row: Row) -> str:
    ours, usual = (row.columns.get(who, Column()).bytes for who in ("ours", "usual"))
    return _pair(ours[d] / usual[d] for d in DIRECTIONS if d in ours and d in usual)


def _remarks(row: Row, misses: Sequence[str]) -> Line:
    failed = [f"FAILED: {who}" for who, column in row.columns.items() if column.failure]
    return {"misses": "; ".join([*failed, *misses])}


def _layer(facts: dict[str, Any]) -> str:
    if "options" not in facts:
        return ""
    options = facts["options"]
    words = [facts["dtype"], options.get("data_format"), "x".join(map(str, facts["shape"]))]
    if "weight" in options:
        words.append("w " + "x".join(map(str, options["weight"])))
        words += [f"{k[0]}{options[k]}" for k in ("stride", "dilation") if options.get(k, 1) > 1]
    if "target" in options:
        words.append("to " + "x".join(map(str, options["target"])))
    return " ".join(filter(None, words))


def has_targets(results: Results) -> bool:
    return "H100" in results.machine["device"] and not results.machine["small"]


def _cases(results: Results) -> Iterator[Line]:
    targets = has_targets(results)
    for row in results.of("cases"):
        yield {
            "case": row.name,
            "floor": _pair(row.facts.get("floor", ())),
            "target": _pair(row.facts.get("target", ()) if targets else ()),
            "ours": _times(row, "ours"),
            "JAX as usually written": _times(row, "usual"),
            "JAX, best spelling": _pair(verdicts.best_spelling(row, d) for d in DIRECTIONS),
            **{peer: _times(row, peer) for peer in PEERS},
            "our memory over the usual": "" if results.machine["gpu"] else _memory_ratio(row),
            **_remarks(row, verdicts.target(row) if targets else []),
        }


def _blocks(results: Results) -> Iterator[Line]:
    targets = has_targets(results)
    for row in results.of("blocks"):
        ours, usual = (row.columns.get(who, Column()) for who in ("ours", "usual"))
        outside = ours.outside_us.get("step")
        yield {
            "block": row.name,
            **{
                goal: _pair(row.facts.get(goal, ()) if targets else ())
                for goal in ("floor", "target")
            },
            "accelerate": _pair(ours.us.values()),
            "outside our kernels": "" if outside is None else f"{outside / ours.us['step']:.0%}",
            "direct calls": _pair([row.us("ours, direct", "step")]),
            "JAX, best spelling": _pair([verdicts.best_spelling(row, "step")]),
            COMPILED_PEER: _pair([row.us(COMPILED_PEER, "step")]),
            "peak MiB, ours / usual": _pair(
                size / 2**20 for column in (ours, usual) for size in column.bytes.values()
            ),
            **_remarks(row, verdicts.block(row, targets)),
        }


def _elementwise(results: Results) -> Iterator[Line]:
    for row in results.of("elementwise"):
        yield {
            "block": f"`{row.facts.get('block', row.name)}`",
            "ours": _times(row, "ours"),
            "plain JAX": _times(row, "usual"),
            'implementation="xla"': _times(row, "xla"),
            **_remarks(row, verdicts.elementwise(row)),
        }


def _compile(results: Results) -> Iterator[Line]:
    seconds = lambda us: f"{us / 1e6:.2f}" if us else ""
    for row in results.of("compile"):
        yield {
            "operator": row.name,
            "limit": str(row.facts.get("limit_s") or ""),
            "ours": seconds(row.us("ours", "compile")),
            "jnp.split": seconds(row.us("usual", "compile")),
            **_remarks(row, verdicts.compile_time(row)),
        }


def _models(results: Results) -> Iterator[Line]:
    def cell(column: Column | None) -> str:
        if column is None or not column.us:
            return ""
        return f"{column.us['step'] / 1000:.2f} ms, {column.bytes['step'] / 2**20:.0f} MiB"

    for row in results.of("models"):
        least, usual = verdicts.best_spelling(row, "step"), row.us("usual", "step")
        best = next((who for who in row.columns if least and row.us(who, "step") == least), "")
        for who in (who for who in row.columns if who.startswith("ours")):
            us = row.us(who, "step")
            yield {
                "model": row.name + who.removeprefix("ours"),
                "ours": cell(row.columns[who]),
                "JAX as usually written": cell(row.columns.get("usual")),
                "JAX, best spelling": f"{cell(row.columns[best])} ({best})" if best else "",
                "speed-up on usual / best": (
                    f"{usual / us:.2f} / {least / us:.2f}" if us and usual and least else ""
                ),
                "command buffers": "" if row.facts.get("command_buffers", True) else "off",
                **_remarks(row, verdicts.model(row, who)),
            }


def _serving(results: Results) -> Iterator[Line]:
    for row in results.of("serving"):
        ours, best = row.us("ours", "step"), verdicts.best_spelling(row, "step")
        yield {
            "case": row.name,
            "ours": _pair([ours]),
            "JAX as usually written": _pair([row.us("usual", "step")]),
            "JAX, best spelling": _pair([best]),
            "speed-up on best": f"{best / ours:.2f}" if ours and best else "",
            **_remarks(row, verdicts.block(row, has_targets(results))),
        }


def _mesh(results: Results) -> Iterator[Line]:
    for row in results.of("mesh"):
        alone, ours = row.us("alone", "step"), row.us("ours", "step")
        yield {
            "case": row.name,
            "on one GPU": _pair([alone]),
            "as partitioned": _pair([ours]),
            "cost": f"{ours / alone - 1:.1%}" if ours and alone else "",
            **_remarks(row, []),
        }


def _choice(results: Results) -> Iterator[Line]:
    for row in results.of("choice"):
        alone = lambda who, row=row: _pair(
            row.us(f"{who} alone", direction) for direction in ("forward", "input", "weight")
        )
        yield {
            "layer": row.name,
            "shape": _layer(row.facts),
            "floor": _pair(row.facts.get("floor", ())),
            "auto": _times(row, "auto"),
            "cuda": _times(row, "cuda"),
            "lax": _times(row, "usual"),
            "cuda: y / dx / dweight": alone("cuda"),
            "xla: y / dx / dweight": alone("xla"),
            **_remarks(row, verdicts.choice(row)),
        }


def _cliffs(results: Results) -> Iterator[Line]:
    rows = {row.name: row for row in results.of("cliffs")}
    for row in rows.values():
        workspace = row.columns.get("ours", Column()).bytes
        yield {
            "case": row.name,
            "shape": _layer(row.facts),
            "floor": _pair(row.facts.get("floor", ())),
            "ours": _times(row, "ours"),
            "workspace, MiB": _pair(size / 2**20 for size in workspace.values()),
            **_remarks(row, verdicts.cliff(row, rows) if results.machine["gpu"] else []),
        }


def _accuracy(results: Results) -> Iterator[Line]:
    errors = lambda column: " / ".join(f"{error:.1e}" for error in column.rounding.values())
    for row in results.of("accuracy"):
        yield {
            "layer": row.name,
            "ours": errors(row.columns.get("ours", Column())),
            "XLA": errors(row.columns.get("usual", Column())),
            **_remarks(row, verdicts.accuracy(row)),
        }


_TABLES: dict[str, Callable[[Results], Iterator[Line]]] = {
    "Operators: microseconds, forward / backward": _cases,
    "Blocks: microseconds for both passes": _blocks,
    "Elementwise operators in an expression: microseconds, forward / backward": _elementwise,
    "Tracing and compiling, with the gradient: seconds": _compile,
    "Training steps: wall time and peak memory": _models,
    "Serving: microseconds a chunk (wall time) or a step (device time)": _serving,
    "On an Auto mesh with a sharded batch: microseconds for both passes": _mesh,
    'The choice of "auto": microseconds, forward / backward': _choice,
    "Awkward shapes: microseconds, forward / backward": _cliffs,
    "Relative RMS error against float64: y / dx / dweight": _accuracy,
}


def _table(title: str, lines: list[Line]) -> str:
    headings = [heading for heading in lines[0] if any(line[heading] for line in lines)]
    cells = [[line[heading] for heading in headings] for line in lines]
    table = tabulate.tabulate(cells, headings, "github", disable_numparse=True)
    missed = sum(bool(line["misses"]) for line in lines)
    count = f"\n\n{missed} of {len(lines)} rows have a miss or a failure." if missed else ""
    return f"## {title}\n\n{table}{count}"


def _heading(machine: dict[str, Any]) -> str:
    sentences = [f"{machine['device']}, jax {machine['jax']}."]
    if not machine["gpu"]:
        sentences.append("No GPU: these are wall times of the plain path, not of the CUDA kernels.")
    if machine["small"]:
        sentences.append("The cases are small ones.")
    if limits := machine.get("limits"):
        sentences.append(
            f"Floors come from {limits['bytes_per_us'] / 1e3:.0f} GB/s, "
            f"{limits['operations_per_us'] / 1e6:.3g} TFLOP/s and "
            f"{limits['empty_call_us']:.1f} µs for an empty call, measured in the run."
        )
    return " ".join(sentences)


def markdown(results: Results) -> str:
    parts = [_heading(results.machine)]
    for title, make in _TABLES.items():
        if lines := list(make(results)):
            parts.append(_table(title, lines))
    if failures := results.failures():
        parts.append("## Failures\n\n" + "\n".join(f"- {failure}" for failure in failures))
    return "\n\n".join(parts)
