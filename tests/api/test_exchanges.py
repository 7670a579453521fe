"""Halo exchanges and tensor parallelism: the values of one device, and no gathered signal.

Values come from 8 host devices through the emulator, and collectives from programs for 4 H100s.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._conv import plain
from jax_ops._conv.geometry import Geometry
from tests import compiled, emulator
from tests.api.test_sharding import KINDS, each_kind, make_mesh, place, run
from tests.support import BF16, F32, integers, normal

conv = functools.partial(jax_ops.conv1d, implementation="cuda", data_format="NLC")
causal = functools.partial(jax_ops.causal_conv1d, implementation="cuda", data_format="NLC")
transposed = functools.partial(jax_ops.conv_transpose1d, implementation="cuda", data_format="NLC")
X, LENGTH = integers(0, (4, 48, 8)), P("c", "b")
GATHERS = {"all-gather", "all-to-all"}
IDS = np.cumsum(np.random.default_rng(0).random((4, 48)) < 0.2, 1, np.int32) % 3


def with_gradients(function, floats):
    def both(*args):
        ys, pull_back = jax.vjp(lambda *xs: function(*xs, *args[floats:]), *args[:floats])
        return ys, pull_back(jax.tree.map(lambda y: y % 3, ys))

    return both


def check(kind, function, args, specs, floats=None, may_gather=False):
    both, mesh = with_gradients(function, floats or len(args)), make_mesh(kind)
    results, _, hlo = run(mesh, both, *place(mesh, args, specs))
    jax.tree.map(np.testing.assert_array_equal, results, jax.jit(both)(*args))
    assert may_gather or not {kind for kind, _ in large_moves(hlo, X.size // 8)} & GATHERS
    return results[0]


CAUSAL = {
    "plain": lambda x, w, b, state, ids: causal(x, w, b),
    "dilated": lambda x, w, b, state, ids: causal(x, w[:, 1:], dilation=2, activation="relu"),
    "conv1d": lambda x, w, b, state, ids: conv(x, w[:, None], b, groups=8, padding="causal"),
    "one tap": lambda x, w, b, state, ids: causal(x, w[:, :1], segment_ids=ids, return_state=True),
    "segments": lambda x, w, b, state, ids: causal(x, w, segment_ids=ids),
    "state": lambda x, w, b, state, ids: causal(x, w, initial_state=state, return_state=True),
    "packed stream": lambda x, w, b, state, ids: causal(
        x,
        w,
        initial_state=state,
        segment_ids=ids,
        initial_segment_ids=np.arange(4, dtype=np.int8) % 2,
        return_state=True,
    ),
    "gated": lambda x, w, b, state, ids: causal(
        x, w, input_activation="relu", input_gate=-x, gate=x, residual=x, initial_state=state
    ),
}


@each_kind
@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("spec", [P("c", "b"), P(None, "b", "c"), P(None, ("b", "c"))], ids=str)
def test_the_length_of_a_causal_layer(kind, name, spec):
    args = [X, integers(1, (8, 4)), integers(2, (8,)), integers(3, (4, 3, 8)), IDS]
    batch, length, channels = (*spec, None)[:3]
    specs = [spec, P(channels), P(channels), P(batch, None, channels), P(batch, length)]
    check(kind, CAUSAL[name], args, specs, 4)


@pytest.mark.parametrize("spec", [P("b"), LENGTH], ids=["batch", "length"])
@pytest.mark.parametrize("data_format", ["NLC", "NCL"])
@pytest.mark.parametrize(("width", "gated"), [(4, True), (7, False), (13, False)])
def test_a_causal_layer_whose_best_kernel_reads_no_state(spec, data_format, width, gated):
    def layer(x, w):
        x = x if data_format == "NLC" else x.swapaxes(1, 2)
        options = dict(input_gate=-x, residual=x) if gated else {}
        return causal(x, w, data_format=data_format, **options)

    check("auto", layer, [integers(0, (4, 128, 8)), integers(1, (8, width))], [spec, P()])


@pytest.mark.host
def test_a_device_with_the_whole_length_runs_the_kernels_of_one_without_a_mesh():
    both, mesh = with_gradients(functools.partial(causal, data_format="NCL"), 2), make_mesh("auto")
    x, w = integers(0, (8, 2, 2048)), integers(1, (2, 7))

    def kernels(function, *args):
        before = emulator.launches()
        jax.block_until_ready(function(*args))
        return {name for name in emulator.launched_since(before) if "depthwise" in name}

    on_mesh = lambda spec: run(mesh, both, *place(mesh, [x, w], [spec, P()]))[0]
    assert kernels(on_mesh, P("b")) == kernels(jax.jit(both), x[: 8 // mesh.shape["b"]], w)
    assert kernels(on_mesh, P("b")).isdisjoint(kernels(on_mesh, P(None, None, "b")))


@pytest.mark.parametrize("sharded", ["x", "ids", "residual"])
@pytest.mark.parametrize(
    ("implementation", "packed"), [("cuda", False), ("cuda", True), ("xla", True)]
)
def test_one_operand_alone_is_sharded_along_the_length(sharded, implementation, packed):
    """XLA then shards a shift of the others, and would drop it if it were one `lax.pad`."""
    layer = lambda x, w, residual, ids: causal(
        x, w, residual=residual, segment_ids=ids if packed else None, implementation=implementation
    )
    specs = [LENGTH if name == sharded else P() for name in ("x", "w", "residual", "ids")]
    check("auto", layer, [X, integers(1, (8, 4)), -X, IDS], specs, 3, may_gather=True)


@each_kind
def test_lengths_that_end_on_any_device(kind):
    layer = lambda x, w, state, ids: causal(
        x,
        w,
        initial_state=state,
        segment_ids=ids,
        initial_segment_ids=np.zeros(4, np.int32),
        lengths=[0, 12, 13, 48],
        return_state=True,
    )
    args = [X, integers(1, (8, 4)), integers(3, (4, 3, 8)), IDS]
    check(kind, layer, args, [LENGTH, P(), P("c"), LENGTH], 3)


@each_kind
def test_slices_a_snake_and_a_split_along_a_sharded_length(kind):
    def layer(x, w, alpha):
        spans = dict(input_slice=slice(2, 4), input_gate=slice(2), gate=slice(4, 6))
        return causal(x, w, input_activation=("snake", alpha, alpha + 1), split=2, **spans)

    args, mesh = [normal(0, X.shape), normal(1, (2, 3)), np.ones(2, F32)], make_mesh(kind)
    both = jax.value_and_grad(lambda *xs: jnp.sin(jnp.subtract(*layer(*xs))).sum(), (0, 1, 2))
    results, collectives, _ = run(mesh, both, *place(mesh, args, [LENGTH, P(), P()]))
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), results, both(*args)
    )
    assert "all-gather" not in dict(collectives)


@given(st.data())
def test_the_length_of_any_layer_on_an_explicit_mesh(data):
    draw = lambda low, high: data.draw(st.integers(low, high))
    pick = lambda *values: data.draw(st.sampled_from(values))
    stride, dilation, width, groups = draw(1, 3), draw(1, 2), draw(1, 5), pick(1, 2, 8)
    total = (width - 1) * dilation + 1 - stride
    low = draw(0, max(total, 0))
    options = dict(stride=stride, dilation=dilation, groups=groups, padding=(low, total - low))
    options |= dict(input_activation=pick(None, "relu"), activation=pick(None, "relu"))
    if pick(False, True):
        layer = functools.partial(transposed, **options)
    else:
        mode = pick("zeros", "reflect", "replicate", "circular")
        residual = pick(None, slice(None)) if stride == 1 else None
        layer = functools.partial(conv, padding_mode=mode, residual=residual, **options)
    args = [X, integers(1, (8, 8 // groups, width)), integers(2, (8,))]
    y = check("explicit", layer, args, [LENGTH, P(), P()])
    assert y.sharding.is_equivalent_to(jax.NamedSharding(y.sharding.mesh, LENGTH), 3)


@pytest.mark.parametrize(
    ("options", "spec"),
    [
        (dict(padding=0), LENGTH),
        (dict(padding="same", dilation=13), LENGTH),
        (dict(padding="same", stride=8), LENGTH),
        (dict(padding="same"), P(None, ("c", "b"))),
    ],
)
def test_lengths_that_must_be_gathered(options, spec):
    args = [X, integers(1, (8, 8, 3))]
    check("explicit", functools.partial(conv, **options), args, [spec, P()], may_gather=True)


@pytest.mark.parametrize("upsamples", [False, True])
@pytest.mark.parametrize(
    ("x", "outs", "ins", "y"),
    [
        (P("b"), "c", None, P("b", None, "c")),
        (P("b", None, "c"), None, "c", P("b")),
        (P(None, None, "b"), "c", "b", P(None, None, "c")),
        (P(None, "b"), "c", None, P(None, "b", "c")),
    ],
    ids=["columns", "rows", "both", "length"],
)
def test_tensor_parallelism(upsamples, x, outs, ins, y):
    def layer(x, w, b, residual):
        options = dict(padding=1, input_activation="relu", activation="relu", residual=residual)
        return (transposed if upsamples else conv)(x, w, b, **options)

    args = [X, integers(1, (8, 8, 3)), integers(2, (8,)), -X]
    weight = P(ins, outs) if upsamples else P(outs, ins)
    result = check("explicit", layer, args, [x, weight, P(outs), y])
    assert result.sharding.is_equivalent_to(jax.NamedSharding(result.sharding.mesh, y), 3)


def test_slices_and_a_split_of_sharded_channels_are_right():
    layer = lambda x, w: conv(x, w, input_slice=slice(4), residual=slice(None), split=2, padding=1)
    args, specs = [X, integers(1, (8, 4, 3))], [P(None, None, "b"), P("c")]
    check("explicit", layer, args, specs, may_gather=True)


def test_input_channels_are_summed_in_float32():
    x, mesh = np.array([[[256, 1, 1, 0]]], BF16), make_mesh("explicit")
    args = place(mesh, [x, np.ones((1, 4, 1), BF16)], [P(None, None, "b"), P()])
    assert run(mesh, conv, *args)[0] == 258


@pytest.mark.parametrize("groups", [1, 8])
def test_accelerate_along_a_sharded_length(groups):
    mesh = make_mesh("explicit")
    numbers = dict(dimension_numbers=("NWC", "OIW", "NWC"), feature_group_count=groups)
    layer = lambda x, w, **kw: lax.conv_general_dilated(x, w, (1,), [(2, 0)], **numbers, **kw)
    args = [X, integers(1, (8, 8 // groups, 3))]
    ours = jax_ops.accelerate(functools.partial(layer, out_sharding=LENGTH), implementation="cuda")
    y, collectives, text = run(mesh, ours, *place(mesh, args, [LENGTH, P()]))
    np.testing.assert_array_equal(y, layer(*args))
    assert "jax_ops_" in text and "all-gather" not in dict(collectives)


def large_moves(hlo, elements):
    """The instructions that gather, copy or transpose an array of at least so many elements."""
    kinds = "all-gather|all-to-all|collective-permute|copy|transpose"
    found = re.findall(rf"= \(?\w+\[([\d,]+)\][^=]*? ({kinds})(?:-start)?\(", hlo)
    return [
        (kind, shape)
        for shape, kind in found
        if np.prod(list(map(int, shape.split(",")))) >= elements
    ]


@each_kind
@pytest.mark.parametrize("data_format", ["NLC", "NCL"])
@pytest.mark.parametrize(("width", "gated"), [(4, False), (4, True), (15, False)])
@pytest.mark.parametrize("axis", "NLC")
def test_no_signal_moves_on_h100s(kind, data_format, axis, width, gated):
    def step(x, w, dy):
        options = dict(input_gate=x, residual=x) if gated else {}
        layer = lambda x, w: causal(x, w, activation="silu", data_format=data_format, **options)
        y, pull_back = jax.vjp(layer, x, w)
        return y, pull_back(dy)

    x = jax.ShapeDtypeStruct([dict(N=8, L=2048, C=512)[name] for name in data_format], BF16)
    spec = P(*("b" if name == axis else None for name in data_format))
    specs = [spec, P("b" if axis == "C" else None), spec]
    hlo = compiled.final_hlo(
        step, x, np.zeros((512, width), BF16), x, specs=specs, axis_type=KINDS[kind]
    )
    assert len(compiled.kernel_calls(hlo)) == 2
    assert large_moves(hlo, x.size // 8) == []
    assert bool(compiled.count(hlo, "collective-permute")) == (axis == "L")


@pytest.mark.parametrize("axis", range(3))
def test_no_elementwise_operator_gathers_on_an_auto_mesh(axis):
    def step(x, low, key):
        def chain(x, low):
            y = jax_ops.clip(jax_ops.dropout(key, x, 0.1), low)
            return jax_ops.split(jax_ops.expand_as(y[..., None], (*x.shape, 9)), 9, 3)

        return jax.vjp(chain, x, low)[1](chain(x, low))

    args = jax.ShapeDtypeStruct((8, 64, 128), F32), np.zeros(128, F32), np.zeros(2, np.uint32)
    hlo = compiled.final_hlo(step, *args, specs=[P(*[None] * axis, "b"), P(), P()])
    assert len(compiled.kernel_calls(hlo)) >= 6
    assert compiled.count(hlo, "all-gather") == compiled.count(hlo, "all-to-all") == 0


@pytest.mark.parametrize("spec", [P(None, "b"), P(None, None, "b")], ids=["length", "channels"])
def test_a_dense_layer_on_h100s(spec):
    step = with_gradients(functools.partial(conv, padding=1), 2)
    args = jax.ShapeDtypeStruct((2, 1024, 64), BF16), np.zeros((64, 64, 3), BF16)
    specs = [spec, P(None, spec[-1]) if len(spec) == 3 else P()]
    hlo = compiled.final_hlo(step, *args, specs=specs, axis_type=AxisType.Explicit)
    assert compiled.kernel_calls(hlo) and compiled.count(hlo, "all-gather") == 0


@pytest.mark.host
def test_explain_says_what_an_auto_mesh_gathers():
    mesh = make_mesh("auto")
    x, w = place(mesh, [X, integers(1, (8, 8, 3))], [LENGTH, P()])
    assert "gathers channels and length" in jax_ops.explain(conv, x, w)
    assert "gathers length" in jax_ops.explain(conv, x, w[:, :1], groups=8)
    assert "gathers" not in jax_ops.explain(causal, x, w[:, 0])


@pytest.mark.host
@pytest.mark.parametrize(
    ("length", "width", "gathers"), [(8192, 31, False), (256, 31, True), (65536, 1024, True)]
)
def test_an_auto_mesh_gathers_where_halos_would_cost_more(length, width, gathers):
    sharding = jax.NamedSharding(make_mesh("auto"), P())
    x, w = (
        jax.ShapeDtypeStruct(shape, BF16, sharding=sharding)
        for shape in [(32, length, 1024), (1024, width)]
    )
    assert ("gathers length" in jax_ops.explain(causal, x, w)) == gathers


@pytest.mark.host
@pytest.mark.parametrize("data_format", ["NLC", "NCL"])
def test_many_groups_on_an_auto_mesh_are_a_few_operations(data_format):
    x = integers(0, (4, 9, 512) if data_format == "NLC" else (4, 512, 9))
    options = dict(groups=256, stride=2, dilation=2, padding=1, data_format=data_format)
    both = with_gradients(functools.partial(jax_ops.conv1d, implementation="xla", **options), 2)
    args = [x, integers(1, (256, 2, 3))]
    placed = place(make_mesh("auto"), args, [P("b"), P()])
    text = jax.jit(both).trace(*placed).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("\n") < 500
    geometry = Geometry(2, 2, 1, 1, data_format == "NLC")
    np.testing.assert_array_equal(plain._tap_by_tap(*args, geometry, 256, None), both(*args)[0])
