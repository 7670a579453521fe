"""Kernels on arrays that would fill a GPU, where offsets outgrow 32 bits.

No value is computed. A stray access ends the process, and so does a signed overflow in the
sanitized emulator. With `-s`, the last line printed is the call that did it.
"""

import functools
import random

import pytest

import jax_ops
from jax_ops._core.plans import forcing
from tests import emulator
from tests.cases import huge
from tests.lowered import sample
from tests.support import BF16, EXAMPLES, F16, F32

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("x64")]


def kernels_of(function, arguments):
    """Those that the function and its gradient run. A plan that cannot be forced is an error."""
    return sample(function, arguments, 60_000)


def conv(x, weight, dtype=BF16, **options):
    """Shapes are [batch, channels, length] and [outs, channels of a group, width]."""
    options = dict(padding="same", data_format="NCL", groups=x[1] // weight[1]) | options
    arguments = [huge.signal(options, *x, dtype), huge.array(weight, dtype)]
    return functools.partial(jax_ops.conv1d, implementation="cuda", **options), arguments


@pytest.mark.parametrize("seed", range(EXAMPLES))
@pytest.mark.parametrize("family", huge.FAMILIES)
def test_random_shapes(family, seed):
    emulator.set_gpu(["H100", "L4", "MIG", "RTX-5090"][seed % 4])
    assert kernels_of(*huge.draw(random.Random(f"{family}{seed}"), family))


@pytest.mark.parametrize(
    ("dtype", "channels", "length", "width", "options"),
    [
        (F32, 2**27 - 1, 17, 3, dict(stride=5, dilation=2**26, padding=2**26)),
        (F16, 2**21 - 2, 257, 70, dict(dilation=512, padding="SAME")),
    ],
)
def test_the_missing_columns_of_a_tile_may_lie_past_2_to_the_31(
    dtype, channels, length, width, options
):
    assert kernels_of(*conv((1, 4 * channels, length), (4, channels, width), dtype, **options))


def depthwise(x, width, **options):
    return conv(x, (x[1], 1, width), **options)


def step(batch, channels, width, data_format):
    options = dict(return_state=True, data_format=data_format, implementation="cuda")
    x, state = (huge.signal(options, batch, channels, n, BF16) for n in (1, width - 1))
    function = lambda x, w, state: jax_ops.causal_conv1d(x, w, initial_state=state, **options)
    return function, [x, huge.array((channels, width), BF16), state]


def expand(shape, target):
    return lambda x: jax_ops.expand_as(x, target, implementation="cuda"), [huge.array(shape, BF16)]


K, M = 2**10, 2**20
# Random shapes seldom reach these kernels.
NARROW = [
    ("short_rows", depthwise((2, 512 * M, 13), 3)),
    ("short_rows", depthwise((M, K, 13), 3)),
    ("warp_shuffle", depthwise((4, 4 * K, M), 7)),
    ("warp_shuffle", depthwise((K, 8 * K, K), 7)),
    ("direct spaced", depthwise((4, 4 * K, M), 3, dilation=64)),
    ("direct spaced", depthwise((K, 8 * K, K), 3, dilation=64)),
    ("direct causal", depthwise((4, 4 * K, M), 4, padding=(3, 0))),
    ("direct causal", depthwise((K, 8 * K, K), 4, padding=(3, 0))),
    (
        "register_window fprop|register_window mirrored",
        depthwise((K, 8 * K, K), 31, data_format="NLC"),
    ),
    ("step few_taps, direct|warp_shuffle|general", step(M, 8 * K, 4, "NCL")),
    ("step any_width, register_window|general", step(M, 8 * K, 9, "NLC")),
    (
        "one_channel_backward|multistage fprop",
        conv((16, 1, 16 * M), (136, 1, 10), stride=5, padding=0),
    ),
]


@pytest.mark.parametrize(("plan", "case"), NARROW, ids=[plan for plan, _ in NARROW])
def test_kernels_for_special_shapes(plan, case):
    with forcing(plan):
        assert kernels_of(*case)


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        ("FillSlabs", expand((512 * M, 1, 3), (512 * M, 5, 3))),
        ("SumSlabs", expand((512 * M, 1, 3), (512 * M, 5, 3))),
        ("ShortRows", expand((256 * M, 1), (256 * M, 32))),
    ],
)
def test_broadcasts_of_special_shapes(kernel, case):
    assert kernel in " ".join(kernels_of(*case))


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize("x", [(30, 256, 256 * K), (2, 512, M + 1), (64 * K, 512, 63)])
@pytest.mark.forcing("sm90_specialized, multistage wgrad@1")
def test_the_specialized_kernels_just_within_their_32_bits(x, data_format):
    case = conv(x, (x[1], x[1], 3), data_format=data_format)
    assert kernels_of(*case)


@pytest.mark.parametrize("x", [(30, 256, 256 * K), (2, 512, M + 1), (1, 8, 16 * M + 1)])
@pytest.mark.forcing("sm90_specialized runs, multistage")
def test_runs_just_within_their_32_bits(x):
    assert kernels_of(*conv(x, (96, x[1], 3), F32, stride=2))


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize("x", [(256, 256, 256 * K), (4, 32, 128 * M - 1), (4 * M, 64, 63)])
@pytest.mark.forcing("sm90_specialized wgrad|multistage fprop")
def test_the_specialized_wgrad(x, data_format):
    assert kernels_of(*conv(x, (x[1], x[1], 3), F32, data_format=data_format))


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize(
    ("x", "outs"), [((16, 2, 16 * M), 48), ((1, 96, 120 * M), 2), ((256 * K, 48, K), 1)]
)
@pytest.mark.forcing("few_channels")
def test_few_channels(x, outs, data_format):
    case = conv(x, (outs, x[1], 7), data_format=data_format)
    assert kernels_of(*case)


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize(
    ("x", "options"),
    [
        ((256, 64, M), {}),
        ((40, 45, 11 * M + 1), {}),
        ((16 * M, 64, 12), {}),
        ((64, 16, 4 * M), dict(dilation=128 * K)),
        ((16 * K, 4 * K, 131), dict(groups=256)),
    ],
)
@pytest.mark.forcing("sm90_resident_16bit@1")
def test_resident_weights_in_16_bits(x, options, data_format):
    weight = (x[1], x[1] // options.get("groups", 1), 3)
    assert kernels_of(*conv(x, weight, data_format=data_format, **options))


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize(
    ("x", "options"),
    [
        ((256, 64, M), {}),
        ((1, 64, 200 * M), dict(dilation=16 * M)),
        ((16 * M, 64, 12), {}),
        ((16 * K, 4 * K, 132), dict(groups=256)),
    ],
)
@pytest.mark.forcing("sm90_resident_tf32@1")
def test_resident_weights_in_tf32(x, options, data_format):
    weight = (x[1], x[1] // options.get("groups", 1), 3)
    assert kernels_of(*conv(x, weight, dtype=F32, data_format=data_format, **options))


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize("x", [(5, 64, 32 * M), (5, 4 * M, 512), (M, 40, 264)])
@pytest.mark.forcing("sm90_banded")
def test_the_banded_kernels(x, data_format):
    assert kernels_of(*depthwise(x, 121, data_format=data_format))
