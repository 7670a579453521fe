"""When `"auto"` leaves a dense convolution to XLA. `python -m bench --choice` measures the rule.

It compares two estimates of the time on an H100: the selector's, and one for XLA and cuDNN.
"""

import enum
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax_ops._conv import plain
from jax_ops._conv.geometry import Geometry
from jax_ops._conv.xla_rates import RATES
from jax_ops._core import gpus, plans
from jax_ops._core.call import Call
from jax_ops._core.kernel import Struct

# Past this dilation, or any in a weight gradient, XLA can be 10 to 100 times slower than a kernel.
_WIDEST_DILATION = 16
# On a wide layer whose windows reach farther, cuDNN's products take over half as long again.
_FAR_REACH = 32
# On a GPU that was not measured, a kernel must be estimated so many times as fast as XLA.
_UNTUNED_MARGIN = 1.5
# cuDNN is at its best on wide layers, where a tie of the estimates can leave a kernel 30% behind.
# There each estimate is moved against the kernel by its usual error.
_WIDE_CHANNELS, _WIDE_PRODUCTS = 128, 3e9
_KERNEL_ERROR, _XLA_ERROR = 1.1, 1.15
# What a symbolic size is taken to be.
_USUAL_BATCH, _USUAL_LENGTH = 16, 4096
# No GPU holds an array of more elements, and no handler takes a longer step.
_MOST_ELEMENTS, _LONGEST_STEP = 1 << 40, 1 << 30


class Pass(enum.IntEnum):
    FPROP = 0
    DGRAD = 1
    WGRAD = 2
    BACKWARD = 3  # both gradients


GRADIENTS = Pass.DGRAD, Pass.WGRAD
_ACTIVATING = (Pass.FPROP, None), (Pass.WGRAD, Pass.FPROP)


def usual(instances: int, x: Struct, geometry: Geometry) -> Struct:
    """`x` with plain numbers for sizes. The `instances` of vmap count as more of the batch."""
    batch, length = instances * x.shape[0], x.shape[geometry.length_axis]
    shape = geometry.ordered(
        batch if isinstance(batch, int) else _USUAL_BATCH,
        x.shape[geometry.channel_axis],
        length if isinstance(length, int) else _USUAL_LENGTH,
    )
    return Struct(shape, x.dtype)


class Layer(NamedTuple):
    x: Struct
    weight: Struct
    geometry: Geometry
    groups: int
    exact: bool
    activated: bool
    call_of: Callable[[Pass], tuple[Call, list[Struct]]]

    @property
    def windows(self) -> int:
        length = self.x.shape[self.geometry.length_axis]
        return self.x.shape[0] * self.geometry.out_length(length, self.weight.shape[2])

    @property
    def is_estimable(self) -> bool:
        weight, geometry = self.weight.shape, self.geometry
        sizes = [math.prod(self.x.shape), self.windows * weight[0], math.prod(weight)]
        steps = [geometry.stride, geometry.dilation, abs(geometry.low), *weight]
        return min(sizes) > 0 and max(sizes) <= _MOST_ELEMENTS and max(steps) <= _LONGEST_STEP

    @property
    def is_wide(self) -> bool:
        products = self.windows * math.prod(self.weight.shape)
        return min(self.weight.shape[:2]) >= _WIDE_CHANNELS and products >= _WIDE_PRODUCTS

    def has_rival(self, which: Pass) -> bool:
        """Whether cuDNN can be a match. It is none on groups or on a single channel."""
        widest = 1 if which == Pass.WGRAD else _WIDEST_DILATION
        is_usual = self.groups == 1 and min(self.weight.shape[:2]) > 1
        return is_usual and self.geometry.dilation <= widest and self.is_estimable

    def route(self, which: Pass) -> list[Any]:
        return plans.route(*self.call_of(which), gpus.at_hand())


