"""What only a GPU can show: huge arrays, grid limits, repeatability and XLA's runtime.

Everything is compared on the device. No test needs more than 25 GB.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops
from jax_ops._core import dispatch
from jax_ops._random.dropout import Dropout
from jax_ops._random.uniform import Uniform
from tests.support import BF16, F32, integers, normal, with_gradients

pytestmark = pytest.mark.gpu

HUGE = 2**31 + 2**27  # elements; a gradient that stopped at 2^31 would be 6% short
LONG = 70_001  # past the 65,535 blocks of a grid's second and third axes
ROWS = 96  # enough for sums to span many blocks
KEY = np.array([1, 2], np.uint32)


def cuda(name, **options):
    return lambda *args, **more: getattr(jax_ops, name)(
        *args, implementation="cuda", **options, **more
    )


@jax.jit
def _equal(first, second):
    return jax.tree.map(lambda a, b: jnp.array_equal(a, b) & (a.dtype == b.dtype), first, second)


def assert_all(flags):
    leaves = jax.tree.leaves_with_path(jax.device_get(flags))
    assert [jax.tree_util.keystr(path) for path, flag in leaves if not flag] == []


def assert_equal(first, second):
    assert_all(_equal(first, second))


class Case(NamedTuple):
    """A function of `x` and parameters, whose rows are independent."""

    function: Callable
    row: tuple
    parameters: tuple = ()
    parameter_dtype: np.dtype = F32

    def inputs(self, rows, draw, seed=0):
        drawn = [draw(seed + 1 + i, s, self.parameter_dtype) for i, s in enumerate(self.parameters)]
        return [draw(seed, (rows, *self.row), BF16), *drawn]


def _packed(data_format, x, w):
    length = x.shape[data_format.index("L")]
    ids = jnp.broadcast_to(jnp.arange(length) // 100, (len(x), length))
    return cuda("causal_conv1d")(x, w, segment_ids=ids, data_format=data_format)


NLC = dict(data_format="NLC")
CASES = {
    "expand_as": Case(lambda x: cuda("expand_as")(x, (len(x), 3, 1001)), (1, 1001)),
    "clip": Case(cuda("clip"), (5, 1001), ((5, 1), (5, 1)), BF16),
    "split": Case(lambda x: cuda("split")(x, [1, 600, 400], 2), (5, 1001)),
    "depthwise-ncl": Case(
        cuda("conv1d", groups=24, padding="same"), (24, 1000), ((24, 1, 7), (24,))
    ),
    "depthwise-nlc": Case(
        cuda("conv1d", groups=24, padding="same", **NLC), (1001, 24), ((24, 1, 7), (24,))
    ),
    "many-taps-ncl": Case(
        cuda("conv1d", groups=64, padding="same"), (64, 1000), ((64, 1, 31), (64,))
    ),
    "many-taps-nlc": Case(
        cuda("conv1d", groups=64, padding="same", **NLC), (1001, 64), ((64, 1, 31), (64,))
    ),
    "multiplier": Case(
        cuda("conv1d", groups=6, stride=2, padding=1), (6, 1002), ((12, 1, 3), (12,))
    ),
    "packed-ncl": Case(functools.partial(_packed, "NCL"), (24, 1000), ((24, 4),)),
    "packed-nlc": Case(functools.partial(_packed, "NLC"), (1001, 24), ((24, 4),)),
    "one-input": Case(cuda("conv1d", stride=5), (1, 5005), ((72, 1, 10), (72,))),
    "dense-narrow": Case(cuda("conv1d", padding=1), (24, 1000), ((24, 24, 3), (24,))),
    "dense-ncl": Case(cuda("conv1d", padding=1), (48, 1001), ((48, 48, 3), (48,))),
    "dense-nlc": Case(cuda("conv1d", padding=1, **NLC), (1001, 48), ((48, 48, 3), (48,))),
    "transpose-ncl": Case(
        cuda("conv_transpose1d", stride=2, padding=1), (48, 501), ((48, 24, 4), (24,))
    ),
    "transpose-nlc": Case(
        cuda("conv_transpose1d", stride=2, padding=1, **NLC), (501, 48), ((48, 24, 4), (24,))
    ),
}


def repeated(x, count):
    return jnp.broadcast_to(x, (count, *x.shape)).reshape(-1, *x.shape[1:])


@pytest.mark.parametrize("name", CASES)
def test_a_batch_of_more_than_2_to_the_31_elements(name):
    """sglang#29602. Three rows repeat, so an index that wraps lands on another value."""
    function, (x, *parameters) = CASES[name].function, CASES[name].inputs(3, integers)
    dy = jax.tree.map(
        lambda y: integers(9, y.shape, y.dtype), jax.eval_shape(function, x, *parameters)
    )
    count = HUGE // max(a.size for a in jax.tree.leaves((x, dy))) + 1

    @jax.jit
    def compare(x, parameters, dy):
        small = with_gradients(function, [x, *parameters], dy)
        x, dy = jax.tree.map(lambda a: repeated(a, count), (x, dy))
        large = with_gradients(function, [x, *parameters], dy)
        repeats = lambda a, b: (a.reshape(count, *b.shape) == b[None]).all()

        def adds_up(a, b):
            # Both are rounded once, and the large sum is past float32's whole numbers.
            tolerance, b = float(jnp.finfo(a.dtype).eps) + 1e-4, b.astype(F32) * count
            return abs(a.astype(F32) - b).max() <= tolerance * abs(b).max()

        return jax.tree.map(repeats, large[:2], small[:2]), jax.tree.map(
            adds_up, large[2:], small[2:]
        )

    assert_all(compare(x, parameters, dy))


