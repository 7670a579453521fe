"""Random uses of each operator on arrays that would fill a GPU. Only their shapes exist."""

import functools
import math

import jax
import numpy as np

import jax_ops
from tests.support import BF16, F16, F32, F64

KEY = np.array([1, 2], np.uint32)
MOST_ELEMENTS = 2**36
MOST_ROWS, MOST_WEIGHTS, MOST_STATE = 2**30 - 1, 2**33 - 1, 2**30 - 1  # from docs/limits.md


def size(rng, bits):
    """Often at or beside a power of two, and often whole vectors."""
    value, power = int(2**bits), 2 ** round(bits)
    near = [value, value // 8 * 8, value // 64 * 64, power, power - 1, power + 1, power - 8]
    return max(rng.choice(near), 1)


def sizes(rng, rank):
    """Their product is close to where 32 bits run out for bytes, elements or vectors."""
    left, shape = rng.choice([rng.uniform(26, 35), rng.randint(27, 34)]), []
    for _ in range(rank - 1):
        bits = rng.choice([0, rng.uniform(0, 5), rng.uniform(0, 10), rng.uniform(0, left)])
        shape.append(size(rng, min(bits, left)))
        left = max(left - math.log2(shape[-1]), 0)
    shape.append(size(rng, left))
    rng.shuffle(shape)
    return tuple(shape)


def shrunk(rng, shape):
    """A shape that broadcasts to `shape`."""
    return tuple(rng.choice([1, n]) for n in shape)


def array(shape, dtype):
    return jax.ShapeDtypeStruct(shape, dtype)


def signal(options, batch, channels, length, dtype):
    last = options["data_format"] == "NLC"
    return array((batch, length, channels) if last else (batch, channels, length), dtype)


def expand_as(rng, dtype):
    shape = sizes(rng, rng.randint(1, 4))
    return lambda x, **kw: jax_ops.expand_as(x, shape, **kw), [array(shrunk(rng, shape), dtype)]


def clip(rng, dtype):
    shape = sizes(rng, rng.randint(1, 4))
    low = shrunk(rng, shape)
    shapes = [shape, low, rng.choice([low, shrunk(rng, shape)])]
    return jax_ops.clip, [array(s, dtype) for s in shapes]


def split(rng, dtype):
    shape = sizes(rng, 3)
    cuts = sorted(rng.randint(0, shape[1]) for _ in range(rng.choice([1, 2, 70])))
    unit = rng.choice([1, 8])
    parts = np.diff([0, *(cut // unit * unit for cut in cuts), shape[1]]).tolist()
    return functools.partial(jax_ops.split, num_or_sections=parts, axis=1), [array(shape, dtype)]


def uniform(rng, dtype):
    shape = sizes(rng, rng.randint(1, 3))
    bounds = [array(shrunk(rng, shape), dtype) for _ in range(rng.choice([0, 2]))]
    return functools.partial(jax_ops.uniform, KEY, shape, dtype), bounds


def dropout(rng, dtype):
    shape = sizes(rng, rng.randint(1, 3))
    shared = [axis for axis in range(len(shape)) if rng.random() < 0.2]
    function = lambda x, residual=None, **kw: jax_ops.dropout(
        KEY, x, 0.25, broadcast_dims=shared, residual=residual, **kw
    )
    return function, [array(shape, dtype)] * rng.randint(1, 2)


def signal_sizes(rng):
    batch, channels, length = sizes(rng, 3)
    return min(batch, MOST_ROWS), channels, length


def filter_options(rng, span):
    """The filter lies within `span`: taps on padding make no access, so no budget ends them."""
    width = rng.choice([1, 2, 3, 3, 4, 4, 7, 9, 15, 31, 70, size(rng, rng.uniform(0, 12))])
    dilation = rng.choice([1] * 6 + [2, 16, 512, size(rng, rng.uniform(0, 28))])
    width = min(width, span)
    return width, dict(
        dilation=min(dilation, span // width),
        data_format=rng.choice(["NCL", "NLC"]),
        activation=rng.choice([None, None, "silu"]),
    )


def step_options(rng, reach):
    half = reach // 2
    return dict(
        stride=rng.choice([1] * 6 + [2, 2, 3, 8, size(rng, rng.uniform(0, 20))]),
        padding=rng.choice([(0, 0), (reach, 0), (half, reach - half), (half, reach - half)]),
    )


def depthwise(rng, dtype):
    batch, channels, length = signal_sizes(rng)
    width, options = filter_options(rng, length)
    options.update(step_options(rng, (width - 1) * options["dilation"]), groups=channels)
    outs = channels * rng.choice([1] * 5 + [2])
    x = signal(options, batch, channels, length, dtype)
    parameters = [array((outs, 1, width), dtype), array((outs,), dtype)]
    return functools.partial(jax_ops.conv1d, **options), [x, *parameters]


def causal(rng, dtype):
    batch, channels, length = signal_sizes(rng)
    width, options = filter_options(rng, max(length, min(MOST_STATE // channels, 64)))
    kept = (width - 1) * options["dilation"]
    packed, has_state = rng.random() < 0.4, rng.random() < 0.5
    is_step = has_state and length == 1 and channels <= MOST_STATE

    def function(x, w, state=None, **kw):
        more = dict(initial_state=state, return_state=is_step)
        if packed:
            more["segment_ids"] = jax.numpy.zeros((batch, length), np.int32)
        if packed and has_state:
            more["initial_segment_ids"] = jax.numpy.zeros(batch, np.int32)
        return jax_ops.causal_conv1d(x, w, **more, **options, **kw)

    x, state = (signal(options, batch, channels, n, dtype) for n in (length, kept))
    return function, [x, array((channels, width), dtype), *[state] * has_state]


def layer(rng, dtype, transposes):
    batch, wide, length = signal_sizes(rng)
    width, options = filter_options(rng, length)
    options.update(step_options(rng, (width - 1) * options["dilation"]))
    groups = options["groups"] = rng.choice([1] * 4 + [min(wide, 4), max(wide // 16, 1)])
    wide = wide // groups
    other = rng.choice([1, wide, wide, size(rng, rng.uniform(0, 10))])
    channels, outs = rng.sample([wide, other], 2)
    if groups * channels * outs * width > MOST_WEIGHTS:
        return layer(rng, dtype, transposes)
    x = signal(options, batch, groups * channels, length, dtype)
    bias = array((groups * outs,), dtype)
    if transposes:
        del options["activation"]
        weight = array((groups * channels, outs, width), dtype)
        return functools.partial(jax_ops.conv_transpose1d, **options), [x, weight, bias]
    weight = array((groups * outs, channels, width), dtype)
    return functools.partial(jax_ops.conv1d, **options), [x, weight, bias]


FAMILIES = {
    **{f.__name__: f for f in (expand_as, clip, split, uniform, dropout, depthwise, causal)},
    "dense": functools.partial(layer, transposes=False),
    "transposed": functools.partial(layer, transposes=True),
}


def draw(rng, family):
    """A function and its abstract arguments."""
    while True:
        function, arguments = FAMILIES[family](rng, rng.choice([F16, BF16, BF16, F32, F32, F64]))
        function = functools.partial(function, implementation="cuda")
        results = jax.eval_shape(function, *arguments)
        if all(x.size <= MOST_ELEMENTS for x in jax.tree.leaves((arguments, results))):
            return function, arguments
