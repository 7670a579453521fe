"""What comes before a convolution, as a pass of its own. A snake has a kernel: XLA's is slow."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._conv.geometry import Geometry
from jax_ops._conv.neighbours import BEFORE, Neighbours, before_beside, snake
from jax_ops._core import extension
from jax_ops._core.autodiff import apply
from jax_ops._core.kernel import Arrays, Implementation, Kernel, Result, Run, Signature, Struct
from jax_ops._core.reduce import sum_workspace, summed_axes

_AXES = (0, 1, 2)


@dataclasses.dataclass(frozen=True)
class _Snake(Kernel):
    """alpha and beta are float32, and have x's rank."""

    operator = "conv1d"

    def can_share(self, slot: int) -> bool:
        return False


@dataclasses.dataclass(frozen=True)
class Snake(_Snake):
    """(x, alpha, beta) -> (u, x)"""

    target = "jax_ops_snake_v1"

    def signature(self, x: Struct, alpha: Struct, beta: Struct) -> Signature:
        return Signature([_AXES] * 3, [Result(*x, _AXES)])

    def plain(self, x: jax.Array, alpha: jax.Array, beta: jax.Array) -> Arrays:
        return [snake(x.astype(np.float32), alpha, beta)]

    def evaluate(self, run: Run, operands: Arrays) -> Arrays:
        return [*run(self, *operands), operands[0]]

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        du, skip = cotangents
        if du is None:
            return [skip, None, None]
        return run(SnakeBackward(bool(wanted[0])), *saved, du, wanted[0] and skip)


@dataclasses.dataclass(frozen=True)
class SnakeBackward(_Snake):
    """Takes du too, and the gradient of a path around the layer, if any."""

    target = "jax_ops_snake_backward_v1"

    makes_dx: bool

    def signature(self, x: Struct, alpha: Struct, *others: Struct | None) -> Signature:
        total = Result(*alpha, _AXES, summed=True)
        return Signature([_AXES] * 5, [Result(*x, _AXES) if self.makes_dx else None, total, total])

    def workspace(self, instances: int, x: Struct, alpha: Struct, *others: Struct | None) -> int:
        return sum_workspace(instances, x, summed_axes(x.shape, alpha.shape), 2)

    def obstacle(self, *operands: Any) -> str | None:
        return extension.parameter_obstacle()

    def plain(self, x: jax.Array, alpha: Any, beta: Any, du: jax.Array, skip: Any) -> Arrays:
        dx, *sums = jax.vjp(snake, x.astype(np.float32), alpha, beta)[1](du.astype(np.float32))
        dx = dx if skip is None else dx + skip.astype(np.float32)
        return [dx if self.makes_dx else None, *sums]


def prologue(
    neighbours: Neighbours, x: jax.Array, geometry: Geometry, implementation: Implementation
) -> tuple[jax.Array, jax.Array]:
    """u, and x as it is handed on."""
    own = neighbours.only(BEFORE)
    is_snake = own.alpha is not None and own.parts == ["input_activation"]
    if not is_snake or implementation == "xla" or x.dtype == np.float64 or 0 in x.shape:
        return before_beside(own, x, geometry), x
    u, handed = apply(
        Snake(), x, *own.snake_parameters(geometry, jnp.float32), implementation=implementation
    )
    return u, handed if own.hands_on else x
