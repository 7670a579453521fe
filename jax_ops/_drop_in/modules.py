"""Carries Flax NNX objects into a trace, and their updates back out."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import jax

# Traces a function of no arguments, and returns its result outside that trace.
Stage: TypeAlias = Callable[[Callable[[], Any]], Any]

_TAG = "jax_ops.accelerate"
_RETURNED = object()  # holds the place of an NNX object in a result


def is_instance(value: Any, library: str, name: str) -> bool:
    """Without importing the library: if nobody has, `value` cannot be one of its objects."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def as_tree(fn: Callable[..., Any]) -> Any:
    """`fn` as a pytree that shows the objects bound to it."""
    if inspect.ismethod(fn):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    if type(fn) is functools.partial:
        return jax.tree_util.Partial(_invoke, as_tree(fn.func), *fn.args, **fn.keywords)
    return fn


def _invoke(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def take(tree: Any, wanted: Callable[[Any], bool]) -> tuple[list[Any], Callable[[Any], Any]]:
    """The parts of `tree` that are `wanted`, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=wanted)
    chosen = [wanted(leaf) for leaf in leaves]
    kept = [None if taken else leaf for leaf, taken in zip(leaves, chosen, strict=True)]

    def put(values: Any) -> Any:
        rest = iter(values)
        pairs = zip(kept, chosen, strict=True)
        return jax.tree.unflatten(structure, [next(rest) if taken else x for x, taken in pairs])

    return [leaf for leaf, taken in zip(leaves, chosen, strict=True) if taken], put


def _is_same(before: tuple[list[Any], Any], after: tuple[list[Any], Any]) -> bool:
    """Whether two flattened trees have one structure and the very same leaves."""
    return before[1] == after[1] and all(map(operator.is_, before[0], after[0]))


def call(stage: Stage, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`fn(*args, **kwargs)` under `stage`.

    Flax lets an object change only in the trace that made it. So `fn` gets copies, and what happens
    to them is done to the originals afterwards, as in `nnx.jit`.
    """
    nnx: Any = sys.modules.get("flax.nnx")

    def is_object(value: Any) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    def has_objects(tree: Any) -> bool:
        return any(map(is_object, jax.tree.leaves(tree, is_object)))

    # Only the inputs with objects in them are rebuilt.
    inputs = [as_tree(fn), *args, *kwargs.values()]
    holders = [x if nnx and has_objects(x) else None for x in inputs]
    if all(x is None for x in holders):
        return stage(lambda: fn(*args, **kwargs))
    originals, put_holders = take(holders, is_object)

    def call_with(copies: Any) -> Any:
        rebuilt = put_holders(copies)
        before = jax.tree.flatten(rebuilt, is_object)
        pairs = zip(inputs, rebuilt, strict=True)
        function, *values = (old if new is None else new for old, new in pairs)
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        result = function(*values[: len(args)], **named)
        if not _is_same(before, jax.tree.flatten(rebuilt, is_object)):
            raise TypeError(
                "accelerate: fn changes a list or a dict that holds an NNX object, but gets a copy "
                "of it, as under nnx.jit. Return the new values instead."
            )
        return result

    def on_copies() -> Any:
        with nnx.merge_context(_TAG, True) as context:
            copies = context.merge(*outside)
        before = jax.tree.flatten(nnx.split(copies))
        result = call_with(copies)
        returned, put_returned = take(result, is_object)
        # Objects that stay as they were may belong to an outer trace, where no write is allowed.
        if not returned and _is_same(before, jax.tree.flatten(nnx.split(copies))):
            return result, None
        with nnx.split_context(_TAG) as context:
            inside = context.split((copies, returned))
        return put_returned([_RETURNED] * len(returned)), inside

    with nnx.update_context(_TAG):
        with nnx.split_context(_TAG) as context:
            outside = context.split(originals)
        result, inside = stage(on_copies)
        if inside is None:
            return result
        with nnx.merge_context(_TAG, False) as context:
            _, returned = context.merge(*inside)
    return take(result, lambda leaf: leaf is _RETURNED)[1](returned)
