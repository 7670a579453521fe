"""Recognises activations and pads by comparing equations with those that JAX itself traces."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jax_ops._conv.geometry import Activation
from jax_ops._conv.layer import JNP_MODES
from jax_ops._core.arguments import FLOATS
from jax_ops._core.kernel import are_positive
from jax_ops._drop_in.graph import Graph, are_alike, shape_of
from jax_ops._drop_in.translate import aval_of

_SQUARES: list[Callable[[Any], Any]] = [lambda s: s**2, jnp.square, lambda s: s * s]
# Each takes x, and two parameters if it needs them. A larger one comes before any that it holds.
_SPELLINGS: list[tuple[str, Callable[..., Any]]] = [
    *(("snake", lambda x, a, b, f=f: x + f(jnp.sin(a * x)) / b) for f in _SQUARES),
    *(("scaled snake", lambda x, a, b, f=f: x + b * f(jnp.sin(a * x))) for f in _SQUARES),
    ("gelu_tanh", lambda x, *_: jax.nn.gelu(x, approximate=True)),
    ("gelu", lambda x, *_: jax.nn.gelu(x, approximate=False)),
    ("leaky_relu", lambda x, slope, _: jax.nn.leaky_relu(x, slope)),
    *(
        (name, lambda x, *_, name=name: getattr(jax.nn, name)(x))
        for name in ("elu", "silu", "relu", "sigmoid", "tanh")
    ),
]
# The parameters that tell two equations of a primitive apart, besides their shapes.
_TELLING = ("y", "start_indices", "strides", "dimension", "dimensions", "broadcast_dimensions")


class Activated(NamedTuple):
    """`y` is an activation of `x`, and nothing else uses what `eqns` make on the way."""

    activation: Activation
    x: Any
    y: Any
    eqns: list[JaxprEqn]
    parameters: tuple[Any, ...] = ()  # a snake's, as they broadcast against x


def _outline(jaxpr: Any) -> Any:
    """What a jaxpr computes, without its names and shardings."""
    numbers = {
        var: i
        for i, var in enumerate([*jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)])
    }
    named = lambda atoms: [str(a.val) if isinstance(a, Literal) else numbers.get(a) for a in atoms]
    steps = [
        (
            eqn.primitive.name,
            named(eqn.invars),
            [shape_of(var) for var in eqn.outvars],
            [eqn.params.get(name) for name in _TELLING],
            list(map(_outline, jaxprs_in_params(eqn.params))),
        )
        for eqn in jaxpr.eqns
    ]
    return steps, named(jaxpr.outvars)


def _is_same_step(eqn: JaxprEqn, model: JaxprEqn) -> bool:
    if eqn.primitive is not model.primitive or eqn.params.get("y") != model.params.get("y"):
        return False
    if "jvp_jaxpr_fun" not in model.params:
        return True
    # Its derivative is a function of its own, so this must be the very same `custom_jvp`.
    sources = [
        [
            own.params["jvp_jaxpr_fun"].debug_info.func_src_info,
            *(body.debug_info.func_src_info for body in jaxprs_in_params(own.params)),
        ]
        for own in (eqn, model)
    ]
    return sources[0] == sources[1] and [e.primitive for e in eqn.params["call_jaxpr"].eqns] == [
        e.primitive for e in model.params["call_jaxpr"].eqns
    ]


@functools.cache
def _templates(dtype: np.dtype) -> list[tuple[str, Any, Graph]]:
    structs = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(2,), (), ()]]
    # Under the caller's mesh, a `where` would first move these onto it.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.disable_jit(False):
        traced = [(name, jax.make_jaxpr(function)(*structs)) for name, function in _SPELLINGS]
    return [(name, jaxpr, Graph(jaxpr)) for name, jaxpr in traced]


def _unify(
    graph: Graph, atom: Any, template: Graph, model: Any, bound: dict[Any, Any]
) -> Iterator[dict[Any, Any]]:
    """Each way to extend `bound`, a map from the template's variables to the graph's."""
    if (value := template.constant(model)) is not None:
        yield from [bound] * (graph.constant(atom) == value)
    elif model in bound or not (step := template.maker(model)):
        yield from [{**bound, model: atom}] * (bound.get(model, atom) is atom)
    elif (
        (eqn := graph.maker(atom))
        and _is_same_step(eqn, step)
        and len(eqn.invars) == len(step.invars)
    ):
        for operands in (
            itertools.permutations(eqn.invars)
            if eqn.primitive.name in ("add", "mul")
            else [eqn.invars]
        ):
            ways = [{**bound, model: atom}]
            for own, part in zip(operands, step.invars, strict=True):
                ways = [more for way in ways for more in _unify(graph, own, template, part, way)]
            yield from ways


def _reciprocal_of(graph: Graph, atom: Any) -> Any:
    eqn = graph.maker(graph.behind_reshapes(atom)[0], "div", "integer_pow")
    if eqn and (
        eqn.params.get("y") == -1 or (len(eqn.invars) == 2 and graph.constant(eqn.invars[0]) == 1)
    ):
        return eqn.invars[-1]
    return None


def _activated(graph: Graph, y: Any) -> Activated | None:
    for name, jaxpr, template in _templates(y.aval.dtype):
        for bound in _unify(graph, y, template, jaxpr.outvars[0], {}):
            x, (first, second) = bound[jaxpr.invars[0]], map(bound.get, jaxpr.invars[1:])
            made = list(
                dict.fromkeys(atom for model, atom in bound.items() if template.maker(model))
            )
            eqns = [eqn for atom in made if (eqn := graph.maker(atom))]
            if (
                isinstance(x, Literal)
                or not are_alike(x, y)
                or not graph.is_private(made[1:], eqns)
            ):
                continue
            if name == "leaky_relu" and (slope := graph.constant(first)) is not None:
                return Activated(Activation(name, slope), x, y, eqns)
            if name == "snake":
                return Activated(Activation(name), x, y, eqns, (first, second))
            if name == "scaled snake" and (beta := _reciprocal_of(graph, second)):
                return Activated(Activation("snake"), x, y, eqns, (first, second, beta))
            if first is None:
                return Activated(Activation(name), x, y, eqns)
    return None


def activations(graph: Graph) -> list[Activated]:
    """With the casts around one that only widen its arithmetic, where it has them."""
    found = []
    for eqn in graph.eqns:
        y: Any = eqn.outvars[0] if len(eqn.outvars) == 1 else None
        if (
            y is None
            or getattr(y.aval, "dtype", None) not in FLOATS
            or not (own := _activated(graph, y))
        ):
            continue
        found.append(own)
        up = graph.maker(own.x, "convert_element_type")
        down = graph.only_user(y, "convert_element_type")
        if (
            not up
            or not down
            or y.aval.dtype != np.float32
            or not graph.is_private([own.x], own.eqns)
        ):
            continue
        (narrow,), (result,) = up.invars, down.outvars
        if aval_of(narrow).dtype in FLOATS[:2] and narrow.aval == result.aval:
            found.append(own._replace(x=narrow, y=result, eqns=[down, *own.eqns, up]))
    return found


@functools.lru_cache(maxsize=256)
def _pad_outline(shape: tuple[int, ...], dtype: np.dtype, widths: Any, mode: str) -> Any:
    struct = jax.ShapeDtypeStruct(shape, dtype)
    (eqn,) = jax.make_jaxpr(lambda x: jnp.pad(x, widths, mode))(struct).eqns
    return _outline(eqn.params["jaxpr"])


def repeating_pad(eqn: JaxprEqn) -> tuple[str, int, tuple[int, int]] | None:
    """The `padding_mode`, the axis and the sides, if `eqn` is such a `jnp.pad` of one axis."""
    if eqn.params["name"] != "_pad" or not eqn.invars or len(eqn.outvars) != 1:
        return None
    before, after, body = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), eqn.params["jaxpr"]
    if len(before) != len(after) or not are_positive(*before, *after):
        return None
    grown = [axis for axis, size in enumerate(before) if size != after[axis]]
    if len(grown) != 1:
        return None
    (axis,) = grown
    joins = (
        step
        for step in body.eqns
        if step.primitive.name == "concatenate" and step.params["dimension"] == axis
    )
    sizes = next(([shape_of(atom)[axis] for atom in step.invars] for step in joins), [])
    if before[axis] not in sizes:
        return None
    low = sum(sizes[: sizes.index(before[axis])])
    sides = low, after[axis] - before[axis] - low
    widths = tuple(sides if other == axis else (0, 0) for other in range(len(before)))
    for name, mode in JNP_MODES.items():
        if (
            mode
            and min(sides) >= 0
            and _outline(body) == _pad_outline(before, aval_of(eqn.invars[0]).dtype, widths, mode)
        ):
            return name, axis, sides
    return None
