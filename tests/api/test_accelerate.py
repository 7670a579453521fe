"""`accelerate`: the same function, on this package's custom calls."""

import functools
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from tests.cases.layers import (
    assert_equal,
    assert_same_function,
    equinox_layer,
    linen_layer,
    nnx_layer,
    operations,
)
from tests.support import custom_calls, integers

accelerate = functools.partial(jax_ops.accelerate, implementation="cuda")
X, W, B = integers(0, (4, 4, 4)), integers(1, (4, 1, 3)), integers(2, (4,))
NLC = integers(0, (2, 9, 4))


def conv(x, w, padding="SAME", **options):
    return lax.conv_general_dilated(x, w, (1,), padding, feature_group_count=len(w), **options)


def left(x, value=0):
    return jnp.pad(x, ((0, 0), (0, 0), (2, 0)), constant_values=value)


CAUSAL = {"padding": "CAUSAL", "feature_group_count": 4}
LAYERS = {
    "nnx-causal": lambda: (*nnx_layer(nnx.Conv, 4, 4, 3, **CAUSAL), NLC),
    "nnx-unbatched": lambda: (*nnx_layer(nnx.Conv, 4, 8, 3, **CAUSAL), NLC[0]),
    "nnx-dense": lambda: (*nnx_layer(nnx.Conv, 4, 6, 3, 2), NLC),
    "nnx-transpose": lambda: (*nnx_layer(nnx.ConvTranspose, 4, 6, 4, 2), NLC),
    "nnx-transpose-flipped": lambda: (
        *nnx_layer(nnx.ConvTranspose, 4, 6, 3, 3, padding="VALID", transpose_kernel=True),
        NLC,
    ),
    "linen-causal": lambda: (*linen_layer(NLC, 4, (3,), kernel_dilation=2, **CAUSAL), NLC),
    "equinox": lambda: (*equinox_layer(eqx.nn.Conv1d, 4, 4, 3, padding=1, groups=4), X),
    "equinox-grouped": lambda: (*equinox_layer(eqx.nn.Conv1d, 4, 6, 2, dilation=2, groups=2), X),
    "equinox-transpose": lambda: (
        *equinox_layer(
            eqx.nn.ConvTranspose1d, 4, 4, 3, stride=2, padding=1, output_padding=1, groups=4
        ),
        X,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_real_layers(name):
    layer, weights, x = LAYERS[name]()
    assert_same_function(accelerate(layer), layer, weights, x)
    assert not operations(accelerate(layer), weights, x) & {"convolution", "pad", "add"}


def test_folds_through_the_reshapes_of_vmap():
    layer, weights, x = LAYERS["nnx-causal"]()
    mapped = jax.vmap(layer, (None, 0))
    assert_same_function(accelerate(mapped), mapped, weights, x)
    assert not operations(accelerate(mapped), weights, x) & {"convolution", "pad", "add"}


def _shared_padding(x, w, b):
    padded = left(x)
    return conv(padded, w, "VALID") * padded[..., 1:-1]


def _shared_result(x, w, b):
    y = conv(x, w)
    return (y + b[None, :, None]) * y


# Each function with the operations that must be left. All sizes are 4, so axes can be confused.
NEIGHBOURS = {
    "both": (lambda x, w, b: (2 * b)[None, :, None] + conv(left(x), w), set()),
    "lax-pad": (lambda x, w, b: conv(lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 0), (1, 2, 0)]), w), set()),
    "ones": (lambda x, w, b: conv(left(x, 1), w), {"pad"}),
    "traced-value": (lambda x, w, b: conv(left(x, b[0]), w), {"pad"}),
    "negative": (lambda x, w, b: conv(lax.pad(x, 0.0, [(0, 0, 0)] * 2 + [(-1, 0, 0)]), w), {"pad"}),
    "interior": (lambda x, w, b: conv(lax.pad(x, 0.0, [(0, 0, 0)] * 2 + [(0, 0, 1)]), w), {"pad"}),
    "batch-pad": (lambda x, w, b: conv(jnp.pad(x[1:], ((1, 0), (0, 0), (0, 0))), w), {"pad"}),
    "reshaped-pad": (lambda x, w, b: conv(left(x).reshape(6, 4, 4), w), {"pad"}),
    "shared-pad": (_shared_padding, {"pad"}),
    "per-position": (lambda x, w, b: conv(x, w) + b[None, None, :], {"add"}),
    "per-example": (lambda x, w, b: conv(x, w) + b[:, None, None], {"add"}),
    "reshaped": (lambda x, w, b: conv(x, w).reshape(2, 4, 8) + b[None, :, None], {"add"}),
    "scalar": (lambda x, w, b: conv(x, w) + 1, {"add"}),
    "shared-result": (_shared_result, {"add"}),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_which_pads_and_sums_are_folded(name):
    function, remaining = NEIGHBOURS[name]
    assert_same_function(accelerate(function), function, X, W, B)
    assert operations(accelerate(function), X, W, B) & {"convolution", "pad", "add"} == remaining


