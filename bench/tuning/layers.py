"""The layers on which plans are timed, and their calls."""

import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bench.suites import cases, cliffs
from bench.suites.choice import drawn_wide
from jax_ops._conv import choice, dense, depthwise
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._conv.precision import Precision
from jax_ops._core import plans
from jax_ops._core.call import Call
from jax_ops._core.kernel import Struct

_RANDOM = "random"


class Layer(NamedTuple):
    name: str
    is_depthwise: bool
    dtype: str
    batch: int
    groups: int
    channels: int  # of a group, as are the outs
    outs: int
    length: int
    width: int
    stride: int
    dilation: int
    low: int
    high: int
    channels_last: bool
    bias: bool = False
    activation: str | None = None
    segments: bool = False
    input_activation: str | None = None  # only the calls that fuse neighbours are timed then

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.stride, self.dilation, self.low, self.high, self.channels_last)

    @property
    def is_random(self) -> bool:
        return self.name.startswith(_RANDOM)

    @property
    def is_held_out(self) -> bool:
        """A fifth of the random layers have no part in a fit."""
        return self.is_random and self.name.endswith(("0", "5"))

    def array(self, *shape: int) -> Struct:
        return Struct(shape, jnp.dtype(self.dtype))

    @property
    def x(self) -> Struct:
        return self.array(
            *self.geometry.ordered(self.batch, self.groups * self.channels, self.length)
        )

    def for_choice(self) -> choice.Layer:
        weight = self.array(self.groups * self.outs, self.channels, self.width)
        return dense.Dense(self.geometry, self.groups, Precision.DEFAULT).layer(1, self.x, weight)

    def calls(self) -> dict[str, tuple[Call, list[Struct]]]:
        """By the name of the pass."""
        geometry, activation = self.geometry, Activation(self.activation)
        x, outs = self.x, self.groups * self.outs
        y = self.array(*geometry.out_shape(x.shape, outs, self.width))
        bias = self.array(outs) if self.bias else None
        if self.is_depthwise:
            taps = Struct((self.batch, self.length), np.dtype(np.uint8)) if self.segments else None
            slots = x, self.array(outs, self.width), bias, None, taps
            wanted = {"dgrad": (True, False, False), "backward": (True, True, self.bias)}
            if not self.activation:
                wanted["wgrad"] = (False, True, self.bias)
            return {"fprop": plans.call_of(depthwise.Depthwise(geometry, activation), *slots)} | {
                name: plans.call_of(
                    depthwise.DepthwiseBackward(geometry, activation, (*flags, False)), *slots, y
                )
                for name, flags in wanted.items()
            }
        shared, weight = (geometry, self.groups, Precision.DEFAULT), self.for_choice().weight
        if self.input_activation:
            own: Any = {"input_activation": Activation(self.input_activation, 0.1)}
            fprop, dgrad = (
                dense.Dense(*shared, **own),
                dense.InputGradient(*shared, self.length, **own),
            )
            return {
                "fprop, activated": plans.call_of(fprop, x, weight, bias),
                "fprop, residual": plans.call_of(dense.Dense(*shared), x, weight, bias, y, None),
                "fprop, both": plans.call_of(fprop, x, weight, bias, y, None),
                "dgrad, activated": plans.call_of(dgrad, y, weight, None, None, x),
                "dgrad, both": plans.call_of(dgrad, y, weight, None, x, x),
                "backward, activated": plans.call_of(
                    dense.Backward(*shared, bias, **own), x, weight, y, None, None
                ),
                "backward, both": plans.call_of(
                    dense.Backward(*shared, bias, **own), x, weight, y, x, None
                ),
                "backward, pulled back": plans.call_of(
                    dense.Backward(*shared, bias, activation=own["input_activation"]),
                    x,
                    weight,
                    y,
                    None,
                    y,
                ),
            }
        calls = {
            "fprop": plans.call_of(dense.Dense(*shared, activation=activation), x, weight, bias),
            "dgrad": plans.call_of(dense.InputGradient(*shared, self.length), y, weight, None),
            "wgrad": plans.call_of(dense.WeightGradient(*shared, weight, bias), x, y),
            "backward": plans.call_of(dense.Backward(*shared, bias), x, weight, y),
        }
        if activation.name:
            saving = dense.Dense(*shared, activation=activation, saves=True)
            calls["fprop, saving"] = plans.call_of(saving, x, weight, bias)
        return calls


