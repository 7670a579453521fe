"""Sharded programs, through the custom calls, against one device.

With a GPU the same programs run on a mesh of that one device.
"""

import math
import pathlib
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from tests.cases.operators import OPERATORS, key
from tests.support import BF16, F32, integers, normal, value_and_gradients

MANY = jax.device_count() >= 8
KINDS = {"explicit": AxisType.Explicit, "auto": AxisType.Auto}
each_operator = pytest.mark.parametrize("operator", OPERATORS, ids=str)
each_kind = pytest.mark.parametrize("kind", KINDS)


def make_mesh(kind):
    shape = (4, 2) if MANY else (1, 1)
    types = (AxisType.Auto, AxisType.Explicit) if kind == "mixed" else (KINDS[kind],) * 2
    return jax.make_mesh(shape, ("b", "c"), types, devices=jax.devices()[: np.prod(shape)])


def specs(operator, sharded):
    return [P(*(a if a in sharded else None for a in axes)) for axes in operator.axes.split(" ")]


def place(mesh, args, specs):
    return [
        jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)
    ]


def run(mesh, function, *args):
    """The results, the collectives with their result types, and the compiled program."""
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*args).compile()
        results = program(*args)
    text = program.as_text()
    pattern = (
        r"= \(?(\w+)\[[^=]* (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)"
    )
    return results, {(name, dtype) for dtype, name in re.findall(pattern, text)}, text


def assert_same(actual, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5), actual, expected
    )


SUMS = {("all-reduce", "f32")}


@each_operator
@pytest.mark.parametrize(
    ("kind", "sharded", "implementation"),
    [
        ("explicit", "b", "cuda"),
        ("explicit", "c", "cuda"),
        ("explicit", "bc", "cuda"),
        ("explicit", "bc", "auto"),
        ("explicit", "bc", "xla"),
        ("auto", "b", "cuda"),
        ("auto", "c", "cuda"),
        ("auto", "bc", "cuda"),
        ("auto", "b", "auto"),
        ("auto", "bc", "xla"),
    ],
)
def test_nothing_is_gathered(operator, kind, sharded, implementation):
    mesh, args = make_mesh(kind), operator.inputs(F32)
    both, placed = (
        operator.value_and_gradients(implementation),
        place(mesh, args, specs(operator, sharded)),
    )
    results, collectives, text = run(mesh, both, *placed)
    assert_same(results, jax.jit(both)(*args))
    assert collectives <= SUMS
    assert implementation != "cuda" or 'custom_call_target="jax_ops_' in text
    for gradient, operand in zip(results[1], placed, strict=False):
        assert gradient.sharding.is_equivalent_to(operand.sharding, operand.ndim)


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_a_grouped_gradient_beside_an_idle_auto_axis_with_no_mesh_set(implementation):
    """lax's own is doubled here before JAX 0.12."""
    x, w = integers(0, (8, 4, 7)), integers(1, (8, 2, 3))
    loss = lambda w, x: jax_ops.conv1d(2 * x, w, groups=2, implementation=implementation).sum()
    gradient = jax.jit(jax.grad(loss))
    assert_same(gradient(*place(make_mesh("auto"), [w, x], [P(), P("b")])), gradient(w, x))


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_a_grouped_gradient_on_one_auto_axis_gathers_nothing(implementation):
    mesh = jax.make_mesh((jax.device_count(),), ("b",), (AxisType.Auto,))
    x, w = integers(0, (8, 4, 7)), integers(1, (8, 2, 3))
    convolve = lambda w, x: jax_ops.conv1d(x, w, groups=2, implementation=implementation)
    gradient = jax.grad(lambda w, x: (convolve(w, x) ** 2).sum())
    result, collectives, _ = run(mesh, gradient, *place(mesh, [w, x], [P(), P("b")]))
    assert_same(result, gradient(w, x))
    assert collectives <= SUMS


