"""Chunks that pass a state on give the values and gradients of one call."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops
from tests.support import F32, assert_exact, custom_calls, integers, value_and_gradients, wide

IMPLEMENTATIONS = st.sampled_from(["cuda", "cuda", "xla"])


def in_chunks(layer, sizes, axis):
    def function(x, *parameters):
        state, ys = None, []
        for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
            chunk = jax.lax.slice_in_dim(x, start, stop, axis=axis)
            y, state = layer(chunk, *parameters, initial_state=state, return_state=True)
            ys.append(y)
        return jnp.concatenate(ys, axis)

    return function


def assert_streams(layer, sizes, channels, weight, outs, data_format, implementation):
    axis = data_format.index("L")
    x = integers(0, (2, sum(sizes), channels) if axis == 1 else (2, channels, sum(sizes)))
    inputs = [x, integers(1, weight), integers(2, (outs,))]
    whole = functools.partial(layer, data_format=data_format, implementation="xla")
    dy = integers(3, jax.eval_shape(whole, *inputs).shape)
    chunked = in_chunks(functools.partial(whole, implementation=implementation), sizes, axis)
    results = (jax.tree.leaves(value_and_gradients(f, inputs, dy)) for f in (chunked, whole))
    for got, expected in zip(*results, strict=True):
        assert_exact(got, wide(expected), F32)


@given(st.data())
def test_conv1d(data):
    draw = lambda low, high: data.draw(st.integers(low, high))
    pick = lambda *values: data.draw(st.sampled_from(values))
    stride, dilation, width = draw(1, 3), draw(1, 3), draw(1, 5)
    groups, outs = pick((1, 3), (2, 4), (4, 4), (4, 8))
    reach = (width - 1) * dilation
    low, mode = draw(max(reach + 1 - stride, 0), reach), pick("zeros", "replicate", "reflect")
    first = low // stride + 1 if mode == "reflect" else 1
    sizes = [stride * n for n in (draw(first, first + 3), draw(0, 1), draw(1, 6))]
    keeps_shape = stride == 1 and outs == 4
    layer = functools.partial(
        jax_ops.conv1d,
        stride=stride,
        dilation=dilation,
        padding=(low, 0),
        padding_mode=mode,
        groups=groups,
        input_activation=pick(None, "relu"),
        input_gate=pick(None, slice(None)),
        residual=pick(None, slice(None)) if keeps_shape else None,
    )
    weight = (outs, 4 // groups, width)
    assert_streams(layer, sizes, 4, weight, outs, pick("NCL", "NLC"), data.draw(IMPLEMENTATIONS))


@given(st.data())
def test_conv_transpose1d(data):
    draw = lambda low, high: data.draw(st.integers(low, high))
    pick = lambda *values: data.draw(st.sampled_from(values))
    groups, outs = pick((1, 3), (2, 4), (4, 4))
    layer = functools.partial(
        jax_ops.conv_transpose1d,
        stride=draw(1, 4),
        dilation=draw(1, 3),
        padding="causal",
        groups=groups,
        input_activation=pick(None, "relu"),
        activation=pick(None, "relu"),
    )
    sizes, weight = [draw(1, 3), draw(0, 1), draw(1, 6)], (4, outs // groups, draw(1, 8))
    assert_streams(layer, sizes, 4, weight, outs, pick("NCL", "NLC"), data.draw(IMPLEMENTATIONS))


@pytest.mark.parametrize(
    ("layer", "kept"),
    [
        (functools.partial(jax_ops.conv1d, stride=2), 3),
        (functools.partial(jax_ops.conv_transpose1d, stride=2), 1),
    ],
)
def test_unbatched_under_scan_and_vmap(layer, kept, implementation):
    x, w = integers(0, (3, 4, 12)), integers(1, (4, 4, 4))
    layer = functools.partial(layer, weight=w, padding="causal", implementation=implementation)

    def stream(x):
        step = lambda state, chunk: layer(chunk, initial_state=state, return_state=True)[::-1]
        _, ys = jax.lax.scan(step, jnp.zeros((4, kept)), x.reshape(4, 3, 4).swapaxes(0, 1))
        return jnp.concatenate(ys, 1)

    np.testing.assert_array_equal(jax.vmap(stream)(x), layer(x))


def test_a_last_chunk_may_have_any_length():
    x, w = integers(0, (2, 4, 11)), integers(1, (3, 4, 4))
    layer = functools.partial(jax_ops.conv1d, weight=w, stride=2, padding="causal")
    head, state = layer(x[..., :4], return_state=True)
    np.testing.assert_array_equal(
        np.concatenate([head, layer(x[..., 4:], initial_state=state)], 2), layer(x)
    )


def test_a_depthwise_step_is_one_call():
    x, w, state = integers(0, (2, 4, 1)), integers(1, (4, 1, 4)), integers(2, (2, 4, 3))
    options = dict(groups=4, padding="causal", return_state=True)
    step = lambda x, state: jax_ops.conv1d(x, w, initial_state=state, **options)
    assert custom_calls(step, x, state) == ["depthwise"]


X, W = np.zeros((2, 4, 7), F32), np.zeros((4, 4, 4), F32)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (jax_ops.conv1d, dict(padding=1), r'needs padding="causal".* from 3 to 3.*\(1, 1\)'),
        (jax_ops.conv1d, dict(padding=(1, 0), stride=2), "from 2 to 3"),
        (jax_ops.conv1d, dict(padding="causal", stride=2), "7 positions.*multiple of stride=2"),
        (jax_ops.conv1d, dict(padding="causal", initial_state=X), r"must be \(2, 4, 3\)"),
        (jax_ops.conv_transpose1d, dict(padding="same"), 'needs padding="causal"'),
        (
            jax_ops.conv_transpose1d,
            dict(padding="causal", stride=2, initial_state=X),
            r"must be \(2, 4, 1\)",
        ),
    ],
)
def test_refusals(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(X, W, return_state=True, **options)