def _of_case(case: cases.Case) -> Layer:
    options = case.options
    last = options.get("data_format") == "NLC"
    batch, channels, length = (case.shape[axis] for axis in ((0, 2, 1) if last else (0, 1, 2)))
    is_causal = case.op == "causal_conv1d"
    outs, ins, width = (channels, 1, options["width"]) if is_causal else options["weight"]
    groups = channels if is_causal else options.get("groups", 1)
    padding = [width - 1, 0] if is_causal else options.get("padding", 0)
    low, high = (padding, padding) if isinstance(padding, int) else padding
    stride, dilation = options.get("stride", 1), options.get("dilation", 1)
    if case.op == "conv_transpose1d":
        length = (length - 1) * stride + (width - 1) * dilation + 1 - low - high
    shape = batch, groups, ins, outs // groups, length, width, stride, dilation, low, high, last
    extras = options.get("bias", is_causal), "silu" if is_causal else options.get("activation")
    return Layer(case.name, ins == 1 and groups > 1, case.dtype, *shape, *extras, is_causal)


def of_benchmark() -> list[Layer]:
    """Those of its cases and awkward shapes for which there is a choice."""
    return [
        _of_case(case)
        for case in [*cases.load(), *cliffs.cases(small=False)]
        if "conv" in case.op and case.dtype != "float64" and not case.options.get("state")
    ]


def of_residual_units() -> Iterator[Layer]:
    """The dense layers of the benchmark's blocks."""
    for name, dtype, shape, windows, activation in [
        ("hifigan-32", "bfloat16", (16, 32, 65536, True), [(7, 3), (7, 1)], "leaky_relu"),
        ("hifigan-64-ncl", "bfloat16", (16, 64, 32768, False), [(3, 5), (3, 1)], "leaky_relu"),
        ("hifigan-128-f32", "float32", (16, 128, 8192, True), [(7, 3)], "leaky_relu"),
        ("hifigan-256-small", "float32", (16, 256, 256, True), [(11, 5)], "leaky_relu"),
        ("encodec-32-f32", "float32", (16, 32, 24000, True), [(3, 1), (1, 1)], "elu"),
        ("dac-96", "bfloat16", (24, 96, 16384, True), [(1, 1)], "relu"),
        ("genome-768", "bfloat16", (1, 768, 65536, True), [(5, 1), (1, 1)], "gelu_tanh"),
    ]:
        batch, channels, length, last = shape
        for width, dilation in windows:
            window = width, 1, dilation, width // 2 * dilation, width // 2 * dilation
            layer = Layer(name, False, dtype, batch, 1, channels, channels, length, *window, last)
            yield layer._replace(bias=True, input_activation=activation)


def with_neighbours(count: int, seed: int) -> Iterator[Layer]:
    """The blocks' layers, and random ones with enough channels for a residual unit."""
    yield from of_residual_units()
    for index, layer in enumerate(drawn(count, seed)):
        if not layer.is_depthwise and min(layer.channels, layer.outs) >= 8:
            name = ("leaky_relu", "elu", "silu")[index % 3]
            yield layer._replace(activation=None, input_activation=name)


