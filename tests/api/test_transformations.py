"""What holds for every operator under JAX's transformations."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from tests.cases.operators import OPERATORS
from tests.support import F32, F64, custom_calls, normal

pytestmark = pytest.mark.parametrize("operator", OPERATORS, ids=str)


def assert_same(actual, expected):
    compare = lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5, strict=True)
    jax.tree.map(compare, actual, expected)


def test_eager_calls_and_no_jit(operator):
    args, both = operator.inputs(F32), operator.value_and_gradients("cuda")
    expected = jax.jit(operator.value_and_gradients("xla"))(*args)
    assert_same(both(*args), expected)
    with jax.disable_jit():
        assert_same(both(*args), expected)


@pytest.mark.parametrize("implementation", ["cuda", "auto"])
def test_gradients_to_second_order(operator, implementation, x64):
    floats, rest = operator.parted(operator.inputs(F64))
    function = jax.jit(lambda *xs: operator.function(implementation)(*xs, *rest))
    check_grads(function, jax.device_put(floats), order=2, modes=["fwd", "rev"], eps=1e-6)


def test_one_trace_differentiated_for_each_argument_in_turn(operator):
    args, everything = operator.inputs(F32), tuple(range(operator.floats))
    expected = jax.jit(jax.grad(operator.loss("xla"), everything))(*args)
    for argnums in (everything, everything[:1], everything[-1:], everything):
        loss = jax.jit(operator.loss("cuda"))  # a new jaxpr around the operator's cached one
        assert_same(jax.grad(loss, argnums)(*args), tuple(expected[i] for i in argnums))


def test_hessian_and_jacobian(operator):
    first, *rest = operator.inputs(F32)
    results = []
    for implementation in ("cuda", "xla"):
        loss = lambda x, name=implementation: operator.loss(name)(x, *rest)
        rows = lambda x, name=implementation: operator.function(name)(x, *rest)[0][:1]
        results.append(
            jax.jit(lambda x, f=loss, g=rows: (jax.hessian(f)(x), jax.jacrev(g)(x)))(first)
        )
    assert_same(*results)


def test_forward_mode_in_each_argument(operator):
    floats, rest = operator.parted(operator.inputs(F32))
    tangents = [normal(9 + i, x.shape) for i, x in enumerate(floats)]

    def changes(implementation):
        def of_one(i, x):
            return operator.function(implementation)(*floats[:i], x, *floats[i + 1 :], *rest)

        return [
            jax.jvp(functools.partial(of_one, i), [x], [dx])
            for i, (x, dx) in enumerate(zip(floats, tangents, strict=True))
        ]

    assert_same(changes("cuda"), jax.jit(changes, static_argnums=0)("xla"))


def test_jacfwd_linearize_and_jacfwd_of_a_gradient(operator):
    floats, rest = operator.parted(operator.inputs(F32))

    @functools.partial(jax.jit, static_argnums=0)
    def results(implementation):
        loss = lambda *xs: operator.loss(implementation)(*xs, *rest)
        _, linear = jax.linearize(jax.checkpoint(loss), *floats)
        mapped = lambda *xs: jax.vmap(lambda x: loss(x, *xs[1:]))(jnp.stack([xs[0], -xs[0]]))
        return (
            linear(*floats),
            jax.linear_transpose(linear, *floats)(jnp.ones((), F32)),
            jax.jvp(mapped, floats, floats),
            jax.jacfwd(loss, operator.floats - 1)(*floats),
            jax.jacfwd(jax.grad(loss), operator.floats - 1)(*floats).sum(0),
        )

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-3),
        results("cuda"),
        results("xla"),
    )


def test_scan_and_checkpoint(operator):
    first, *rest = operator.inputs(F32)

    def loss(xs, implementation, wrap):
        step = lambda total, x: (total + operator.loss(implementation)(x, *rest), None)
        return jax.lax.scan(wrap(step), jnp.zeros((), F32), xs)[0]

    gradient = jax.jit(jax.value_and_grad(loss), static_argnums=(1, 2))
    xs = np.stack([first, -first])
    assert_same(gradient(xs, "cuda", jax.checkpoint), gradient(xs, "xla", lambda f: f))


def stacked(operator, in_axes, count=3):
    """Arguments for vmap, and the arguments of each of its examples."""
    drawn = [operator.inputs(F32, seed) for seed in range(count)]
    examples = [
        [(row if axis is not None else drawn[0])[i] for i, axis in enumerate(in_axes)]
        for row in drawn
    ]
    columns = zip(*examples, strict=True)
    return [
        c[0] if axis is None else np.stack(c, axis)
        for c, axis in zip(columns, in_axes, strict=True)
    ], examples


@pytest.mark.parametrize("implementation", ["cuda", "auto"])
def test_vmap_over_each_argument_is_one_call(operator, implementation):
    count, both = len(operator.inputs(F32)), operator.value_and_gradients(implementation)
    alone = jax.jit(both)
    choices = [(0,) * count] + [
        tuple(-1 if i == j else None for j in range(count)) for i in range(count)
    ]
    for in_axes in choices:
        args, examples = stacked(operator, in_axes)
        expected = jax.tree.map(lambda *ys: np.stack(ys), *itertools.starmap(alone, examples))
        assert_same(jax.jit(jax.vmap(both, in_axes))(*args), expected)
        assert custom_calls(jax.vmap(both, in_axes), *args) == custom_calls(both, *examples[0])


def test_the_gradient_of_nested_vmaps(operator):
    count = len(operator.inputs(F32))
    inner, outer = (0,) + (None,) * (count - 1), (None,) * (count - 1) + (0,)
    args = [*stacked(operator, inner)[0][:-1], stacked(operator, outer, 2)[0][-1]]
    if count == 1:
        args = [np.stack([args[0], -args[0]])]

    def gradients(implementation):
        losses = jax.vmap(jax.vmap(operator.loss(implementation), inner), outer)
        return jax.jit(jax.value_and_grad(lambda *xs: losses(*xs).sum(), range(operator.floats)))(
            *args
        )

    assert_same(gradients("cuda"), gradients("xla"))


def test_x64_changes_nothing(operator, implementation):
    args, both = operator.inputs(F32), jax.jit(operator.value_and_gradients(implementation))
    expected = both(*args)
    with jax.enable_x64():
        assert_same(both(*args), expected)
