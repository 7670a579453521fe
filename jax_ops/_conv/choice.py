"""When `"auto"` leaves a dense convolution to XLA. `python -m bench --choice` measures the rule.

It compares two estimates of the time on an H100: the plan's own, and a table's for XLA and cuDNN.
"""

import enum
import math
from typing import NamedTuple

from jax_ops._conv.geometry import Geometry
from jax_ops._core.extension import native
from jax_ops._core.kernel import Shape, Struct

# Below this many products, a float32 layer's time is that of its launches.
_FEW_PRODUCTS = 150_000_000
# Past this dilation, or any in a weight gradient, XLA can be 10 to 100 times slower than a kernel.
_WIDEST_DILATION = 16
# What a symbolic size is taken to be.
_USUAL_BATCH, _USUAL_LENGTH = 16, 4096
# No GPU holds an array of more elements, and no handler takes a longer step.
_MOST_ELEMENTS, _LONGEST_STEP = 1 << 40, 1 << 30


class Direction(enum.IntEnum):
    FORWARD = 0
    INPUT_GRADIENT = 1
    WEIGHT_GRADIENT = 2
    BOTH_GRADIENTS = 3


_GRADIENTS = Direction.INPUT_GRADIENT, Direction.WEIGHT_GRADIENT


class Layer(NamedTuple):
    batch: int
    length: int
    weight: Shape
    itemsize: int
    geometry: Geometry
    groups: int
    exact: bool
    activated: bool = False
    # Whether x's type cannot hold the weight's gradient. cuDNN would round it to that type.
    mixed: bool = False

    @classmethod
    def of(
        cls, copies: int, x: Struct, weight: Shape, geometry: Geometry, groups: int, exact: bool
    ) -> "Layer":
        """The `copies` that vmap makes count as more of the batch."""
        batch, length = copies * x.shape[0], x.shape[geometry.length_axis]
        return cls(
            batch if isinstance(batch, int) else _USUAL_BATCH,
            length if isinstance(length, int) else _USUAL_LENGTH,
            weight,
            x.dtype.itemsize,
            geometry,
            groups,
            exact,
        )

    @property
    def out_length(self) -> int:
        return self.geometry.out_length(self.length, self.weight[2])

    @property
    def is_unrounded(self) -> bool:
        return self.itemsize == 8 or (self.itemsize == 4 and self.exact)

    @property
    def is_comparable(self) -> bool:
        """Whether cuDNN can be a match: it is none on groups or on a single channel."""
        (outs, ins, _), geometry = self.weight, self.geometry
        sizes = [self.batch * ins * self.length, self.batch * outs * self.out_length]
        steps = [geometry.stride, geometry.dilation, abs(geometry.low), *self.weight]
        if self.groups > 1 or min(outs, ins) <= 1 or min(sizes) <= 0:
            return False
        return max(*sizes, math.prod(self.weight)) <= _MOST_ELEMENTS and max(steps) <= _LONGEST_STEP

    @property
    def shares_backward(self) -> bool:
        """Whether one call for both gradients can save a launch, or a second pass over dy."""
        if self.weight[1] * self.groups == 1:
            return True
        products = self.batch * self.out_length * math.prod(self.weight)
        is_small = self.itemsize == 4 and products < _FEW_PRODUCTS
        is_thin = self.groups == 1 and math.prod(self.weight[1:]) <= native.thin_terms
        widest = max(self.weight[0] // self.groups, self.weight[1])
        is_slim = self.itemsize == 2 and widest <= native.slim_channels
        is_relayed = (
            self.itemsize == 4 and math.prod(self.weight) <= self.groups * native.relay_sums
        )
        if not (is_small or is_thin or is_slim or is_relayed):
            return False
        sides_agree = len({reason_for_xla(self, each) is None for each in _GRADIENTS}) == 1
        return sides_agree or _wins_at_once(self)


def _xla_microseconds(layer: Layer, direction: Direction) -> float:
    (outs, ins, width), geometry, size = layer.weight, layer.geometry, layer.itemsize
    windows, is_float32 = layer.batch * layer.out_length, size == 4
    x, y = layer.batch * layer.length * ins * size / 1e6, windows * outs * size / 1e6
    first, uneven = not geometry.channels_last, geometry.low != geometry.high
    pads_x, pads_y = ins * size % 16 != 0, outs * size % 16 != 0
    transposes = direction == Direction.INPUT_GRADIENT
    upsamples = transposes and geometry.stride > 1
    summed, made = (outs, ins) if transposes else (ins, outs)
    read, written = (y, x) if transposes else (x * min(width / geometry.stride, 1), y)
    # Where XLA has the forward pass, the gradients share the arrays that it turns.
    follows = direction != Direction.FORWARD and reason_for_xla(layer, Direction.FORWARD)

    def padded(count: int, unit: int) -> int:
        return -(-count // unit) * unit

    def work(summed_bytes: int, columns: int) -> float:
        return windows * width * padded(summed * size, summed_bytes) * padded(made, columns) / 1e9

    # Each amount, then its microseconds in y or dx, and in dweight. Arrays count in megabytes.
    terms: list[tuple[float, float, float]] = [
        (1, 1.25, 6.8),
        (is_float32, 0.75 + 1.5 * transposes, 7.8),
        (geometry.stride > 1, 1.15, 0.85),
        # XLA turns the weights, turns channels-first arrays, and copies x to pad it unevenly.
        (width > 1, 1.05, 0),
        (outs * ins * width * size / 1e6, 0.9, 0),
        (first, 2.6, 1.2),
        (0 if follows else first * (x + y), 0.77, 0.89),
        (uneven, 1.8, 0.55),
        (uneven * x, 0.52, 0.37),
        # It activates y as it turns it, where the kernels' backward pass reads y once more.
        (first * layer.activated * (direction == Direction.FORWARD) * y, -0.5, 0),
        # cuDNN copies an array whose channels are not whole vectors.
        (pads_x or pads_y, 4.3, 1.7),
        ((pads_x or pads_y) and not is_float32, 2.7, 2.7),
        (pads_x * x + pads_y * y, 1.25, 1.2),
        # The convolution itself: its bytes, its products in whole tiles, the overlap of those two,
        # and the wait for a sum.
        (read, 0.073, 0),
        (written, 0.45, 0.32),
        (work(64, 64), 1.23, 1.2),
        (min(0.45 * written, 1.23 * work(64, 64)), -0.5, 0),
        (work(128 * size, 128), 0, 0.56),
        (is_float32 * work(32, 32), 0, 0.88),
        (windows * width / 1e5, 0.66 + 4.4 * upsamples, 0),
        (math.sqrt(width * padded(summed * size, 64) / 1e3), 3.6, 0),
        (math.sqrt(work(64, 64)), 0, 4.2),
    ]
    of_weight = direction == Direction.WEIGHT_GRADIENT
    total = sum(amount * costs[of_weight] for amount, *costs in terms)
    return total * (1.2 if geometry.dilation > 1 else 1)


def _kernel_microseconds(layer: Layer, direction: Direction) -> float:
    (outs, ins, width), geometry = layer.weight, layer.geometry
    sizes = layer.batch, ins, outs, layer.length, layer.out_length, width
    steps = geometry.stride, geometry.dilation, geometry.low
    return native.dense_microseconds(sizes, steps, geometry.channels_last, layer.itemsize)[
        direction
    ]


def _wins_at_once(layer: Layer) -> bool:
    """Whether one kernel for both gradients beats the two apart, each on its own side."""
    apart = sum(
        (_xla_microseconds if reason_for_xla(layer, each) else _kernel_microseconds)(layer, each)
        for each in _GRADIENTS
    )
    return _kernel_microseconds(layer, Direction.BOTH_GRADIENTS) < apart


def reason_for_xla(layer: Layer, direction: Direction) -> str | None:
    """None for this package's kernel."""
    if layer.is_unrounded and layer.groups == 1:  # cuDNN lets a NaN cross from group to group
        return "the kernels for true float32 and float64 are not tuned"
    if layer.mixed and direction >= Direction.WEIGHT_GRADIENT:
        return None
    if direction == Direction.BOTH_GRADIENTS:
        reason = reason_for_xla(layer, Direction.WEIGHT_GRADIENT)
        return reason if reason and not _wins_at_once(layer) else None
    widest = 1 if direction == Direction.WEIGHT_GRADIENT else _WIDEST_DILATION
    if layer.geometry.dilation > widest or not layer.is_comparable:
        return None
    if _xla_microseconds(layer, direction) < _kernel_microseconds(layer, direction):
        return "cuDNN is estimated to be faster on this shape"
    return None
