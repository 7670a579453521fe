"""The plain JAX around a convolution's kernels, on Explicit mesh axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from tests.api.test_sharding import make_mesh, place, run
from tests.support import integers, normal

OPTIONS = dict(implementation="cuda", data_format="NLC")
conv = functools.partial(jax_ops.conv1d, precision="highest", **OPTIONS)
transposed = functools.partial(jax_ops.conv_transpose1d, precision="highest", **OPTIONS)
causal = functools.partial(jax_ops.causal_conv1d, return_state=True, **OPTIONS)
SLOTS = np.array([2, -1, 0, 3], np.int32)

# The length, the input channels of a group, and the layer.
LAYERS = {
    "dense": (
        8,
        8,
        lambda x, w, other, a, _: conv(
            x, w, a, padding=1, input_activation="tanh", activation="tanh", residual=other
        ),
    ),
    "grouped": (
        8,
        4,
        lambda x, w, other, a, _: conv(
            x, w, groups=2, padding=1, input_activation="tanh", activation="tanh", residual=other
        ),
    ),
    "dense stream": (
        8,
        8,
        lambda x, w, other, a, state: conv(
            x,
            w,
            padding="causal",
            input_activation=("snake", 2 + jnp.tanh(a)),
            input_gate=other,
            gate=other,
            initial_state=state,
            return_state=True,
        ),
    ),
    "transposed": (
        8,
        1,
        lambda x, w, other, a, _: transposed(x, w, a, groups=8, padding=1, residual=other),
    ),
    "causal": (
        8,
        1,
        lambda x, w, other, a, state: causal(
            x, w, input_activation="silu", input_gate=other, initial_state=state
        ),
    ),
    "pool": (
        1,
        1,
        lambda x, w, other, a, pool: causal(
            x, w, a, split=[8, 0], gate=other, initial_state=pool, state_indices=SLOTS
        ),
    ),
}
# Of (x, w, other, a, state).
PLACEMENTS = {
    "fsdp": [P("b"), P("b"), P(None, None, "b"), P("b"), P()],
    "channels": [P(None, None, "c"), P("b"), P("c"), P("b"), P(None, None, "b")],
    "whole-x": [P(), P(), P("b", None, "c"), P("c"), P("c", None, "b")],
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_are_those_of_one_device(name, placement):
    length, ins, layer = LAYERS[name]
    shapes = (4, length, 8), (8, ins, 3), (4, length, 8), (8,), (4, 2, 8)
    args, mesh = [normal(seed, shape) for seed, shape in enumerate(shapes)], make_mesh("explicit")

    def both(*args):
        ys, pull_back = jax.vjp(layer, *args)
        return ys, pull_back(jax.tree.map(jnp.cos, ys))

    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4),
        run(mesh, both, *place(mesh, args, PLACEMENTS[placement]))[0],
        jax.jit(both)(*args),
    )


def assert_gradients_as_on_one_device(loss, args, specs):
    """With no mesh set."""
    both = jax.jit(jax.value_and_grad(loss, range(len(args))))
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4),
        both(*place(make_mesh("explicit"), args, specs)),
        both(*args),
    )


@pytest.mark.parametrize(("groups", "width"), [(2, 3), (8, 9)])
def test_whole_operands_on_the_plain_path(groups, width):
    options = dict(groups=groups, padding="same", implementation="xla")
    loss = lambda x, w: jnp.sin(conv(x, w, **options)).sum()
    args = [normal(0, (2, 12, 8)), normal(1, (8, 8 // groups, width))]
    assert_gradients_as_on_one_device(loss, args, [P(), P()])


@pytest.mark.parametrize("used", range(3), ids=["first part", "second part", "state"])
def test_results_without_a_cotangent(used):
    layer = functools.partial(causal, input_activation="silu", split=2)
    loss = lambda x, w: jnp.sin(jax.tree.leaves(layer(x, w))[used]).sum()
    args = [normal(0, (4, 6, 8)), normal(1, (8, 3))]
    assert_gradients_as_on_one_device(loss, args, [P("b"), P()])


def test_the_ends_of_a_long_layer(unpadded):
    loss = lambda x, w: jnp.sin(conv(x, w, groups=2, padding=1, padding_mode="reflect")).sum()
    args = [normal(0, (4, 200, 2)), normal(1, (2, 1, 3))]
    assert_gradients_as_on_one_device(loss, args, [P("b", None, "c"), P()])


@pytest.mark.parametrize("spec", [P("b", None, "c"), P(None, "b")], ids=str)
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_padding_mode(mode, spec):
    layer = functools.partial(conv, groups=8, padding=(2, 0), padding_mode=mode, return_state=True)
    args, mesh = [integers(0, (4, 16, 8)), integers(1, (8, 1, 3))], make_mesh("explicit")
    results = run(mesh, layer, *place(mesh, args, [spec, P()]))[0]
    jax.tree.map(np.testing.assert_array_equal, results, layer(*args))


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("slots", [None, SLOTS], ids=["state", "pool"])
def test_a_state_keeps_its_sharding_through_a_split(slots, length):
    """Or it could not be a scan's carry."""
    layer = lambda x, w, state: causal(x, w, split=2, initial_state=state, state_indices=slots)[1]
    args = [integers(0, (4, length, 8)), integers(1, (8, 3)), integers(2, (4, 2, 8))]
    mesh, channels = make_mesh("explicit"), P(None, None, "b")
    placed = place(mesh, args, [channels, P("b"), channels])
    state = run(mesh, layer, *placed)[0]
    np.testing.assert_array_equal(state, layer(*args))
    assert state.sharding.is_equivalent_to(placed[2].sharding, 3)
