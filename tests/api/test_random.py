import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jax_ops
from jax_ops._core import dispatch
from jax_ops._random import stream
from jax_ops._random.uniform import Uniform
from tests import checks, reference
from tests.support import BF16, F16, F32, F64, FLOATS, allowing, custom_calls, wide

KEY = jax.random.key(0)
SHAPES = (
    st.lists(st.sampled_from([1, 2, 3, 7, 8, 24, 129]), max_size=3)
    .map(tuple)
    .filter(lambda s: np.prod(s) < 1e5)
)
SIGNIFICANCE = 1e-4

# Random123's known answers for philox4x32-10 (D. E. Shaw Research): key, counter, output.
VECTORS = [
    ([0, 0], [0, 0, 0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([2**32 - 1] * 2, [2**32 - 1] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0xA4093822, 0x299F31D0],
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize(("key", "counter", "output"), VECTORS)
def test_the_block_function(key, counter, output):
    np.testing.assert_array_equal(reference.philox(key, counter), output)
    np.testing.assert_array_equal(
        stream.philox(jnp.array(key, np.uint32), jnp.array(counter, np.uint32)), output
    )


def test_the_stream_is_pinned(implementation):
    """Users have stored results that depend on these numbers."""
    key = np.array([1, 2], np.uint32)
    draws = jax_ops.uniform(key, (5,), implementation=implementation)
    np.testing.assert_array_equal(
        wide(draws) * 2**24, [8284488, 9944213, 16386102, 3229196, 16192232]
    )
    _, mask = jax_ops.dropout(
        key, jnp.ones(24), 0.5, return_mask=True, implementation=implementation
    )
    np.testing.assert_array_equal(np.packbits(mask), [137, 235, 79])


@given(
    shape=SHAPES,
    dtype=st.sampled_from(FLOATS),
    bounds=st.sampled_from([None, "scalar", "row", "column"]),
)
def test_uniform_on_drawn_shapes(shape, dtype, bounds, implementation):
    bound_shape = {
        None: None,
        "scalar": (),
        "row": shape[-1:],
        "column": (*shape[:-1], 1)[: len(shape)],
    }[bounds]
    checks.uniform(shape, dtype, bound_shape, implementation)


@given(
    shape=SHAPES,
    rate=st.sampled_from([0.0, 0.1, 0.5, 0.875, 1.0]),
    types=st.sampled_from([(t, r) for t in FLOATS for r in (None, t)] + [(F16, F32), (BF16, F32)]),
    shared=st.sets(st.integers(0, 2)),
    traced=st.booleans(),
)
def test_dropout_on_drawn_shapes(shape, rate, types, shared, traced, implementation):
    shared = tuple(axis for axis in shared if axis < len(shape))
    checks.dropout(shape, rate, *types, shared, traced, implementation)


@pytest.mark.parametrize("length", [*range(10), 4_400_003])
def test_every_tail_length_and_threads_with_several_chunks(length):
    checks.uniform((length,), BF16)
    checks.dropout((length,), dtype=F16)


@pytest.mark.parametrize("residual_dtype", [None, F64])
def test_warps_that_interleave_their_chunks_of_doubles(residual_dtype):
    checks.dropout((5003,), dtype=F64, residual_dtype=residual_dtype)


@pytest.mark.parametrize(
    "generator", ["threefry2x32", "rbg", "unsafe_rbg", "philox2x32", "threefry4x32"]
)
def test_kinds_of_key(generator, implementation):
    key = jax.random.fold_in(jax.random.key(3, impl=generator), 1)
    checks.uniform((9,), key=key, implementation=implementation)
    typed, raw = (
        jax_ops.uniform(k, (9,), implementation=implementation)
        for k in (key, jax.random.key_data(key))
    )
    np.testing.assert_array_equal(typed, raw)


@pytest.mark.parametrize("origin", [3, 2**32 - 5, 2**34 - 6, 2**40 + 1])
def test_a_shard_anywhere_in_a_huge_array(origin, implementation):
    words, strides = np.array([1, 2], np.uint32), (2**33 + 1, 1)
    start = np.array([origin % 2**32, origin >> 32], np.uint32)
    (y,) = dispatch.run(
        Uniform(strides, (3, 21), F32),
        *jax.device_put((words, start)),
        None,
        None,
        implementation=implementation,
    )
    indices = origin + np.arange(3)[:, None] * strides[0] + np.arange(21)
    np.testing.assert_array_equal(
        wide(y) * 2**24, reference.draws(words, b"UNIF", indices, 32) >> 8
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("low", "high"), [(0, 1), (100, 101), (-1, 0)])
def test_the_upper_bound_is_never_drawn(dtype, low, high, implementation):
    with allowing(dtype):
        y = wide(jax_ops.uniform(KEY, (10**6,), dtype, low, high, implementation=implementation))
    assert low <= y.min() and y.max() < high
    assert stats.binomtest(int((y < low + 0.5).sum()), y.size).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_extreme_ranges(dtype, implementation):
    draw = lambda *bounds: jax_ops.uniform(
        KEY, (1000,), dtype, *bounds, implementation=implementation
    )
    largest, above_one = float(jnp.finfo(dtype).max), 1 + float(jnp.finfo(dtype).eps)
    with allowing(dtype):
        y = wide(draw(-largest, largest)) / largest
        assert -1 <= y.min() < -0.9 and 0.9 < y.max() < 1
        for y in (draw(1, 1), draw(1, above_one), jax.jit(draw)(1.0, -2.0)):
            np.testing.assert_array_equal(wide(y), 1)


def test_uniformity():
    y = wide(jax_ops.uniform(KEY, (500_000,), implementation="cuda"))
    assert stats.kstest(y, "uniform").pvalue > SIGNIFICANCE


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.999])
def test_the_drop_rate(rate):
    y = jax_ops.dropout(KEY, jnp.ones(2_000_000, BF16), rate, implementation="cuda")
    assert stats.binomtest(int((y == 0).sum()), y.size, rate).pvalue > SIGNIFICANCE


def test_independence():
    draw = lambda key: wide(jax_ops.uniform(key, (400, 512), F16, implementation="cuda"))
    y, (left, right) = draw(KEY), map(draw, jax.random.split(KEY))
    mask = jax_ops.dropout(KEY, jnp.ones(y.shape), 0.5, return_mask=True, implementation="cuda")[1]
    folded = [draw(jax.random.fold_in(KEY, step)) for step in (5, 6)]
    pairs = [
        (y[:, ::2], y[:, 1::2]),
        (y[:, 7:-1:8], y[:, 8::8]),
        (y[::2], y[1::2]),
        (left, right),
        (y, left),
        folded,
        (y, wide(mask) / 2),
    ]
    for a, b in pairs:
        table = stats.contingency.crosstab(
            (8 * a).astype(int).ravel(), (8 * b).astype(int).ravel()
        ).count
        assert stats.chi2_contingency(table).pvalue > SIGNIFICANCE


def test_dropped_elements_are_selected_away(implementation):
    y, mask = jax_ops.dropout(
        KEY, jnp.full(99, np.nan), 0.5, return_mask=True, implementation=implementation
    )
    np.testing.assert_array_equal(y, np.where(mask, np.nan, 0))


def test_deterministic():
    x, residual = jnp.full(3, 2, BF16), jnp.ones(3, F32)
    y, mask = jax_ops.dropout(None, x, 0.5, deterministic=True, residual=residual, return_mask=True)
    np.testing.assert_array_equal(y, np.full(3, 3, F32), strict=True)
    assert mask.all()


def test_the_rate_has_no_gradient(implementation):
    assert (
        jax.grad(
            lambda rate: jax_ops.dropout(
                KEY, jnp.ones(9), rate, implementation=implementation
            ).sum()
        )(0.5)
        == 0
    )


def test_backward_saves_only_the_key():
    function = lambda x: jax_ops.dropout(KEY, x, 0.5)
    saved = jax.tree.leaves(jax.vjp(function, jnp.ones(64))[1])
    assert [leaf.shape for leaf in saved if leaf.size] == [(2,)]
    assert (
        custom_calls(jax.grad(lambda x: (function(x) ** 2).sum()), jnp.ones(64)) == ["dropout"] * 2
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(key=0), TypeError, "key must be a JAX PRNG key, got 0"),
        (dict(key=np.ones(2, np.int32)), TypeError, "key has type int32"),
        (dict(key=jax.random.split(KEY)), ValueError, r"key has shape \(2,\).*vmap"),
        (dict(dtype=jnp.int32), TypeError, "dtype must be"),
        (dict(shape=(-1,)), ValueError, "shape must be at least 0"),
        (dict(minval=2), ValueError, "got 2 and 1.0"),
        (dict(maxval=np.array([1, -1, 1])), ValueError, "minval must not exceed maxval"),
        (dict(minval=np.zeros(2)), ValueError, r"minval has shape \(2,\)"),
        (dict(out_sharding="data"), TypeError, "out_sharding must be"),
    ],
)
def test_uniform_errors(changes, error, message):
    with pytest.raises(error, match=f"uniform: .*{message}"):
        jax_ops.uniform(**(dict(key=KEY, shape=(3,)) | changes))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(key=None), TypeError, "key must be a JAX PRNG key, got None"),
        (dict(x=np.ones(3, np.int32)), TypeError, "x has type int32"),
        (dict(rate=1.5), ValueError, r"rate must be in \[0, 1\], got 1.5"),
        (dict(rate=float("nan")), ValueError, "got nan"),
        (dict(rate=np.ones(3)), TypeError, "rate must be a real scalar"),
        (dict(broadcast_dims=(1,)), ValueError, "broadcast_dims 1 is out of range"),
        (dict(residual=np.ones(4, F32)), ValueError, r"residual has shape \(4,\)"),
        (dict(residual=np.ones(3, F16)), TypeError, "residual has type float16"),
        (dict(deterministic=None), TypeError, "deterministic must be a Python bool"),
    ],
)
def test_dropout_errors(changes, error, message):
    with pytest.raises(error, match=f"dropout: .*{message}"):
        jax_ops.dropout(**(dict(key=KEY, x=np.ones(3, F32), rate=0.5) | changes))
