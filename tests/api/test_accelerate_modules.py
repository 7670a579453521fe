"""`accelerate` of a module keeps its parameters. What it cannot keep, it refuses."""

import copy
import dataclasses
import functools
import os
import pickle
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import jax_ops
from tests.cases.layers import assert_equal
from tests.support import custom_calls, integers

X, W = integers(0, (2, 4, 16)), integers(1, (4, 1, 3))


def convolve(x, w=W):
    return lax.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=4)


def assert_close(actual, expected):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    assert jax.tree.leaves(expected)
    for a, b in pairs:
        np.testing.assert_allclose(a, b, rtol=1e-2, atol=1e-2)


def paths(tree):
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def equinox_model():
    layers = [eqx.nn.Conv1d(4, 4, 3, groups=4, key=jax.random.key(i)) for i in range(2)]
    return eqx.nn.Sequential([layers[0], eqx.nn.Lambda(jax.nn.relu), layers[1]])


def test_an_equinox_model_trains(tmp_path):
    model = equinox_model()
    fast = jax_ops.accelerate(model)
    assert isinstance(fast, eqx.nn.Sequential) and paths(fast) == paths(model)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: (jax.vmap(m)(X) ** 2).sum()))
    assert_close(gradient(fast), gradient(model))
    trained = eqx.apply_updates(fast, gradient(fast))
    assert custom_calls(lambda x: trained(x), X[0]) == ["depthwise"] * 2
    eqx.tree_serialise_leaves(tmp_path / "model", trained)
    assert_close(eqx.tree_deserialise_leaves(tmp_path / "model", model)(X[0]), trained(X[0]))


def test_an_equinox_layer_inside_a_model_trains():
    model = equinox_model()
    fast = eqx.tree_at(lambda m: m.layers[0], model, replace_fn=jax_ops.accelerate)
    gradient = eqx.filter_grad(lambda m: m(X[0]).sum())
    assert_close(gradient(fast), gradient(model))


class Block(nnx.Module):
    def __init__(self, wrap=lambda module: module):
        rngs = nnx.Rngs(0)
        conv = nnx.Conv(16, 16, 3, feature_group_count=16, rngs=rngs)
        self.inner = wrap(nnx.Sequential(conv, nnx.BatchNorm(16, rngs=rngs)))

    def __call__(self, x):
        return self.inner(x)


def test_an_nnx_submodule_trains_and_is_saved():
    model, fast = Block(), Block(jax_ops.accelerate)
    assert paths(nnx.state(fast)) == paths(nnx.state(model))
    step = nnx.jit(nnx.grad(lambda m: (m(X) ** 3).mean()))
    assert_close(step(fast), step(model))
    assert_close(nnx.state(fast, nnx.BatchStat), nnx.state(model, nnx.BatchStat))
    fast.eval()
    assert custom_calls(lambda x: fast(x), X) == ["depthwise"]


def test_an_nnx_module_and_its_accelerated_self_are_one():
    model = Block()
    fast = jax_ops.accelerate(model)
    fast(X)
    assert np.asarray(model.inner.layers[1].mean[...]).any()
    model.label = "new"
    assert fast.label == "new"


@pytest.mark.parametrize("library", ["equinox", "nnx"])
def test_a_module_can_be_compiled_copied_and_pickled(library):
    if library == "nnx":
        model, x = Block(), X
        model.eval()
    else:
        model, x = eqx.nn.Conv1d(4, 4, 3, groups=4, key=jax.random.key(0)), X[0]
    fast = jax_ops.accelerate(model)
    others = [jax.jit(fast), copy.deepcopy(fast), jax_ops.accelerate(fast)]
    if library == "equinox":  # Flax's initialisers cannot be pickled
        others += [pickle.loads(pickle.dumps(fast)), eqx.filter_jit(fast)]
    else:
        others += [nnx.jit(fast), nnx.clone(fast)]
    for other in others:
        assert_close(other(x), model(x))
        assert custom_calls(lambda x, other=other: other(x), x) == ["depthwise"]
    assert jax.tree.structure(jax_ops.accelerate(model)) == jax.tree.structure(fast)


def test_any_other_pytree_keeps_its_leaves():
    model = jax.tree_util.Partial(convolve, w=jnp.asarray(W))
    gradient = jax.grad(lambda m: m(X).sum())
    assert_close(gradient(jax_ops.accelerate(model)), gradient(model))


class Linen(linen.Module):
    inside: bool = False

    @linen.compact
    def __call__(self, x):
        layer = linen.Conv(16, (3,), feature_group_count=16)
        return (jax_ops.accelerate(layer) if self.inside else layer)(x)


