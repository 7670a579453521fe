"""`explain`: the path that each call in a function takes on CUDA, and why."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jax_ops._core import plans
from jax_ops._core.autodiff import PLAIN_PREFIX
from jax_ops._core.dispatch import kernel_p
from jax_ops._core.lowering import choose_path
from jax_ops._drop_in import modules, patterns, rewrite, translate

_MAX_SHAPES = 5  # a split may have thousands
_SCOPE_NAMES = {"remat2": "checkpoint", "while": "while_loop"}


class _Row(NamedTuple):
    call: str
    inside: str
    shapes: str
    path: str
    why: str
    kernel: str = "-"


class _Table(str):
    """Text that an interactive prompt shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def _types(atoms: Sequence[Any]) -> str:
    types = [atom.aval.str_short(short_dtypes=True) for atom in atoms[:_MAX_SHAPES]]
    more = len(atoms) - len(types)
    return " ".join(types) + (f" and {more} more" if more else "")


def _kernel_path(eqn: JaxprEqn) -> tuple[str, str]:
    call = eqn.params["call"]
    operands, results = ([atom.aval for atom in side] for side in (eqn.invars, eqn.outvars))
    path, strict = choose_path(call, operands, results, "cuda"), call.implementation == "cuda"
    if path.reason:
        return "error" if path.blocked and strict else "XLA", path.reason
    return "kernel", 'implementation="cuda"' if strict else "the default on CUDA"


def _plan_names(eqn: JaxprEqn) -> str:
    call, operands = eqn.params["call"], [atom.aval for atom in eqn.invars]
    is_symbolic = any(map(jax.export.is_symbolic_dim, (n for x in operands for n in x.shape)))  # type: ignore[attr-defined]
    if not call.kernel.has_plans or is_symbolic:
        return "-"
    steps = plans.route(call, operands, plans.gpu_at_hand())
    return " + ".join(dict.fromkeys(plans.name_of(step.label) for step in steps)) or "-"


def _kernel_name(eqn: JaxprEqn) -> str:
    kernel = eqn.params["call"].kernel
    target = re.sub(r"^jax_ops_|_v\d+$", "", kernel.target)
    return target if target == kernel.operator else f"{kernel.operator} ({target})"


def _offer(match: patterns.Match) -> str:
    folded = ["padding"] * any(match.padding) + ["bias"] * (match.bias is not None)
    offer = f"accelerate would replace it with {translate.Convolution.of(match.eqn).operator}"
    return f"{offer} and fold in its {' and '.join(folded)}" if folded else offer


def _scope(eqn: JaxprEqn) -> list[str]:
    """How a nested jaxpr is named. Private functions, this package's among them, are not."""
    kind, name = eqn.primitive.name, eqn.params.get("name", "")
    if kind != "jit":
        return [] if kind.startswith("custom_") else [_SCOPE_NAMES.get(kind, kind)]
    return [] if name.startswith("_") else [name]


def _rows(jaxpr: Any, scopes: list[str], barrier: str | None) -> Iterator[_Row]:
    """`barrier` is why `accelerate` does not reach `jaxpr`, if it does not."""
    offers = {match.eqn: _offer(match) for match in patterns.matches(jaxpr)}
    for eqn in jaxpr.eqns:
        if eqn.primitive is kernel_p:
            call, (path, why) = _kernel_name(eqn), _kernel_path(eqn)
        elif rewrite.is_plain_call(eqn):
            call, path = eqn.params["name"].removeprefix(PLAIN_PREFIX), "XLA"
            why = 'implementation="xla"'
        elif translate.is_convolution(eqn):
            call, path = "lax.conv_general_dilated", "XLA"
            reason = patterns.obstacle(eqn) or barrier
            why = f"accelerate leaves it: {reason}" if reason else offers[eqn]
        else:
            kind = eqn.primitive.name.removesuffix("_call")
            own = None if rewrite.enters(eqn) else f"it is inside a {kind}, which has its own rules"
            for inner in jaxprs_in_params(eqn.params):
                yield from _rows(inner, scopes + _scope(eqn), barrier or own)
            continue
        shapes = f"{_types(eqn.invars)} -> {_types(eqn.outvars)}"
        row = _Row(call, "/".join(scopes) or "-", shapes, path, why)
        yield row._replace(kernel=_plan_names(eqn)) if path == "kernel" else row


def _format(rows: Sequence[_Row]) -> str:
    if not rows:
        return "No jax_ops calls and no lax convolutions."
    last = f"kernel on {plans.gpu_at_hand().name}"
    lines: list[tuple[str, ...]] = [("count", *_Row._fields[:-1], last)]
    lines += [(str(count), *row) for row, count in collections.Counter(rows).items()]
    if all(row.kernel == "-" for row in rows):
        lines = [line[:-1] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(itertools.starmap(str.ljust, zip(line, widths, strict=True))).rstrip()
        for line in lines
    )


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """A table of the calls in `fn(*args, **kwargs)`: the path each takes on CUDA, and why.

    It lists this package's operators, backward kernels too if `fn` takes a gradient, and says of
    each `lax` convolution whether `accelerate` would replace it. It names a convolution's kernel
    for this machine's GPU, or for an H100 if there is none. `fn` is only traced: that needs no
    GPU, a `jax.ShapeDtypeStruct` can stand for any array, and no module's state changes. The text
    may change in any release.
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be a function or a module, got {fn!r:.80}.")
    structs, put = modules.take(
        (modules.as_tree(fn), args, kwargs), lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct)
    )

    def call(*arrays: jax.Array) -> None:
        function, positional, named = put(arrays)
        function(*positional, **named)

    return _Table(_format(list(_rows(jax.make_jaxpr(call)(*structs), [], None))))
