import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jax_ops
from tests import checks
from tests.support import (
    BF16,
    F16,
    F32,
    FLOATS,
    assert_exact,
    custom_calls,
    integers,
    value_and_gradients,
    wide,
)

FORMATS = ["NCL", "NLC"]


@given(
    batch=st.integers(1, 3),
    channels=st.sampled_from([1, 4, 6]),
    length=st.sampled_from([1, 2, 5, 16, 67, 296]),
    width=st.sampled_from([1, 2, 4, 5, 8, 14, 20, 35]),
    dilation=st.sampled_from([1, 1, 1, 3]),
    dtype=st.sampled_from(FLOATS),
    data_format=st.sampled_from(FORMATS),
    segments=st.booleans(),
    state=st.booleans(),
    ragged=st.booleans(),
    activation=st.sampled_from([None, None, "silu"]),
)
def test_packed_documents_equal_separate_ones(implementation, **options):
    checks.causal_conv1d(implementation=implementation, **options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(("length", "width"), [(4099, 4), (600, 300), (0, 4)])
def test_long_rows_and_wide_kernels(length, width, data_format):
    checks.causal_conv1d(2, 4, length, width, segments=True, dtype=BF16, data_format=data_format)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("segments", [False, True])
@pytest.mark.parametrize(
    ("shape", "width"), [((3, 2, 4104), 4), ((70, 3, 8), 3), ((5, 1100, 264), 2), ((2, 3, 520), 1)]
)
def test_rows_of_whole_vectors(shape, width, segments, activation):
    """With channels first, a warp's run ends within a row or takes in several."""
    checks.causal_conv1d(*shape, width, segments=segments, activation=activation)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("channels", [260, 264])
@pytest.mark.parametrize(("width", "dilation"), [(1, 1), (4, 1), (3, 5)])
def test_a_decoding_step(width, dilation, channels, data_format, implementation):
    options = dict(dilation=dilation, data_format=data_format, implementation=implementation)
    checks.causal_conv1d(3, channels, 1, width, **options)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("parameter_dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_decoding_step_with_mapped_parameters(dtype, parameter_dtype, data_format):
    turn = (lambda a: a.swapaxes(-1, -2)) if data_format == "NLC" else (lambda a: a)
    window = integers(0, (5, 24, 3), dtype)
    w, b = integers(1, (2, 24, 3), parameter_dtype), integers(2, (2, 24), parameter_dtype)

    def step(w, b):
        options = dict(data_format=data_format, return_state=True, implementation="cuda")
        x, state = turn(window[..., 2:]), turn(window[..., :2])
        return jax_ops.causal_conv1d(x, w, b, initial_state=state, **options)

    y, state = map(turn, jax.vmap(step)(w, b))
    expected = np.einsum("nck,gck->gnc", wide(window), wide(w)) + wide(b)[:, None]
    assert_exact(y[..., 0], expected, dtype)
    assert_exact(state, np.stack([window[..., 1:]] * 2), dtype)


@settings(max_examples=10)
@example(chunks=[1, 2, 1, 1, 2], starts={3}, dilation=1, data_format="NLC")
@given(
    chunks=st.lists(st.integers(1, 9), min_size=2, max_size=4),
    starts=st.sets(st.integers(1, 12), max_size=4),
    dilation=st.integers(1, 2),
    data_format=st.sampled_from(FORMATS),
)
def test_any_chunking_equals_one_call(chunks, starts, dilation, data_format):
    axis, length = (1 if data_format == "NLC" else 2), sum(chunks)
    shape = (2, length, 4) if data_format == "NLC" else (2, 4, length)
    edges = [0, *itertools.accumulate(chunks)]
    # The second row's documents begin exactly where the chunks do.
    ids = np.stack(
        [np.searchsorted(sorted(s), np.arange(length), "right") for s in (starts, edges)]
    )
    options = dict(
        dilation=dilation, data_format=data_format, return_state=True, implementation="cuda"
    )

    def chunked(x, w, b):
        outputs, state = [], None
        for start, end in itertools.pairwise(edges):
            y, state = jax_ops.causal_conv1d(
                jax.lax.slice_in_dim(x, start, end, axis=axis),
                w,
                b,
                segment_ids=ids[:, start:end],
                initial_state=state,
                initial_segment_ids=ids[:, start - 1] if start else None,
                **options,
            )
            outputs.append(y)
        return jnp.concatenate(outputs, axis), state

    whole = lambda x, w, b: jax_ops.causal_conv1d(x, w, b, segment_ids=ids, **options)
    inputs = [integers(0, shape), integers(1, (4, 1, 4)), integers(2, (4,))]
    cotangents = tuple(integers(3, y.shape) for y in jax.eval_shape(whole, *inputs))
    results = (value_and_gradients(function, inputs, cotangents) for function in (chunked, whole))
    jax.tree.map(np.testing.assert_array_equal, *results)


@pytest.mark.parametrize("data_format", FORMATS)
def test_a_nan_stays_in_its_document(data_format, implementation):
    turn = (lambda a: a.swapaxes(1, 2)) if data_format == "NLC" else (lambda a: a)
    x, ids = np.ones((1, 4, 16), F32), np.arange(16)[None] // 8
    x[:, :, 7] = np.nan
    y = jax_ops.causal_conv1d(
        turn(x),
        np.ones((4, 4), F32),
        segment_ids=ids,
        data_format=data_format,
        implementation=implementation,
    )
    np.testing.assert_array_equal(
        turn(y)[0, 0], [1, 2, 3, 4, 4, 4, 4, np.nan, 1, 2, 3, 4, 4, 4, 4, 4]
    )


def test_a_decoding_step_is_one_custom_call():
    step = lambda x, w, state: jax_ops.causal_conv1d(x, w, initial_state=state, return_state=True)
    args = jnp.ones((2, 8, 1)), jnp.ones((8, 4)), jnp.ones((2, 8, 3))
    assert custom_calls(step, *args) == ["depthwise"]
    assert len(jax.make_jaxpr(step)(*args).eqns) == 1


X, STATE, IDS = np.ones((2, 4, 5), F32), np.ones((2, 4, 2), F32), np.ones((2, 5), np.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(x=X[..., 0]), ValueError, "add a length axis"),
        (dict(weight=np.ones((4, 2, 3), F32)), ValueError, r"weight has shape \(4, 2, 3\)"),
        (dict(weight=np.ones((5, 3), F32)), ValueError, 'pass data_format="NLC"'),
        (dict(initial_state=X), ValueError, r"must be \(2, 4, 2\)"),
        (dict(initial_state=STATE.astype(F16)), TypeError, "initial_state has type float16"),
        (dict(initial_state=STATE, segment_ids=IDS), ValueError, "initial_segment_ids is None"),
        (dict(initial_segment_ids=IDS[:, 0]), ValueError, "segment_ids is None"),
        (dict(segment_ids=IDS.astype(F32)), TypeError, "must hold integers"),
        (dict(segment_ids=IDS[0]), ValueError, r"segment_ids has shape \(5,\)"),
        (dict(lengths=[1, 6]), ValueError, r"lengths must lie in \[0, 5\]"),
    ],
)
def test_errors(changes, error, message):
    with pytest.raises(error, match=f"causal_conv1d: .*{message}"):
        jax_ops.causal_conv1d(**(dict(x=X, weight=np.ones((4, 3), F32)) | changes))
