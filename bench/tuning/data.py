"""The measurements: a line that names the card and the commit, and then a line for each call."""

import gzip
import json
import pathlib
from typing import Any, NamedTuple

from bench.tuning.layers import Layer
from jax_ops._core import plans

FOLDER = pathlib.Path(__file__).with_name("measurements")
XLA = "xla"  # stands for a plan's label


class Record(NamedTuple):
    layer: Layer
    call: str  # the pass
    us: dict[str, float]  # by label

    def plans(self) -> list[tuple[Any, float]]:
        """Those that were timed and still exist, each with its microseconds."""
        found = plans.candidates(*self.layer.calls()[self.call], plans.H100)
        timed = {label: plan for plan in found if (label := plan.label) in self.us}
        return [(plan, self.us[label]) for label, plan in timed.items()]


def append(path: pathlib.Path, lines: list[Any]) -> None:
    with gzip.open(path, "at") as file:
        file.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


def load() -> list[Record]:
    """Later files replace the times of earlier ones."""
    merged: dict[tuple[Layer, str], dict[str, float]] = {}
    for path in sorted(FOLDER.glob("*.jsonl.gz")):
        with gzip.open(path, "rt") as file:
            _, *lines = map(json.loads, file)
        for layer, call, us in lines:
            merged.setdefault((Layer(*layer), call), {}).update(us)
    return [Record(*key, us) for key, us in merged.items()]