@each_operator
def test_an_auto_batch_beside_explicit_channels(operator):
    mesh, args, both = (
        make_mesh("mixed"),
        operator.inputs(F32),
        operator.value_and_gradients("cuda"),
    )
    results, collectives, _ = run(mesh, both, *place(mesh, args, specs(operator, "bc")))
    assert_same(results, jax.jit(both)(*args))
    assert collectives <= SUMS


@each_operator
@each_kind
def test_eager_calls_with_no_mesh_set(operator, kind):
    args, function = operator.inputs(F32), operator.function("cuda")
    assert_same(function(*place(make_mesh(kind), args, specs(operator, "b"))), function(*args))


@each_kind
@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_an_empty_operand(kind, implementation):
    """A kernel of width 1 has a state of no positions."""
    mesh, args = (
        make_mesh(kind),
        [integers(0, (4, 2, 5)), integers(1, (2, 1)), integers(2, (4, 2, 0))],
    )

    def loss(x, w, state):
        options = dict(initial_state=state, return_state=True, implementation=implementation)
        return sum((y**2).sum() for y in jax_ops.causal_conv1d(x, w, **options))

    both = jax.value_and_grad(loss, (0, 1, 2))
    assert_same(run(mesh, both, *place(mesh, args, [P("b"), P(), P("b")]))[0], both(*args))


@pytest.mark.parametrize("kind", [*KINDS, "shard_map", "unchecked"])
def test_a_gradient_penalty(kind):
    mesh = make_mesh("auto" if kind == "auto" else "explicit")
    conv = lambda x, w: jax_ops.causal_conv1d(x, w, activation="silu", implementation="cuda")
    specs_in, sharded = (P("b"), P()), conv
    if kind not in KINDS:
        sharded = jax.shard_map(
            conv, in_specs=specs_in, out_specs=P("b"), check_vma=kind == "shard_map"
        )

    def penalty(function):
        slopes = jax.grad(lambda x, w: jnp.sin(function(x, w)).sum(), (0, 1))
        return jax.grad(lambda x, w: sum((g**2).mean() for g in slopes(x, w)), (0, 1))

    args = [normal(0, (4, 2, 5)), normal(1, (2, 3))]
    results, collectives, _ = run(mesh, penalty(sharded), *place(mesh, args, specs_in))
    assert_same(results, jax.jit(penalty(conv))(*args))
    assert collectives <= SUMS


@pytest.mark.parametrize("operator", [o for o in OPERATORS if key not in o.others], ids=str)
def test_inside_shard_map(operator):
    mesh, args, in_specs = make_mesh("explicit"), operator.inputs(F32), specs(operator, "b")
    mapped = jax.shard_map(operator.function("cuda"), in_specs=tuple(in_specs), out_specs=P("b"))
    loss = lambda *xs: sum(jnp.sin(y).sum() for y in mapped(*xs))
    placed, argnums = place(mesh, args, in_specs), range(operator.floats)
    assert run(mesh, mapped, *placed)[1] == set()
    gradients, collectives, _ = run(mesh, jax.grad(loss, argnums), *placed)
    assert_same(gradients, jax.jit(jax.grad(operator.loss("cuda"), argnums))(*args))
    assert collectives <= SUMS


@each_operator
@each_kind
@pytest.mark.parametrize("mapped_axis", ["b", None])
def test_under_vmap_scan_and_checkpoint(operator, kind, mapped_axis):
    """Either the mapped axis is sharded, or the batch behind it."""
    mesh, (first, *rest) = make_mesh(kind), operator.inputs(F32)
    own = specs(operator, "" if mapped_axis else "b")

    def loss(xs, *rest):
        losses = jax.vmap(lambda x: operator.loss("cuda")(x, *rest))
        return lax.scan(jax.checkpoint(lambda _, x: (None, losses(x))), None, xs)[1].sum()

    args, gradient = (
        [normal(1, (2, 4, *first.shape)), *rest],
        jax.grad(loss, range(operator.floats)),
    )
    results, collectives, _ = run(
        mesh, gradient, *place(mesh, args, [P(None, mapped_axis, *own[0]), *own[1:]])
    )
    assert_same(results, jax.jit(gradient)(*args))
    assert collectives <= SUMS


