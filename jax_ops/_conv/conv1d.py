"""`conv1d`: checks its arguments and picks the depthwise or the dense path."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._conv import arguments as checks
from jax_ops._conv.dense import Dense
from jax_ops._conv.depthwise import Depthwise
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._conv.precision import Precision, precision_of
from jax_ops._core import arguments
from jax_ops._core.autodiff import apply
from jax_ops._core.kernel import Implementation, Kernel

_FAN_OUT = 8
_JNP_MODES = {"zeros": None, "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Options(NamedTuple):
    geometry: Geometry
    groups: int
    padding_mode: str
    activation: Activation
    precision: Precision
    implementation: Implementation


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _conv1d(x: jax.Array, weight: jax.Array, bias: Any, options: _Options) -> jax.Array:
    if x.ndim == 2:
        return _conv1d(x[None], weight, bias, options)[0]
    geometry, groups, padding_mode, activation, precision, implementation = options
    if mode := _JNP_MODES[padding_mode]:
        added = max(geometry.low, 0), max(geometry.high, 0)
        x = jnp.pad(x, geometry.ordered((0, 0), (0, 0), added), mode)
        geometry = geometry._replace(low=min(geometry.low, 0), high=min(geometry.high, 0))
    # One channel fans out faster on tensor cores, wherever they may be used.
    dtype = precision.working_type(x, weight, rounds_weight=True)
    unrounded = dtype == np.float64 or (dtype == np.float32 and precision.is_exact)
    is_dense = weight.shape[1] != 1 or (
        groups == 1 and weight.shape[0] >= _FAN_OUT and not unrounded
    )
    signal, *parameters = checks.in_type(
        precision.working_type(x, weight, is_dense), x, weight, bias
    )
    kernel: Kernel = Dense(geometry, groups, precision, activation)
    if not is_dense:
        kernel = Depthwise(geometry, activation)
        parameters = [jnp.squeeze(parameters[0], 1), parameters[1], None, None]
    y = apply(kernel, signal, *parameters, implementation=implementation)[0]
    return arguments.weakened(y.astype(x.dtype), arguments.are_weak(x, weight, bias))


def _sides(padding: tuple[int, int] | str, length: int, reach: int, stride: int) -> tuple[int, int]:
    if not isinstance(padding, str):
        return padding
    if padding == "causal":
        return reach, 0
    total = max(reach - (length - 1) % stride, 0)
    return total // 2, total - total // 2


def conv1d(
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
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = "auto",
) -> jax.Array:
    """One-dimensional cross-correlation, with its bias and activation.

    Args:
      x: `[N, C, L]` or `[N, L, C]`, as `data_format` says; `N` may be absent.
      weight: `[O, C / groups, K]`, in both formats.
      bias: `[O]`.
      stride, dilation: positive ints.
      padding: an int, `(low, high)`, `"valid"`, `"same"` or `"causal"`. Negative padding crops.
      groups: divides `C` and `O`. The convolution is depthwise when it equals `C`.
      data_format: `"NCL"` or `"NLC"`.
      padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
      activation: None, `"silu"`, `"relu"`, `"gelu"`, `"gelu_tanh"` or `("leaky_relu", slope)`.
      precision: as in `lax.conv_general_dilated`. Depthwise convolutions never round an operand.
      implementation: `"auto"`, `"cuda"` or `"xla"`.

    Returns:
      An array of `x`'s type and format.
    """
    x, weight, bias = checks.operands("conv1d", x, weight, bias)
    data_format = checks.data_format_of("conv1d", data_format)
    checks.check_ranks(
        "conv1d", x, weight, data_format, "[out channels, in channels / groups, width]"
    )
    groups = arguments.integer("conv1d", "groups", groups, 1)
    out_channels, group_channels, width = weight.shape
    if out_channels % groups:
        raise ValueError(
            f"conv1d: groups={groups} must divide the {out_channels} output channels of weight "
            f"{weight.shape}."
        )
    needed_by = f"weight {weight.shape} with groups={groups}"
    checks.check_channels("conv1d", x, data_format, group_channels * groups, needed_by)
    checks.check_bias("conv1d", bias, out_channels)

    stride, dilation = (
        checks.step("conv1d", "stride", stride),
        checks.step("conv1d", "dilation", dilation),
    )
    length = x.shape[-2 if data_format == "NLC" else -1]
    low, high = _sides(checks.padding_of("conv1d", padding), length, (width - 1) * dilation, stride)
    padding_mode = arguments.option("conv1d", "padding_mode", padding_mode, _JNP_MODES)
    if padding_mode != "zeros" and length == 0 and max(low, high) > 0:
        raise ValueError(
            f'conv1d: padding_mode="{padding_mode}" has nothing to repeat in x of shape '
            f'{x.shape}. Use "zeros".'
        )
    options = _Options(
        Geometry(stride, dilation, low, high, data_format == "NLC"),
        groups,
        padding_mode,
        checks.activation_of("conv1d", activation),
        precision_of("conv1d", precision),
        arguments.implementation_of("conv1d", implementation),
    )
    return _conv1d(x, weight, bias, options)
