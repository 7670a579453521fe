"""The derivative of a call, as a linear primitive whose transpose is the call's reverse-mode rule.

A `custom_vjp` alone cannot be differentiated forwards, and JAX cannot find its fused backward
kernel by transposing a tangent. So each direction is a function of its own, traced when needed.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ops._core.dispatch import jvp_of
from jax_ops._core.kernel import Arrays
from jax_ops._core.zeros import zeros_of


@dataclasses.dataclass(frozen=True, repr=False)
class LinearMap:
    """`push(fixed, tangents)` gives arrays like `results`, and `pull(fixed, cotangents)` goes back.

    A cotangent that is all zeros is None.
    """

    push: Callable[[Arrays, Arrays], Arrays]
    pull: Callable[[Arrays, Arrays], Arrays]
    fixed: int  # how many of the operands are no tangents
    results: tuple[Any, ...]

    def __call__(self, *operands: Any) -> Arrays:
        return self.push(operands[: self.fixed], operands[self.fixed :])

    def __repr__(self) -> str:
        return "LinearMap"


tangent_p = Primitive("jax_ops_tangent")
tangent_p.multiple_results = True


def _transpose(cotangents: Arrays, *operands: Any, linear: LinearMap) -> Arrays:
    given = [None if type(ct) is ad.Zero else ct for ct in cotangents]
    gradients = linear.pull(operands[: linear.fixed], given)
    pairs = zip(gradients, operands[linear.fixed :], strict=True)
    return [None] * linear.fixed + [g if ad.is_undefined_primal(x) else None for g, x in pairs]


def _batch(
    operands: Arrays, axes: Sequence[int | None], *, linear: LinearMap
) -> tuple[Arrays, list[int]]:
    def pull(fixed: Arrays, cotangents: Arrays) -> Arrays:
        gradients = jax.vmap(linear.pull, (tuple(axes[: linear.fixed]), 0))(
            tuple(fixed), cotangents
        )
        return [
            g.sum(0) if axis is None else jnp.moveaxis(g, 0, axis)
            for g, axis in zip(gradients, axes[linear.fixed :], strict=True)
        ]

    blanks = jax.vmap(lambda *_: list(map(zeros_of, linear.results)), tuple(axes))
    mapped = LinearMap(
        lambda fixed, tangents: jax.vmap(linear, tuple(axes))(*fixed, *tangents),
        pull,
        linear.fixed,
        tuple(jax.make_jaxpr(blanks)(*map(jax.typeof, operands)).out_avals),
    )
    return tangent_p.bind(*operands, linear=mapped), [0] * len(mapped.results)


def _jvp(primals: Arrays, tangents: Arrays, *, linear: LinearMap) -> tuple[Arrays, Arrays]:
    given = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
    return tangent_p.bind(*primals, linear=linear), jvp_of(linear, primals, given)


def _evaluate(*operands: Any, linear: LinearMap) -> Arrays:
    return linear(*operands)


tangent_p.def_impl(_evaluate)
tangent_p.def_abstract_eval(lambda *_, linear: linear.results)
ad.primitive_transposes[tangent_p] = _transpose
ad.primitive_jvps[tangent_p] = _jvp
batching.primitive_batchers[tangent_p] = _batch
mlir.register_lowering(tangent_p, mlir.lower_fun(_evaluate))