def test_padding_that_is_cropped_again():
    ours = accelerate(lambda x, w: conv(left(x), w, [(-3, 1)]))
    # XLA's own gradient of a negative padding reads out of bounds on CPU.
    assert_same_function(ours, lambda x, w: conv(x[..., 1:], w, [(0, 1)]), X, W)


def test_two_convolutions_that_meet_in_one_add():
    def function(x, w):
        return conv(x, w) + conv(x[:1], jnp.tile(w, 2), [(1, 1)])

    assert_same_function(accelerate(function), function, X, W)


NESTS = {
    "jit": jax.jit(conv),
    "scan": lambda x, w: lax.scan(lambda x, w: (conv(x, w), None), x, jnp.stack([w, -w]))[0],
    "cond": lambda x, w: lax.cond(x.sum() > 0, conv, lambda x, w: -conv(x, w), x, w),
    "checkpoint": jax.checkpoint(jax.jit(conv)),
    "closure": lambda x, w: jax.jit(lambda: conv(x, w) * X)(),
}


@pytest.mark.parametrize("name", NESTS)
def test_nested(name):
    assert_same_function(accelerate(NESTS[name]), NESTS[name], X, W)
    assert "convolution" not in operations(accelerate(NESTS[name]), X, W)


def test_while_loop():
    def loop(x, w):
        small = lambda state: (state[0] < 3) & (conv(state[1], w).max() < 1e4)
        return lax.while_loop(small, lambda state: (state[0] + 1, conv(state[1], w)), (0, x))

    assert_equal(accelerate(loop)(X, W), loop(X, W))
    assert "convolution" not in operations(accelerate(loop), X, W)


def test_calls_that_asked_for_xla_are_left_alone():
    plain = functools.partial(jax_ops.conv1d, groups=4, implementation="xla")
    assert custom_calls(accelerate(plain), X, W) == []


