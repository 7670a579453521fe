"""`conv_transpose1d`: the input gradient of the convolution that takes its output back to `x`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._conv import arguments as checks
from jax_ops._conv.dense import DenseTranspose
from jax_ops._conv.depthwise import DepthwiseTranspose
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._conv.precision import precision_of
from jax_ops._core import arguments
from jax_ops._core.autodiff import apply
from jax_ops._core.kernel import Implementation

_NAME = "conv_transpose1d"


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _transpose(
    x: jax.Array, weight: jax.Array, bias: Any, kernel: DenseTranspose, chosen: Implementation
) -> jax.Array:
    if x.ndim == 2:
        return _transpose(x[None], weight, bias, kernel, chosen)[0]
    is_dense = weight.shape[:2] != (kernel.groups, 1)
    dtype = kernel.precision.working_type(x, weight, rounds_weight=is_dense)
    signal, taps, offsets = checks.in_type(dtype, x, weight, bias)
    if is_dense:
        y = apply(kernel, signal, taps, offsets, implementation=chosen)[0]
    else:
        depthwise = DepthwiseTranspose(kernel.geometry, Activation(), kernel.length)
        operands = None, jnp.squeeze(taps, 1), offsets, None, None, signal
        y = apply(depthwise, *operands, implementation=chosen)[0]
    return arguments.weakened(y.astype(x.dtype), arguments.are_weak(x, weight, bias))


def _trims(padding: tuple[int, int] | str, excess: int) -> tuple[int, int]:
    if not isinstance(padding, str):
        return padding
    low = 0 if padding == "causal" else max(excess, 0) // 2
    return low, excess - low


def conv_transpose1d(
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
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = "auto",
) -> jax.Array:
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
      data_format: `"NCL"` or `"NLC"`.
      precision: as in `conv1d`.
      implementation: `"auto"`, `"cuda"` or `"xla"`.

    Returns:
      An array of `x`'s type and format.
    """
    x, weight, bias = checks.operands(_NAME, x, weight, bias)
    data_format = checks.data_format_of(_NAME, data_format)
    checks.check_ranks(_NAME, x, weight, data_format, "[in channels, out channels / groups, width]")
    groups = arguments.integer(_NAME, "groups", groups, 1)
    channels, outs, width = weight.shape
    if channels % groups:
        raise ValueError(
            f"{_NAME}: groups={groups} must divide the {channels} input channels of weight "
            f"{weight.shape}."
        )
    checks.check_channels(_NAME, x, data_format, channels, f"weight {weight.shape}")
    checks.check_bias(_NAME, bias, outs * groups)

    stride, dilation = (
        checks.step(_NAME, "stride", stride),
        checks.step(_NAME, "dilation", dilation),
    )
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
    excess = (width - 1) * dilation + 1 - stride
    low, high = _trims(sides, excess)
    whole = x.shape[-2 if data_format == "NLC" else -1] * stride + excess + extra
    if whole < low + high:
        raise ValueError(
            f"{_NAME}: padding={padding!r} trims {low + high} positions, but x of shape {x.shape} "
            f"gives only {whole}. Trim fewer."
        )
    geometry = Geometry(stride, dilation, low, high - extra, data_format == "NLC")
    kernel = DenseTranspose(geometry, groups, precision_of(_NAME, precision), whole - low - high)
    return _transpose(x, weight, bias, kernel, arguments.implementation_of(_NAME, implementation))