def conv_loss(x, w):
    return (jax_ops.conv1d(x, w, groups=8, padding="causal", implementation="cuda") ** 2).sum()


@each_kind
@pytest.mark.parametrize(
    "in_specs", [(P("b"), P("b")), (P(None, None, "b"), P())], ids=["fsdp", "length"]
)
def test_gradients_have_their_operands_shardings(kind, in_specs):
    mesh, args = make_mesh(kind), [integers(0, (4, 8, 16)), integers(1, (8, 1, 3))]
    placed, gradient = place(mesh, args, in_specs), jax.grad(conv_loss, (0, 1))
    results, _, _ = run(mesh, gradient, *placed)
    assert_same(results, gradient(*args))
    if kind == "explicit":
        assert all(
            g.sharding.is_equivalent_to(x.sharding, 3) for g, x in zip(results, placed, strict=True)
        )


@pytest.mark.parametrize("kind", [*KINDS, "shard_map"])
@pytest.mark.parametrize("name", ["bias", "bound", "broadcast"])
def test_parameter_gradients_cross_devices_in_float32(kind, name):
    """The devices' sums, 257 and -256 in turn, add up to nothing if each is rounded first."""
    function = {
        "bias": lambda x, p: jax_ops.conv1d(x, jnp.ones((1, 1, 1), BF16), p, implementation="cuda"),
        "bound": lambda x, p: jax_ops.clip(x, p, implementation="cuda"),
        "broadcast": lambda x, p: jax_ops.expand_as(p, x, implementation="cuda"),
    }[name]
    mesh = make_mesh("auto" if kind == "auto" else "explicit")
    if kind == "shard_map":
        function = jax.shard_map(function, in_specs=(P("b"), P()), out_specs=P("b"))
    dy = np.array([[[256, 1]], [[-256, 0]]] * 2, BF16)
    gradient = lambda x, p, dy: jax.vjp(lambda p: function(x, p), p)[1](dy)[0]
    args = place(mesh, [np.zeros_like(dy), np.ones(1, BF16), dy], [P("b"), P(), P("b")])
    result, collectives, _ = run(mesh, gradient, *args)
    assert result == 2 and collectives <= SUMS


@each_kind
@pytest.mark.parametrize("implementation", ["cuda", "auto"])
@pytest.mark.parametrize("spec", [P("b"), P(("b", "c")), P("c", "b"), P(None, None, "c")], ids=str)
def test_random_bits_ignore_the_sharding(kind, spec, implementation):
    mesh, x = make_mesh(kind), normal(0, (8, 12, 6), BF16)

    def draws(x, sharding=None):
        options = dict(return_mask=True, implementation=implementation)
        masks = [
            jax_ops.dropout(key(1), x, 0.5, broadcast_dims=dims, **options)
            for dims in ((), (0,), (2,))
        ]
        return masks, jax_ops.uniform(
            key(1), x.shape, BF16, out_sharding=sharding, implementation=implementation
        )

    results, collectives, _ = run(mesh, lambda x: draws(x, spec), *place(mesh, [x], [spec]))
    jax.tree.map(np.testing.assert_array_equal, results, draws(x))
    assert results[1].sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)
    if kind == "explicit" or (spec[1:] == () and implementation == "cuda"):
        assert collectives == set()


@each_kind
@pytest.mark.parametrize("spec", [P("b", "c"), P(None, ("b", "c"))], ids=str)
def test_each_device_draws_only_its_part(kind, spec):
    sharding = NamedSharding(make_mesh(kind), spec)
    draw = lambda **kw: jax_ops.uniform(key(1), (8, 24), implementation="cuda", **kw)
    y, collectives, text = run(sharding.mesh, lambda: draw(out_sharding=sharding))
    np.testing.assert_array_equal(y, draw())
    assert collectives == set()
    (drawn,) = re.findall(r"f32\[([\d,]+)\].* custom-call\(", text)
    assert math.prod(map(int, drawn.split(","))) == y.size // sharding.mesh.size
    for no_mesh_set in (
        draw(out_sharding=sharding),
        jax.jit(lambda: draw(out_sharding=sharding))(),
    ):
        np.testing.assert_array_equal(no_mesh_set, y)
        assert no_mesh_set.sharding.is_equivalent_to(sharding, 2)


