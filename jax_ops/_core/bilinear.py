"""A function that is linear in each of its two operands, though its code does not show it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ops._core.zeros import zeros_of

Function = Callable[..., jax.Array]


def bilinear(name: str, fast: Function, differentiable: Function) -> Function:
    """`fast`, with the derivatives and the transposes of an equal function. Keywords are static."""
    primitive = Primitive(name)

    def abstract(*avals: Any, **options: Any) -> Any:
        return jax.make_jaxpr(functools.partial(fast, **options))(*avals).out_avals[0]

    def batch(operands: Any, axes: Any, **options: Any) -> tuple[jax.Array, int]:
        return jax.vmap(functools.partial(differentiable, **options), tuple(axes))(*operands), 0

    def transpose(dy: Any, *operands: Any, **options: Any) -> list[Any]:
        unknown = list(map(ad.is_undefined_primal, operands))
        if all(unknown):
            raise NotImplementedError(f"{name} is not linear in both of its operands at once")
        point = [zeros_of(x.aval) if ad.is_undefined_primal(x) else x for x in operands]
        pull_back = jax.vjp(functools.partial(differentiable, **options), *point)[1]
        pairs = zip(pull_back(ad.instantiate_zeros(dy)), unknown, strict=True)
        return [gradient if is_wanted else None for gradient, is_wanted in pairs]

    primitive.def_impl(fast)
    primitive.def_abstract_eval(abstract)
    ad.defjvp(
        primitive,
        lambda da, a, b, **options: differentiable(da, b, **options),
        lambda db, a, b, **options: differentiable(a, db, **options),
    )
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(fast, multiple_results=False))
    return primitive.bind
