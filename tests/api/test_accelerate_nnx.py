"""`accelerate` never loses an update to a Flax NNX object."""

import functools

import flax.errors
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jax_ops
from tests.cases.layers import assert_equal, whole_numbers
from tests.support import custom_calls, integers

X = integers(0, (2, 8, 4))


class Block(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(4, 4, 3, padding="CAUSAL", feature_group_count=4, rngs=rngs)
        nnx.update(self.conv, jax.tree.map(jnp.asarray, whole_numbers(nnx.state(self.conv))))
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.conv(x)))

    def recording(self, x):
        self.features = nnx.Intermediate(self.conv(x))
        return self(x)


def state(*objects):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, nnx.state(objects))


def call(model, x):
    return model(x)


USES = {
    "argument": lambda wrap, model: wrap(call)(model, X),
    "keyword": lambda wrap, model: wrap(lambda x, models: models["a"](x))(X, models={"a": model}),
    "module": lambda wrap, model: wrap(model)(X),
    "method": lambda wrap, model: wrap(model.recording)(X),
    "partial": lambda wrap, model: wrap(functools.partial(call, model))(X),
    "shared": lambda wrap, model: wrap(lambda a, b: b(a(X)))(model, model.dropout),
    "inside-jit": lambda wrap, model: nnx.jit(wrap(call))(model, X),
    "around-jit": lambda wrap, model: wrap(nnx.jit(call))(model, X),
    "twice": lambda wrap, model: wrap(wrap(call))(model, X),
}


@pytest.mark.parametrize("use", USES)
def test_statistics_and_random_streams_move_on(use):
    ours, original = Block(), Block()
    for _ in range(2):
        assert_equal(USES[use](jax_ops.accelerate, ours), USES[use](lambda f: f, original))
    assert_equal(state(ours), state(original))
    assert ours.dropout.rngs.count[...] >= 2


def test_a_training_step():
    def trained(wrap):
        model = Block()
        optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)

        def loss(model):
            model(X)
            return model.conv(X).sum()

        nnx.jit(lambda m, o: o.update(m, nnx.grad(wrap(loss))(m)))(model, optimizer)
        return state(model, optimizer)

    assert_equal(trained(jax_ops.accelerate), trained(lambda f: f))


def test_attributes_change_and_objects_are_returned():
    def freeze(model):
        model.eval()
        return {"same": model, "new": nnx.Param(model(X)), "label": "frozen"}

    model = Block()
    result = jax_ops.accelerate(freeze)(model)
    assert model.dropout.deterministic
    assert result["same"] is model and result["label"] == "frozen"
    assert_equal(result["new"][...], model(X))


def test_a_module_that_does_not_change_may_come_from_outside_jit():
    model = Block()
    model.eval()
    assert custom_calls(jax_ops.accelerate(model), X) == ["depthwise"]


def test_an_update_that_cannot_be_kept_is_an_error():
    model = Block()
    with pytest.raises(flax.errors.TraceContextError):
        jax_ops.accelerate(lambda x: model(x))(X)
    with pytest.raises(flax.errors.TraceContextError):
        jax.jit(jax_ops.accelerate(model))(X)
