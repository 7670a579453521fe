"""Where a custom call pays: the elementwise operators in the blocks that use them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from bench.baselines import spellings
from bench.harness.batches import Prepared, Trial
from bench.harness.results import Row
from bench.harness.workloads import Function, Work, Workload, random
from bench.suites import micro

_WORK = [Work(0), Work(0)]  # a block is compared with plain JAX, and has no floor


def _inputs(*shapes: Sequence[int]) -> list[jax.Array]:
    return [random(seed, shape, jnp.bfloat16) for seed, shape in enumerate(shapes)]


def _swapped(block: Function, ours: Function, usual: Function, inputs: list[jax.Array]) -> Workload:
    """`block` takes the operator, then the inputs."""
    plain = lambda _, *xs: block(usual, *xs)
    return Workload(inputs, lambda _, *xs: block(ours, *xs), {"usual": plain}, _WORK, plain)


def _dropout_norm(batch: int, length: int) -> Workload:
    def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
        return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * scale

    def ours(key: Any, x: jax.Array, residual: jax.Array, scale: jax.Array, **kw: Any) -> jax.Array:
        return norm(jax_ops.dropout(key, x, 0.1, residual=residual, **kw), scale)

    def usual(key: Any, x: jax.Array, residual: jax.Array, scale: jax.Array) -> jax.Array:
        return norm(residual + spellings.dropout(key, x, 0.1)[0], scale)

    shape, plain = (3 * batch, length // 2, 1024), functools.partial(ours, implementation="xla")
    rivals: dict[str, Function] = {"usual": usual, "xla": plain}
    return Workload(_inputs(shape, shape, [1024]), ours, rivals, _WORK, plain, jax.random.key(0))


def _clip_elementwise(batch: int, length: int) -> Workload:
    block = lambda clip, x, gate: gate * jnp.tanh(clip(2 * x, -1.0, 1.0))
    shape = (batch, length, 4096)
    return _swapped(block, jax_ops.clip, jnp.clip, _inputs(shape, shape))


def _expand_multiply(batch: int, length: int) -> Workload:
    block = lambda expand, x, scale: x * expand(scale, x.shape)
    inputs = _inputs((batch, length, 4096), (batch, length, 1))
    return _swapped(block, jax_ops.expand_as, jnp.broadcast_to, inputs)


def _expand_matmul(batch: int, length: int) -> Workload:
    def block(expand: Function, queries: jax.Array, keys: jax.Array) -> jax.Array:
        """Grouped-query attention's scores: each of 8 key heads serves 4 query heads."""
        keys = expand(keys, (batch, 8, 4, length, 128)).reshape(batch, 32, length, 128)
        return jnp.einsum("bhqd,bhkd->bhqk", queries, keys)

    inputs = _inputs((batch, 32, 128, 128), (batch, 8, 1, length, 128))
    return _swapped(block, jax_ops.expand_as, jnp.broadcast_to, inputs)


def _split_attention(batch: int, length: int) -> Workload:
    def block(split: Function, qkv: jax.Array) -> jax.Array:
        heads = [part.reshape(*part.shape[:2], 16, 128) for part in split(qkv, 3, 2)]
        return jax.nn.dot_product_attention(*heads)

    return _swapped(block, jax_ops.split, jnp.split, _inputs((8 * batch, length // 8, 3 * 2048)))


_BLOCKS: dict[str, tuple[str, Callable[[int, int], Workload]]] = {
    "dropout-norm": ("layer_norm(residual + dropout(x))", _dropout_norm),
    "clip-elementwise": ("gate * tanh(clip(2 * x, -1, 1))", _clip_elementwise),
    "expand-multiply": ("x * expand_as(scale, x)", _expand_multiply),
    "expand-matmul": ("queries @ expand_as(keys, heads)", _expand_matmul),
    "split-attention": ("attention(*split(qkv, 3))", _split_attention),
}


def _prepare(name: str, small: bool, rivals: bool, row: Row) -> Prepared:
    expression, build = _BLOCKS[name]
    workload = build(1, 32) if small else build(8, 2048)
    row.facts.update(block=expression, shapes=[x.shape for x in workload.inputs])
    return micro.contest(row, workload, rivals)


def trials(small: bool, rivals: bool) -> list[Trial]:
    footprint = 0 if small else 3 << 30
    return [
        Trial("elementwise", name, functools.partial(_prepare, name, small, rivals), footprint)
        for name in _BLOCKS
    ]
