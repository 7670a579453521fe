"""What `accelerate` folds into a convolution, and that it never changes a result."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_ops
from jax_ops._core import plans
from jax_ops._drop_in import templates
from tests.api.test_accelerate_modules import imported
from tests.support import BF16, EXAMPLES, F32, normal, value_and_gradients

C, L = 8, 12
X, W, B = normal(0, (2, L, C)), normal(1, (C, C, 3)) / 4, 1 + normal(2, (C,)) / 4


@pytest.fixture(autouse=True)
def _as_models_are_written():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def conv(x, w, padding="SAME", stride=1, spread=1):
    return lax.conv_general_dilated(
        x,
        w.astype(x.dtype),
        (stride,),
        padding,
        (spread,),
        dimension_numbers=("NWC", "OIW", "NWC"),
        feature_group_count=x.shape[2] // w.shape[1],
        precision="highest",
    )


def pad(x, low, high=0, mode="constant"):
    return jnp.pad(x, ((0, 0), (low, high), (0, 0)), mode)


def folded(function, *args):
    """For each convolution, the names of what goes into it."""
    args = map(jnp.asarray, args)
    lines = [
        line for line in jax_ops.explain(function, *args).splitlines() if "would replace" in line
    ]
    lists = (re.search("fold in its ([^;]*)|$", line.strip())[1] or "" for line in lines)
    return [set(re.split(", | and ", names)) - {""} for names in lists]


def assert_unchanged(function, *args, tolerance=1e-4):
    cotangent = jax.tree.map(lambda y: normal(5, y.shape, y.dtype), jax.eval_shape(function, *args))
    ours = jax_ops.accelerate(function, implementation="cuda")
    results = (jax.tree.leaves(value_and_gradients(f, args, cotangent)) for f in (ours, function))
    for got, wanted in zip(*results, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got, F32), np.asarray(wanted, F32)
        np.testing.assert_allclose(got, wanted, atol=tolerance * max(abs(wanted).max(initial=0), 1))


def flax_causal(x, w, dtype):
    layer = linen.Conv(
        C, (3,), padding="CAUSAL", feature_group_count=C, use_bias=False, dtype=dtype
    )
    return layer.apply({"params": {"kernel": w[:, :1].T}}, x)


def gated_deltanet(x, w, b):
    y = flax_causal(pad(x.astype(BF16), 2), w, BF16)[:, -L:]
    return jax.nn.silu(y.astype(F32)).astype(BF16)


def lfm2(x, w, b):
    gate_in, gate, h = jnp.split(jnp.tile(x, 3) * jnp.arange(3 * C) / C, 3, 2)
    return gate * conv(gate_in * h, w[:, :1], [(2, 2)])[:, :L]


def mamba2(x, w, b):
    z, mixed, _, steps = jnp.split(x, [2, 6, 7], 2)
    return jax.nn.silu(z), jax.nn.silu(conv(mixed, w[:4, :1], [(2, 0)])), steps


def haiku(x, w, b):
    hk = imported("haiku")
    model = hk.without_apply_rng(hk.transform(lambda x: hk.Conv1D(C, 3, name="conv")(x)))
    with jax.default_matmul_precision("highest"):
        return model.apply({"conv": {"w": w.T, "b": b}}, x)


def equinox(x, w, b):
    layer = eqx.nn.Conv1d(C, C, 3, groups=C, key=jax.random.key(0))
    layer = eqx.tree_at(lambda c: (c.weight, c.bias), layer, (w[:, :1], b[:, None]))
    return jax.vmap(lambda row: jax.nn.gelu(layer(row)))(x.swapaxes(1, 2))


def snake(x, alpha):
    return x + jnp.sin(alpha * x) ** 2 / (alpha + 1e-9)


def unit(activation, mode="constant"):
    def function(x, w, b):
        y = conv(pad(activation(x, b), 1, 1, mode), w, "VALID") + b
        return x + conv(activation(y, b), w[..., :1])

    return function


UNIT = [
    {"padding", "input activation", "bias", "skip path's gradient"},
    {"input activation", "residual"},
]
MODELS = {
    "maxtext": (gated_deltanet, [{"padding", "crop", "activation"}]),
    "mamba": (
        lambda x, w, b: jax.nn.silu((conv(x, w[:, :1], [(2, 2)]) + b)[:, :L]),
        [{"bias", "crop", "activation"}],
    ),
    "lfm2": (lfm2, [{"slices", "input gate", "crop", "gate"}]),
    "flax-bf16": (lambda x, w, b: flax_causal(x, w, BF16), [{"padding"}]),
    "haiku": (haiku, [{"bias"}]),
    "equinox": (equinox, [{"bias", "activation"}]),
    "hifigan": (unit(lambda x, b: jax.nn.leaky_relu(x, 0.1)), UNIT),
    "encodec": (unit(lambda x, b: jax.nn.elu(x), "reflect"), UNIT),
    "dac": (unit(snake), UNIT),
    "conformer": (
        lambda x, w, b: conv(jax.nn.glu(x), w[:4, :1]),
        [{"slices", "input gate", "input activation"}],
    ),
    "mamba2": (mamba2, [{"slices", "other slices' gradients", "activation"}]),
    "qkv": (lambda x, w, b: jnp.split(conv(x, w[:, :1]), [2, 4], 2), [{"split"}]),
}


@pytest.mark.parametrize("name", MODELS)
def test_public_spellings(name):
    function, parts = MODELS[name]
    assert folded(function, X, W, B) == parts
    assert_unchanged(
        function, X, W, B, tolerance=2**-6 if name in ("maxtext", "flax-bf16") else 1e-4
    )


straight_through = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
straight_through.defjvp(lambda xs, dxs: (straight_through(*xs), dxs[0]))
# Each step takes the signal, the input and a value for each channel.
SHARED = [
    *(
        lambda y, x, b, f=f: f(y)
        for f in (jax.nn.silu, jax.nn.relu, jax.nn.elu, jax.nn.gelu, jnp.tanh)
    ),
    lambda y, x, b: jax.nn.leaky_relu(y, 0.2),
    lambda y, x, b: snake(y, b),
    lambda y, x, b: y + b,
    lambda y, x, b: 2 * y,
    lambda y, x, b: y * like(x, y),
    lambda y, x, b: like(x, y) + y,
    lambda y, x, b: y[:, 1:],
    lambda y, x, b: pad(y, 2, 1),
    lambda y, x, b: pad(y, 1, 2, "reflect"),
    lambda y, x, b: pad(y, 2, 0, "edge"),
    lambda y, x, b: beside(jnp.concatenate([y, -y, 2 * y], 2), b),
    lambda y, x, b: jax.nn.glu(jnp.concatenate([y, -y], 2)),
    lambda y, x, b: jnp.concatenate([y, 3 * y], 2)[..., 3 : 3 + C],
]
NEAR_MISSES = [
    lambda y, x, b: straight_through(y),
    lambda y, x, b: y * jax.nn.sigmoid(1.702 * y),
    lambda y, x, b: jax.nn.elu(y, 0.5),
    lambda y, x, b: jnp.where(y >= 0, y, b * y),
    lambda y, x, b: y + jnp.sin(b * y) ** 3 / b,
    lambda y, x, b: y + jnp.sin(b * like(x, y)) ** 2 / b,
    lambda y, x, b: y * lax.stop_gradient(jax.nn.sigmoid(y)),
    lambda y, x, b: y * y,
    lambda y, x, b: y + y,
    lambda y, x, b: like(x, y) - y,
    lambda y, x, b: y * like(x, y)[:1],
    lambda y, x, b: y + jnp.arange(y.shape[1])[:, None] / L,
    lambda y, x, b: y[:, ::-1],
    lambda y, x, b: pad(y, 1, 1, "symmetric"),
    lambda y, x, b: y.reshape(2, C, -1).swapaxes(1, 2),
]


def beside(x, b):
    """A layer of some channels, between users of the others."""
    weight = jnp.stack([b, -b, 1 - b], 1)[:, None]
    return jnp.tanh(x[..., 1 : C + 1]) + conv(x[..., C + 4 : 2 * C + 4], weight) - x[..., -C:]


def like(x, y):
    return x if x.shape == y.shape else jnp.resize(x, y.shape)


@settings(max_examples=6 * EXAMPLES)
@given(st.data())
def test_random_graphs(data):
    steps = st.lists(st.sampled_from(SHARED * 2 + NEAR_MISSES), max_size=3)
    kinds = [
        (1, "SAME"),
        (1, [(2, 0)]),
        (C, "SAME"),
        (C, [(2, 2)], 2),
        (1, [(1, 2)], 1, 2),
        (C, [(1, 2)], 1, 2),
    ]
    chain = data.draw(steps)
    for _ in range(data.draw(st.integers(1, 2))):
        chain += [data.draw(st.sampled_from(kinds)), *data.draw(steps)]
    leaked = data.draw(st.sets(st.integers(0, len(chain)), max_size=1))
    parts = data.draw(st.sampled_from([1, 1, 2]))

    def function(x, w, b):
        values = [x]
        for step in chain:
            y = values[-1]
            values.append(step(y, x, b) if callable(step) else conv(y, w[:, : step[0]], *step[1:]))
        return jnp.split(values[-1], parts, 2), [values[i] for i in leaked]

    assert_unchanged(function, X, W, B, tolerance=1e-3)


def test_a_value_with_other_users_is_left_and_explain_says_so():
    def function(x, w):
        u = jax.nn.silu(x)
        return conv(u, w), u

    assert folded(function, X, W) == [set()]
    assert "its input's activation has other users" in jax_ops.explain(function, X, W)


@pytest.mark.parametrize("channels", [1, C])
def test_a_replicated_pad_before_a_long_transposed_layer(channels, unpadded):
    upsample = lambda x, w: conv(pad(x, 2, 2, "edge"), w[:, :channels], [(2, 2)], 1, 2)[:, 4:-4]
    assert_unchanged(upsample, normal(0, (2, 300, C)), W)


@pytest.mark.parametrize("wanted", [slice(None), slice(1), slice(1, 2)], ids=str)
def test_the_gaps_that_a_kernel_leaves_in_dx_are_filled(wanted):
    def function(x, w):
        z, _, mixed, steps = jnp.split(x, [8, 16, 80], 2)
        return (jax.nn.silu(z), conv(mixed, w, [(3, 0)]), steps)[wanted]

    with plans.forcing("register_window"):
        assert_unchanged(function, normal(0, (8, 512, 96)), normal(1, (64, 1, 4)))


@pytest.mark.parametrize("kind", ["dense", "depthwise", "snake"])
def test_an_ensemble_of_units_that_share_their_input(kind):
    def unit(x, w, alpha):
        w = w[:, :1] if kind == "depthwise" else w
        f = (lambda y: y + jnp.sin(alpha * y) ** 2 / alpha) if kind == "snake" else jax.nn.silu
        return (x + conv(f(conv(f(x), w)), w)).sum((1, 2))

    args = X, np.stack([W, -W, W / 2]), np.stack([B, B + 1, B + 2])
    assert "skip path's gradient" in folded(unit, X, W, B)[0]
    actual, expected = (
        value_and_gradients(jax.jit(jax.vmap(f, (None, 0, 0))), args, normal(3, (3, 2)))
        for f in (jax_ops.accelerate(unit, implementation="cuda"), unit)
    )
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4)


def test_a_first_call_under_a_mesh_folds_as_much():
    function, parts = MODELS["encodec"]
    templates._templates.cache_clear()
    with jax.set_mesh(jax.make_mesh((1,), ("batch",))):
        assert "input activation" in folded(function, *jax.device_put((X, W, B), jax.P()))[1]
    assert folded(function, X, W, B) == parts
