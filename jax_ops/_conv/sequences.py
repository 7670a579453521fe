"""`causal_conv1d` with checked arguments: segments, states and pools around the kernels."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._conv import depthwise_choice
from jax_ops._conv.depthwise import Depthwise
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._conv.layout import Layout, labels, spec
from jax_ops._conv.neighbours import BEFORE, Neighbours, pass_microseconds
from jax_ops._conv.prologue import prologue
from jax_ops._conv.slots import Operands
from jax_ops._conv.state import (
    Ages,
    FinalState,
    Gather,
    Prepend,
    Scatter,
    clipped,
    differ,
    slots_of,
)
from jax_ops._conv.step import Rows
from jax_ops._core import arguments, dispatch, plans
from jax_ops._core.extension import native
from jax_ops._core.kernel import Arrays, Implementation, Kernel, Struct
from jax_ops._core.lowering import auto_devices
from jax_ops._core.sharding import agreed, is_sharded
from jax_ops._core.zeros import zeros_like

# Up to so many taps an output has the same bits however its sequence is cut. So the neighbours are
# always fused: the selector's choice would depend on the length.
_SAME_BITS_WIDTH = native.same_bits_width


class Sequences(NamedTuple):
    segment_ids: Any = None
    lengths: Any = None
    initial_state: Any = None
    initial_segment_ids: Any = None
    state_indices: Any = None


def _plain(kernel: Kernel, *operands: Any) -> jax.Array:
    return dispatch.run(kernel, *operands, implementation="xla")[0]


def _rows(given: Sequences) -> Rows:
    """The kernel reads int32, and anything else costs a launch to convert."""
    indices, ids, initial_ids = given.state_indices, given.segment_ids, given.initial_segment_ids
    if indices is not None and indices.dtype != np.int32:
        indices = slots_of(indices, given.initial_state.shape[0])
    if ids is None:
        return Rows(indices)
    if ids.dtype == initial_ids.dtype == np.int32:
        return Rows(indices, ids[:, 0], initial_ids)
    changes = differ(ids[:, 0], initial_ids).astype(np.int32)
    return Rows(indices, changes, zeros_like(changes))


def _is_step(x: jax.Array, given: Sequences, geometry: Geometry) -> bool:
    """Whether one kernel can give the output and the next state."""
    state = given.initial_state
    if x.shape[geometry.length_axis] != 1 or state is None or given.lengths is not None:
        return False
    avals = [jax.typeof(array) for array in (x, state)]
    devices = auto_devices(avals) or 1
    is_whole = devices == 1 and all(aval.sharding.spec[0] is None for aval in avals)
    return given.state_indices is None or (is_whole and 0 not in x.shape + state.shape)


def _final_state(
    x: jax.Array,
    state: Any,
    ends: Arrays,
    neighbours: Neighbours,
    geometry: Geometry,
    implementation: Implementation,
) -> jax.Array:
    """`ends` is (lengths?, ages?)."""
    own = neighbours.only(BEFORE)
    tail = lambda signal, state=None: _plain(FinalState(geometry), signal, state, *ends)
    # XLA computes only the part of u that the state keeps.
    u = own.before(x, geometry).astype(x.dtype) if own.parts else x
    if own.input_activation is None or implementation == "xla":
        return tail(u, state)
    # A layer of one tap gives the activation's last bits as the kernels have them.
    tap = Depthwise(geometry._replace(dilation=1, low=0), Activation())
    ones = jnp.ones((u.shape[geometry.channel_axis], 1), x.dtype)
    own = own.replace(input_gate=jax.tree.map(tail, own.input_gate))
    (recent,), _, _ = depthwise_choice.convolve(
        tap, Operands(tail(x), ones), own, implementation, always_fuses=True
    )
    zeros = zeros_like(u)
    return jnp.where(tail(zeros + 1) == 1, recent, tail(zeros, state))


class Causal(NamedTuple):
    """The static arguments."""

    geometry: Geometry
    activation: Activation
    return_state: bool
    implementation: Implementation

    def kernel(
        self, step: bool, operands: Operands, neighbours: Neighbours, rows: Rows | None = None
    ) -> Arrays:
        return depthwise_choice.convolve(
            Depthwise(self.geometry, self.activation, step),
            operands,
            neighbours,
            self.implementation,
            rows,
            always_fuses=operands.weight.shape[1] <= _SAME_BITS_WIDTH,
        )[:2]

    def is_faster_joined(self, x: jax.Array, weight: jax.Array, state: jax.Array) -> bool:
        """The best kernels for a wide filter read no state, so a copy behind it may pay."""
        geometry, (channels, width) = self.geometry, weight.shape
        if width <= _SAME_BITS_WIDTH or not depthwise_choice.can_fuse(x, weight, geometry):
            return False
        length = x.shape[geometry.length_axis]
        u = Struct(geometry.ordered(len(x), channels, length), x.dtype)
        joined = Struct(geometry.ordered(len(x), channels, length + geometry.low), x.dtype)
        kernel = Depthwise(geometry, self.activation)
        unpadded = Depthwise(geometry._replace(low=0), self.activation)
        copied = plans.microseconds(unpadded, joined, weight, None, None, None)
        in_place = plans.microseconds(kernel, u, weight, None, state, None)
        return copied + pass_microseconds(u) < in_place

    def ages(self, x: jax.Array, ids: Any, initial_ids: Any) -> Any:
        is_needed = (
            ids is not None and self.geometry.low and x.shape[self.geometry.length_axis] != 0
        )
        return _plain(Ages(self.geometry.low), ids, initial_ids) if is_needed else None

    def chunk(
        self, x: jax.Array, weight: jax.Array, bias: Any, given: Sequences, neighbours: Neighbours
    ) -> Arrays:
        """The parts of y, and the final state if it is asked for."""
        (ids, lengths, state, initial_ids, _), geometry = given, self.geometry
        ages, taps, final = self.ages(x, ids, initial_ids), None, None
        if ages is not None:
            dtype = np.uint8 if weight.shape[1] <= 255 else np.int32
            taps = (ages // geometry.dilation + 1).astype(dtype)
        if state is not None and taps is None and self.is_faster_joined(x, weight, state):
            u, _ = prologue(neighbours, x, geometry, self.implementation)
            operands = Operands(_plain(Prepend(geometry), state, u), weight, bias)
            rest = neighbours.past_prologue(x, geometry)
            ys, _ = self._replace(geometry=geometry._replace(low=0)).kernel(False, operands, rest)
        else:
            ys, _ = self.kernel(False, Operands(x, weight, bias, state, taps), neighbours)
        if self.return_state:
            final = _final_state(
                x, state, (lengths, ages), neighbours, geometry, self.implementation
            )
        return ys, final

    def piece(
        self,
        layout: Layout,
        x: jax.Array,
        weight: jax.Array,
        bias: Any,
        given: Sequences,
        neighbours: Neighbours,
    ) -> Arrays:
        """`chunk` on one device of a sharded length. The device before it has the chunk before."""
        (ids, lengths, state, initial_ids, _), geometry = given, self.geometry
        if not geometry.low:
            return self._replace(return_state=False).chunk(x, weight, bias, Sequences(), neighbours)
        index, size = lax.axis_index(layout.length), x.shape[geometry.length_axis]
        ends = None, self.ages(x, ids, None)
        tail = _final_state(x, None, ends, neighbours, geometry, self.implementation)
        state = layout.passed(tail, 1, 0 if state is None else state)
        if ids is not None:
            # The two may have different types, so only whether they differ is passed on.
            first = ids[:, 0]
            edge = (
                first
                if initial_ids is None
                else first ^ differ(first, initial_ids).astype(ids.dtype)
            )
            initial_ids = layout.passed(ids[:, -1], 1, edge)
        total = size * layout.count(layout.length)
        if lengths is None:
            holds_end = (index + 1) * size == total
        else:
            lengths = clipped(lengths, total)
            holds_end = (jnp.maximum(lengths - 1, 0) // size == index)[:, None, None]
            lengths -= index * size
        ys, final = self.chunk(
            x, weight, bias, Sequences(ids, lengths, state, initial_ids), neighbours
        )
        if final is not None:
            final = lax.psum(jnp.where(holds_end, final, 0), layout.length)
        return ys, final

    def agreed(
        self, x: jax.Array, weight: jax.Array, bias: Any, given: Sequences, neighbours: Neighbours
    ) -> Arrays:
        batch = 0 if given.state_indices is None else None  # any row may have any slot
        *first, last = labels(self.geometry, neighbours, batch, True)
        rows = Sequences((batch, None), (batch,), first[0], (batch,), (batch,))
        return agreed([x, weight, bias, given, neighbours], [*first, rows, last])

    def anywhere(
        self, x: jax.Array, weight: jax.Array, bias: Any, given: Sequences, neighbours: Neighbours
    ) -> Arrays:
        """`chunk`, under any sharding."""
        layout = Layout.of(x, self.geometry, self.geometry.low)
        if not layout.length:
            return self.chunk(*self.agreed(x, weight, bias, given, neighbours))
        layout, kept = layout.depthwise(x, neighbours), self.geometry.low
        own, rows = given if kept else Sequences(), spec(layout.batch)
        specs = Sequences(spec(layout.batch, layout.length), rows, layout.state(), rows)
        ys, final = layout.run(
            functools.partial(self.piece, layout),
            [x, weight, bias, own, neighbours],
            [
                layout.signal(layout.ins),
                spec(layout.ins, ()),
                spec(layout.ins),
                Sequences(*(None if x is None else s for x, s in zip(own, specs, strict=True))),
                layout.of_neighbours(neighbours),
            ],
            (layout.signal(layout.outs), layout.state()),
        )
        if self.return_state and not kept:
            final = jnp.zeros(self.geometry.ordered(x.shape[0], len(weight), 0), x.dtype)
        return ys, final


@functools.partial(jax.jit, static_argnums=0, inline=True)
def convolve(
    layer: Causal,
    x: jax.Array,
    weight: jax.Array,
    bias: Any,
    given: Sequences,
    neighbours: Neighbours,
) -> Arrays:
    """y or its parts, and the state or the pool if it is asked for."""
    pool, geometry = given.initial_state, layer.geometry
    weight = jnp.squeeze(weight, 1) if weight.ndim == 3 else weight
    if layer.return_state and _is_step(x, given, geometry):
        *arrays, rows, own = layer.agreed(x, weight, bias, given, neighbours)
        operands = Operands(*arrays)._replace(state=rows.initial_state)
        ys, final = layer.kernel(True, operands, own, _rows(rows))
    elif given.state_indices is None:
        ys, final = layer.anywhere(x, weight, bias, given, neighbours)
    else:
        slots = slots_of(given.state_indices, pool.shape[0])
        state = _plain(Gather(geometry), pool, slots)
        rows = given._replace(initial_state=state, state_indices=None)
        ys, final = layer.anywhere(x, weight, bias, rows, neighbours)
        if final is not None:
            final = _plain(Scatter(geometry), pool, slots, final)
    was_gathered = given.state_indices is not None or neighbours.has_parts
    sharding = None if pool is None else jax.typeof(pool).sharding
    if was_gathered and final is not None and is_sharded(sharding):
        final = jax.reshard(final, sharding)
    weak = arguments.are_weak(x, weight, bias, pool, *jax.tree.leaves(neighbours))
    ys = [arguments.weakened(y, weak) for y in ys]
    return ys[0] if neighbours.split is None else ys, final