def with_long_filters(count: int, seed: int) -> Iterator[Layer]:
    """The benchmark's, and random depthwise layers with 128 to 4,096 taps."""
    yield from (layer for layer in of_benchmark() if layer.is_depthwise and layer.width > 128)
    draw = random.Random(seed)
    for layer in drawn(count, seed):
        width = round(2 ** draw.uniform(7, 12))
        if layer.is_depthwise and math.prod(layer.x.shape) * width < 4e9:
            low = draw.choice([width - 1, width // 2])
            window: Any = {
                "width": width,
                "stride": 1,
                "dilation": 1,
                "low": low,
                "high": width - 1 - low,
            }
            yield layer._replace(outs=1, activation=None, segments=False, **window)


def wide(count: int, seed: int) -> Iterator[Layer]:
    """The benchmark's, and random ones."""
    yield from (layer for layer in of_benchmark() if layer.name.startswith("wide"))
    yield from map(_of_case, drawn_wide(seed, count))


def stems(count: int, seed: int) -> Iterator[Layer]:
    """Random first layers: few channels to many, with an activation, often on odd rows."""
    draw = random.Random(seed)
    for index in range(count):
        stride, ins = draw.choice([1, 2, 4, 5, 8]), draw.choice([1, 1, 1, 2, 8, 32, 80])
        outs, results = draw.choice([64, 128, 256, 512, 768]), int(2 ** draw.uniform(23, 26.5))
        batch = draw.choice([2, 4, 8, 16])
        width = draw.choice([3, 7]) if stride == 1 else 2 * stride
        dtype = draw.choice(["float32", "bfloat16"])
        windows = results // outs // batch // 8 * 8 + draw.choice([0, 1, 3])
        shape = batch, 1, ins, outs, (windows - 1) * stride + width, width, stride, 1, 0, 0
        extras = draw.random() < 0.25, True, draw.choice(["gelu", "relu", "silu"])
        yield Layer(f"{_RANDOM}-stem-{index}", False, dtype, *shape, *extras)


KINDS: dict[str, Any] = {
    "plain": lambda count, seed: [*of_benchmark(), *drawn(count, seed)],
    "fused": with_neighbours,
    "long": with_long_filters,
    "wide": wide,
    "stems": stems,
}


def _draw(draw: random.Random, name: str, is_depthwise: bool) -> Layer:
    between = lambda low, high: round(math.exp(draw.uniform(math.log(low), math.log(high))))
    # Most sizes are whole vectors.
    size = lambda low, high: -(-between(low, high) // (unit := draw.choice([1, 8, 8, 8]))) * unit
    if is_depthwise:
        groups, channels, outs = size(8, 4096), 1, draw.choice([1] * 9 + [2])
        width = draw.choice([2, 3, 3, 3, 4, 4, 4, 5, 7, 7, 9, 12, 15, 17, 24, 31, 33, 49, 64, 127])
    else:
        groups, most = draw.choice([1, 1, 1, 1, 1, 2, 4, 16]), draw.choice([128, 1024])
        channels, outs = (size(4, max(most // groups, 16)) for _ in range(2))
        if groups == 1 and draw.random() < 0.2:
            few = draw.choice([1, 1, 2, 3])
            channels, outs = draw.choice([(few, size(16, 512))] * 2 + [(size(16, 256), few)])
        width = draw.choice([1, 2, 3, 3, 3, 4, 5, 7, 7, 9, 11, 15, 31])
    # A strided depthwise layer seldom has more than one plan.
    stride = draw.choice([1] * (30 if is_depthwise else 5) + [2, 2, 3, 4])
    dilation = draw.choice([1, 1, 1, 1, 2, 3, 8, 27, 64]) if stride == 1 and width > 1 else 1
    reach = (width - 1) * dilation
    low, high = draw.choice([(0, 0), (reach, 0), *[(reach // 2, reach - reach // 2)] * 3])
    dtype = draw.choice(["bfloat16", "bfloat16", "float16", "float32", "float32"])
    batch, length = between(1, 512), size(8, 65536)
    shape = batch, groups, channels, outs, length, width, stride, dilation, low, high
    extras = draw.random() < 0.7, draw.choice([None, None, None, "silu"])
    segments = (
        is_depthwise and (low, high, stride, outs) == (reach, 0, 1, 1) and draw.random() < 0.3
    )
    return Layer(name, is_depthwise, dtype, *shape, draw.random() < 0.5, *extras, segments)


def drawn(count: int, seed: int) -> Iterator[Layer]:
    """Dense and depthwise in turn, with up to 32M elements a side and 50 GFLOP forward."""
    draw = random.Random(seed)
    for index in range(2 * count):
        while True:
            layer = _draw(draw, f"{_RANDOM}-{seed}-{index}", index % 2 == 1)
            results = layer.batch * layer.groups * layer.outs * layer.length // layer.stride
            largest = max(math.prod(layer.x.shape), results)
            fits = layer.length > (layer.width - 1) * layer.dilation
            if fits and 2**16 <= largest <= 2**25 and results * layer.channels * layer.width < 25e9:
                yield layer
                break
