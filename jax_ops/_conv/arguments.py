"""Checks of the arguments that the convolutions share."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jax_ops._conv.geometry import ACTIVATIONS, Activation
from jax_ops._core import arguments

MAX_STEP = 1 << 30
_FORMATS = dict.fromkeys(["NCL", "NCW", "channels_first"], "NCL") | dict.fromkeys(
    ["NLC", "NWC", "channels_last"], "NLC"
)
_NAMED = {name: name for name in ACTIVATIONS if name not in (None, "leaky_relu", "snake")} | {
    "swish": "silu"
}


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
            "2 without the batch."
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


@contextlib.contextmanager
def minding_flax(would_fit: Callable[[], bool], transposed: str) -> Iterator[None]:
    """Adds advice to an error, if the weight `would_fit` when read in Flax's order."""
    try:
        yield
    except ValueError as error:
        if not would_fit():
            raise
        advice = f"If weight is in Flax's order, [width, in, out], pass {transposed}."
        raise ValueError(f"{error} {advice}") from None


def check_bias(function: str, bias: Any, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(
            f"{function}: bias has shape {bias.shape}, but must be ({channels},): one value for "
            "each output channel."
        )


def state_of(function: str, value: Any, x: jax.Array, shape: tuple[int, ...], count: str) -> Any:
    """`count` says how many positions it has."""
    if value is None:
        return None
    state = arguments.float_array(function, "initial_state", value)
    if state.dtype != x.dtype:
        raise TypeError(
            f"{function}: initial_state has type {state.dtype}, but must have x's, {x.dtype}."
        )
    if state.shape != shape:
        raise ValueError(
            f"{function}: initial_state has shape {state.shape}, but must be {shape}: the {count} "
            "positions before x, in x's layout."
        )
    return state


def data_format_of(function: str, value: Any) -> str:
    return _FORMATS[arguments.option(function, "data_format", value, _FORMATS)]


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


def activation_of(
    function: str, value: Any, argument: str = "activation", others: str = ""
) -> Activation:
    """`others` lists what else the argument could have been."""
    if value is None:
        return Activation()
    if isinstance(value, str) and value.lower() in _NAMED:
        return Activation(_NAMED[value.lower()])
    if isinstance(value, list | tuple) and len(value) == 2:
        name, slope = value
        if (
            isinstance(name, str)
            and name.lower() == "leaky_relu"
            and isinstance(slope, numbers.Real)
        ):
            return Activation("leaky_relu", float(slope))
    names = ", ".join(f'"{name}"' for name in _NAMED)
    raise ValueError(
        f'{function}: {argument} must be None, {names}{others} or ("leaky_relu", slope), got '
        f"{value!r:.80}."
    )
