"""`causal_conv1d` as a server uses it: a pool of states, and the same bits in any chunks."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jax_ops
from tests import compiled
from tests.api.test_sharding import make_mesh, place, run
from tests.support import BF16, F16, F32, integers, normal, value_and_gradients

# Slots of a pool of 7, and every kind of index outside it.
INDICES = np.array([5, -1, 0, 7, 2**31 - 1, -(2**31), 3, -7], np.int32)
INSIDE = (INDICES >= 0) & (INDICES < 7)


def by_hand(x, w, pool, **options):
    states = jnp.zeros((8, *pool.shape[1:]), pool.dtype).at[INSIDE].set(pool[INDICES[INSIDE]])
    y, final = jax_ops.causal_conv1d(
        x, w, initial_state=states, **options | dict(implementation="xla")
    )
    return y, pool.at[INDICES[INSIDE]].set(final[INSIDE])


def check(length, channels, width, dtype=F32, data_format="NLC", **options):
    turn = lambda a: a.swapaxes(1, 2) if data_format == "NLC" else a
    x = turn(integers(0, (8, channels, length), dtype))
    pool = turn(integers(1, (7, channels, (width - 1) * options.get("dilation", 1)), dtype))
    options |= dict(data_format=data_format, return_state=True)
    ours = lambda x, w, pool: jax_ops.causal_conv1d(
        x, w, initial_state=pool, state_indices=INDICES, **options
    )
    inputs, functions = (
        [x, integers(2, (channels, width), dtype), pool],
        (ours, functools.partial(by_hand, **options)),
    )
    results = [value_and_gradients(f, inputs, (x, pool)) for f in functions]
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), *results)


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize(("channels", "width"), [(264, 4), (8, 2), (5, 3), (8, 6), (8, 1)])
def test_a_step_with_hostile_indices(channels, width, data_format, implementation):
    check(1, channels, width, BF16, data_format, implementation=implementation)


@given(st.data())
def test_prefills_drafts_and_steps(data):
    pick = lambda *values: data.draw(st.sampled_from(values))
    length, options = pick(1, 1, 3, 20), {}
    if pick(False, True):
        ids = np.sort(integers(3, (8, length), np.int32, 1))
        options |= dict(
            segment_ids=ids, initial_segment_ids=integers(4, (8,), pick(np.int32, np.int8), 1)
        )
    if pick(False, False, True):
        options |= dict(lengths=np.arange(8, dtype=np.int32) % (length + 1))
    if pick(False, True):
        options |= dict(input_activation="relu", gate=slice(None))
    shape = length, pick(8, 5), pick(2, 4, 5), pick(F32, F16), pick("NCL", "NLC")
    check(*shape, dilation=pick(1, 1, 2), implementation=pick("cuda", "cuda", "xla"), **options)


X, W, POOL = integers(0, (8, 1, 8)), integers(1, (8, 4)), integers(2, (7, 3, 8))
step = functools.partial(jax_ops.causal_conv1d, data_format="NLC", return_state=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64])
@pytest.mark.parametrize("length", [1, 2])
def test_indices_of_any_type(dtype, length, implementation, x64):
    outside = 2**32 + 1 if dtype == np.int64 else np.iinfo(dtype).max
    indices, x = (
        np.where(INSIDE, INDICES.astype(np.int64), outside).astype(dtype),
        np.tile(X, (1, length, 1)),
    )
    results = step(x, W, initial_state=POOL, state_indices=indices, implementation=implementation)
    expected = by_hand(x, W, jnp.asarray(POOL), data_format="NLC", return_state=True)
    jax.tree.map(np.testing.assert_array_equal, results, expected)


def test_a_pool_that_is_not_donated_is_unchanged(implementation):
    pool = jnp.array(POOL)
    call = functools.partial(step, X, W, state_indices=INDICES, implementation=implementation)
    y, _ = call(initial_state=pool)
    np.testing.assert_array_equal(pool, POOL)
    np.testing.assert_array_equal(call(initial_state=pool, return_state=False), y)


def test_vmap_over_the_indices_of_one_pool(implementation):
    call = lambda i: step(X, W, initial_state=POOL, state_indices=i, implementation=implementation)
    indices = np.stack([INDICES, INDICES[::-1]])
    expected = jax.tree.map(lambda *ys: np.stack(ys), *map(call, indices))
    jax.tree.map(np.testing.assert_array_equal, jax.vmap(call)(indices), expected)


@pytest.mark.parametrize("segments", [False, True])
def test_a_step_is_one_launch_and_no_copy(segments):
    def decode(pool, x, w, indices, ids, before):
        options = dict(segment_ids=ids, initial_segment_ids=before) if segments else {}
        return step(x, w, initial_state=pool, state_indices=indices, activation="silu", **options)[
            ::-1
        ]

    arrays = [np.zeros(shape, BF16) for shape in [(256, 3, 512), (64, 1, 512), (512, 4)]]
    arrays += [np.zeros(shape, np.int32) for shape in [(64,), (64, 1), (64,)]]
    hlo = compiled.final_hlo(decode, *arrays, donate_argnums=0)
    assert len(compiled.kernel_calls(hlo)) == 1
    assert compiled.count(hlo, "copy") == compiled.count(hlo, "fusion") == 0


@pytest.mark.parametrize("kind", ["explicit", "auto", "unseen"])
@pytest.mark.parametrize(
    "specs", [(P("b"), P(), P("b")), (P(None, None, "c"),) * 2 + (P(),)], ids=["rows", "channels"]
)
def test_a_sharded_step(kind, specs):
    call = lambda x, pool, i: step(x, W, initial_state=pool, state_indices=i, implementation="cuda")
    mesh, args = make_mesh("explicit" if kind == "explicit" else "auto"), (X, POOL, INDICES)
    if kind == "unseen":
        results = jax.jit(call, in_shardings=[jax.NamedSharding(mesh, s) for s in specs])(*args)
    else:
        results, collectives, _ = run(mesh, call, *place(mesh, args, specs))
        assert specs[0] == P("b") or not collectives
    jax.tree.map(np.testing.assert_array_equal, results, call(*args))


def test_a_state_of_a_symbolic_length():
    x, call = integers(0, (8, 5, 8)), jax.jit(lambda x: step(x, W))
    struct = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, l, 8"), F32)
    exported = jax.export.export(call, disabled_checks=jax_ops.export_checks())(struct)
    jax.tree.map(np.testing.assert_array_equal, exported.call(x), call(x))


def test_refusals():
    with pytest.raises(ValueError, match="state_indices gives slot 2 to several rows"):
        step(X, W, initial_state=POOL, state_indices=[2, -1, -1, 9, 9, 2, 0, 1])
    with pytest.raises(ValueError, match="initial_state is None"):
        step(X, W, state_indices=INDICES)
    with pytest.raises(ValueError, match=r"state_indices has shape \(2,\), but must be"):
        step(X, W, initial_state=POOL, state_indices=[0, 1])


NEIGHBOURS = {
    "alone": {},
    "silu": dict(activation="silu"),
    "gated": dict(input_gate=slice(None), gate=slice(None), residual=slice(None)),
    "activated": dict(input_activation="gelu", activation="gelu_tanh"),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize(("dtype", "channels", "width"), [(F32, 16, 4), (F32, 5, 3), (BF16, 64, 2)])
def test_the_same_bits_however_a_sequence_is_cut(name, data_format, dtype, channels, width):
    axis = data_format.index("L")
    x = normal(0, (3, 320, channels) if axis == 1 else (3, channels, 320), dtype)
    layer = functools.partial(
        jax_ops.causal_conv1d,
        weight=normal(1, (channels, width), dtype),
        bias=normal(2, (channels,), dtype),
        data_format=data_format,
        implementation="cuda",
        **NEIGHBOURS[name],
    )
    state, ys = None, []
    for start, stop in itertools.pairwise([0, 256, 257, 258, 259, 262, 263, 320]):
        y, state = layer(x.take(range(start, stop), axis), initial_state=state, return_state=True)
        ys.append(y)
    np.testing.assert_array_equal(np.concatenate(ys, axis), layer(x))
