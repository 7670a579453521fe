"""An operand that a call hands on as a result, and that `vmap` maps whenever it maps the call.

Its tangent is mapped then, and JAX needs a `custom_jvp` and its rule to map the same results.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ops._core.call import present
from jax_ops._core.kernel import Arrays

_handed_p = Primitive("jax_ops_handed")


def handed_on(results: Arrays, operands: Arrays) -> Arrays:
    x, *others = operands
    if x is None or not present(others):
        return list(results)
    return [_handed_p.bind(x, *present(others)) if y is x else y for y in results]


def _first(x: Any, *others: Any) -> Any:
    return x


def _batch(operands: Arrays, axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    return _handed_p.bind(jax.vmap(_first, tuple(axes))(*operands), *operands[1:]), 0


def _transpose(cotangent: Any, x: Any, *others: Any) -> Arrays:
    return [cotangent if ad.is_undefined_primal(x) else None, *[None] * len(others)]


_handed_p.def_impl(_first)
_handed_p.def_abstract_eval(_first)
ad.primitive_jvps[_handed_p] = lambda primals, tangents: (_handed_p.bind(*primals), tangents[0])
ad.primitive_transposes[_handed_p] = _transpose
batching.primitive_batchers[_handed_p] = _batch
mlir.register_lowering(_handed_p, lambda context, x, *others: [x])