@pytest.mark.parametrize("groups", [1, 4])
def test_weight_gradients_are_left_alone(groups):
    x, w = integers(0, (2, 4, 16)), integers(1, (4, 4 // groups, 3))
    loss = lambda w: lax.conv(x, w, (1,), "SAME").sum() if groups == 1 else conv(x, w).sum()
    assert_equal(accelerate(jax.grad(loss))(w), jax.grad(loss)(w))
    assert custom_calls(accelerate(jax.grad(loss)), w) == []


def test_per_example_gradients():
    loss = lambda w, x: (conv(x, w) ** 2).sum()
    ours, original = (jax.vmap(jax.grad(f), (None, 0)) for f in (jax_ops.accelerate(loss), loss))
    assert_equal(ours(W, X[:, None]), original(W, X[:, None]))
    assert custom_calls(ours, W, X[:, None]) == ["depthwise", "depthwise_backward"]


def test_pytrees_keywords_and_keys():
    def function(inputs, mode, *, key, repeats=1):
        """Its documentation."""
        y = conv(inputs["x"], *inputs["weights"], mode)
        return {"y": [y] * repeats, "key": jax.random.split(key)[0], "static": (mode, 7, None)}

    args, kwargs = ({"x": X, "weights": (W,)}, "VALID"), {"key": jax.random.key(1), "repeats": 2}
    ours, original = accelerate(function)(*args, **kwargs), function(*args, **kwargs)
    assert_equal(ours["y"], original["y"])
    assert ours["key"] == original["key"]
    assert ours["static"] == ("VALID", 7, None)
    assert accelerate(function).__doc__ == "Its documentation."


def test_an_equinox_module_with_functions_as_leaves():
    layer = eqx.nn.Conv1d(4, 4, 3, groups=4, key=jax.random.key(0))
    layer = eqx.tree_at(lambda c: (c.weight, c.bias), layer, (jnp.array(W), jnp.array(B[:, None])))
    model = eqx.nn.Sequential([layer, eqx.nn.Lambda(jax.nn.relu)])
    loss = lambda model, x: model(x).sum()
    ours, original = (eqx.filter_jit(eqx.filter_grad(f)) for f in (accelerate(loss), loss))
    assert_equal(ours(model, X[0]), original(model, X[0]))
    assert custom_calls(accelerate(model), X[0]) == ["depthwise"]


def test_refs_are_still_written():
    total = jax.new_ref(jnp.zeros_like(X))

    @jax.jit
    def accumulate(total, x):
        total[...] += conv(x, W)

    accelerate(accumulate)(total, X)
    assert_equal(total[...], conv(X, W))


def test_symbolic_batch_and_length():
    function = NEIGHBOURS["both"][0]
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, l"), X.dtype)
    export = jax.export.export(
        jax.jit(accelerate(function)), disabled_checks=jax_ops.export_checks()
    )
    exported = export(x, W, B)
    assert "jax_ops_depthwise" in exported.mlir_module()
    assert_equal(exported.call(X, W, B), function(X, W, B))


def test_eager_calls_compile_once(caplog):
    function = accelerate(lambda x, w: NESTS["jit"](conv(left(x), w), w))
    with jax.log_compiles():
        function(X[:3], W)
        assert "Compiling" in caplog.text
        caplog.clear()
        function(X[:3], W)
    assert "Compiling" not in caplog.text


def test_keeps_no_argument_alive():
    x = jnp.array(X)
    alive = weakref.ref(x)
    accelerate(conv)(x, W).block_until_ready()
    del x
    gc.collect()
    assert alive() is None


def test_the_original_is_unchanged():
    accelerate(NESTS["jit"])(X, W)
    assert custom_calls(NESTS["jit"], X, W) == []


def test_bad_arguments():
    with pytest.raises(TypeError, match="accelerate: fn must be a function or a module, got 3"):
        jax_ops.accelerate(3)
    with pytest.raises(ValueError, match="accelerate: implementation must be one of"):
        jax_ops.accelerate(conv, implementation="fast")


@pytest.mark.parametrize("kind", ["explicit", "auto", "shard_map", "unchecked", "inside"])
@pytest.mark.parametrize("name", ["nnx-causal", "equinox", "equinox-transpose"])
def test_a_sharded_batch_is_not_gathered(name, kind):
    layer, weights, x = LAYERS[name]()
    devices = jax.devices()[:2]
    types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,)
    mesh = jax.make_mesh((len(devices),), ("b",), types, devices=devices)
    mapped = functools.partial(jax.shard_map, in_specs=(P(), P("b")), out_specs=P("b"))
    ours = {
        "shard_map": accelerate(mapped(jax.jit(layer))),
        "unchecked": accelerate(mapped(layer, check_vma=False)),
        "inside": mapped(accelerate(layer)),
    }.get(kind, accelerate(layer))
    step = lambda f: jax.jit(jax.value_and_grad(lambda *xs: (f(*xs) ** 2).sum(), (0, 1)))
    expected = step(layer)(weights, x)
    with jax.set_mesh(mesh):
        args = jax.device_put(weights, P()), jax.device_put(x, P("b"))
        program = step(ours).lower(*args).compile()
        assert_equal(program(*args), expected)
        assert not operations(ours, *args) & {"convolution", "pad", "add"}
    assert 'custom_call_target="jax_ops_' in program.as_text()
    assert "all-gather" not in program.as_text()


@pytest.mark.host
@pytest.mark.parametrize(
    ("x_spec", "w_spec", "out_spec", "calls"),
    [
        (P("a", "b"), P("b"), P("a", "b"), ["depthwise"]),
        (P("a"), P(), P(None, "b"), ["depthwise"]),
        (P(None, None, "a"), P(), P(None, None, "a"), ["depthwise"]),
    ],
)
def test_explicit_result_shardings_are_kept(x_spec, w_spec, out_spec, calls):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2, devices=jax.devices()[:4])
    on = functools.partial(NamedSharding, mesh)
    args = jax.device_put(X, on(x_spec)), jax.device_put(W, on(w_spec))
    function = accelerate(functools.partial(conv, out_sharding=on(out_spec)))
    y = jax.jit(function)(*args)
    np.testing.assert_array_equal(y, conv(X, W))
    assert y.sharding.is_equivalent_to(on(out_spec), 3)
    assert custom_calls(function, *args) == calls


@pytest.mark.host
def test_nested_shard_maps():
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2, devices=jax.devices()[:4])
    inner = jax.shard_map(
        conv, in_specs=(P(None, "b"), P("b")), out_specs=P(None, "b"), axis_names={"b"}
    )
    outer = jax.shard_map(inner, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
    with jax.set_mesh(mesh):
        args = jax.device_put(X, P("a", "b")), jax.device_put(W, P("b"))
        y = jax.jit(accelerate(outer))(*args)
        assert custom_calls(accelerate(outer), *args) == ["depthwise"]
    np.testing.assert_array_equal(y, conv(X, W))
