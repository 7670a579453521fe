"""Runs a depthwise convolution, with those of its neighbours fused that are worth it."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_ops._conv.depthwise import Depthwise, DepthwiseBackward
from jax_ops._conv.depthwise_fused import FusedDepthwise
from jax_ops._conv.geometry import Geometry
from jax_ops._conv.neighbours import AFTER, BEFORE, GLU, Neighbours, after_beside, pass_microseconds
from jax_ops._conv.prologue import prologue
from jax_ops._conv.slots import MAX_SPLIT, Operands
from jax_ops._conv.step import IndirectStep, Rows
from jax_ops._core import plans
from jax_ops._core.autodiff import apply
from jax_ops._core.call import present
from jax_ops._core.kernel import Arrays, Implementation, Struct, are_positive, struct_of


def can_fuse(x: Any, weight: Any, geometry: Geometry) -> bool:
    """The selector must know the sizes, and no kernel fuses float64."""
    if not are_positive(*x.shape, *weight.shape) or x.dtype.itemsize == 8:
        return False
    return geometry.out_length(x.shape[geometry.length_axis], weight.shape[-1]) > 0


def _microseconds(
    base: Depthwise, given: Operands, neighbours: Neighbours, fused: Sequence[str]
) -> float:
    """Of both passes, less what costs the same whether `fused` is fused or not."""
    x, geometry = given.x, base.geometry
    channels = FusedDepthwise(base, neighbours).channels(x)
    channels //= 1 + (neighbours.input_activation == GLU)
    u = Struct(geometry.ordered(x.shape[0], channels, x.shape[geometry.length_axis]), x.dtype)
    y = Struct(geometry.out_shape(x.shape, *given.weight.shape), x.dtype)
    left = [
        side for side in (BEFORE, AFTER) if neighbours.only(side).parts and side[0] not in fused
    ]
    passes = sum(2 * pass_microseconds(u if side is BEFORE else y) for side in left)
    wanted = Operands(x=True, weight=True, bias=given.bias is not None)
    if not fused:
        passes += neighbours.hands_on * pass_microseconds(u)
        gradient = DepthwiseBackward(geometry, base.activation, tuple(map(bool, wanted[:4])))
        forward, backward = (base, *given.unfused(u)), (gradient, *given.unfused(u), y)
    else:
        own = neighbours.only(fused)
        if BEFORE in left:
            x, own = u, own.replace(**{name: y for name in AFTER[:2] if name in own.parts})
        kernel, slots = FusedDepthwise.of(base, own), given._replace(x=x).taken_from(own)
        dys = [Struct(shape, x.dtype) for shape in kernel.part_shapes(slots)]
        joint, operands, _ = kernel.gradient_call(slots, dys, x if own.hands_on else None, wanted)
        forward, backward = (kernel, *slots), (joint, *operands)
    calls: list[Any] = [forward] if base.step else [forward, backward]
    return sum((plans.microseconds(*call) for call in calls), passes)


def _choose(
    base: Depthwise, given: Operands, neighbours: Neighbours, always: bool
) -> Sequence[str]:
    """The sides that are worth fusing."""
    has_any = neighbours.parts or neighbours.hands_on
    if not has_any or not can_fuse(given.x, given.weight, base.geometry):
        return ()
    split = neighbours.split or ()
    after = AFTER if len(split) <= MAX_SPLIT and 0 not in split else AFTER[:-1]
    options = [after] if neighbours.input_activation == GLU else [BEFORE + after, BEFORE, after]
    useful = [
        fused
        for fused in options
        if neighbours.only(fused).parts or (neighbours.hands_on and fused == BEFORE)
    ]
    if always:
        return useful[0] if useful else ()
    structs, own = jax.tree.map(struct_of, (given, neighbours))
    return min([(), *useful], key=lambda fused: _microseconds(base, structs, own, fused))


def convolve(
    base: Depthwise,
    given: Operands,
    neighbours: Neighbours,
    implementation: Implementation,
    rows: Rows | None = None,
    always_fuses: bool = False,
) -> tuple[Arrays, Any, jax.Array]:
    """The parts of y, the next state if it is a step, and x as it is handed on."""
    x, geometry = given.x, base.geometry
    fused = () if implementation == "xla" else _choose(base, given, neighbours, always_fuses)
    own, rest = neighbours.only(fused), neighbours.only({*BEFORE, *AFTER} - {*fused})
    signal, handed = prologue(rest, x, geometry, implementation)
    if rest.only(BEFORE).parts:
        own = own.cut_from(x, geometry.channel_axis).replace(hands_on=False, leaves_gaps=False)
    kernel, slots = FusedDepthwise.of(base, own), given._replace(x=signal).taken_from(own)
    if rows and present(rows):
        step = IndirectStep(kernel, bool(fused))
        y, following, *parts = apply(step, *slots, *rows, implementation=implementation)
    elif fused:
        y, following, *parts, again = apply(kernel, *slots, implementation=implementation)
        handed = handed if again is None else again
    else:
        y, following = apply(base, *slots.unfused(signal), implementation=implementation)
    ys = present([y, *parts]) if own.split else after_beside(rest, x, y, geometry)
    return ys, following, handed
