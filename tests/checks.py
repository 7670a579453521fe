"""For each operator, one function that compares its value and gradients with the reference.

Where a function takes `fine`, that names the operand, "x" or "dy", to fill with `fractions`.
With `shrunk`, a dense float32 layer gets whole numbers that are a little too small: rounding to
TF32 restores them, and cutting bits off does not.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops._core import plans
from tests import reference
from tests.support import (
    BF16,
    F32,
    F64,
    FLOATS,
    allowing,
    assert_close,
    assert_exact,
    fractions,
    integers,
    normal,
    value_and_gradients,
    wide,
)


def _draws(fine, usual=integers):
    """How to draw x, and how to draw dy."""
    return [fractions if fine == name else usual for name in ("x", "dy")]


def forcing_if_named(plan):
    return plans.forcing(plan) if plan else contextlib.nullcontext()


def expand_as(shape, target, dtype=F32, implementation="cuda", fine=None):
    function = lambda x: jax_ops.expand_as(x, target, implementation=implementation)
    _, draw_dy = _draws(fine)
    with allowing(dtype):
        x = integers(0, shape, dtype, 100)
        if dtype in FLOATS:
            dy = draw_dy(1, target, dtype)
            y, (dx,) = value_and_gradients(function, [x], dy)
            assert_exact(dx, reference.sum_to(dy, shape), dtype)
        else:
            y = jax.jit(function)(x)
    np.testing.assert_array_equal(np.asarray(y), np.broadcast_to(x, target), strict=True)


def conv1d(
    batch,
    channels,
    length,
    width,
    *,
    outs=None,
    groups=None,
    dtype=F32,
    parameter_dtype=None,
    bias=True,
    activation=None,
    padding=(0, 0),
    data_format="NCL",
    implementation="cuda",
    precision=None,
    fine=None,
    shrunk=False,
    plan=None,
    **options,
):
    """Depthwise unless `groups` says otherwise. With no smooth activation, every sum is exact."""
    outs, groups = outs or channels, groups or channels
    exact = activation in (None, "relu") and options.get("padding_mode", "zeros") == "zeros"
    draw, parameter_dtype = integers if exact else normal, parameter_dtype or dtype
    shape = (batch, length, channels) if data_format == "NLC" else (batch, channels, length)
    draw_x, draw_dy = _draws(fine, draw)
    x, w = draw_x(0, shape, dtype), draw(1, (outs, channels // groups, width), parameter_dtype)
    if not exact:
        w = (w / np.sqrt(w[0].size)).astype(parameter_dtype)
    inputs = [x, w, draw(2, (outs,), parameter_dtype)] if bias else [x, w]
    options = dict(options, padding=padding, groups=groups, data_format=data_format)
    expected, pull_back = reference.conv1d(*inputs, activation_name=activation, **options)
    dy = draw_dy(3, expected.shape, dtype)
    function = functools.partial(
        jax_ops.conv1d,
        activation=activation,
        implementation=implementation,
        precision=precision,
        **options,
    )
    scale = F32.type(1 - 2.0**-20)
    given = ([x * scale, w * scale, *inputs[2:]], dy * scale) if shrunk else (inputs, dy)
    with allowing(dtype), forcing_if_named(plan):
        y, gradients = value_and_gradients(function, *given)
    if shrunk:
        gradients = gradients[:2]  # the bias's is no product

    # Tensor cores round their operands, and the gradient of jnp.pad adds rounded values.
    rounded = groups != channels or outs > channels == 1 or "padding_mode" in options
    operand_error = 0.0
    if rounded and dtype != F64 and (dtype != F32 or precision != "highest"):
        operand_error = 2 * max(float(jnp.finfo(dtype).eps), 2.0**-10)
    compare = (
        assert_exact if exact else functools.partial(assert_close, operand_error=operand_error)
    )
    compare(y, expected, dtype)
    for gradient, wanted, operand in zip(gradients, pull_back(dy), inputs, strict=False):
        compare(gradient, wanted, operand.dtype)


def conv1d_some(inputs, wanted, draw_dy=integers, **options):
    """The value, and the gradients of the `wanted` inputs alone. Every sum must be exact."""
    dtype = inputs[0].dtype
    expected, pull_back = reference.conv1d(*inputs, **options)
    dy = draw_dy(3, expected.shape, dtype)

    def function(*chosen):
        given = dict(enumerate(inputs)) | dict(zip(wanted, chosen, strict=True))
        return jax_ops.conv1d(*given.values(), implementation="cuda", **options)

    y, gradients = value_and_gradients(function, [inputs[i] for i in wanted], dy)
    assert_exact(y, expected, dtype)
    expected_gradients = pull_back(dy)
    for slot, gradient in zip(wanted, gradients, strict=True):
        assert_exact(gradient, expected_gradients[slot], dtype)


def conv1d_mapped(x_shape, weight_shape, in_axes, dtype=BF16, **options):
    """Under vmap, each of three has gradients of its own, whatever it shares with the others."""
    arrays = integers(0, (3, *x_shape), dtype), integers(1, (3, *weight_shape), dtype)
    inputs = [array if axis == 0 else array[0] for array, axis in zip(arrays, in_axes, strict=True)]
    function = functools.partial(jax_ops.conv1d, implementation="cuda", **options)
    dys = integers(2, jax.eval_shape(jax.vmap(function), *arrays).shape, dtype)
    each = jax.vmap(lambda x, w, dy: value_and_gradients(function, [x, w], dy), (*in_axes, 0))
    results = jax.tree.leaves(each(*inputs, dys))
    for i in range(3):
        x, w = (array[i if axis == 0 else 0] for array, axis in zip(arrays, in_axes, strict=True))
        expected, pull_back = reference.conv1d(x, w, **options)
        for actual, wanted in zip(results, (expected, *pull_back(dys[i])), strict=False):
            assert_exact(actual[i], wanted, dtype)


def conv1d_nans(channels, length, dtype, data_format, width=3, **options):
    """A NaN reaches only its windows and taps. Each has a channel and a row of its own."""
    x, w = integers(0, (5, channels, length), dtype), integers(1, (8, channels, width), dtype)
    for i, position in enumerate([0, 1, length // 2, -2, -1]):
        x[i, 2 * i, position] = np.nan
    x = x.swapaxes(1, 2) if data_format == "NLC" else x
    conv1d_some([x, w], (0, 1), data_format=data_format, **options)


def conv_transpose1d(
    batch,
    channels,
    length,
    width,
    *,
    outs=None,
    groups=None,
    dtype=F32,
    stride=1,
    dilation=1,
    padding=(0, 0),
    output_padding=0,
    data_format="NCL",
    implementation="cuda",
    fine=None,
):
    """Depthwise unless `groups` says otherwise. The reference is the convolution's pull-back."""
    outs, groups = outs or channels, groups or channels
    signal = lambda c, n: (batch, n, c) if data_format == "NLC" else (batch, c, n)
    out_length = (length - 1) * stride + (width - 1) * dilation + 1 - sum(padding) + output_padding
    draw_x, draw_dy = _draws(fine)
    x, w = (
        draw_x(0, signal(channels, length), dtype),
        integers(1, (channels, outs // groups, width), dtype),
    )
    b, dy = integers(2, (outs,), dtype), draw_dy(3, signal(outs, out_length), dtype)
    options = dict(stride=stride, dilation=dilation, groups=groups, data_format=data_format)
    dx, pull_back = reference.conv1d(
        dy, w, padding=(padding[0], padding[1] - output_padding), **options
    )
    expected, dw, _ = pull_back(x)
    function = functools.partial(
        jax_ops.conv_transpose1d,
        padding=padding,
        output_padding=output_padding,
        implementation=implementation,
        **options,
    )
    with allowing(dtype):
        y, gradients = value_and_gradients(function, [x, w, b], dy)
    axes = (0, data_format.index("L"))
    assert_exact(y, expected + np.expand_dims(wide(b), axes), dtype)
    for gradient, wanted in zip(gradients, (dx, dw, wide(dy).sum(axes)), strict=True):
        assert_exact(gradient, wanted, dtype)


def clip(shape, low, high, dtype=F32, implementation="cuda", fine=None):
    """A bound is None, a number, or the shape of an array. Whole numbers make many ties."""
    given = [
        integers(seed, spec, dtype) if isinstance(spec, tuple) else spec
        for seed, spec in enumerate((shape, low, high))
    ]
    slots = [slot for slot, value in enumerate(given) if isinstance(value, np.ndarray)]

    def function(*arrays):
        replaced = dict(zip(slots, arrays, strict=True))
        return jax_ops.clip(
            *(replaced.get(i, v) for i, v in enumerate(given)), implementation=implementation
        )

    arrays = [given[slot] for slot in slots]
    _, draw_dy = _draws(fine)
    dy = draw_dy(3, np.broadcast_shapes(*(a.shape for a in arrays)), dtype)
    expected, gradients = reference.clip(*given, dy)
    with allowing(dtype):
        if dtype in FLOATS:
            y, actual = value_and_gradients(function, arrays, dy)
            for slot, gradient in zip(slots, actual, strict=True):
                assert_exact(gradient, reference.sum_to(gradients[slot], given[slot].shape), dtype)
        else:
            y = jax.jit(function)(*arrays)
    assert (y.shape, y.dtype) == (expected.shape, dtype)
    np.testing.assert_array_equal(wide(y), expected)


def split(shape, sections, axis=0, dtype=F32, implementation="cuda"):
    sizes = [shape[axis] // sections] * sections if isinstance(sections, int) else list(sections)
    sizes = [shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    cut = lambda array: np.split(array, np.cumsum(sizes)[:-1], axis)
    function = lambda x: jax_ops.split(x, sections, axis, implementation=implementation)
    with allowing(dtype):
        x = integers(0, shape, dtype, 100)
        if dtype in FLOATS:
            dy = integers(1, shape, dtype, 100)
            parts, (dx,) = value_and_gradients(function, [x], cut(dy))
            assert_exact(dx, dy, dtype)
        else:
            parts = jax.jit(function)(x)
    assert isinstance(parts, list)
    for part, expected in zip(parts, cut(x), strict=True):
        np.testing.assert_array_equal(np.asarray(part), expected, strict=True)


def uniform(shape, dtype=F32, bound_shape=None, implementation="cuda", key=None):
    """On [0, 1), or between arrays of `bound_shape`."""
    key = jax.random.key(7) if key is None else key
    unit = reference.unit_draws(np.asarray(jax.random.key_data(key)), shape, dtype)
    function = functools.partial(jax_ops.uniform, key, shape, dtype, implementation=implementation)
    with allowing(dtype):
        if bound_shape is None:
            return assert_exact(function(), reference.round_down(unit, dtype), dtype)
        low = integers(0, bound_shape, dtype)
        high = (low + integers(1, bound_shape, dtype) + 4).astype(dtype)
        dy = integers(2, shape, dtype)
        y, (dlow, dhigh) = value_and_gradients(function, [low, high], dy)
    low, high, dy = wide(low), wide(high), wide(dy)
    assert y.dtype == dtype and ((low <= wide(y)) & (wide(y) < high)).all()
    step = float(jnp.finfo(dtype).eps) * np.maximum(abs(low), abs(high))
    assert (abs(wide(y) - (low + unit * (high - low))) <= 2 * step).all()
    unit = reference.round_down(unit, dtype)
    assert_close(dlow, reference.sum_to(dy * (1 - unit), bound_shape), dtype)
    assert_close(dhigh, reference.sum_to(dy * unit, bound_shape), dtype)


def dropout(
    shape, rate=0.25, dtype=F32, residual_dtype=None, shared=(), traced=False, implementation="cuda"
):
    key, out_dtype = jax.random.key(11), residual_dtype or dtype
    mask = reference.dropout_mask(np.asarray(jax.random.key_data(key)), shape, rate, shared)
    x, dy = normal(0, shape, dtype), normal(1, shape, out_dtype)
    residual = None if residual_dtype is None else normal(2, shape, residual_dtype)

    @jax.jit
    def run(x, residual, dy, traced_rate):
        function = lambda x, residual: jax_ops.dropout(
            key,
            x,
            traced_rate if traced else rate,
            broadcast_dims=shared,
            residual=residual,
            return_mask=True,
            implementation=implementation,
        )
        y, pull_back, kept = jax.vjp(function, x, residual, has_aux=True)
        return y, kept, *pull_back(dy)

    with allowing(dtype):
        y, kept, dx, dresidual = run(x, residual, dy, rate)
    np.testing.assert_array_equal(np.asarray(kept), mask, strict=True)
    scaled = lambda a: np.where(mask, wide(a) / (1 - rate if rate < 1 else 1), 0)
    assert_close(y, np.asarray(scaled(x) + (0 if residual is None else wide(residual))), out_dtype)
    assert_close(dx, scaled(dy), dtype)
    if residual is not None:
        assert_exact(dresidual, dy, out_dtype)


def _causal_reference(x, w, b, state, ids, initial_ids, lengths, dilation, activation, dy, dfinal):
    """Channels first. Each document is convolved on its own, after the state if it continues it."""
    kept, length = state.shape[2], x.shape[2]
    whole = np.concatenate([wide(state), wide(x)], 2)
    y, final, dwhole = np.zeros(x.shape), np.zeros(state.shape), np.zeros(whole.shape)
    dw, db = np.zeros(w.shape), np.zeros(b.shape)
    for row in range(len(x)):
        starts = [t for t in range(length) if t == 0 or ids[row, t] != ids[row, t - 1]]
        visible = 0  # where the document that holds the row's last position begins, in `whole`
        for start, end in zip(starts, [*starts[1:], length], strict=False):
            first = 0 if start == 0 and initial_ids[row] == ids[row, 0] else kept + start
            span = np.s_[row : row + 1, :, first : kept + end]
            out, pull_back = reference.conv1d(
                whole[span],
                w[:, None],
                b,
                padding=(first - start, 0),
                dilation=dilation,
                groups=len(w),
                activation_name=activation,
            )
            y[row, :, start:end] = out[0]
            gradients = pull_back(dy[row : row + 1, :, start:end])
            dwhole[span] += gradients[0]
            dw, db = dw + gradients[1][:, 0], db + gradients[2]
            visible = first if start < lengths[row] else visible
        window = np.arange(lengths[row], lengths[row] + kept)
        final[row] = np.where(window >= visible, whole[row][:, window], 0)
        dwhole[row][:, window] += np.where(window >= visible, wide(dfinal[row]), 0)
    return y, final, dwhole[..., kept:], dw, db, dwhole[..., :kept]


def causal_conv1d(
    batch,
    channels,
    length,
    width,
    *,
    dilation=1,
    dtype=F32,
    data_format="NCL",
    segments=False,
    state=True,
    ragged=False,
    gated=False,
    activation=None,
    implementation="cuda",
    fine=None,
    plan=None,
):
    rng, kept = np.random.default_rng(length), (width - 1) * dilation
    draw = integers if activation is None else normal
    draw_x, draw_dy = _draws(fine, draw)
    shape = (batch, channels, length)
    x, dy = draw_x(0, shape, dtype), draw_dy(1, shape, dtype)
    before = draw_x(2, (batch, channels, kept), dtype)
    dfinal = draw(3, (batch, channels, kept), dtype)
    w, b = draw(4, (channels, width), dtype), draw(5, (channels,), dtype)
    # Ids come back, so equal ids alone do not make a document.
    ids = np.cumsum(rng.random((batch, length)) < segments / (kept + 3), 1, np.int32) % 2
    initial_ids = np.arange(batch, dtype=np.int32) % 2 * segments
    lengths = rng.integers(0, length + 1, batch, np.int32) if ragged else np.full(batch, length)
    expected = _causal_reference(
        x, w, b, before * state, ids, initial_ids, lengths, dilation, activation, dy, dfinal
    )
    turn = (lambda a: a.swapaxes(1, 2)) if data_format == "NLC" else (lambda a: a)

    def function(x, w, b, before):
        # Both gates are signs, which the arrays around the call undo.
        signs = np.random.default_rng(0).choice([-1, 1], (2, *shape)).astype(dtype)
        options = dict(
            input_slice=slice(channels), input_gate=slice(channels, None), gate=turn(signs[1])
        )
        y, final = jax_ops.causal_conv1d(
            turn(jnp.concatenate([x * signs[0], signs[0]], 1) if gated else x),
            w,
            b,
            dilation=dilation,
            activation=activation,
            data_format=data_format,
            initial_state=turn(before) if state else None,
            segment_ids=ids if segments else None,
            initial_segment_ids=initial_ids if segments and state else None,
            lengths=lengths if ragged else None,
            return_state=True,
            implementation=implementation,
            **options if gated else {},
        )
        return turn(y) * signs[1] if gated else turn(y), turn(final)

    with allowing(dtype), forcing_if_named(plan):
        results, gradients = value_and_gradients(function, [x, w, b, before], (dy, dfinal))
    actual = [*results, *gradients][: 6 if state else 5]
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=False)):
        # These gradients are two rounded terms: the output's and the final state's.
        error = float(jnp.finfo(dtype).eps) if index in (2, 5) else 0.0
        if activation is None and abs(wanted).max(initial=0) < 128:
            assert_exact(got, wanted, dtype)
        else:
            assert_close(got, wanted, dtype, error)
