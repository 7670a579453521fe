"""The static description of a convolution, shared by all its kernels."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import plans
from jax_ops._core.kernel import Shape, accumulator

_T = TypeVar("_T", bound=Hashable)

# In the order of the handlers' `activation` attribute.
ACTIVATIONS = (
    None,
    "silu",
    "relu",
    "gelu",
    "gelu_tanh",
    "leaky_relu",
    "elu",
    "tanh",
    "sigmoid",
    "snake",
)


# The kernels' formula: Abramowitz and Stegun 26.2.17, which is within 7.5e-8.
_CDF_SCALE = 0.2316419
_CDF_SERIES = 1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530


def _normal_pdf(x: jax.Array) -> jax.Array:
    return jnp.exp(-0.5 * x * x) * math.tau**-0.5


@jax.custom_jvp
def _normal_cdf(x: jax.Array) -> jax.Array:
    t = 1 / (1 + _CDF_SCALE * abs(x))
    series = jnp.zeros_like(x)
    for coefficient in _CDF_SERIES:
        series = (series + coefficient) * t
    tail = _normal_pdf(x) * series
    return jnp.where(x < 0, tail, 1 - tail)


_normal_cdf.defjvps(lambda dx, _, x: dx * _normal_pdf(x))


class Activation(NamedTuple):
    name: str | None = None
    slope: float = 0.0

    def apply(self, x: jax.Array, stored: Any = np.float32) -> jax.Array:
        """`x` comes from an array of the `stored` type, and the result goes to one."""
        match self.name:
            # Over 16-bit arrays, XLA's erfc takes twice as long as the memory does.
            case "gelu" if np.dtype(stored).itemsize == 2:
                return x * _normal_cdf(x)
            case "silu" | "relu" | "elu" | "tanh" | "sigmoid":
                return getattr(jax.nn, self.name)(x)
            case "gelu" | "gelu_tanh":
                return jax.nn.gelu(x, approximate=self.name == "gelu_tanh")
            case "leaky_relu":
                return jnp.where(x >= 0, x, self.slope * x)
        return x

    def rounded(self, x: jax.Array) -> jax.Array:
        """Of x's type."""
        if not self.name:
            return x
        return self.apply(x.astype(accumulator(x.dtype)), x.dtype).astype(x.dtype)

    def pull_back(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        """Unrounded."""
        dtype, wide = x.dtype, accumulator(dy.dtype)
        return jax.vjp(lambda x: self.apply(x, dtype), x.astype(wide))[1](dy.astype(wide))[0]

    def as_input(self) -> dict[str, Any]:
        """The attributes of a call that has it before the convolution."""
        if self.name is None:
            return {}
        return {"input_activation": ACTIVATIONS.index(self.name), "input_slope": self.slope}


class Geometry(NamedTuple):
    """Output `t` reads inputs `t * stride - low + k * dilation`."""

    stride: int
    dilation: int
    low: int
    high: int
    channels_last: bool

    @property
    def length_axis(self) -> int:
        return 1 if self.channels_last else 2

    @property
    def channel_axis(self) -> int:
        return 2 if self.channels_last else 1

    def ordered(self, batch: _T, channels: _T, length: _T) -> tuple[_T, _T, _T]:
        return (batch, length, channels) if self.channels_last else (batch, channels, length)

    def is_causal(self, width: int) -> bool:
        """Whether each input is the last of one output's window."""
        return (self.stride, self.low, self.high) == (1, (width - 1) * self.dilation, 0)

    def out_length(self, length: int, width: int) -> int:
        room = length + self.low + self.high - (width - 1) * self.dilation - 1
        return max(room // self.stride + 1, 0)

    def out_shape(self, x: Shape, out_channels: int, width: int) -> Shape:
        return self.ordered(x[0], out_channels, self.out_length(x[self.length_axis], width))

    def per_channel(self, values: jax.Array) -> jax.Array:
        """One value for each channel, shaped to broadcast against a signal."""
        return jax.lax.expand_dims(values, (0, self.length_axis))

    def attributes(self, activation: Activation) -> dict[str, Any]:
        return {
            "stride": self.stride,
            "dilation": self.dilation,
            "pad": self.low,
            "channels_last": self.channels_last,
            "activation": ACTIVATIONS.index(activation.name),
            "slope": activation.slope,
            **plans.forced(),
        }
