"""The benchmark's cases, from `cases.json`."""

import dataclasses
import json
import math
import pathlib
from typing import Any


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    op: str
    dtype: str
    shape: list[int]
    options: dict[str, Any]
    target: list[float] = dataclasses.field(default_factory=list)  # H100 µs, forward and backward

    @property
    def itemsize(self) -> int:
        return int(self.dtype[-2:]) // 8

    @property
    def footprint(self) -> int:
        """A generous estimate of the device memory that the case and its rivals take."""
        options, size = self.options, math.prod(self.shape)
        result = math.prod(options.get("target", self.shape))
        if self.op == "conv1d":
            outs, ins, _ = options["weight"]
            result = size * outs // (ins * options.get("groups", 1) * options.get("stride", 1))
        elif self.op == "conv_transpose1d":
            ins, outs, _ = options["weight"]
            result = size * outs * options.get("groups", 1) * options["stride"] // ins
        return 8 * (size + result) * self.itemsize


def load() -> list[Case]:
    path = pathlib.Path(__file__).with_name("cases.json")
    return [Case(**row) for row in json.loads(path.read_text())]


# For a machine with no GPU: one case of each kind that runs in a moment.
SMALL = [
    Case("expand-small", "expand_as", "float32", [1785, 1], {"target": [1785, 128]}),
    Case(
        "depthwise-small",
        "conv1d",
        "float32",
        [2, 512, 256],
        {
            "weight": [256, 1, 4],
            "groups": 256,
            "padding": [3, 0],
            "data_format": "NLC",
            "bias": True,
            "activation": "silu",
        },
    ),
    Case(
        "multiplier-small",
        "conv1d",
        "float32",
        [4, 2, 32000],
        {"weight": [128, 1, 32], "groups": 2, "stride": 16},
    ),
    Case(
        "stereo-stft-small",
        "conv1d",
        "float32",
        [1, 2, 4096],
        {"weight": [516, 1, 256], "groups": 2, "stride": 64},
    ),
    Case(
        "long-filter-small",
        "conv1d",
        "float32",
        [2, 512, 256],
        {"weight": [256, 1, 31], "groups": 256, "padding": [15, 15], "data_format": "NLC"},
    ),
    Case("dense-small", "conv1d", "float32", [6, 80, 89], {"weight": [80, 80, 5]}),
    Case("dropout-small", "dropout", "float32", [512, 1024], {"rate": 0.1}),
    Case("uniform-small", "uniform", "float32", [512, 1024], {}),
    Case("clip-small", "clip", "float32", [512, 1024], {"min": [1024], "max": 0.5}),
    Case("split-small", "split", "float32", [256, 1024], {"num_or_sections": 64, "axis": 1}),
]
