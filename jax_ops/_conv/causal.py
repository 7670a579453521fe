"""`causal_conv1d`: the depthwise convolution of sequence models, packed or streamed."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ops._conv import arguments as checks
from jax_ops._conv.depthwise import Depthwise
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._core import arguments, dispatch
from jax_ops._core.autodiff import apply
from jax_ops._core.kernel import Arrays, Implementation, Kernel, Result, Signature, Struct

_NAME = "causal_conv1d"
_MOST_POSITIONS = 2**31 - 2
# Up to here a window is one small fusion. Past it, a scan's time does not grow with the reach.
_LONGEST_WINDOW = 64


def _differ(a: jax.Array, b: jax.Array) -> jax.Array:
    """Compares the values of integers of any two types."""
    if a.dtype == b.dtype:
        return a != b
    bits = np.dtype(f"uint{8 * max(a.dtype.itemsize, b.dtype.itemsize)}")
    return (a.astype(bits) != b.astype(bits)) | ((a < 0) != (b < 0))


@dataclasses.dataclass(frozen=True)
class _Ages(Kernel):
    """(segment ids, initial ids?) -> how many positions before each share its segment.

    Counts stop at `limit`. Plain JAX only: it is a Kernel for the sake of sharding.
    """

    limit: int

    def signature(self, ids: Struct, initial: Struct | None) -> Signature:
        return Signature([(0, None), (0,)], [Result(ids.shape, np.dtype(np.int32), (0, None))])

    def plain(self, ids: jax.Array, initial: Any) -> Arrays:
        changes = ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], 1)
        positions, never = lax.broadcasted_iota(np.int32, ids.shape, 1), np.int32(-1)
        if initial is not None:
            changes |= (positions == 0) & _differ(initial[:, None], ids[:, :1])
        starts, limit = jnp.where(changes, positions, never), min(self.limit, _MOST_POSITIONS)
        if limit <= _LONGEST_WINDOW:
            window, padding = (1, limit), ((0, 0), (limit - 1, 0))
            latest = lax.reduce_window(starts, never, lax.max, window, (1, 1), padding)
        else:
            latest = lax.cummax(starts, 1)
        return [jnp.where(latest < 0, limit, jnp.minimum(positions - latest, limit))]


@dataclasses.dataclass(frozen=True)
class _FinalState(Kernel):
    """(x, state?, lengths?, ages?) -> the inputs that the next chunk reads. Plain JAX only."""

    geometry: Geometry

    def signature(self, x: Struct, *others: Struct | None) -> Signature:
        geometry = self.geometry
        signal = geometry.ordered(0, "channel", None)
        shape = geometry.ordered(x.shape[0], x.shape[geometry.channel_axis], geometry.low)
        return Signature([signal, signal, (0,), (0, None)], [Result(shape, x.dtype, signal)])

    def plain(self, x: jax.Array, state: Any, lengths: Any, ages: Any) -> Arrays:
        axis, kept = self.geometry.length_axis, self.geometry.low
        length = x.shape[axis]
        if state is None:
            state = jnp.zeros_like(x, shape=(*x.shape[:axis], kept, *x.shape[axis + 1 :]))
        if length == 0 or kept == 0:
            return [state]
        if lengths is None:
            ends = jnp.full((x.shape[0], 1), length, np.int32)
        else:
            ends = jnp.clip(lengths, 0, min(_MOST_POSITIONS, jnp.iinfo(lengths.dtype).max))
            ends = jnp.minimum(ends.astype(np.int32), length)[:, None]
        back = jnp.arange(kept, 0, -1, dtype=np.int32)[None]
        spread = functools.partial(jnp.expand_dims, axis=self.geometry.channel_axis)
        if lengths is None:
            tail = lax.slice_in_dim(x, max(length - kept, 0), None, 1, axis)
            final = lax.slice_in_dim(jnp.concatenate([state, tail], axis), -kept, None, 1, axis)
        else:
            positions = spread(ends - back)
            recent = jnp.take_along_axis(x, jnp.maximum(positions, 0), axis, mode="clip")
            older = jnp.take_along_axis(state, positions + kept, axis, mode="clip")
            final = jnp.where(positions >= 0, recent, older)
        if ages is None:
            return [final]
        age = jnp.take_along_axis(ages, jnp.maximum(ends - 1, 0), 1, mode="clip")
        return [jnp.where(spread((back <= age + 1) | (ends == 0)), final, 0)]


class _Sequences(NamedTuple):
    segment_ids: Any
    lengths: Any
    initial_state: Any
    initial_segment_ids: Any


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7), inline=True)
def _causal_conv1d(
    x: jax.Array,
    weight: jax.Array,
    bias: Any,
    sequences: _Sequences,
    geometry: Geometry,
    activation: Activation,
    return_state: bool,
    implementation: Implementation,
) -> Arrays:
    ids, lengths, state, initial_ids = sequences
    weight = jnp.squeeze(weight, 1) if weight.ndim == 3 else weight
    length, width = x.shape[geometry.length_axis], weight.shape[1]
    ages = taps = None
    if ids is not None and width > 1 and length != 0:
        (ages,) = dispatch.run(_Ages(geometry.low), ids, initial_ids, implementation="xla")
        taps = (ages // geometry.dilation + 1).astype(np.uint8 if width <= 255 else np.int32)
    step = return_state and length == 1 and state is not None and lengths is None and taps is None
    y, final = apply(
        Depthwise(geometry, activation, step),
        x,
        weight,
        bias,
        state,
        taps,
        implementation=implementation,
    )
    if return_state and not step:
        (final,) = dispatch.run(
            _FinalState(geometry), x, state, lengths, ages, implementation="xla"
        )
    return arguments.weakened(y, arguments.are_weak(x, weight, bias, state)), final


def _integers(name: str, value: Any, shape: tuple[int, ...], meaning: str) -> jax.Array | None:
    if value is None:
        return None
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size:
        limits = jnp.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        if value.min() < limits.min or value.max() > limits.max:
            raise ValueError(
                f"{_NAME}: {name} holds {value.min()} to {value.max()}, which JAX would wrap to "
                f"{limits.dtype}. Pass smaller numbers, or set jax_enable_x64."
            )
    array = arguments.as_array(_NAME, name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{_NAME}: {name} has type {array.dtype}, but must hold integers.")
    if array.shape != shape:
        raise ValueError(
            f"{_NAME}: {name} has shape {array.shape}, but must be {meaning}, {shape}."
        )
    return array


def _sequences(given: _Sequences, x: jax.Array, geometry: Geometry) -> _Sequences:
    batch, length, state = x.shape[0], x.shape[geometry.length_axis], given.initial_state
    if state is not None:
        state = arguments.float_array(_NAME, "initial_state", state)
        shape = geometry.ordered(batch, x.shape[geometry.channel_axis], geometry.low)
        if state.dtype != x.dtype:
            raise TypeError(
                f"{_NAME}: initial_state has type {state.dtype}, but must have x's, {x.dtype}."
            )
        if state.shape != shape:
            raise ValueError(
                f"{_NAME}: initial_state has shape {state.shape}, but must be {shape}: the "
                f"(width - 1) * dilation = {geometry.low} positions before x, in x's layout."
            )
        if given.segment_ids is not None and given.initial_segment_ids is None:
            raise ValueError(
                f"{_NAME}: initial_segment_ids is None, but is required when segment_ids and "
                "initial_state are both given. Pass the last ids of the previous chunk."
            )
    if given.initial_segment_ids is not None and given.segment_ids is None:
        raise ValueError(
            f"{_NAME}: initial_segment_ids was given, but segment_ids is None. Pass both or "
            "neither."
        )
    lengths = _integers("lengths", given.lengths, (batch,), "[batch]")
    if lengths is not None and isinstance(length, int) and arguments.is_readable(given.lengths):
        values = np.asarray(given.lengths)
        if ((values < 0) | (values > length)).any():
            raise ValueError(f"{_NAME}: lengths must lie in [0, {length}], got {values}.")
    return _Sequences(
        _integers("segment_ids", given.segment_ids, (batch, length), "[batch, length]"),
        lengths,
        state,
        _integers("initial_segment_ids", given.initial_segment_ids, (batch,), "[batch]"),
    )


@overload
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    return_state: Literal[False] = ...,
    **options: Any,
) -> jax.Array: ...


@overload
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    return_state: Literal[True],
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


def causal_conv1d(  # type: ignore[misc]
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    dilation: int = 1,
    activation: str | tuple[str, float] | None = None,
    segment_ids: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    initial_segment_ids: ArrayLike | None = None,
    return_state: bool = False,
    data_format: str = "NCL",
    implementation: str | None = "auto",
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """A depthwise convolution in which each output sees only itself and earlier positions.

    Any way of cutting a sequence into chunks, with the state carried, gives the outputs and
    gradients of one call.

    Args:
      x: `[N, C, L]` or `[N, L, C]`, as `data_format` says.
      weight: `[C, K]` or `[C, 1, K]`.
      bias: `[C]`.
      dilation, activation, data_format, implementation: as in `conv1d`.
      segment_ids: `[N, L]`. No tap reaches across a change of id.
      lengths: `[N]`. Each row's returned state is taken at this length; 0 keeps the initial state.
      initial_state: the `(K - 1) * dilation` positions before `x`, in its layout and type.
      initial_segment_ids: `[N]`, the id of the position before `x`. Required when `segment_ids`
        and `initial_state` are both given.
      return_state: if true, the result is `(y, state)`.
    """
    x, weight, bias = checks.operands(_NAME, x, weight, bias)
    data_format = checks.data_format_of(_NAME, data_format)
    if x.ndim != 3:
        raise ValueError(
            f"{_NAME}: x has shape {x.shape}, but needs 3 axes ({data_format}). For a decoding "
            "step, add a length axis of size 1."
        )
    if weight.ndim < 2 or weight.shape[1:-1] not in ((), (1,)) or weight.shape[-1] == 0:
        raise ValueError(
            f"{_NAME}: weight has shape {weight.shape}, but must be [channels, width] or "
            "[channels, 1, width]."
        )
    checks.check_channels(_NAME, x, data_format, weight.shape[0], f"weight {weight.shape}")
    checks.check_bias(_NAME, bias, weight.shape[0])
    dilation = checks.step(_NAME, "dilation", dilation)
    geometry = Geometry(1, dilation, (weight.shape[-1] - 1) * dilation, 0, data_format == "NLC")
    given = _Sequences(segment_ids, lengths, initial_state, initial_segment_ids)
    y, state = _causal_conv1d(
        x,
        weight,
        bias,
        _sequences(given, x, geometry),
        geometry,
        checks.activation_of(_NAME, activation),
        arguments.flag(_NAME, "return_state", return_state),
        arguments.implementation_of(_NAME, implementation),
    )
    return (y, state) if return_state else y
