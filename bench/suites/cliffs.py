"""A sweep of awkward shapes around each family, for ours alone, against the floor."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from bench.harness import runner, workloads
from bench.harness.batches import Prepared, Trial
from bench.harness.results import TENFOLD, Row
from bench.suites import micro
from bench.suites.cases import Case

_BYTES = 48 << 20  # of each case's largest array
_SMALL_BYTES = 1 << 18
_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
_PAIRS = [
    "depthwise-ncl-k3",
    "depthwise-nlc-k3",
    "dense-ncl-k3",
    "expand-columns",
    "clip-rows",
    "dropout-odd",
    "split-odd",
]
# Where arithmetic, not memory, sets the time: products for each result of a convolution.
_DEPTHWISE_PRODUCTS, _DENSE_PRODUCTS = 30, 500


def _filled(shape: Sequence[int], dtype: str, size: int) -> list[int]:
    """Replaces -1 with the odd count that brings the array to about `size` bytes."""
    rest = -math.prod(shape) * int(dtype[-2:]) // 8
    return [(size // rest) | 1 if n == -1 else n for n in shape]


def _convolutions(layout: str, size: int) -> Iterator[Case]:
    def conv(
        family: str,
        label: str,
        shape: Sequence[int],
        width: int,
        dtype: str = "bf16",
        outs: int | None = None,
        **options: Any,
    ) -> Case:
        channels = shape[1]
        groups = options.setdefault("groups", channels if family == "depthwise" else 1)
        outs, reach = outs or channels, (width - 1) * options.get("dilation", 1)
        batch, _, length = _filled(shape, dtype, size * channels // max(channels, outs))
        options |= {
            "weight": [outs, channels // groups, width],
            "padding": [reach - reach // 2, reach // 2],
            "bias": True,
            "data_format": layout,
        }
        shape = [batch, length, channels] if layout == "NLC" else [batch, channels, length]
        return Case(f"{family}-{layout.lower()}-{label}", "conv1d", _DTYPES[dtype], shape, options)

    depthwise, usual = functools.partial(conv, "depthwise"), (-1, 512, 2048)
    for width in (2, 3, 5, 8, 16, 24, 64, 128):
        yield depthwise(f"k{width}", usual, width)
    for dilation in (2, 7, 16, 64, 512):
        yield depthwise(f"d{dilation}", usual, 3, dilation=dilation)
    for dtype in ("f16", "f32", "f64"):
        yield depthwise(dtype, usual, 4, dtype)
    yield depthwise("odd-length", (-1, 512, 2047), 4)
    yield depthwise("odd-channels", (-1, 1001, 1024), 4)
    yield depthwise("long", (1, 16, -1), 7)
    yield depthwise("short", (-1, 512, 12), 3)
    yield depthwise("stride-2", usual, 5, stride=2)
    yield depthwise("stride-3", usual, 7, "f32", stride=3)
    yield depthwise("multiplier", (-1, 256, 2048), 3, outs=512)

    dense, usual = functools.partial(conv, "dense"), (-1, 64, 8192)
    yield dense("k3", usual, 3)
    yield dense("k1-f32", usual, 1, "f32")
    yield dense("d512", usual, 3, "f16", dilation=512)
    yield dense("odd", (-1, 45, 4099), 3, outs=51)
    yield dense("long", (1, 32, -1), 7)
    yield dense("short", (-1, 64, 12), 3)
    yield dense("stride-2", usual, 4, stride=2)
    yield dense("grouped", (-1, 256, 2048), 5, groups=16)
    yield dense("two-inputs", (-1, 2, 8192), 7, "f32", outs=64)
    yield dense("two-outputs", usual, 7, "f32", outs=2)


def _others(size: int) -> Iterator[Case]:
    def case(op: str, label: str, dtype: str, shape: Sequence[int], **options: Any) -> Case:
        name = f"{op.removesuffix('_as')}-{label}"
        return Case(name, op, _DTYPES[dtype], _filled(shape, dtype, size), options)

    def expand(label: str, dtype: str, target: Sequence[int], kept: Sequence[int]) -> Case:
        whole = case("expand_as", label, dtype, target)
        shape = [n if axis in kept else 1 for axis, n in enumerate(whole.shape)]
        return dataclasses.replace(whole, shape=shape, options={"target": whole.shape})

    yield expand("columns", "bf16", (-1, 1024), [1])
    yield expand("odd-columns", "f16", (-1, 1001), [1])
    yield expand("few-columns", "f32", (-1, 7), [1])
    yield expand("odd-rows", "bf16", (-1, 1001), [0])
    yield expand("short-rows", "f32", (-1, 3), [0])
    yield expand("long-rows", "bf16", (3, -1), [0])
    yield expand("scalar", "f64", (-1, 5), [])
    yield expand("middle", "bf16", (-1, 9, 33), [0, 2])
    yield expand("interleaved", "f32", (-1, 31, 17, 49), [1, 3])
    yield case("clip", "scalars", "f16", (-1,), min=-0.5, max=0.5)
    yield case("clip", "rows", "bf16", (-1, 1001), min=[1001], max=[1001])
    yield case("clip", "short-rows", "f32", (-1, 3), min=[3], max=[3])
    yield case("clip", "channels", "bf16", (-1, 67, 49), min=[67, 1], max=0.5)
    yield case("clip", "one-bound", "f64", (-1, 129), min=[1], max=[1])
    yield case("dropout", "odd", "bf16", (-1, 1001), rate=0.1)
    yield case("dropout", "short-rows", "f32", (-1, 3), rate=0.5)
    yield case("dropout", "f64", "f64", (-1,), rate=0.1)
    yield case("dropout", "mask", "f16", (-1, 1001), rate=0.1, return_mask=True)
    for dtype in ("f16", "f32", "f64"):
        yield case("uniform", dtype, dtype, (-1, 1001))
    yield case("split", "odd", "bf16", (-1, 3 * 1001), num_or_sections=3, axis=1)
    yield case("split", "single-columns", "f32", (-1, 4), num_or_sections=4, axis=1)
    yield case("split", "narrow", "f16", (-1, 64 * 5), num_or_sections=64, axis=1)
    yield case("split", "leading", "bf16", (7, -1), num_or_sections=7, axis=0)
    yield case("split", "middle", "f64", (-1, 48, 33), num_or_sections=16, axis=1)


def _sweep(size: int) -> list[Case]:
    return [*_convolutions("NCL", size), *_convolutions("NLC", size), *_others(size)]


def _tenfold(case: Case) -> Case:
    grown = lambda shape: [10 * shape[0], *shape[1:]]
    name = case.name + TENFOLD
    if case.op == "expand_as":
        options = {"target": grown(case.options["target"])}
        return dataclasses.replace(case, name=name, options=options)
    return dataclasses.replace(case, name=name, shape=grown(case.shape))


def cases(small: bool) -> list[Case]:
    sweep = _sweep(_SMALL_BYTES if small else _BYTES)
    paired = [case for case in sweep if case.name in _PAIRS]
    if small:
        sweep, paired = sweep[2::12] + paired[-1:], paired[-1:]
    return sweep + [_tenfold(case) for case in paired]


def _compute_bound(case: Case) -> bool:
    if case.op != "conv1d":
        return False
    _, ins, width = case.options["weight"]
    return ins * width > (_DEPTHWISE_PRODUCTS if ins == 1 else _DENSE_PRODUCTS)


def _prepare(case: Case, row: Row) -> Prepared:
    workload = workloads.build(case)
    micro.describe(row, case, workload)
    row.facts["compute_bound"] = _compute_bound(case)
    programs = runner.compiled(workload, {"ours": workload.ours})
    for (who, direction), program in programs.items():
        row.column(who).bytes[direction] = runner.memory(program).temp_size_in_bytes
    return Prepared(programs)


def trials(small: bool) -> list[Trial]:
    """These are timed and not checked: the tests cover such shapes."""
    return [
        Trial(
            "cliffs",
            case.name,
            functools.partial(_prepare, case),
            case.footprint // 2,
            x64=case.dtype == "float64",
        )
        for case in cases(small)
    ]
