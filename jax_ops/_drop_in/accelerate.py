"""`accelerate`: traces a function, rewrites its jaxpr and evaluates that."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import find_top_trace, jaxpr_as_fun

from jax_ops._core import arguments
from jax_ops._core.kernel import Implementation
from jax_ops._drop_in import leaks, modules
from jax_ops._drop_in.rewrite import rewrite

_F = TypeVar("_F", bound=Callable[..., Any])


def _run_rewritten(implementation: Implementation, function: Callable[[], Any]) -> Any:
    # The arguments are closed over and only tracers come out, so everything that is not an array
    # passes through untouched.
    notes = []

    def tracers() -> list[jax.Array]:
        values, put = modules.take(function(), lambda leaf: isinstance(leaf, jax.core.Tracer))
        notes.append((put, weakref.ref(find_top_trace(()))))
        return values

    # Replacements are nested `jit`s.
    with jax.disable_jit(False):
        jaxpr = rewrite(jax.make_jaxpr(tracers)(), implementation)
    ((put, trace),) = notes
    result = put(jaxpr_as_fun(jaxpr)())
    if trace() is not None:  # each of its tracers keeps it alive
        leaks.refuse_leaks(trace(), result, function)
    return result


def _call(implementation: Implementation, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return modules.call(functools.partial(_run_rewritten, implementation), fn, args, kwargs)


@functools.cache
def _caller(implementation: Implementation) -> Callable[..., Any]:
    """One object for each implementation, since it becomes part of a pytree's structure."""
    return functools.partial(_call, implementation)


def _as_instance(kind: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(kind)
    object.__setattr__(instance, "__dict__", attributes)
    return instance


@functools.cache
def _subclass(kind: Any, implementation: Implementation) -> type:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(implementation, functools.partial(kind.__call__, self), *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        return _module, (_as_instance(kind, dict(vars(self))), implementation)

    members = {"__module__": __name__, "__call__": call, "__reduce_ex__": reduce}
    # `jax.jit` looks up what it is given, where an Equinox module would hash and compare arrays.
    members["__hash__"] = object.__hash__
    members["__eq__"] = lambda self, other: self is other or kind.__eq__(self, other)
    return type(kind)(f"Accelerated{kind.__name__}", (kind,), members)


def _module(module: Any, implementation: Implementation) -> Any:
    """It has the very attributes of `module`, so a change to either shows in both."""
    kind: Any = type(module)
    return _as_instance(_subclass(kind, implementation), vars(module))


def accelerate(fn: _F, *, implementation: str | None = "auto") -> _F:
    """`fn`, with its 1-D `lax` convolutions replaced by this package's. Experimental.

    It looks inside `jit`, control flow, `checkpoint`, `shard_map` and custom derivative rules, and
    folds in the pads, activations, gates, biases, residuals and slices around a convolution. The
    rest stays as it is, and `explain(fn, *args)` says why. Put `grad` and `jit` outside:
    `jit(grad(accelerate(loss)))`.

    Args:
      fn: a function that JAX can trace, or a Flax NNX or Equinox module or its method. NNX objects
        that it is bound to or gets as arguments keep their state updates.
      implementation: given to each replacement: `"auto"`, `"cuda"` or `"xla"`.

    Returns:
      For a module, one of a subclass, with the same parameters under the same names. For any other
      pytree, a pytree with the same leaves. Otherwise a function.
    """
    if not callable(fn):
        raise TypeError(f"accelerate: fn must be a function or a module, got {fn!r:.80}.")
    chosen = arguments.implementation_of("accelerate", implementation)
    lost = f"the parameters of this {type(fn).__name__} would drop out of its model"
    if modules.is_instance(fn, "keras", "Layer"):
        raise leaks.refusal("keras", lost)
    if modules.is_instance(fn, "flax.linen", "Module") and cast(Any, fn).scope is None:
        raise leaks.refusal("flax", lost)
    if any(modules.is_instance(fn, library, "Module") for library in ("equinox", "flax.nnx")):
        return _module(fn, chosen)
    if not jax.tree_util.all_leaves([fn]):
        return cast(_F, jax.tree_util.Partial(_caller(chosen), fn))

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return _call(chosen, fn, *args, **kwargs)

    return cast(_F, accelerated)
