"""`conv1d` and `conv_transpose1d` on Explicit mesh axes: halo exchange and tensor parallelism.

Where the devices need nothing of each other, the kernels' own labels are enough.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ops._conv import plain
from jax_ops._conv.geometry import Activation
from jax_ops._conv.layer import Layer, on_device
from jax_ops._conv.layout import Layout, labels, names_of, spec
from jax_ops._conv.neighbours import BEFORE, Neighbours, after_beside
from jax_ops._conv.prologue import prologue
from jax_ops._conv.sequences import Causal, Sequences
from jax_ops._conv.trim import pad_length
from jax_ops._core import arguments
from jax_ops._core.kernel import Arrays, accumulator, are_positive
from jax_ops._core.sharding import agreed, varying


def along_length(layer: Layer, x: Any, width: int) -> Layout:
    geometry = layer.geometry
    sides = layer.halo(x.shape[geometry.length_axis], width)
    halo = sides and max(*sides, *layer.added)
    return Layout.of(x, geometry, halo, 1 if layer.transposed else geometry.stride)  # type: ignore[arg-type]


def _layout(layer: Layer, x: jax.Array, weight: jax.Array, neighbours: Neighbours) -> Layout | None:
    if not are_positive(*x.shape, *weight.shape):
        return None
    layout = along_length(layer, x, weight.shape[2])
    if layer.groups > 1:
        is_depthwise = weight.shape[:2] == (layer.groups, 1)
        layout = layout.depthwise(x, neighbours) if is_depthwise else layout
        return layout if layout.length else None
    if layer.out_length(x.shape[layer.geometry.length_axis], weight.shape[2]) <= 0:
        return None
    if layout.mesh.empty:
        layout = layout._replace(mesh=jax.typeof(weight).sharding.mesh)
    # A weight that is sharded over the batch's axis is gathered, as in FSDP.
    taken = {*layout.batch, *layout.length}
    out_axis, in_axis = (1, 0) if layer.transposed else (0, 1)
    outs = tuple(name for name in names_of(weight, out_axis) if name not in taken)
    ins = names_of(x, layer.geometry.channel_axis) or names_of(weight, in_axis)
    ins = tuple(name for name in ins if name not in {*taken, *outs})
    layout = layout._replace(
        ins=ins if weight.shape[in_axis] % layout.count(ins) == 0 else (), outs=outs
    )
    return layout if layout.length or layout.ins or layout.outs else None


def _local(
    layer: Layer, x: jax.Array, weight: jax.Array, bias: Any, neighbours: Neighbours
) -> tuple[Arrays, jax.Array]:
    """Inside `shard_map`, devices that share x add up their gradients of it, unrounded."""
    others = jax.tree.leaves((weight, bias, neighbours))
    if shared := frozenset().union(*map(varying, others)) - varying(x):
        own = lax.pcast(x.astype(accumulator(x.dtype)), tuple(sorted(shared)), to="varying")
        neighbours = neighbours.replace(hands_on=False)
        return on_device(layer, own.astype(x.dtype), weight, bias, neighbours)[0], x
    return on_device(layer, x, weight, bias, neighbours)


def _with_halo(
    layout: Layout, layer: Layer, x: jax.Array, weight: jax.Array, bias: Any, neighbours: Neighbours
) -> Arrays:
    geometry, axis = layer.geometry, layer.geometry.length_axis
    sides = layer.halo(x.shape[axis], weight.shape[2]) if layout.length else None
    if not sides or not any(sides):
        unpadded = layer._replace(padding_mode="zeros", added=(0, 0)) if sides else layer
        return _local(unpadded, x, weight, bias, neighbours)[0]
    if layer.takes_state(weight) and layer.padding_mode == "zeros":
        causal = Causal(geometry, layer.activation, False, layer.implementation)
        return causal.piece(layout, x, weight[:, 0], bias, Sequences(), neighbours)[0]
    (low, high), (u, _) = sides, prologue(neighbours, x, geometry, layer.implementation)
    own = layer.pad(u) if any(layer.added) else u
    own = pad_length(own, axis, low - layer.added[0], high - layer.added[1])
    cut = lambda array, start, stop: lax.slice_in_dim(array, start, stop, 1, axis)
    edge = lambda *span: None if layer.padding_mode == "circular" else cut(own, *span)
    parts = [layout.passed(cut(u, -low, None), 1, edge(0, low)), u] if low else [u]
    parts += [layout.passed(cut(u, 0, high), -1, edge(-high, None))] if high else []
    rest = neighbours.past_prologue(x, geometry)
    padded = layer._replace(added=sides).of_padded()
    return _local(padded, jnp.concatenate(parts, axis), weight, bias, rest)[0]


def _piece(
    layout: Layout, layer: Layer, x: jax.Array, weight: jax.Array, bias: Any, neighbours: Neighbours
) -> Arrays:
    if layer.groups > 1 or not layout.ins:
        local = layer._replace(groups=layer.groups // layout.count(layout.ins))
        return _with_halo(layout, local, x, weight, bias, neighbours)
    linear = layer._replace(activation=Activation())
    (share,) = _with_halo(layout, linear, x, weight, None, neighbours.only(BEFORE))
    sums = lax.psum(share.astype(accumulator(x.dtype)), layout.ins)
    y = layer.activation.apply(plain.add_bias(sums, bias, layer.geometry))
    return neighbours.after(x, y, layer.geometry)


def _spread(
    layout: Layout, layer: Layer, x: jax.Array, weight: jax.Array, bias: Any, neighbours: Neighbours
) -> Arrays:
    geometry, split, signal = layer.geometry, Neighbours(), x
    neighbours = neighbours.replace(hands_on=False)
    if layer.groups == 1 and (layout.ins or layout.outs):
        after = neighbours.past_prologue(x, geometry)
        if layout.ins and neighbours.only(BEFORE).has_parts:
            signal, _ = prologue(neighbours, x, geometry, layer.implementation)
            neighbours = Neighbours()
        neighbours = neighbours.replace(gate=after.gate, residual=after.residual, split=None)
        split = after.only(["split"])
    sides = (layout.ins, ()) if layer.groups > 1 else (layout.outs, layout.ins)
    ys = layout.run(
        functools.partial(_piece, layout, layer),
        [signal, weight, bias, neighbours],
        [
            layout.signal(layout.ins),
            spec(*(sides[::-1] if layer.transposed and layer.groups == 1 else sides), ()),
            spec(layout.outs),
            layout.of_neighbours(neighbours),
        ],
        layout.signal(layout.outs),
    )
    return after_beside(split, x, ys[0], geometry) if split.parts else ys


@functools.partial(jax.jit, static_argnums=0, inline=True)
def convolve(
    layer: Layer, x: jax.Array, weight: jax.Array, bias: Any, neighbours: Neighbours
) -> tuple[Any, Any]:
    """y or its parts, and x if `neighbours` hands it on."""
    if x.ndim == 2:
        batched = jax.tree.map(lambda a: a[None] if a.ndim == 2 else a, neighbours)
        return jax.tree.map(lambda a: a[0], convolve(layer, x[None], weight, bias, batched))
    if layout := _layout(layer, x, weight, neighbours):
        ys, handed = _spread(layout, layer, x, weight, bias, neighbours), x
    else:
        by_channel = not layer.is_dense(x, weight)
        own = labels(layer.geometry, neighbours, 0, by_channel)
        ys, handed = _local(layer, *agreed([x, weight, bias, neighbours], own))
    weak = arguments.are_weak(x, weight, bias, *jax.tree.leaves(neighbours))
    ys = [arguments.weakened(y, weak) for y in ys]
    return ys[0] if neighbours.split is None else ys, handed if neighbours.hands_on else None