def test_random_operators_inside_shard_map():
    """There each device's block is the whole array."""
    mesh, x = make_mesh("explicit"), normal(0, (8, 6))

    def block(x, index):
        own = jax.random.fold_in(jax.random.key(0), index)
        noise = jax_ops.uniform(own, x.shape, minval=x - 1, maxval=x + 1, implementation="cuda")
        return jax_ops.dropout(own, noise, 0.5, implementation="cuda")

    mapped = jax.shard_map(
        lambda x: block(x, lax.axis_index("b")), in_specs=P("b"), out_specs=P("b")
    )
    looped = lambda x: jnp.concatenate(
        [block(b, i) for i, b in enumerate(jnp.split(x, mesh.shape["b"]))]
    )
    both = lambda f: lambda x: value_and_gradients(f, [x], x)
    results, collectives, _ = run(mesh, both(mapped), *place(mesh, [x], [P("b")]))
    assert_same(results, both(looped)(x))
    assert collectives == set()


def test_the_recipe_for_a_sharded_length():
    """The recipe in docs/sharding.md."""
    mesh, x, w = make_mesh("explicit"), integers(0, (2, 32, 4)), integers(1, (4, 4))
    conv = lambda x, w, **kw: jax_ops.causal_conv1d(
        x, w, data_format="NLC", implementation="cuda", **kw
    )

    @jax.shard_map(in_specs=(P(None, "b"), P()), out_specs=P(None, "b"))
    def over_length(x, w):
        to_next = [(i, i + 1) for i in range(lax.axis_size("b") - 1)]
        return conv(x, w, initial_state=lax.ppermute(x[:, -3:], "b", to_next))

    gradient = lambda f: jax.value_and_grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1))
    results, collectives, _ = run(
        mesh, gradient(over_length), *place(mesh, [x, w], [P(None, "b"), P()])
    )
    assert_same(results, gradient(conv)(x, w))
    assert collectives <= SUMS | {("collective-permute", "f32")}


@each_kind
def test_the_cpu_handler_of_split(kind):
    mesh, x = make_mesh(kind), integers(0, (8, 80))
    function = jax.value_and_grad(lambda x: sum((p**2).sum() for p in jax_ops.split(x, 40, 1)))
    results, collectives, _ = run(mesh, function, *place(mesh, [x], [P("b")]))
    assert_same(results, ((x**2).sum(), 2 * x))
    assert collectives <= SUMS


@each_operator
@pytest.mark.parametrize("kind", [*KINDS, "symbolic"])
def test_export(operator, kind):
    args, both = operator.inputs(F32), jax.jit(operator.value_and_gradients("cuda"))
    expected = both(*args)
    if kind == "symbolic":
        shapes = ["b, ..." if axes.startswith("b") else "..." for axes in operator.axes.split(" ")]
        given = jax.export.symbolic_args_specs(args, shapes)
    else:
        given = args = place(make_mesh(kind), args, specs(operator, "b"))
    exported = jax.export.export(both, disabled_checks=jax_ops.export_checks())(*given)
    assert "@jax_ops_" in exported.mlir_module()
    assert_same(jax.export.deserialize(exported.serialize()).call(*args), expected)


def start(*arguments):
    command = [sys.executable, "-m", "tests.training_step", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=pathlib.Path(__file__).parents[2], stdout=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output


@pytest.mark.host
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with (
        start("--port", port, "--process", 0) as first,
        start("--port", port, "--process", 1) as second,
    ):
        assert "agrees on 4 devices" in finish(first)
        assert "agrees on 4 devices" in finish(second)


@pytest.mark.host
def test_the_compilation_cache_hits_in_a_new_process(tmp_path):
    first, second = (finish(start("--cache", tmp_path)) for _ in range(2))
    assert "explicit: miss" in first and "auto: miss" in first
    assert "explicit: hit" in second and "auto: hit" in second
