"""The evidence for the rule behind "auto": published layers and random ones, timed three ways."""

import dataclasses
import functools
import json
import math
import pathlib
import random
from collections.abc import Iterator
from typing import Any

from bench.harness import runner, timing, workloads
from bench.harness.batches import Prepared, Trial
from bench.harness.results import Row
from bench.suites import micro
from bench.suites.cases import Case

# Each names its source, and the values that are `assumed` because that does not fix them.
_PUBLISHED = pathlib.Path(__file__).with_name("published.json")
_RANDOM_LAYERS = 30
# An activation with a kink is left out: its gradient jumps with the rounding of its input.
_SMOOTH = ("silu", "gelu")


def _layer(
    name: str, dtype: str, batch: int, channels: int, length: int, options: dict[str, Any]
) -> Case:
    last = options["data_format"] == "NLC"
    shape = [batch, length, channels] if last else [batch, channels, length]
    return Case(name, "conv1d", dtype, shape, options)


def _published(layer: dict[str, Any]) -> Case:
    groups, width, length = layer["groups"], layer["kernel"], layer["length"]
    options = {"stride": layer["stride"], "groups": groups, "bias": layer["bias"]}
    options["data_format"] = layer["layout"]
    if layer["transposed"]:
        options["weight"] = [layer["c_in"], layer["c_out"] // groups, width]
        options["padding"] = layer["padding"][0]
        length += sum(layer.get("input_pad", ()))
    else:
        options["weight"] = [layer["c_out"], layer["c_in"] // groups, width]
        options |= {name: layer[name] for name in ("padding", "padding_mode", "dilation")}
        if layer["activation"] in _SMOOTH:
            options["activation"] = layer["activation"]
    case = _layer(layer["name"], layer["dtype"], layer["batch"], layer["c_in"], length, options)
    return dataclasses.replace(case, op="conv_transpose1d") if layer["transposed"] else case


def published(path: pathlib.Path) -> list[Case]:
    try:
        return [_published(layer) for layer in json.loads(path.read_text())]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON list of layers: {error!r}") from error


def drawn(seed: int) -> list[Case]:
    """Dense and grouped layers of up to 16M elements a side and 50 GFLOP forward."""
    draw = random.Random(seed)
    between = lambda low, high: round(math.exp(draw.uniform(math.log(low), math.log(high))))

    def channels(groups: int) -> int:
        count = between(4, 1024 // groups)
        return count if draw.random() < 0.25 else -(-count // 8) * 8

    cases: list[Case] = []
    while len(cases) < _RANDOM_LAYERS:
        groups = draw.choice([1, 1, 1, 1, 2, 4, 16])
        ins, outs = channels(groups), channels(groups) * groups
        width = draw.choice([1, 2, 3, 3, 3, 4, 5, 7, 7, 9, 11, 15, 31])
        stride = draw.choice([1, 1, 1, 2, 2, 4])
        dilation = draw.choice([1, 1, 1, 2, 3, 8, 27]) if stride == 1 and width > 1 else 1
        batch, length, reach = between(1, 64), between(64, 65536), (width - 1) * dilation
        options = {
            "weight": [outs, ins, width],
            "stride": stride,
            "dilation": dilation,
            "groups": groups,
            "padding": draw.choice([[0, 0], [reach, 0], *[[reach // 2, reach - reach // 2]] * 2]),
            "bias": draw.random() < 0.7,
            "data_format": draw.choice(["NCL", "NLC"]),
        }
        dtype = draw.choice(["bfloat16", "bfloat16", "float16", "float32", "float32"])
        results = batch * outs * length // stride
        largest = max(batch * ins * groups * length, results)
        if length > 2 * reach and 2**16 <= largest <= 2**24 and 2 * results * ins * width <= 5e10:
            name = f"random-{seed}-{len(cases)}"
            cases.append(_layer(name, dtype, batch, ins * groups, length, options))
    return cases


def drawn_wide(seed: int, count: int = _RANDOM_LAYERS) -> Iterator[Case]:
    """Dense layers of 128 to 1,024 channels and 10 to 160 GFLOP forward."""
    draw = random.Random(seed)
    for index in range(count):
        ins, outs = draw.choices([128, 192, 256, 320, 384, 512, 768, 1024], k=2)
        stride = draw.choice([1, 1, 1, 2, 2, 3, 4, 5, 8])
        width = draw.choice([1, 3, 5, 7, 11] if stride == 1 else [stride + 1, 2 * stride])
        dilation = draw.choice([1, 1, 3, 9]) if stride == 1 and width > 1 else 1
        products = 5e9 * 2 ** draw.uniform(0, 4)
        windows = min(products / (ins * outs * width), 1e8 / max(ins * stride, outs))
        batch, pad = draw.choice([2, 4, 8, 16, 32]), (width - 1) * dilation // 2
        unit, dtype = draw.choice([1, 8]), draw.choice(["float32", "float32", "bfloat16"])
        length = math.ceil(windows * stride / batch / unit) * unit
        options = {
            "weight": [outs, ins, width],
            "stride": stride,
            "dilation": dilation,
            "padding": [pad, pad],
            "bias": True,
            "data_format": "NLC" if draw.random() < 0.4 else "NCL",
        }
        yield _layer(f"random-wide-{seed}-{index}", dtype, batch, ins, length, options)


def _shrunk(case: Case) -> Case:
    options = case.options
    axis = options["data_format"].index("L")
    length = 32 + options["weight"][2] * options.get("dilation", 1)
    shape = [1, *case.shape[1:axis], length, *case.shape[axis + 1 :]]
    return dataclasses.replace(case, shape=shape)


def _prepare(case: Case, parts: bool, row: Row) -> Prepared:
    workload = workloads.build(case)
    micro.describe(row, case, workload)
    fixed, inputs, dy = workload.fixed, workload.inputs, runner.cotangents(workload)
    kernels = ["cuda"] if timing.has_gpu() else []
    functions = {"usual": workload.jax_spellings["usual"]} | {
        name: functools.partial(workload.ours, implementation=name) for name in ["auto", *kernels]
    }
    calls = runner.calls(workload, functions, dy)
    if parts and case.op == "conv1d" and case.options["weight"][1] > 1:
        for name in [*kernels, "xla"]:
            # With no activation, neither gradient needs the forward pass.
            linear = functools.partial(workload.ours, implementation=name, activation=None)
            calls[f"{name} alone", "forward"] = runner.Call(linear, (fixed, *inputs))
            for direction, wanted in {"input": slice(1), "weight": slice(1, None)}.items():
                gradient = runner.backward(linear, wanted)
                calls[f"{name} alone", direction] = runner.Call(gradient, (fixed, inputs, dy))
    # XLA then reuses the algorithms that it tuned, so a convolution cannot lose to itself by luck.
    usual = {key: calls.pop(key) for key in list(calls) if key[0] == "usual"}
    programs = runner.compile_all(usual, row) | runner.compile_all(calls, row)

    def verify() -> None:
        for name in ["auto", *kernels]:
            runner.verify(row, programs, name, "usual", tensor_cores=True)

    return Prepared(programs, verify)


def trials(
    layers: pathlib.Path | None, seed: int, wide: bool, parts: bool, small: bool
) -> list[Trial]:
    """With `parts`, each dense layer's three directions are also timed alone."""
    cases = [*published(layers or _PUBLISHED), *(drawn_wide if wide else drawn)(seed)]
    if small:
        cases = [_shrunk(case) for case in cases[::6]]
    return [
        Trial(
            "choice",
            case.name,
            functools.partial(_prepare, case, parts),
            case.footprint,
            subject="auto",
        )
        for case in cases
    ]
