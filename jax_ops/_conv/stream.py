"""`conv1d` and `conv_transpose1d` on one chunk of a stream."""

import functools
from typing import Any

import jax

from jax_ops._conv import sequences
from jax_ops._conv.layer import Layer
from jax_ops._conv.mesh import convolve
from jax_ops._conv.neighbours import Neighbours, before_beside
from jax_ops._conv.prologue import prologue
from jax_ops._conv.state import FinalState, Prepend
from jax_ops._core import dispatch


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def convolve_chunk(
    layer: Layer,
    kept: int,
    return_state: bool,
    x: jax.Array,
    weight: jax.Array,
    bias: Any,
    neighbours: Neighbours,
    state: Any,
) -> tuple[Any, Any]:
    """y or its parts, and the state of `kept` positions if it is asked for."""
    if x.ndim == 2:
        x, neighbours, state = jax.tree.map(
            lambda a: a[None] if a.ndim == 2 else a, (x, neighbours, state)
        )
        results = convolve_chunk(layer, kept, return_state, x, weight, bias, neighbours, state)
        return jax.tree.map(lambda a: a[0], results)
    geometry, chosen = layer.geometry, layer.implementation
    if layer.takes_state(weight) and (state is not None or layer.padding_mode == "zeros"):
        causal = sequences.Causal(geometry, layer.activation, return_state, chosen)
        given = sequences.Sequences(initial_state=state)
        return sequences.convolve(causal, x, weight, bias, given, neighbours)
    if state is None:
        u = before_beside(neighbours, x, geometry)
        u = layer.pad(u) if any(layer.added) else u
        last = FinalState(geometry._replace(low=kept))
        (final,) = dispatch.run(last, u, None, None, None, implementation="xla")
        return convolve(layer, x, weight, bias, neighbours)[0], final
    if kept == 0:
        return convolve(layer, x, weight, bias, neighbours)[0], state
    u, _ = prologue(neighbours, x, geometry, chosen)
    joined, final = dispatch.run(Prepend(geometry), state, u, implementation="xla")
    rest = neighbours.past_prologue(x, geometry)
    y, _ = convolve(layer._replace(added=(kept, 0)).of_padded(), joined, weight, bias, rest)
    return y, final
