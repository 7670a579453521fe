"""The measurements: a line on the card and the commit, and then a line for each call."""

import gzip
import json
import pathlib
from typing import Any, NamedTuple

from bench.tuning.layers import Layer
from jax_ops._core import gpus, plans

FOLDER = pathlib.Path(__file__).with_name("measurements")
XLA = "xla"  # stands for a plan's label


class Record(NamedTuple):
    layer: Layer
    call: str  # the pass
    us: dict[str, float]  # by label
    gpu: gpus.Gpu

    def plans(self) -> list[tuple[Any, float]]:
        """Those that were timed and still exist, each with its microseconds."""
        found = plans.candidates(*self.layer.calls()[self.call], self.gpu)
        timed = {label: plan for plan in found if (label := plan.label) in self.us}
        return [(plan, self.us[label]) for label, plan in timed.items()]


def append(path: pathlib.Path, lines: list[Any]) -> None:
    with gzip.open(path, "at") as file:
        file.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


def load(card: str = gpus.TUNED.name) -> list[Record]:
    """From the files `<card>-<number>.jsonl.gz`. Later ones replace the times of earlier ones."""
    found = FOLDER.glob(f"{card.lower()}-[0-9]*.jsonl.gz")
    paths = sorted(found, key=lambda path: (len(path.name), path.name))
    if not paths:
        raise SystemExit(f"There is no {FOLDER / card.lower()}-1.jsonl.gz.")
    merged: dict[tuple[Layer, str], dict[str, float]] = {}
    for path in paths:
        with gzip.open(path, "rt") as file:
            head, *lines = map(json.loads, file)
        for layer, call, us in lines:
            merged.setdefault((Layer(*layer), call), {}).update(us)
    gpu = gpus.Gpu(card, **head["gpu"])
    return [Record(*key, us, gpu) for key, us in merged.items()]
