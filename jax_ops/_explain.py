"""`explain`: the path that each call in a function takes on CUDA, and why."""

import collections
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jax_ops._conv.neighbours import BESIDE_PREFIX
from jax_ops._core import auto_mesh, gpus, plans
from jax_ops._core.autodiff import PLAIN_PREFIX
from jax_ops._core.dispatch import kernel_p
from jax_ops._core.kernel import LENGTH
from jax_ops._core.lowering import auto_devices, choose_path, is_symbolic
from jax_ops._core.tangent import tangent_p
from jax_ops._drop_in import modules, patterns, rewrite, translate
from jax_ops._drop_in.match import Match

_MAX_SHAPES = 5  # a split may have thousands
_PACKAGE = os.path.dirname(__file__) + os.sep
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
    if not call.kernel.has_plans or is_symbolic(operands):
        return "-"
    steps = plans.route(call, operands, gpus.at_hand())
    return " + ".join(dict.fromkeys(plans.name_of(step.label) for step in steps)) or "-"


def _kernel_name(eqn: JaxprEqn) -> str:
    kernel = eqn.params["call"].kernel
    target = re.sub(r"^jax_ops_|_v\d+$", "", kernel.target)
    return target if target == kernel.operator else f"{kernel.operator} ({target})"


def _offer(match: Match) -> str:
    offer, (*others, last) = (
        f"accelerate would replace it with {match.convolution.operator}",
        match.folded or [""],
    )
    if last:
        offer += f" and fold in its {', '.join(others)}{' and ' * bool(others)}{last}"
    return offer + "".join(f"; {reason}" for reason in dict.fromkeys(match.left))


def _fused(eqn: JaxprEqn) -> str:
    parts = eqn.params["call"].kernel.fused(*eqn.params["call"].slots)
    return f"; fuses {', '.join(parts)}" if parts else ""


def _gathered(eqn: JaxprEqn) -> str:
    """The axes of a convolution's signal that XLA gathers if Auto mesh axes shard them."""
    call, operands = eqn.params["call"], [atom.aval for atom in eqn.invars]
    devices = auto_devices(operands)
    if not call.kernel.has_plans or not devices or devices == 1 or is_symbolic(operands):
        return ""
    pieces = auto_mesh.choose_pieces(call, operands, devices)
    names = [
        name for label, name in (("channel", "channels"), (LENGTH, LENGTH)) if label not in pieces
    ]
    return f"; gathers {' and '.join(names)} that an Auto axis shards" if names else ""


def _scope(eqn: JaxprEqn) -> list[str]:
    """How a nested jaxpr is named. Private functions, and this package's, are not."""
    kind, name = eqn.primitive.name, eqn.params.get("name", "")
    if kind != "jit":
        return [] if kind.startswith("custom_") else [_SCOPE_NAMES.get(kind, kind)]
    source = eqn.params["jaxpr"].jaxpr.debug_info.func_filename or ""
    return [] if name.startswith("_") or source.startswith(_PACKAGE) else [name]


def _rows(jaxpr: Any, scopes: list[str], barrier: str | None) -> Iterator[_Row]:
    """`barrier` is why `accelerate` does not reach `jaxpr`, if it does not."""
    found = patterns.find(jaxpr)
    offers = map(_offer, found.matches if found else ())
    for eqn in jaxpr.eqns:
        if eqn.primitive is kernel_p:
            call, (path, why) = _kernel_name(eqn), _kernel_path(eqn)
            why += (_fused(eqn) + _gathered(eqn)) * (path == "kernel")
        elif eqn.primitive.name == "jit" and eqn.params["name"].startswith(BESIDE_PREFIX):
            call, path = eqn.params["name"].removeprefix(BESIDE_PREFIX).replace("__", ", "), "XLA"
            why = "no kernel fuses it here, or none at a gain"
        elif rewrite.is_plain_call(eqn):
            call, path = eqn.params["name"].removeprefix(PLAIN_PREFIX), "XLA"
            why = 'implementation="xla"'
        elif translate.is_convolution(eqn):
            call, path = "lax.conv_general_dilated", "XLA"
            reason = patterns.obstacle(eqn) or barrier
            why = f"accelerate leaves it: {reason}" if reason else next(offers)
        elif eqn.primitive is tangent_p:
            with eqn.ctx.manager:
                tangent = jax.make_jaxpr(eqn.params["linear"])(*(atom.aval for atom in eqn.invars))
            yield from _rows(tangent, [*scopes, "jvp"], barrier)
            continue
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
    last = f"kernel on {gpus.at_hand().name}"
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

    def call(*arrays: jax.Array) -> list[jax.Array]:
        function, positional, named = put(arrays)
        results = function(*positional, **named)
        return modules.take(results, lambda leaf: isinstance(leaf, jax.core.Tracer))[0]

    return _Table(_format(list(_rows(jax.make_jaxpr(call)(*structs), [], None))))