def xla_work(layer: Layer, which: Pass, after: Pass | None = None) -> dict[str, float]:
    """What XLA and cuDNN do, by the names of RATES. Arrays count in megabytes.

    A gradient that XLA runs `after` another pass shares the arrays which that has transposed.
    """
    (outs, ins, width), geometry, size = layer.weight.shape, layer.geometry, layer.x.dtype.itemsize
    windows, is_float32, is_dgrad = layer.windows, size == 4, which == Pass.DGRAD
    x, y = math.prod(layer.x.shape) * size / 1e6, windows * outs * size / 1e6
    first, uneven = not geometry.channels_last, geometry.low != geometry.high
    pads_x, pads_y = ins * size % 16 != 0, outs * size % 16 != 0
    is_far = layer.is_wide and (width - 1) * geometry.dilation > _FAR_REACH
    summed, made = (outs, ins) if is_dgrad else (ins, outs)
    read, written = (y, x) if is_dgrad else (x * min(width / geometry.stride, 1), y)

    def padded(count: int, unit: int) -> int:
        return -(-count // unit) * unit

    def products(summed_bytes: int, columns: int) -> float:
        return windows * width * padded(summed * size, summed_bytes) * padded(made, columns) / 1e9

    counts = {
        "launch": 1,
        "float32": is_float32,
        "float32 dgrad": is_float32 and is_dgrad,
        "stride": geometry.stride > 1,
        # XLA transposes the weights and channels-first arrays, and copies x to pad it unevenly.
        "taps": width > 1,
        "weights": outs * ins * width * size / 1e6,
        "channels first": first,
        "transposed": first * {None: x + y, Pass.FPROP: 0, Pass.WGRAD: x}[after],
        "uneven": uneven,
        "padded": uneven * x,
        # It activates y as it transposes it, where the kernels' backward pass reads y once more.
        # After that, a kernel for wgrad would need the derivative in the other layout too.
        "activated": -y * (first and layer.activated and (which, after) in _ACTIVATING),
        # cuDNN copies an array whose channels are not whole vectors.
        "ragged": pads_x or pads_y,
        "ragged 16-bit": (pads_x or pads_y) and not is_float32,
        "widened": pads_x * x + pads_y * y,
        # The convolution itself: its bytes, its products in whole tiles, the overlap of those two,
        # and the wait for a sum.
        "read": read,
        "written": written,
        "products": products(64, 64),
        "overlap": -min(0.45 * written, 1.23 * products(64, 64)),
        "far products": is_far * products(64, 64),
        "wide products": products(128 * size, 128),
        "float32 products": is_float32 * products(32, 32),
        "windows": windows * width / 1e5,
        "upsampled": (is_dgrad and geometry.stride > 1) * windows * width / 1e5,
        "long sum": math.sqrt(width * padded(summed * size, 64) / 1e3),
        "split sum": math.sqrt(products(64, 64)),
    }
    return {name: n * (1.1 if geometry.dilation > 1 else 1) for name, n in counts.items()}


def _xla_parts(layer: Layer, which: Pass) -> dict[str, float]:
    earlier = {Pass.DGRAD: [Pass.FPROP, Pass.WGRAD], Pass.WGRAD: [Pass.FPROP]}.get(which, [])
    after = next((each for each in earlier if reason_for_xla(layer, each)), None)
    work = xla_work(layer, which, after)
    return {name: count * RATES[name][which == Pass.WGRAD] for name, count in work.items()}


def _xla_microseconds(layer: Layer, which: Pass) -> float:
    return sum(_xla_parts(layer, which).values())


def _kernel_microseconds(layer: Layer, which: Pass) -> float:
    margin = 1 if gpus.at_hand().is_tuned else _UNTUNED_MARGIN
    return margin * plans.estimate(*layer.call_of(which))


def advantage(layer: Layer, kernel: float, xla: Mapping[str, float]) -> float:
    """The microseconds that a kernel can be trusted to gain, given the parts of XLA's estimate."""
    if not layer.is_wide:
        return sum(xla.values()) - kernel
    transposes = xla["transposed"]
    return transposes + (sum(xla.values()) - transposes) / _XLA_ERROR - kernel * _KERNEL_ERROR


def microseconds(layer: Layer, which: Pass) -> float:
    """On the side that "auto" takes, and for both gradients in one call or in two."""
    if which == Pass.BACKWARD and not shares_backward(layer):
        return sum(microseconds(layer, each) for each in GRADIENTS)
    if which == Pass.BACKWARD and reason_for_xla(layer, which):
        return sum(_xla_microseconds(layer, each) for each in GRADIENTS)
    estimate = _xla_microseconds if reason_for_xla(layer, which) else _kernel_microseconds
    return estimate(layer, which)


def _wins_at_once(layer: Layer) -> bool:
    """Whether one kernel for both gradients beats the two apart, each on its own side."""
    apart = sum(microseconds(layer, each) for each in GRADIENTS)
    return _kernel_microseconds(layer, Pass.BACKWARD) < apart


def shares_backward(layer: Layer) -> bool:
    """Whether to make one call for both gradients."""
    if not layer.is_estimable or len(layer.route(Pass.BACKWARD)) > 1:
        return False
    sides = {reason_for_xla(layer, each) is None for each in GRADIENTS}
    return len(sides) == 1 or _wins_at_once(layer)


def reason_for_xla(layer: Layer, which: Pass) -> str | None:
    """None for this package's kernel."""
    size = layer.x.dtype.itemsize
    # cuDNN lets a NaN cross from group to group, and rounds a weight's gradient to x's type.
    narrows = which >= Pass.WGRAD and plain.is_mixed(layer.x, layer.weight)
    if layer.groups > 1 or narrows or plans.forced():
        return None
    if size == 8 or (size == 4 and layer.exact):
        return "the kernels for true float32 and float64 are not tuned"
    if which == Pass.BACKWARD:
        reason = reason_for_xla(layer, Pass.WGRAD)
        return reason if reason and not _wins_at_once(layer) else None
    if not layer.has_rival(which):
        return None
    if advantage(layer, _kernel_microseconds(layer, which), _xla_parts(layer, which)) >= 0:
        return None
    if gpus.at_hand().is_tuned:
        return "cuDNN is estimated to be faster on this shape"
    return "cuDNN may be as fast on this shape, and the kernels are not tuned for this GPU"
