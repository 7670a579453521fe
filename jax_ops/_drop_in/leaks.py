"""Finds a traced value that a function left behind, where nothing can give it its real value.

`jax.checking_leaks` will not do: it also objects to closures that JAX's own caches hold.
"""

import collections
import gc
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax

# A value that lies farther off is left for JAX to report when it is used.
_MOST_OBJECTS, _MOST_FROM_ONE_PLACE, _MOST_REFERENCES = 100_000, 20_000, 5_000

_SPELLINGS = {
    "flax": "In Linen, use accelerate(model.apply) from outside the model, or give its layers "
    "conv_general_dilated=jax_ops.conv_general_dilated",
    "haiku": "In Haiku, use accelerate(transformed.apply) from outside the model",
    "keras": "In Keras, use accelerate(model.stateless_call) from outside the model",
}


def refusal(library: str, what: str) -> TypeError:
    return TypeError(f"accelerate: {what}. {_SPELLINGS[library]}.")


def _library(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        return [value.__closure__, *named]
    opaque = isinstance(value, type | types.ModuleType | types.FrameType)
    if opaque or _library(value) in ("jax", "jaxlib"):
        return ()
    if type(value) in (list, tuple, dict):
        return itertools.islice(value.values() if type(value) is dict else value, _MOST_REFERENCES)
    return gc.get_referents(value)[:_MOST_REFERENCES]


def _holders(trace: Any, roots: Iterable[Any], seen: set[int]) -> list[Any]:
    """The objects that lead from one of `roots` to a tracer of `trace`, if there are any."""
    queue = collections.deque((root, ()) for root in roots)
    limit = min(len(seen) + _MOST_FROM_ONE_PLACE, _MOST_OBJECTS)
    while queue and len(seen) < limit:
        value, path = queue.popleft()
        if id(value) in seen or not gc.is_tracked(value):
            continue
        seen.add(id(value))
        if issubclass(type(value), jax.core.Tracer):
            if any(part is trace for part in gc.get_referents(value)):
                return list(path)
        else:
            longer: Any = (*path, value)
            queue.extend((part, longer) for part in _references(value))
    return []


def _callers() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith(("jax.", "jax_ops.")):
            yield frame


def refuse_leaks(trace: Any, result: Any, function: Any) -> None:
    """Looks in `result`, in what `function` can reach, and in its callers' variables."""
    seen: set[int] = set()
    if holders := _holders(trace, [result], seen):
        kind = next((x for x in holders if type(x) not in (list, tuple, dict)), holders[-1])
        raise TypeError(
            f"accelerate: fn returns arrays inside a {type(kind).__name__}, which JAX cannot see "
            "into. Return a dict or a NamedTuple, or use jax.tree_util.register_dataclass."
        )
    frames = list(_callers())
    places = [[function], *(frame.f_locals.values() for frame in frames)]  # the nearest first
    holders = next(filter(None, (_holders(trace, roots, seen) for roots in places)), [])
    if not holders:
        return
    what = f"fn stores an array that it computes in a {type(holders[-1]).__name__}"
    for frame in frames:
        library = frame.f_globals.get("__name__", "").partition(".")[0]
        if library in _SPELLINGS and library in map(_library, holders):
            raise refusal(library, f"{what}, as a layer does with new parameters and state")
    raise TypeError(f"accelerate: {what}, but is traced, as under jit. Return the array instead.")
