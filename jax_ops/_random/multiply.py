"""The high word of a 32-bit product, with no need for `jax_enable_x64`.

Before JAX 0.12, `lax.mulhi` does not compile in a sharded program.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_high_word_p = Primitive("jax_ops_high_word")


@functools.partial(jax.jit, static_argnums=1, inline=True)
def high_word(x: jax.Array, factor: np.uint32) -> jax.Array:
    """`x * factor >> 32`, for a uint32 `x`."""
    return _high_word_p.bind(x, factor=int(factor))


@_high_word_p.def_impl
def _evaluate(x: jax.Array, *, factor: int) -> jax.Array:
    with jax.disable_jit(False):
        return high_word(x, np.uint32(factor))


def _lower(ctx: Any, operand: Any, *, factor: int) -> Any:
    def widened(x: jax.Array) -> jax.Array:
        product = x.astype(np.uint64) * np.uint64(factor)
        return lax.shift_right_logical(product, np.uint64(32)).astype(np.uint32)

    with jax.enable_x64():
        return mlir.lower_fun(widened, multiple_results=False)(ctx, operand)


_high_word_p.def_abstract_eval(lambda aval, *, factor: aval)
batching.primitive_batchers[_high_word_p] = lambda operands, axes, *, factor: (
    _high_word_p.bind(*operands, factor=factor),
    axes[0],
)
mlir.register_lowering(_high_word_p, _lower)
