"""`conv1d`: its arguments."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import jax
from jax.typing import ArrayLike

from jax_ops._conv import arguments as checks
from jax_ops._conv import keywords
from jax_ops._conv.carve import carved, free_channels
from jax_ops._conv.geometry import Geometry
from jax_ops._conv.layer import Layer
from jax_ops._conv.mesh import convolve
from jax_ops._conv.neighbours import Neighbours, Span
from jax_ops._conv.precision import precision_of
from jax_ops._conv.stream import convolve_chunk
from jax_ops._core import arguments


def _sides(padding: tuple[int, int] | str, length: int, reach: int, stride: int) -> tuple[int, int]:
    if not isinstance(padding, str):
        return padding
    if padding == "causal":
        return reach, 0
    total = max(reach - (length - 1) % stride, 0)
    return total // 2, total - total // 2


def _check_stream(layer: Layer, reach: int, length: int, return_state: bool) -> None:
    stride, _, low, high, _ = layer.geometry
    least = max(reach + 1 - stride, 0)
    if high or not least <= low <= reach:
        raise ValueError(
            f'conv1d: a state needs padding="causal", or (low, 0) with low from {least} to '
            f"{reach}, but the padding is ({low}, {high})."
        )
    if return_state and length % stride != 0:
        raise ValueError(
            f"conv1d: x has {length} positions, but a chunk that returns a state needs a multiple "
            f"of stride={stride}. Keep the rest for the next chunk."
        )


def _with_input(
    layer: Layer,
    x: jax.Array,
    weight: jax.Array,
    bias: Any,
    neighbours: Neighbours,
    part: Span,
    axis: int,
) -> tuple[Any, jax.Array]:
    """y, and that part of x."""
    if part == Span() and not neighbours.input_slice:
        return convolve(layer, x, weight, bias, neighbours.replace(hands_on=True))
    channels, free = part.within(x.shape[axis]), free_channels(neighbours, jax.typeof(x), axis)
    if not channels or not free.issuperset(channels):
        return convolve(layer, x, weight, bias, neighbours)[0], part.of(x, axis)
    x, sibling, *_ = carved(x, axis, free, [channels])
    return convolve(layer, x, weight, bias, neighbours.replace(leaves_gaps=True))[0], sibling


@overload
def conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    return_state: Literal[False] = ...,
    return_input: Literal[False] = ...,
    split: None = ...,
    **options: Any,
) -> jax.Array: ...


@overload
def conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    return_state: Literal[True],
    return_input: Literal[False] = ...,
    split: None = ...,
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


@overload
def conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    split: int | Sequence[int] | None = ...,
    **options: Any,
) -> Any: ...


def conv1d(  # type: ignore[misc]
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int] | Sequence[Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    data_format: str = "NCL",
    padding_mode: str = "zeros",
    activation: str | tuple[str, float] | None = None,
    input_slice: slice | None = None,
    input_activation: str | tuple[Any, ...] | None = None,
    input_gate: ArrayLike | slice | None = None,
    gate: ArrayLike | slice | None = None,
    residual: ArrayLike | slice | None = None,
    split: int | Sequence[int] | None = None,
    initial_state: ArrayLike | None = None,
    return_state: bool = False,
    return_input: bool | slice = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = "auto",
) -> Any:
    """One-dimensional cross-correlation, with the work around it.

        u = input_gate * input_activation(x[input_slice])
        y = gate * activation(conv(u) + bias) + residual

    Args:
      x: `[N, C, L]` or `[N, L, C]`, as `data_format` says; `N` may be absent.
      weight: `[O, C / groups, K]`, in both formats.
      bias: `[O]`.
      stride, dilation: positive ints.
      padding: an int, `(low, high)`, `"valid"`, `"same"` or `"causal"`. Negative padding crops.
      groups: divides `C` and `O`. The convolution is depthwise when it equals `C`.
      data_format: `"NCL"` (or `"NCW"`, `"channels_first"`) or `"NLC"` (or `"NWC"`,
        `"channels_last"`).
      padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
      activation: None, `"silu"` (or `"swish"`), `"relu"`, `"gelu"`, `"gelu_tanh"`, `"elu"`,
        `"tanh"`, `"sigmoid"` or `("leaky_relu", slope)`.
      input_slice: the channels of `x` to convolve.
      input_activation: any `activation`, `"glu"`, `("snake", alpha)` or `("snake", alpha, beta)`.
      input_gate, gate, residual: an array of exactly `u`'s or `y`'s shape and `x`'s type, or a
        slice of `x`'s channels.
      split: sizes along `y`'s channels, as `jax_ops.split` takes them.
      initial_state: the values of `u` before this chunk, in `x`'s layout and type. They stand in
        for the padding, which must be on the left alone.
      return_state: if true, the result is `(y, state)`, and `L` must be a multiple of `stride`.
      return_input: true for `x`, or a slice for some of its channels, as the last result.
        Use that one beside the layer, and its gradient needs no pass to join the layer's.
      precision: as in `lax.conv_general_dilated`. Depthwise convolutions never round an operand.
      implementation: `"auto"`, `"cuda"` or `"xla"`.

    Returns:
      An array of `x`'s type and format or, with `split`, a list of them.
    """
    x, weight, bias = checks.operands("conv1d", x, weight, bias)
    data_format = checks.data_format_of("conv1d", data_format)
    checks.check_ranks(
        "conv1d", x, weight, data_format, "[out channels, in channels / groups, width]"
    )
    groups = arguments.integer("conv1d", "groups", groups, 1)
    out_channels, group_channels, width = weight.shape
    reader = keywords.Reader("conv1d", x, data_format)
    fits = lambda: (
        width % groups == 0 and reader.fits(group_channels * groups, width, bias, input_slice)
    )
    with checks.minding_flax(fits, "weight.transpose(2, 1, 0)"):
        if out_channels % groups:
            raise ValueError(
                f"conv1d: groups={groups} must divide the {out_channels} output channels of weight "
                f"{weight.shape}."
            )
        needed_by = f"weight {weight.shape} with groups={groups}"
        reader.input(input_slice, input_activation, input_gate, group_channels * groups, needed_by)
        checks.check_bias("conv1d", bias, out_channels)

    stride = checks.step("conv1d", "stride", stride)
    dilation = checks.step("conv1d", "dilation", dilation)
    length = x.shape[-2 if data_format == "NLC" else -1]
    low, high = _sides(checks.padding_of("conv1d", padding), length, (width - 1) * dilation, stride)
    layer = Layer(
        Geometry(stride, dilation, low, high, data_format == "NLC"),
        groups,
        checks.activation_of("conv1d", activation),
        precision_of("conv1d", precision),
        arguments.implementation_of("conv1d", implementation),
        **reader.padding(padding_mode, low, high, initial_state),
    )
    neighbours = reader.output(gate, residual, split, out_channels, layer.out_length(length, width))
    return_state = arguments.flag("conv1d", "return_state", return_state)
    returned = reader.returned(return_input)
    if initial_state is None and not return_state:
        if returned:
            return _with_input(layer, x, weight, bias, neighbours, returned, reader.axis)
        return convolve(layer, x, weight, bias, neighbours)[0]
    _check_stream(layer, (width - 1) * dilation, length, return_state)
    state = reader.state(initial_state, group_channels * groups, low, "padding")
    y, state = convolve_chunk(layer, low, return_state, x, weight, bias, neighbours, state)
    others = [state] * return_state + ([returned.of(x, reader.axis)] if returned else [])
    return (y, *others) if others else y
