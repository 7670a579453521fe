"""`conv_transpose1d`: the input gradient of the convolution that takes its output back to `x`."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import jax
from jax.typing import ArrayLike

from jax_ops._conv import arguments as checks
from jax_ops._conv import keywords
from jax_ops._conv.geometry import Geometry
from jax_ops._conv.layer import Layer
from jax_ops._conv.mesh import convolve
from jax_ops._conv.precision import precision_of
from jax_ops._conv.stream import convolve_chunk
from jax_ops._core import arguments

_NAME = "conv_transpose1d"


def _trims(padding: tuple[int, int] | str, excess: int) -> tuple[int, int]:
    if not isinstance(padding, str):
        return padding
    low = 0 if padding == "causal" else max(excess, 0) // 2
    return low, excess - low


@overload
def conv_transpose1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    return_state: Literal[False] = ...,
    **options: Any,
) -> jax.Array: ...


@overload
def conv_transpose1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    return_state: Literal[True],
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


def conv_transpose1d(  # type: ignore[misc]
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int] | Sequence[Sequence[int]] = 0,
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    data_format: str = "NCL",
    padding_mode: str = "zeros",
    input_activation: str | tuple[Any, ...] | None = None,
    activation: str | tuple[str, float] | None = None,
    residual: ArrayLike | slice | None = None,
    initial_state: ArrayLike | None = None,
    return_state: bool = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = "auto",
) -> Any:
    """One-dimensional transposed convolution, as `torch.nn.functional.conv_transpose1d`.

    Args:
      x: `[N, C, L]` or `[N, L, C]`, as `data_format` says; `N` may be absent.
      weight: `[C, O / groups, K]`, in both formats.
      bias: `[O]`.
      stride, dilation: positive ints.
      padding: how much is trimmed from the output: an int, `(low, high)` or `"valid"`. `"same"` and
        `"causal"` give a length of `L * stride`; the second trims on the right alone.
      output_padding: positions added on the right, fewer than `stride` or `dilation`.
      groups: divides `C`.
      padding_mode: how `x` goes on past its ends: `"zeros"`, `"reflect"`, `"replicate"` or
        `"circular"`. The output's length stays the same.
      data_format, input_activation, activation, residual, precision: as in `conv1d`.
      initial_state: the `(K - 1) * dilation // stride` inputs before this chunk, after their
        activation, in `x`'s layout and type. It needs `padding="causal"`.
      return_state: if true, the result is `(y, state)`.
      implementation: `"auto"`, `"cuda"` or `"xla"`.

    Returns:
      An array of `x`'s type and format.
    """
    x, weight, bias = checks.operands(_NAME, x, weight, bias)
    data_format = checks.data_format_of(_NAME, data_format)
    checks.check_ranks(_NAME, x, weight, data_format, "[in channels, out channels / groups, width]")
    groups = arguments.integer(_NAME, "groups", groups, 1)
    channels, outs, width = weight.shape
    reader = keywords.Reader(_NAME, x, data_format)
    fits = lambda: groups == 1 and reader.fits(outs, width, bias)
    with checks.minding_flax(fits, "weight[::-1].transpose(1, 2, 0)"):
        if channels % groups:
            raise ValueError(
                f"{_NAME}: groups={groups} must divide the {channels} input channels of weight "
                f"{weight.shape}."
            )
        reader.input(None, input_activation, None, channels, f"weight {weight.shape}")
        checks.check_bias(_NAME, bias, outs * groups)

    stride = checks.step(_NAME, "stride", stride)
    dilation = checks.step(_NAME, "dilation", dilation)
    extra = checks.step(_NAME, "output_padding", output_padding, 0)
    sides = checks.padding_of(_NAME, padding)
    if extra and isinstance(sides, str):
        raise ValueError(
            f'{_NAME}: padding="{sides}" sets the length, so output_padding must be 0, got {extra}.'
        )
    if extra >= max(stride, dilation):
        raise ValueError(
            f"{_NAME}: output_padding={extra} must be less than stride={stride} or "
            f"dilation={dilation}."
        )
    reach = (width - 1) * dilation
    excess = reach + 1 - stride
    low, high = _trims(sides, excess)
    whole = x.shape[-2 if data_format == "NLC" else -1] * stride + excess + extra
    if whole < low + high:
        raise ValueError(
            f"{_NAME}: padding={padding!r} trims {low + high} positions, but x of shape {x.shape} "
            f"gives only {whole}. Trim fewer."
        )
    geometry = Geometry(stride, dilation, low, high - extra, data_format == "NLC")
    layer = Layer(
        geometry,
        groups,
        checks.activation_of(_NAME, activation),
        precision_of(_NAME, precision),
        arguments.implementation_of(_NAME, implementation),
        transposed=True,
        **reader.padding(
            padding_mode, (reach - low) // stride, (reach - geometry.high) // stride, initial_state
        ),
    )
    neighbours = reader.output(None, residual, None, outs * groups, whole - low - high)
    return_state = arguments.flag(_NAME, "return_state", return_state)
    if initial_state is None and not return_state:
        return convolve(layer, x, weight, bias, neighbours)[0]
    if (low, high - extra) != (0, excess):
        raise ValueError(f'{_NAME}: a state needs padding="causal", got {padding!r}.')
    kept = reach // stride
    state = reader.state(initial_state, channels, kept, "(width - 1) * dilation // stride")
    y, state = convolve_chunk(layer, kept, return_state, x, weight, bias, neighbours, state)
    return (y, state) if return_state else y
