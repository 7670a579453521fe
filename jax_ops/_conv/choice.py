"""When `"auto"` leaves a dense convolution to XLA. `python -m bench --choice` measures the rule."""

from typing import NamedTuple

from jax_ops._conv.geometry import Geometry
from jax_ops._core.kernel import Shape, Struct


class Layer(NamedTuple):
    x: Struct
    weight: Shape
    geometry: Geometry
    groups: int
    exact: bool


def for_forward(layer: Layer) -> str | None:
    return None


for_input_gradient = for_weight_gradient = for_forward