def test_linen():
    with pytest.raises(TypeError, match=r"accelerate\(model.apply\)"):
        Linen(inside=True).init(jax.random.key(0), X)
    with pytest.raises(TypeError, match=r"this Linen would drop out.*accelerate\(model.apply\)"):
        jax_ops.accelerate(Linen())
    variables = Linen().init(jax.random.key(0), X)
    gradient = lambda apply: jax.grad(lambda v: apply(v, X).sum())(variables)
    for apply in (jax_ops.accelerate(Linen().apply), Linen(inside=True).apply):
        assert_close(gradient(apply), gradient(Linen().apply))


def imported(name):
    """Each of these warns of something in JAX as it loads."""
    os.environ["KERAS_BACKEND"] = "jax"
    with warnings.catch_warnings(action="ignore"), jax.numpy_dtype_promotion("standard"):
        return __import__(name)


def test_haiku():
    hk = imported("haiku")
    network = lambda wrap: hk.transform(lambda x: wrap(hk.Conv1D(4, 3))(x))
    with pytest.raises(TypeError, match=r"accelerate\(transformed.apply\)"):
        network(jax_ops.accelerate).init(jax.random.key(0), X)
    model = network(lambda layer: layer)
    parameters = model.init(jax.random.key(0), X)
    assert_close(
        jax_ops.accelerate(model.apply)(parameters, None, X), model.apply(parameters, None, X)
    )


@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def test_keras():
    keras = imported("keras")

    class Outer(keras.Layer):
        def __init__(self):
            super().__init__()
            self.norm = keras.layers.BatchNormalization()
            self.norm.build(X.shape)

        def call(self, x):
            return jax_ops.accelerate(lambda x: self.norm(x, training=True))(x)

    spelling = r"accelerate\(model.stateless_call\)"
    with pytest.raises(TypeError, match=spelling):
        jax_ops.accelerate(keras.layers.Conv1D(4, 3))
    with pytest.raises(TypeError, match=spelling):
        Outer()(X)
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Conv1D(4, 3)])
    variables = [v.value for v in model.trainable_variables]
    gradient = lambda call: jax.grad(lambda v: call(v, [], X)[0].sum())(variables)
    assert_close(gradient(jax_ops.accelerate(model.stateless_call)), gradient(model.stateless_call))


@pytest.mark.parametrize("slots", [False, True])
def test_a_plain_dataclass_is_refused_and_a_registered_one_returned(slots):
    @dataclasses.dataclass(slots=slots)
    class Output:
        y: jax.Array

    with pytest.raises(TypeError, match=r"inside a Output.*register_dataclass"):
        jax_ops.accelerate(lambda x: [Output(convolve(x))])(X)
    jax.tree_util.register_dataclass(Output)
    assert_close(jax_ops.accelerate(lambda x: Output(convolve(x)))(X).y, convolve(X))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_array_left_in_a_container_is_refused(compiled):
    kept, model = [], Block()
    calls = [
        (lambda x: kept.append(convolve(x)),),
        (lambda log, x: log.update(y=convolve(x)), {}),
        (lambda model, log, x: log.update(y=model(x)), model, {}),
    ]
    for function, *args in calls:
        call = functools.partial(jax_ops.accelerate(function), *args)
        with pytest.raises(TypeError, match=r"stores an array .* Return the array"):
            (jax.jit(call) if compiled else call)(X)
    with pytest.raises(TypeError, match="changes a list or a dict that holds an NNX object"):
        jax_ops.accelerate(lambda held: held.update(y=held["model"](X)))({"model": model})


def test_what_is_no_leak_passes():
    log = {}

    def function(model, log, x):
        h = convolve(x)
        log["calls"], cycle = 1, [h]
        cycle.append(cycle)
        return eqx.filter_jit(lambda f: f())(lambda: h + 1)  # JAX's cache keeps the closure

    assert_close(jax_ops.accelerate(function)(Block(), log, X), convolve(X) + 1)
    assert log == {"calls": 1}


def test_under_disable_jit():
    def layer(x, b):
        return convolve(jnp.pad(x, ((0, 0), (0, 0), (2, 0)))) + b[None, :, None]

    both = lambda f: jax.value_and_grad(lambda *xs: f(*xs).sum(), (0, 1))(X, W[:, 0, 0])
    with jax.default_device(jax.devices("cpu")[0]):
        expected = both(layer)
    with jax.disable_jit():
        assert_equal(both(jax_ops.accelerate(layer)), expected)
