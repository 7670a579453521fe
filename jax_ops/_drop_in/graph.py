"""One jaxpr as a graph, with its small elementwise `jit`s opened up."""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jax_ops._core.kernel import Shape
from jax_ops._drop_in import translate

# What `jax.nn`'s activations, `jnp.where` and `jnp.pad` are made of.
_LIGHT = {
    *("add", "mul", "div", "neg", "integer_pow", "square"),
    *("logistic", "tanh", "expm1", "erfc", "sin"),
    *("ge", "gt", "select_n", "convert_element_type", "copy", "pvary"),
    *("broadcast_in_dim", "reshape", "squeeze", "slice", "split", "pad"),
}
_MOST_OPENED = 32


def shape_of(atom: Any) -> Shape:
    return atom.aval.shape


def are_alike(first: Any, second: Any) -> bool:
    """Whether two atoms have one shape, type and sharding. Either may be weakly typed."""
    return first.aval.update(weak_type=False) == second.aval.update(weak_type=False)


def _is_placed(eqn: JaxprEqn) -> bool:
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return any(type(sharding).__name__ != "UnspecifiedValue" for sharding in shardings)


def _opened(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The body of a light `jit`, on its operands and results; otherwise `eqn` alone."""
    if eqn.primitive.name != "jit" or eqn.params["name"].startswith("jax_ops_") or _is_placed(eqn):
        return [eqn]
    body = eqn.params["jaxpr"]
    if body.consts or len(body.eqns) > _MOST_OPENED:
        return [eqn]
    inner = [part for own in body.eqns for part in _opened(own)]
    made = [var for part in inner for var in part.outvars]
    results = [atom for atom in body.outvars if not isinstance(atom, Literal)]
    makes_each_once = len({*results} & {*made}) == len(body.outvars)
    if not makes_each_once or any(part.primitive.name not in _LIGHT for part in inner):
        return [eqn]
    return _renamed(inner, body, eqn)


def _renamed(inner: list[JaxprEqn], body: Any, eqn: JaxprEqn) -> list[JaxprEqn]:
    """The equations of `body`, on the operands and results of `eqn`."""
    names: dict[Any, Any] = {var: Var(var.aval) for part in inner for var in part.outvars}
    names |= zip([*body.invars, *body.outvars], [*eqn.invars, *eqn.outvars], strict=True)
    renamed: Any = lambda atoms: [a if isinstance(a, Literal) else names[a] for a in atoms]
    return [
        part.replace(invars=renamed(part.invars), outvars=renamed(part.outvars)) for part in inner
    ]


def _basic(eqn: JaxprEqn) -> list[JaxprEqn]:
    if translate.is_basic(eqn):
        return [eqn]
    with eqn.ctx.manager:
        spelled = functools.partial(translate.through_basic, eqn)
        body = jax.make_jaxpr(spelled)(*(atom.aval for atom in eqn.invars))
    return _renamed(body.eqns, body, eqn)


def is_reshape(eqn: JaxprEqn) -> bool:
    """Whether `eqn` keeps the elements and their order."""
    name = eqn.primitive.name
    if name == "broadcast_in_dim":
        dimensions = list(eqn.params["broadcast_dimensions"])
        same_size = math.prod(shape_of(eqn.invars[0])) == math.prod(shape_of(eqn.outvars[0]))
        return same_size and dimensions == sorted(dimensions)
    return name == "squeeze" or (name == "reshape" and eqn.params["dimensions"] is None)


def is_same_axis(shape: Sequence[int], axis: int, reshaped: Shape, candidate: int) -> bool:
    same_step = math.prod(shape[axis + 1 :]) == math.prod(reshaped[candidate + 1 :])
    return same_step and shape[axis] == reshaped[candidate]


class Graph:
    def __init__(self, jaxpr: Any, convolutions: Sequence[JaxprEqn] = ()) -> None:
        """The `convolutions` are spelled with basic ones."""
        self.parts = {eqn: _opened(eqn) for eqn in jaxpr.eqns}
        self.parts |= {eqn: _basic(eqn) for eqn in convolutions}
        self.eqns = [part for parts in self.parts.values() for part in parts]
        self.places = {eqn: place for place, eqn in enumerate(self.eqns)}
        self._makers = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        # None stands for the jaxpr's results.
        self.users: dict[Any, list[Any]] = collections.defaultdict(list)
        for user, atoms in [*((eqn, eqn.invars) for eqn in self.eqns), (None, jaxpr.outvars)]:
            for atom in atoms:
                if not isinstance(atom, Literal):
                    self.users[atom].append(user)

    def maker(self, atom: Any, *names: str) -> JaxprEqn | None:
        """If there are `names`, only an equation of one of those primitives."""
        eqn = None if isinstance(atom, Literal) else self._makers.get(atom)
        return eqn if eqn and (not names or eqn.primitive.name in names) else None

    def only_user(self, var: Any, *names: str) -> JaxprEqn | None:
        eqn, *others = self.users[var] or [None]
        return eqn if eqn and not others and (not names or eqn.primitive.name in names) else None

    def is_private(self, atoms: Iterable[Any], eqns: Sequence[JaxprEqn]) -> bool:
        """Whether nothing but `eqns` uses `atoms`."""
        return all(user in eqns for atom in atoms for user in self.users[atom])

    def constant(self, atom: Any) -> float | None:
        """The number that every element of `atom` is, if the program says so."""
        if isinstance(atom, Literal):
            return (
                None
                if shape_of(atom) or np.iscomplexobj(atom.val)
                else float(np.asarray(atom.val, translate.aval_of(atom).dtype))
            )
        eqn = self.maker(atom, "convert_element_type", "pvary", "broadcast_in_dim")
        value = self.constant(eqn.invars[0]) if eqn else None
        with np.errstate(all="ignore"):
            return None if value is None else float(np.asarray(value).astype(atom.aval.dtype).real)

    def behind_reshapes(self, atom: Any) -> tuple[Any, list[JaxprEqn]]:
        chain = []
        while (eqn := self.maker(atom)) and is_reshape(eqn):
            atom = eqn.invars[0]
            chain.append(eqn)
        return atom, chain

    def past_reshapes(self, var: Any) -> tuple[Any, list[JaxprEqn]]:
        chain = []
        while (eqn := self.only_user(var)) and is_reshape(eqn):
            (var,) = eqn.outvars
            chain.append(eqn)
        return var, chain

    def per_channel(self, atom: Any, axis: int, size: int) -> tuple[Any, list[JaxprEqn]] | None:
        """The `size` values that `atom` has along `axis` and repeats along all others."""
        shape = shape_of(atom)
        if axis < len(shape) and shape[axis] == size == math.prod(shape):
            return atom, []
        eqn = self.maker(atom, "broadcast_in_dim")
        if not eqn or axis not in (kept := list(eqn.params["broadcast_dimensions"])):
            return None
        found = self.per_channel(eqn.invars[0], kept.index(axis), size)
        return found and (found[0], [eqn, *found[1]])

    def descends(self, var: Any, ancestor: JaxprEqn) -> bool:
        pending, seen = [var], set()
        while pending:
            eqn = self.maker(pending.pop())
            if eqn is ancestor:
                return True
            if eqn and eqn not in seen and self.places[eqn] > self.places[ancestor]:
                seen.add(eqn)
                pending += eqn.invars
        return False
