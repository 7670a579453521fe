"""The work around a convolution, and how it runs as plain JAX where no kernel takes it in.

u = input_gate * input_activation(x[input_slice])
y = gate * activation(conv(u) + bias) + residual
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._core import dispatch
from jax_ops._core.kernel import Arrays, accumulator
from jax_ops._core.sharding import agreed
from jax_ops._split import Split

# In the order in which they happen.
BEFORE, AFTER = ("input_slice", "input_activation", "input_gate"), ("gate", "residual", "split")
# The prefix of the nested `jit` by which `explain` finds the parts that were not fused.
BESIDE_PREFIX = "jax_ops_beside_"

GLU = Activation("glu")
_STATIC = {"static": True}
# In a model, a pass over fewer finds most of them in L2.
_CACHED_MEGABYTES = 36


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Span:
    """Some channels of x. With no `stop` it is all of them, on any device's piece of x too."""

    start: int = 0
    stop: int | None = None

    def within(self, channels: int) -> range:
        return range(self.start, channels if self.stop is None else self.stop)

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        if self.stop is None:
            return x
        sizes = self.start, self.stop - self.start, x.shape[axis] - self.stop
        return _cut(x, sizes, axis)[1]


def snake(x: jax.Array, alpha: jax.Array, beta: jax.Array) -> jax.Array:
    return x + jnp.sin(alpha * x) ** 2 / beta


def _alike(*arrays: jax.Array) -> Arrays:
    return agreed(list(arrays), [(0, 1, 2)] * len(arrays))


def _cut(x: jax.Array, sizes: tuple[int, ...], axis: int) -> list[jax.Array]:
    """`lax.split`, along a sharded axis too."""
    return list(dispatch.run(Split(sizes, axis), x, implementation="xla"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Neighbours:
    """A gate or a residual is an array or a `Span`."""

    input_slice: Span | None = None
    input_activation: Activation | None = dataclasses.field(default=None, metadata=_STATIC)
    input_gate: Any = None
    gate: Any = None
    residual: Any = None
    split: tuple[int, ...] | None = dataclasses.field(default=None, metadata=_STATIC)
    alpha: Any = None
    beta: Any = None
    # Whether x is a result too, so that the kernel gets the gradient of a path around it.
    hands_on: bool = dataclasses.field(default=False, metadata=_STATIC)

    # Whether the gradient of x may hold anything in the channels that no slice reads.
    leaves_gaps: bool = dataclasses.field(default=False, metadata=_STATIC)

    def replace(self, **changes: Any) -> "Neighbours":
        return dataclasses.replace(self, **changes)

    @property
    def parts(self) -> list[str]:
        return [name for name in BEFORE + AFTER if getattr(self, name) is not None]

    @property
    def has_parts(self) -> bool:
        """Whether it reads or writes channels apart, which no device could find in its share."""
        spans = self.input_slice, self.input_gate, self.gate, self.residual
        is_sliced = any(isinstance(span, Span) and span.stop is not None for span in spans)
        return is_sliced or self.split is not None or self.input_activation == GLU

    def only(self, parts: Collection[str]) -> "Neighbours":
        dropped = [name for name in BEFORE + AFTER if name not in parts]
        dropped += ["alpha", "beta"] * ("input_activation" in dropped)
        return self.replace(**dict.fromkeys(dropped))

    def cut_from(self, x: jax.Array, axis: int) -> "Neighbours":
        """With arrays for the gates and the residual."""
        spans = {name: getattr(self, name) for name in ("input_gate", "gate", "residual")}
        return self.replace(
            **{name: span.of(x, axis) for name, span in spans.items() if isinstance(span, Span)}
        )

    def past_prologue(self, x: jax.Array, geometry: Geometry) -> "Neighbours":
        """What is left for a convolution of u, which has no x to take slices of."""
        return self.only(AFTER).cut_from(x, geometry.channel_axis)

    def described(self, x: Any, y: Any, channel: Any) -> "Neighbours":
        """With one of these for each array, as it is like x, like y, or one value a channel."""
        kinds = {"input_gate": x, "gate": y, "residual": y, "alpha": channel, "beta": channel}
        return self.replace(
            **{
                name: jax.tree.map(lambda _, kind=kind: kind, getattr(self, name))
                for name, kind in kinds.items()
            }
        )

    def snake_parameters(self, geometry: Geometry, dtype: Any) -> list[jax.Array]:
        alpha = geometry.per_channel(self.alpha.astype(dtype))
        return [
            alpha,
            alpha if self.beta is None else geometry.per_channel(self.beta.astype(dtype)),
        ]

    def before(self, x: jax.Array, geometry: Geometry) -> jax.Array:
        """u, unrounded."""
        axis, wide = geometry.channel_axis, accumulator(x.dtype)
        u = (self.input_slice or Span()).of(x, axis).astype(wide)
        activation = self.input_activation or Activation()
        if activation.name == "snake":
            u = snake(*_alike(u, *self.snake_parameters(geometry, wide)))
        elif activation.name == "glu":
            values, gates = _cut(u, (u.shape[axis] // 2,) * 2, axis)
            u = values * jax.nn.sigmoid(gates)
        else:
            u = activation.apply(u, x.dtype)
        gate = self.only(BEFORE).cut_from(x, axis).input_gate
        return u if gate is None else jnp.multiply(*_alike(u, gate.astype(wide)))

    def after(self, x: jax.Array, y: jax.Array, geometry: Geometry) -> list[jax.Array]:
        """The parts of y, rounded to x's type."""
        own, y = self.past_prologue(x, geometry), y.astype(accumulator(y.dtype))
        y = y if own.gate is None else y * own.gate.astype(y.dtype)
        y = (y if own.residual is None else y + own.residual.astype(y.dtype)).astype(x.dtype)
        return [y] if self.split is None else _cut(y, self.split, geometry.channel_axis)


@functools.cache
def _marked(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    def marked(*args: Any) -> Any:
        return function(*args)

    marked.__name__ = BESIDE_PREFIX + what.replace(", ", "__")
    return jax.jit(marked, static_argnums=0)


def beside(what: str, function: Callable[..., Any], static: Any, *arrays: Any) -> Any:
    """`function(static, *arrays)`, which `explain` lists as `what`."""
    return _marked(function, what)(static, *arrays)


def _before(geometry: Geometry, neighbours: Neighbours, x: jax.Array) -> jax.Array:
    return neighbours.before(x, geometry).astype(x.dtype)


def _after(geometry: Geometry, neighbours: Neighbours, x: jax.Array, y: jax.Array) -> Arrays:
    return neighbours.after(x, y, geometry)


def before_beside(neighbours: Neighbours, x: jax.Array, geometry: Geometry) -> jax.Array:
    own = neighbours.only(BEFORE)
    return beside(", ".join(own.parts), _before, geometry, own, x) if own.parts else x


def after_beside(neighbours: Neighbours, x: jax.Array, y: jax.Array, geometry: Geometry) -> Arrays:
    own = neighbours.only(AFTER)
    return beside(", ".join(own.parts), _after, geometry, own, x, y) if own.parts else [y]


def pass_microseconds(array: Any, sources: int = 0) -> float:
    """An H100's time for a pass of XLA's that reads and writes `array`, and reads more like it."""
    megabytes = (2 + sources) * math.prod(array.shape) * array.dtype.itemsize / 1e6
    return 2.5 + megabytes / (5 if megabytes < _CACHED_MEGABYTES else 3)
