"""Checks the keywords that name a convolution's neighbours."""

from typing import Any

import jax
import numpy as np

from jax_ops._conv import arguments as checks
from jax_ops._conv.geometry import Activation
from jax_ops._conv.layer import JNP_MODES
from jax_ops._conv.neighbours import Neighbours, Span
from jax_ops._core import arguments
from jax_ops._split import sizes_of


class Reader:
    """First `input` gives u's shape, and then `output` takes y's."""

    def __init__(self, function: str, x: jax.Array, data_format: str) -> None:
        self.function, self.x, self.data_format = function, x, data_format
        self.axis = x.ndim - (1 if data_format == "NLC" else 2)
        self.found = Neighbours()

    def fits(self, channels: int, outs: int, bias: Any, input_slice: Any = None) -> bool:
        """Whether a layer from so many `channels` to `outs` suits x and the bias."""
        given = range(self.x.shape[self.axis])
        given = given if input_slice is None else self._channels("input_slice", input_slice)
        return len(given) == channels and (bias is None or bias.shape == (outs,))

    def state(self, value: Any, channels: int, kept: int, count: str) -> Any:
        shape = self._signal_shape(channels, kept)
        return checks.state_of(self.function, value, self.x, shape, f"{count} = {kept}")

    def padding(self, mode: Any, low: int, high: int, state: Any) -> dict[str, Any]:
        """The fields of a `Layer` whose windows reach so far past the ends of x."""
        mode = arguments.option(self.function, "padding_mode", mode, JNP_MODES)
        added = (0, 0) if mode == "zeros" else (max(low, 0), max(high, 0))
        length = self.x.shape[-2 if self.data_format == "NLC" else -1]
        if any(added) and length == 0 and state is None:
            raise ValueError(
                f'{self.function}: padding_mode="{mode}" has nothing to repeat in x of shape '
                f'{self.x.shape}. Use "zeros".'
            )
        return {"padding_mode": mode, "added": added}

    def returned(self, value: Any) -> Span | None:
        """The part of x that `return_input` asks for."""
        if isinstance(value, slice):
            return self._span(self._channels("return_input", value))
        return Span() if arguments.flag(self.function, "return_input", value) else None

    def _signal_shape(self, channels: int, length: int) -> tuple[int, ...]:
        inner = (length, channels) if self.data_format == "NLC" else (channels, length)
        return (*self.x.shape[:-2], *inner)

    def _resized(self, channels: int) -> tuple[int, ...]:
        return (*self.x.shape[: self.axis], channels, *self.x.shape[self.axis + 1 :])

    def _span(self, channels: range) -> Span:
        whole = channels == range(self.x.shape[self.axis])
        return Span() if whole else Span(channels.start, channels.stop)

    def _channels(self, name: str, value: Any) -> range:
        count = self.x.shape[self.axis]
        if not isinstance(value, slice):
            raise TypeError(
                f"{self.function}: {name} must be a slice of x's channels, such as "
                f"slice(0, 8), got {value!r:.80}."
            )
        start, stop, step = (
            None if n is None else arguments.integer(self.function, f"a bound of {name}", n)
            for n in (value.start, value.stop, value.step)
        )
        channels = range(count)[start:stop]
        if (
            step not in (None, 1)
            or any(abs(n or 0) > count for n in (start, stop))
            or channels.start > channels.stop
        ):
            raise ValueError(
                f"{self.function}: {name} is {value}, but must have a step of 1 and lie within the "
                f'{count} channels of x (shape {self.x.shape}, data_format="{self.data_format}").'
            )
        return channels

    def _signal(self, name: str, value: Any, shape: tuple[int, ...], like: str) -> Any:
        if value is None:
            return None
        found: Any
        value = slice(None) if value is self.x else value
        if isinstance(value, slice):
            channels = self._channels(name, value)
            found, given = self._span(channels), self._resized(len(channels))
        else:
            found = arguments.float_array(self.function, name, value)
            given = found.shape
            if found.dtype != self.x.dtype:
                raise TypeError(
                    f"{self.function}: {name} has type {found.dtype}, but must have x's, "
                    f"{self.x.dtype}. Convert it with astype."
                )
        if given != shape:
            raise ValueError(
                f"{self.function}: {name} has shape {given}, but must have exactly that of "
                f"{like}, {shape}."
            )
        return found

    def _snake(self, parameters: Any, channels: int) -> None:
        for name, value in zip(("alpha", "beta"), parameters, strict=False):
            array = arguments.float_array(self.function, f"snake's {name}", value)
            if (array.dtype == np.float64) != (self.x.dtype == np.float64):
                raise TypeError(
                    f"{self.function}: snake's {name} has type {array.dtype} and x has "
                    f"{self.x.dtype}, but float64 mixes with no other type. Convert one with "
                    "astype."
                )
            if array.shape != (channels,):
                raise ValueError(
                    f"{self.function}: snake's {name} has shape {array.shape}, but must be "
                    f"({channels},): one value for each input channel."
                )
            self.found = self.found.replace(**{name: array})

    def input(
        self, input_slice: Any, activation: Any, gate: Any, needed: int, needed_by: str
    ) -> None:
        """`needed_by` needs `needed` channels."""
        count = self.x.shape[self.axis]
        channels = (
            range(count) if input_slice is None else self._channels("input_slice", input_slice)
        )
        listed = isinstance(activation, list | tuple) and len(activation) in (2, 3)
        name = activation[0] if listed else activation
        name = name.lower() if isinstance(name, str) else None
        halves = name == "glu" and not listed
        if input_slice is None and not halves:
            checks.check_channels(self.function, self.x, self.data_format, needed, needed_by)
        elif len(channels) != needed * (1 + halves):
            given = "x" if input_slice is None else f"input_slice={input_slice}"
            raise ValueError(
                f"{self.function}: {given} has {len(channels)} channels (x has "
                f'shape {self.x.shape}, data_format="{self.data_format}") but {needed_by} needs '
                f"{needed * (1 + halves)}{' before glu halves them' * halves}."
            )
        if listed and name == "snake":
            self._snake(activation[1:], needed)
            chosen = Activation("snake")
        elif halves:
            chosen = Activation("glu")
        else:
            chosen = checks.activation_of(
                self.function,
                activation,
                "input_activation",
                ', "glu", ("snake", alpha), ("snake", alpha, beta)',
            )
        gate = self._signal("input_gate", gate, self._resized(needed), "the convolution's input")
        if halves and gate is None:
            chosen = Activation("sigmoid")
            gate, channels = self._span(channels[:needed]), channels[needed:]
        self.found = self.found.replace(
            input_slice=None if channels == range(count) else self._span(channels),
            input_activation=chosen if chosen.name else None,
            input_gate=gate,
        )

    def output(
        self, gate: Any, residual: Any, split: Any, channels: int, length: int
    ) -> Neighbours:
        shape = self._signal_shape(channels, length)
        where = f"the channel axis of the result (shape {shape}) has {channels}"
        gate = self._signal("gate", gate, shape, "the result")
        residual = self._signal("residual", residual, shape, "the result")
        sizes = None if split is None else sizes_of(self.function, "split", split, channels, where)
        return self.found.replace(gate=gate, residual=residual, split=sizes)
