"""Checks of the arguments that the convolutions share."""

import numbers
from typing import Any

import jax
import numpy as np

from jax_ops._conv.geometry import ACTIVATIONS, Activation
from jax_ops._core import arguments

MAX_STEP = 1 << 30


def operands(function: str, x: Any, weight: Any, bias: Any) -> tuple[jax.Array, jax.Array, Any]:
    x = arguments.float_array(function, "x", x)
    weight = arguments.float_array(function, "weight", weight)
    bias = None if bias is None else arguments.float_array(function, "bias", bias)
    for name, array in (("weight", weight), ("bias", bias)):
        if array is not None and (array.dtype == np.float64) != (x.dtype == np.float64):
            raise TypeError(
                f"{function}: {name} has type {array.dtype} and x has {x.dtype}, but float64 mixes "
                "with no other type. Convert one with astype."
            )
    return x, weight, bias


def in_type(dtype: np.dtype, x: jax.Array, *parameters: Any) -> list[Any]:
    """The operands for a convolution that works in `dtype`. Only float64 takes no other type."""
    if dtype == np.float64:
        return jax.tree.map(lambda array: array.astype(dtype), [x, *parameters])
    return [x.astype(dtype), *parameters]


def check_ranks(
    function: str, x: jax.Array, weight: jax.Array, data_format: str, layout: str
) -> None:
    if x.ndim not in (2, 3):
        raise ValueError(
            f'{function}: x has shape {x.shape}, but data_format="{data_format}" needs 3 axes, or '
            "2 "
            "without the batch."
        )
    if weight.ndim != 3 or weight.shape[2] == 0:
        raise ValueError(
            f"{function}: weight has shape {weight.shape}, but must be {layout} with a width of 1 "
            "or more."
        )


def check_channels(
    function: str, x: jax.Array, data_format: str, needed: int, needed_by: str
) -> None:
    last = data_format == "NLC"
    channels, length = x.shape[-1 if last else -2], x.shape[-2 if last else -1]
    if channels == needed:
        return
    other, order = ("NCL", "channels, length") if last else ("NLC", "length, channels")
    advice = f' If x is [batch, {order}], pass data_format="{other}".' if length == needed else ""
    raise ValueError(
        f'{function}: x has {channels} channels (shape {x.shape}, data_format="{data_format}") but '
        f"{needed_by} needs {needed}.{advice}"
    )


def check_bias(function: str, bias: Any, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(
            f"{function}: bias has shape {bias.shape}, but must be ({channels},): one value for "
            "each output channel."
        )


def data_format_of(function: str, value: Any) -> str:
    return arguments.option(function, "data_format", value, ("NCL", "NLC"))


def _unwrapped(value: Any) -> Any:
    return value[0] if arguments.is_sequence(value) and len(value) == 1 else value


def step(function: str, name: str, value: Any, low: int = 1) -> int:
    """A stride, a dilation or the like: an int, or a sequence of one."""
    number = arguments.integer(function, name, _unwrapped(value), low)
    if number > MAX_STEP:
        raise ValueError(f"{function}: {name} must be at most 2**30, got {number}.")
    return number


def padding_of(function: str, value: Any) -> tuple[int, int] | str:
    """(low, high), or "same" or "causal"."""
    if isinstance(value, str):
        name = arguments.option(function, "padding", value, ("valid", "same", "causal"))
        return (0, 0) if name == "valid" else name
    inner = _unwrapped(value)
    pair = inner if arguments.is_sequence(inner) else (inner, inner)
    if len(pair) != 2:
        raise ValueError(
            f'{function}: padding must be an int, (low, high), "valid", "same" or "causal", got '
            f"{value!r:.80}."
        )
    low, high = (arguments.integer(function, "padding", side) for side in pair)
    return low, high


def activation_of(function: str, value: Any) -> Activation:
    if value is None:
        return Activation()
    if isinstance(value, str) and value.lower() in ACTIVATIONS[:-1]:
        return Activation(value.lower())
    if isinstance(value, list | tuple) and len(value) == 2:
        name, slope = value
        if (
            isinstance(name, str)
            and name.lower() == "leaky_relu"
            and isinstance(slope, numbers.Real)
        ):
            return Activation("leaky_relu", float(slope))
    raise ValueError(
        f'{function}: activation must be None, "silu", "relu", "gelu", "gelu_tanh" or '
        f'("leaky_relu", slope), got {value!r:.80}.'
    )
