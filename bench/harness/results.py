"""What a run measured, and its JSON file."""

import dataclasses
import json
import pathlib
from collections.abc import Iterable
from typing import Any

DIRECTIONS = ("forward", "backward")
PEERS = ("PyTorch", "causal-conv1d", "fla")
COMPILED_PEER = "torch.compile"
TENFOLD = "-x10"  # ends the name of a case that is ten times the size of another


@dataclasses.dataclass
class Column:
    """One contender in one case. The dictionaries are keyed by direction."""

    us: dict[str, float] = dataclasses.field(default_factory=dict)
    launches: dict[str, Any] = dataclasses.field(default_factory=dict)  # where they are few
    outside_us: dict[str, float] = dataclasses.field(default_factory=dict)  # of our kernels
    bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    rounding: dict[str, float] = dataclasses.field(default_factory=dict)
    failure: str | None = None


@dataclasses.dataclass
class Row:
    mode: str
    name: str
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    columns: dict[str, Column] = dataclasses.field(default_factory=dict)

    def column(self, who: str) -> Column:
        return self.columns.setdefault(who, Column())

    def fail(self, who: str, error: Exception) -> None:
        """Keeps a column's first failure, which is the cause of any others."""
        column, message = self.column(who), " ".join(str(error).split())
        column.failure = column.failure or f"{type(error).__name__}: {message:.400}"

    def us(self, who: str, direction: str) -> float | None:
        return self.columns.get(who, Column()).us.get(direction)


@dataclasses.dataclass
class Results:
    machine: dict[str, Any]  # "device", "gpu", "small", "jax" and the measured "limits"
    rows: dict[tuple[str, str], Row] = dataclasses.field(default_factory=dict)

    def add(self, row: Row) -> None:
        """A column that is measured again replaces the earlier one, failure included."""
        kept = self.rows.setdefault((row.mode, row.name), Row(row.mode, row.name))
        kept.facts.update(row.facts)
        kept.columns.update(row.columns)

    def of(self, mode: str) -> list[Row]:
        return [row for row in self.rows.values() if row.mode == mode]

    def failures(self) -> list[str]:
        return [
            f"{row.name}, {who}: {column.failure}"
            for row in self.rows.values()
            for who, column in row.columns.items()
            if column.failure
        ]

    def save(self, path: pathlib.Path) -> None:
        """Replaces the file in one step, so that a killed run leaves it whole."""
        rows = ",\n".join(json.dumps(_record(row)) for row in self.rows.values())
        partial = path.with_name(path.name + ".partial")
        partial.write_text(f'{{"machine": {json.dumps(self.machine)}, "rows": [\n{rows}\n]}}\n')
        partial.replace(path)


def _record(row: Row) -> dict[str, Any]:
    columns = {
        who: {name: value for name, value in vars(column).items() if value}
        for who, column in row.columns.items()
    }
    return {**vars(row), "columns": columns}


def load(paths: Iterable[pathlib.Path]) -> Results:
    """Merges saved runs of one kind of machine. Later files win."""
    merged = Results({})
    for path in paths:
        try:
            saved = json.loads(path.read_text())
            machine = {"device": saved["machine"]["device"], "small": saved["machine"]["small"]}
            for row in saved["rows"]:
                columns = {who: Column(**column) for who, column in row["columns"].items()}
                merged.add(Row(row["mode"], row["name"], row["facts"], columns))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} was not written by this benchmark: {error!r}") from error
        earlier = {name: merged.machine.get(name, value) for name, value in machine.items()}
        if earlier != machine:
            raise ValueError(f"{path} was measured with {machine}, and the others with {earlier}")
        merged.machine.update(saved["machine"])
    return merged
