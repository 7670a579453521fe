import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jax_ops
from tests import checks
from tests.support import BF16, F16, F32, FLOATS, custom_calls, integers, value_and_gradients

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


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(("width", "dilation"), [(1, 1), (4, 1), (3, 5)])
def test_a_decoding_step(width, dilation, data_format, implementation):
    checks.causal_conv1d(
        3, 260, 1, width, dilation=dilation, data_format=data_format, implementation=implementation
    )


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