@pytest.mark.parametrize(
    ("function", "weight"),
    [
        (cuda("causal_conv1d", **NLC), (1, 4)),
        (cuda("conv1d", padding=1, **NLC), (16, 16, 3)),
        (cuda("conv_transpose1d", padding=1, **NLC), (16, 16, 3)),
    ],
    ids=["depthwise", "dense", "transpose"],
)
def test_one_signal_of_more_than_2_to_the_31_elements(function, weight):
    """The signal is periodic, so all but the first and the last period of a result are alike."""
    period, w = integers(0, (1001, weight[0]), BF16), integers(1, weight)

    def periods(period, count):
        x = repeated(period, count)[None]
        return [a.reshape(count, -1) for a in with_gradients(lambda x: function(x, w), [x], x)]

    @jax.jit
    def compare(period):
        pairs = zip(periods(period, HUGE // period.size + 1), periods(period, 3), strict=True)
        return [[(a[part] == b[part]).all() for part in np.s_[:1, 1:-1, -1:]] for a, b in pairs]

    assert_all(compare(period))


def test_random_arrays_of_more_than_2_to_the_31_elements():
    width = 10_007
    shape, strides = (HUGE // width + 1, width), (width, 1)
    rows = [0, HUGE * 16 // 17 // width, shape[0] - 1]  # the second holds element 2^31

    def matches(whole, kernel, *operands):
        """The plain path draws single rows as it would shards."""
        origins = np.array([divmod(row * width, 2**32)[::-1] for row in rows], np.uint32)
        draw = lambda origin: dispatch.run(
            kernel, jnp.asarray(KEY), origin, *operands, implementation="xla"
        )
        return jnp.array_equal(
            jnp.stack([whole[row] for row in rows]), jax.vmap(draw)(origins)[0][:, 0]
        )

    @jax.jit
    def uniform(key):
        y = cuda("uniform")(key, shape, BF16)
        means = y.astype(F32).mean(1)
        return matches(y, Uniform(strides, (1, width), BF16), None, None), (
            abs(means - 0.5) < 0.03
        ).all()

    @jax.jit
    def dropout(key):
        ones = jnp.ones(shape, BF16)
        y, dx = with_gradients(lambda x: cuda("dropout")(key, x, 0.5), [ones], ones)
        kernel, means = Dropout(strides, BF16, 0.5, False), y.astype(F32).mean(1)
        return (
            matches(y, kernel, ones[:1], None, None),
            (y == dx).all(),
            (abs(means - 1) < 0.1).all(),
        )

    assert_all(uniform(KEY))
    assert_all(dropout(KEY))


@pytest.mark.parametrize("axis", range(3))
def test_each_axis_past_the_grid_limit(axis):
    shape = tuple(LONG if i == axis else 3 for i in range(3))
    x, low, w = (
        integers(0, shape, BF16),
        integers(1, (shape[1], 1), BF16),
        integers(2, (shape[1], 2), BF16),
    )
    ids = np.cumsum(integers(3, shape[::2]) > 2, 1, np.int32)

    def results(x, low, w, **kw):
        return [
            with_gradients(lambda x: jax_ops.expand_as(x, shape, **kw), [x[:, :1]], x),
            with_gradients(lambda x, low: jax_ops.clip(x, low, 2, **kw), [x, low]),
            with_gradients(lambda x: jax_ops.split(x, [1, -1], 1, **kw), [x]),
            with_gradients(lambda x: jax_ops.dropout(KEY, x, 0.5, **kw), [x]),
            with_gradients(lambda x, w: jax_ops.causal_conv1d(x, w, segment_ids=ids, **kw), [x, w]),
            jax_ops.uniform(KEY, shape, **kw),
        ]

    run = jax.jit(results, static_argnames="implementation")
    assert_equal(*(run(x, low, w, implementation=name) for name in ("cuda", "xla")))


def by_definition(x, w, groups):
    """A channels-first convolution with no padding, which leaves no shape to cuDNN."""
    (batch, _, length), (outs, per_group, width) = x.shape, w.shape
    windows = x[:, :, np.arange(length - width + 1)[:, None] + np.arange(width)]
    windows = windows.reshape(batch, groups, 1, per_group, -1, width)
    products = windows * w.reshape(1, groups, outs // groups, per_group, 1, width)
    return products.sum((3, 5)).reshape(batch, outs, -1)


@pytest.mark.parametrize(
    ("batch", "groups", "channels", "outs", "out_length", "width"),
    [
        pytest.param(*sizes, id=name)
        for name, sizes in {
            "depthwise-batch": (LONG, 2, 1, 1, 3, 3),
            "depthwise-channels": (2, LONG, 1, 1, 3, 3),
            "depthwise-length": (2, 2, 1, 1, LONG, 3),
            "depthwise-width": (1, 2, 1, 1, 3, LONG),
            "batch": (LONG, 1, 2, 3, 3, 3),
            "groups": (2, LONG, 2, 2, 3, 3),
            "channels": (2, 1, LONG, 3, 3, 3),
            "outs": (2, 1, 2, LONG, 3, 3),
            "length": (2, 1, 2, 3, LONG, 3),
            "width": (1, 1, 2, 2, 3, LONG),
        }.items()
    ],
)
def test_each_size_of_a_convolution_past_the_grid_limit(
    batch, groups, channels, outs, out_length, width
):
    """A transposed convolution has the same three arrays, with x and y in each other's place."""
    x = integers(0, (batch, groups * channels, out_length + width - 1), BF16)
    w = integers(1, (groups * outs, channels, width), BF16)
    dy = integers(2, (batch, groups * outs, out_length), BF16)

    @jax.jit
    def compare(x, w, dy):
        x32, w32, dy32 = (a.astype(F32) for a in (x, w, dy))
        exact = with_gradients(functools.partial(by_definition, groups=groups), [x32, w32], dy32)
        y, dx, dw = (a.astype(BF16) for a in exact)
        flags = {}
        for data_format, turn in ("NCL", lambda a: a), ("NLC", lambda a: a.swapaxes(1, 2)):
            options = dict(groups=groups, data_format=data_format)
            direct = with_gradients(cuda("conv1d", **options), [turn(x), w], turn(dy))
            transposed = with_gradients(cuda("conv_transpose1d", **options), [turn(dy), w], turn(x))
            flags[data_format] = _equal(
                (direct, transposed), ((turn(y), turn(dx), dw), (turn(dx), turn(y), dw))
            )
        return flags

    assert_all(compare(x, w, dy))


def everything(inputs):
    """Every operator, forward and backward."""
    key, x = inputs["key"], inputs["clip"][0]
    return {
        "uniform": cuda("uniform")(key, x.shape),
        "dropout": with_gradients(lambda x: cuda("dropout")(key, x, 0.25), [x]),
        **{name: with_gradients(case.function, inputs[name]) for name, case in CASES.items()},
    }


@pytest.fixture(scope="module")
def runs():
    """The compiled program, and two sets of its inputs with their results."""
    program = jax.jit(everything)
    inputs = [
        jax.device_put(
            {
                "key": KEY + seed,
                **{name: case.inputs(ROWS, normal, seed) for name, case in CASES.items()},
            }
        )
        for seed in (0, 10)
    ]
    return program, jax.block_until_ready([(given, program(given)) for given in inputs])


def test_100_repeats_give_the_same_bits(runs):
    program, pairs = runs
    for inputs, expected in pairs * 100:
        assert_equal(program(inputs), expected)


def test_python_threads(runs):
    program, pairs = runs
    with ThreadPoolExecutor(8) as pool:
        for flags in pool.map(lambda pair: _equal(program(pair[0]), pair[1]), pairs * 16):
            assert_all(flags)


def test_inside_scan(runs):
    stack = jax.jit(lambda *trees: jax.tree.map(lambda *xs: jnp.stack(xs), *trees))
    inputs, expected = stack(*runs[1])
    assert_equal(jax.jit(lambda xs: lax.map(everything, xs))(inputs), expected)


@pytest.mark.parametrize("commands", ["CUSTOM_CALL,FUSION", ""], ids=["on", "off"])
def test_command_buffers(runs, commands):
    """A recorded graph is replayed, and updated for other buffers."""
    options = {"xla_gpu_enable_command_buffer": commands, "xla_gpu_graph_min_graph_size": 1}
    program, (first, second) = jax.jit(everything, compiler_options=options), runs[1]
    for inputs, expected in (first, first, first, second, first, second):
        assert_equal(program(inputs), expected)


def test_donated_buffers(runs):
    """Each gradient can take its operand's place, and the key is passed on."""
    inputs, expected = runs[1][0]
    donated = jax.device_put(inputs, may_alias=False)
    program = jax.jit(lambda inputs: (everything(inputs), inputs["key"]), donate_argnums=0)
    assert_equal(program(donated)[0], expected)
    assert all(x.is_deleted() for x in jax.tree.leaves(donated))
