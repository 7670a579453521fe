"""What each mode expects of its rows. Each function names a row's misses."""

from collections.abc import Mapping

from bench.harness.results import COMPILED_PEER, DIRECTIONS, PEERS, TENFOLD, Row

CLIFF = 1.5  # times the floor


def best_spelling(row: Row, direction: str) -> float | None:
    """The least time of plain JAX. A spelling that failed does not count."""
    times = [
        column.us[direction]
        for who, column in row.columns.items()
        if direction in column.us
        and not (column.failure or who in (*PEERS, COMPILED_PEER) or who.startswith("ours"))
    ]
    return min(times, default=None)


def target(row: Row) -> list[str]:
    return [
        f"{direction} {us / limit:.2f} x target"
        for direction, limit in zip(DIRECTIONS, row.facts.get("target", ()), strict=False)
        if (us := row.us("ours", direction)) and us > limit
    ]


def block(row: Row, has_target: bool) -> list[str]:
    us, peers = row.us("ours", "step"), (best_spelling(row, "step"), row.us(COMPILED_PEER, "step"))
    limits = {
        "target": min(row.facts.get("target", ()), default=None) if has_target else None,
        "peer": min(filter(None, peers), default=None),
    }
    return [
        f"{us / limit:.2f} x {name}"
        for name, limit in limits.items()
        if us and limit and us > limit
    ]


def elementwise(row: Row) -> list[str]:
    return [
        f"{direction} {us / plain:.2f} x plain"
        for direction in DIRECTIONS
        if (us := row.us("ours", direction)) and (plain := row.us("usual", direction))
        if us > plain
    ]


def compile_time(row: Row) -> list[str]:
    us, limit = row.us("ours", "compile"), row.facts.get("limit_s")
    return [f"over {limit} s"] if us and limit and us > limit * 1e6 else []


def model(row: Row, who: str) -> list[str]:
    us, best = row.us(who, "step"), best_spelling(row, "step")
    return [f"{us / best:.2f} x best spelling"] if us and best and us > best else []


def choice(row: Row) -> list[str]:
    """The rule may lose 5% or 1 µs to lax, and 10% to the faster of lax and our kernel."""
    misses = []
    for direction in DIRECTIONS:
        auto, lax, cuda = (row.us(who, direction) for who in ("auto", "usual", "cuda"))
        if auto and lax and (auto > max(1.05 * lax, lax + 1) or auto > 1.1 * lax):
            misses.append(f"{direction} {auto / lax:.2f} x lax")
        if auto and cuda and auto > 1.1 * cuda:
            misses.append(f"{direction} {auto / cuda:.2f} x cuda")
    return misses


def cliff(row: Row, rows: Mapping[str, Row]) -> list[str]:
    note = " (compute-bound)" if row.facts.get("compute_bound") else ""
    misses = [
        f"{direction} {us / floor:.2f} x floor{note}"
        for direction, floor in zip(DIRECTIONS, row.facts.get("floor", ()), strict=False)
        if (us := row.us("ours", direction)) and us > CLIFF * floor
    ]
    base = rows.get(row.name.removesuffix(TENFOLD), row)
    if "ours" in row.columns and "ours" in base.columns:
        large, small = row.columns["ours"], base.columns["ours"]
        for direction in DIRECTIONS:
            if direction in large.us and direction in small.us:
                if (growth := large.us[direction] / small.us[direction]) > 10:
                    misses.append(f"{direction} time grows {growth:.1f} x")
                if large.bytes[direction] > 10 * small.bytes[direction]:
                    misses.append(f"{direction} workspace grows over 10 x")
    return misses


def accuracy(row: Row) -> list[str]:
    if not {"ours", "usual"} <= row.columns.keys():
        return []
    theirs = row.columns["usual"].rounding
    return [
        f"{name} over twice XLA's"
        for name, error in row.columns["ours"].rounding.items()
        if name in theirs and not error <= 2 * theirs[name]
    ]
