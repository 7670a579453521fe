"""`causal_conv1d`: the depthwise convolution of sequence models, packed or streamed."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._conv import arguments as checks
from jax_ops._conv import keywords
from jax_ops._conv.geometry import Geometry
from jax_ops._conv.sequences import Causal, Sequences, convolve
from jax_ops._core import arguments

_NAME = "causal_conv1d"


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


def _check_indices(indices: Any, pool: Any) -> None:
    if pool is None:
        raise ValueError(
            f"{_NAME}: state_indices was given, but initial_state is None. Pass the pool of states."
        )
    if not isinstance(pool.shape[0], int):
        raise ValueError(f"{_NAME}: the pool has {pool.shape[0]} slots, but needs a fixed number.")
    if arguments.is_readable(indices):
        slots, counts = np.unique(np.asarray(indices), return_counts=True)
        if (shared := slots[(counts > 1) & (slots >= 0) & (slots < pool.shape[0])]).size:
            raise ValueError(
                f"{_NAME}: state_indices gives slot {shared[0]} to several rows, but each needs "
                "its own. Mark a padding row with -1."
            )


def _sequences(given: Sequences, x: jax.Array, channels: int, geometry: Geometry) -> Sequences:
    batch, length, state = x.shape[0], x.shape[geometry.length_axis], given.initial_state
    if state is not None:
        state = arguments.float_array(_NAME, "initial_state", state)
        is_pool = given.state_indices is not None and state.ndim == 3
        shape = geometry.ordered(state.shape[0] if is_pool else batch, channels, geometry.low)
        checks.state_of(_NAME, state, x, shape, f"(width - 1) * dilation = {geometry.low}")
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
    indices = _integers("state_indices", given.state_indices, (batch,), "[batch]")
    if indices is not None:
        _check_indices(given.state_indices, state)
    lengths = _integers("lengths", given.lengths, (batch,), "[batch]")
    if lengths is not None and isinstance(length, int) and arguments.is_readable(given.lengths):
        values = np.asarray(given.lengths)
        if ((values < 0) | (values > length)).any():
            raise ValueError(f"{_NAME}: lengths must lie in [0, {length}], got {values}.")
    return Sequences(
        _integers("segment_ids", given.segment_ids, (batch, length), "[batch, length]"),
        lengths,
        state,
        _integers("initial_segment_ids", given.initial_segment_ids, (batch,), "[batch]"),
        indices,
    )


@overload
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    return_state: Literal[False] = ...,
    split: None = ...,
    **options: Any,
) -> jax.Array: ...


@overload
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    return_state: Literal[True],
    split: None = ...,
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


@overload
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    split: int | Sequence[int],
    **options: Any,
) -> Any: ...


def causal_conv1d(  # type: ignore[misc]
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    dilation: int = 1,
    activation: str | tuple[str, float] | None = None,
    input_slice: slice | None = None,
    input_activation: str | tuple[Any, ...] | None = None,
    input_gate: ArrayLike | slice | None = None,
    gate: ArrayLike | slice | None = None,
    residual: ArrayLike | slice | None = None,
    split: int | Sequence[int] | None = None,
    segment_ids: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    initial_segment_ids: ArrayLike | None = None,
    state_indices: ArrayLike | None = None,
    return_state: bool = False,
    data_format: str = "NCL",
    implementation: str | None = "auto",
) -> Any:
    """A depthwise convolution in which each output sees only itself and earlier positions.

    Any way of cutting a sequence into chunks, with the state carried, gives the outputs and
    gradients of one call.

    Args:
      x: `[N, C, L]` or `[N, L, C]`, as `data_format` says.
      weight: `[C, K]` or `[C, 1, K]`.
      bias: `[C]`.
      dilation, activation, data_format, implementation: as in `conv1d`.
      input_slice, input_activation, input_gate, gate, residual, split: likewise. A state holds past
        values of `u`, the convolution's own input.
      segment_ids: `[N, L]`. No tap reaches across a change of id.
      lengths: `[N]`. Each row's returned state is taken at this length; 0 keeps the initial state.
      initial_state: the `(K - 1) * dilation` positions before `x`, in its layout and type.
      initial_segment_ids: `[N]`, the id of the position before `x`. Required when `segment_ids`
        and `initial_state` are both given.
      state_indices: `[N]`. `initial_state` is then a pool, and each row has the state in its slot.
        The state returned is the pool, updated in place if it is donated. A row whose index lies
        outside the pool starts from zeros and writes nothing.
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
    channels, reader = weight.shape[0], keywords.Reader(_NAME, x, data_format)
    fits = lambda: reader.fits(weight.shape[-1], weight.shape[-1], bias, input_slice)
    with checks.minding_flax(fits, "weight.T"):
        reader.input(input_slice, input_activation, input_gate, channels, f"weight {weight.shape}")
        checks.check_bias(_NAME, bias, channels)
    dilation = checks.step(_NAME, "dilation", dilation)
    geometry = Geometry(1, dilation, (weight.shape[-1] - 1) * dilation, 0, data_format == "NLC")
    given = Sequences(segment_ids, lengths, initial_state, initial_segment_ids, state_indices)
    layer = Causal(
        geometry,
        checks.activation_of(_NAME, activation),
        arguments.flag(_NAME, "return_state", return_state),
        arguments.implementation_of(_NAME, implementation),
    )
    neighbours = reader.output(gate, residual, split, channels, x.shape[geometry.length_axis])
    y, state = convolve(
        layer, x, weight, bias, _sequences(given, x, channels, geometry), neighbours
    )
    return (y, state) if return_state else y
