"""Cases that between them reach every kernel instantiation. compute-sanitizer runs this file."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests import checks, emulator, huge
from tests.lowered import sample
from tests.support import BF16, F16, F32, F64, FLOATS
from tests.test_relay import LAYERS as RELAYED
from tests.test_relay import only_relay
from tests.test_slim import LAYERS as SLIM
from tests.test_slim import only_slim

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
# Rows, long rows, columns and scalar columns; the last two are split between blocks.
SUMS = [((3, 1), (2, 3, 64)), ((5, 1), (5, 4099)), ((1, 16), (2500, 16)), ((2, 1, 7), (2, 751, 7))]
SUMS += [((1, 7), (1501, 7))]  # rows are folded into vectors, and some are left over
# (batch, channels, length, width, outs, format) for which the plans pick each tile of columns, and
# last those whose blocks share a sum.
TILED = [
    (2, 16, 520, 1, 8, "NCL"),
    (9, 40, 1032, 1, 16, "NCL"),
    (17, 1, 264, 1, 128, "NCL"),
    (17, 5, 520, 1, 32, "NLC"),
    (17, 5, 1032, 1, 64, "NLC"),
    (17, 24, 520, 1, 32, "NCL"),
    (34, 2, 264, 1, 32, "NCL"),
    (40, 32, 264, 3, 64, "NLC"),
    (70, 5, 40, 1, 64, "NLC"),
    (70, 5, 136, 1, 64, "NLC"),
    (140, 8, 40, 1, 128, "NCL"),
    (70, 16, 136, 1, 48, "NCL"),
    (140, 5, 40, 1, 128, "NLC"),
    (140, 16, 520, 1, 48, "NCL"),
    (140, 24, 40, 9, 32, "NCL"),
    (1, 264, 8, 9, 16, "NCL"),
    (3, 264, 8, 9, 64, "NLC"),
]
# An H100 gives some of those to the ring or slim kernels, but not these.
PAST_RINGS = [
    (40, 1, 264, 1, 48, "NCL"),
    (40, 1, 520, 1, 16, "NCL"),
    (70, 1, 136, 1, 48, "NCL"),
    (70, 1, 264, 1, 128, "NCL"),
    (70, 1, 520, 1, 64, "NCL"),
    (70, 8, 40, 1, 128, "NLC"),
    (70, 8, 136, 1, 128, "NLC"),
    (70, 8, 264, 1, 64, "NLC"),
    (9, 8, 4104, 9, 32, "NCL"),
    (17, 72, 4104, 3, 24, "NCL"),
]
# The same, a stride and a type, for which an H100's own plans pick each ring kernel and each way to
# load, share and store. The emulator steers small layers to them instead.
RINGS = [
    (3, 9, 33, 31, 8, 2, "NLC", BF16),
    (1, 24, 12, 3, 192, 2, "NCL", BF16),
    (1, 16, 33, 31, 17, 2, "NCL", F32),
    (2, 42, 33, 3, 17, 2, "NLC", BF16),
    (1, 24, 260, 3, 17, 2, "NLC", F32),
    (140, 9, 33, 1, 512, 1, "NLC", BF16),
    (140, 72, 260, 3, 256, 2, "NLC", BF16),
    (2, 9, 12, 9, 256, 2, "NLC", F32),
    (2, 9, 12, 1, 384, 1, "NLC", BF16),
    (70, 9, 260, 1, 17, 1, "NCL", BF16),
    (2, 264, 12, 9, 128, 1, "NCL", F32),
    (3, 136, 130, 31, 512, 2, "NCL", BF16),
    (33, 24, 1030, 31, 96, 1, "NCL", BF16),
    (1, 8, 64, 1, 8, 1, "NCL", BF16),
    (3, 520, 1030, 1, 17, 1, "NLC", F32),
    (33, 42, 12, 1, 32, 2, "NCL", BF16),
    (140, 9, 130, 1, 192, 1, "NCL", F32),
    (9, 520, 12, 3, 32, 2, "NLC", BF16),
    (70, 9, 130, 1, 17, 1, "NLC", F32),
    (70, 264, 64, 1, 8, 2, "NCL", F32),
    (33, 8, 260, 1, 384, 1, "NLC", BF16),
    (70, 24, 130, 1, 384, 1, "NCL", F32),
    (2, 9, 12, 3, 384, 2, "NCL", BF16),
    (33, 9, 64, 1, 512, 1, "NLC", F32),
    (2, 264, 64, 31, 512, 1, "NLC", BF16),
    (2, 520, 130, 5, 8, 2, "NCL", BF16),
    (9, 9, 260, 1, 384, 1, "NCL", BF16),
    (70, 8, 1030, 1, 8, 1, "NLC", BF16),
    (17, 5, 1032, 1, 128, 1, "NLC", BF16),
]
RING_COLUMNS = [16, 32, 32, 48, 64, 64, 96, 128, 128]


def hopper_cases():
    case = functools.partial(functools.partial, checks.conv1d, groups=1, padding=(1, 1))
    for index, (*shape, outs, stride, data_format, dtype) in enumerate(RINGS):
        options = dict(outs=outs, stride=stride, data_format=data_format)
        yield case(*shape, dtype=F16 if dtype == BF16 and index % 2 else dtype, **options)
    for dtype in (F16, BF16, F32):
        for *shape, outs, data_format in PAST_RINGS:
            yield case(*shape, outs=outs, dtype=dtype, data_format=data_format)


def steered(shape, dtype, data_format, **options):
    emulator.steer(1 + shape + (data_format == "NLC"), shape)
    sizes = dict(outs=RING_COLUMNS[shape] - shape % 2, groups=1, padding=(1, 1))
    checks.conv1d(
        3, 40 + shape % 3, 50, 3, dtype=dtype, data_format=data_format, **sizes, **options
    )


STEERED = [
    functools.partial(steered, shape, dtype, data_format)
    for shape in range(len(RING_COLUMNS))
    for dtype, data_format in [(F16, "NCL"), (BF16, "NLC"), (F32, ["NCL", "NLC"][shape % 2])]
]


def thin_cases():
    case = functools.partial(functools.partial, checks.conv1d, groups=1, padding=(3, 3))
    for channels, outs in [(2, 40), (40, 2)]:
        for dtype in (F16, BF16, F32):
            for data_format in ("NCL", "NLC"):
                options = dict(dtype=dtype, parameter_dtype=BF16, data_format=data_format)
                yield case(24, channels, 264, 7, outs=outs, **options)
    yield case(100, 2, 268, 7, outs=40)  # squares overlap


def thin(*shape, **options):
    emulator.set_gpu("thin")
    checks.conv1d(*shape, **options)


def slim_cases():
    """Each is large enough for an H100's own plans."""
    for index, ((batch, channels, length, width), options) in enumerate(SLIM.values()):
        rows = max(batch, 3_000_000 // (channels * length))
        for last, data_format in enumerate(["NCL", "NLC"]):
            chosen = dict(groups=1, dtype=[F16, BF16][(index + last) % 2], data_format=data_format)
            yield functools.partial(
                checks.conv1d, rows, channels, length, width, **chosen | options
            )


def slim(*shape, **options):
    with only_slim(1):
        checks.conv1d(*shape, groups=1, padding=(1, 1), **options)


def relay_cases():
    """Likewise."""
    for (batch, channels, length, width), options in RELAYED.values():
        rows = max(batch, 4_000_000 // (max(channels, options.get("outs", 0)) * length))
        for data_format in ("NCL", "NLC"):
            chosen = dict(groups=1, data_format=data_format) | options
            yield functools.partial(checks.conv1d, rows, channels, length, width, **chosen)


def relay(*shape, **options):
    with only_relay(1):
        checks.conv1d(*shape, groups=1, **options)


def banded_cases():
    """Likewise, and no larger, since the reference is slow."""
    for batch, width in [(16, 17), (16, 31), (8, 49), (3, 121)]:
        for dtype in (F16, BF16):
            for data_format in ("NCL", "NLC"):
                options = dict(padding=(width // 2,) * 2, dtype=dtype, data_format=data_format)
                yield functools.partial(checks.conv1d, batch, 512, 504, width, **options)


def banded(_batch, _channels, *sizes, **options):
    emulator.set_gpu("banded")
    checks.conv1d(1, 8, *sizes, **options)


def dense_cases():
    case = functools.partial(functools.partial, checks.conv1d, groups=1, padding=(1, 1))
    for dtype in (F16, BF16, F32):
        for *shape, outs, data_format in TILED:
            yield case(*shape, outs=outs, dtype=dtype, data_format=data_format)
        for data_format in ("NCL", "NLC"):
            mixed = functools.partial(
                case, dtype=dtype, parameter_dtype=BF16, data_format=data_format
            )
            yield mixed(2, 24, 99, 4, outs=9, stride=2)
            yield mixed(2, 16, 304, 3, outs=1)
            yield mixed(3, 21, 101, 7, outs=19, stride=4)
            yield mixed(9, 1, 300, 5, outs=136, stride=2)
    for dtype in (F16, BF16):
        for outs in (8, 24, 40):
            yield case(132, 9, 132, 3, outs=outs, dtype=dtype)
    for batch in (1, 4, 8, 14):
        yield case(batch, 2, 540, 2, outs=16)
    yield case(1, 200, 540, 1, outs=16)
    for size in (330, 450):
        yield case(1, size, size, 1, outs=size)


def cases():
    case = functools.partial
    yield case(checks.expand_as, (5, 1), (3, 5, 37), np.dtype(jnp.int8))
    yield case(checks.expand_as, (5, 1), (5, 37), np.dtype(jnp.int8))
    # Short rows are read as columns, which are scattered among the partial sums.
    yield case(checks.expand_as, (3, 1), (301, 3, 49), F16)
    yield case(checks.clip, (301, 3, 49), (3, 1), (3, 1), F16)
    yield case(checks.dropout, (5003,), dtype=F64)
    for dtype in INTEGERS:
        yield case(checks.clip, (5, 37), (37,), 2, dtype)
    for dtype in FLOATS:
        for shape, target in SUMS:
            yield case(checks.expand_as, shape, target, dtype)
            yield case(checks.clip, target, shape, shape, dtype)
        for shape, target in SUMS[:4]:  # one bound is not the same for all terms of a sum
            yield case(checks.clip, target, shape, target, dtype)
        yield case(checks.expand_as, (5, 1), (3, 5, 37), dtype)  # short, ragged rows
        yield case(checks.expand_as, (40, 1, 33), (40, 9, 33), dtype)  # slabs
        yield case(checks.clip, (9, 37), -1, (9, 37), dtype)
        yield case(checks.uniform, (3, 101), dtype)
        yield case(checks.uniform, (3, 101), dtype, (3, 1))
        yield case(checks.dropout, (3, 101), dtype=dtype)
        for data_format in ("NCL", "NLC"):
            yield case(
                checks.conv1d,
                2,
                3,
                150,
                10,
                outs=6,
                stride=3,
                dilation=2,
                padding=(7, 2),
                dtype=dtype,
                activation="silu",
                data_format=data_format,
            )
        yield case(checks.causal_conv1d, 6, 5, 1, 4, dtype=dtype)
        yield case(checks.causal_conv1d, 5, 136, 1, 4, dtype=dtype)
        yield case(checks.expand_as, (5, 1), (5, 64), dtype)
        yield case(checks.conv_transpose1d, 2, 3, 9, 1, outs=2, groups=1, stride=2, dtype=dtype)
        yield case(
            checks.conv1d,
            1,
            2,
            30000,
            2,
            outs=2,
            groups=1,
            stride=14000,
            dtype=dtype,
            precision="highest",
        )
    for data_format in ("NCL", "NLC"):
        yield case(checks.conv1d, 3, 5, 150, 4, padding=(2, 1), dtype=F64, data_format=data_format)
    for dtype in (F16, BF16):
        yield case(checks.dropout, (3, 101), dtype=dtype, residual_dtype=F32)
        for reach in (3, 7):
            yield case(checks.conv1d, 3, 2, 704, 2 * reach + 1, padding=(reach, reach), dtype=dtype)
            # A result that is a vector shorter stays with the slide.
            yield case(checks.conv1d, 3, 2, 704, reach + 1, padding=(0, reach - 8), dtype=dtype)
    for dtype in (F16, BF16, F32):
        conv = case(checks.conv1d, dtype=dtype, activation="silu")
        for channels, width in [(12, 4), (5, 4), (6, 9), (5, 7), (6, 15), (5, 31)]:
            yield case(conv, 3, channels, 301, width, padding=(width // 2, 1), data_format="NLC")
        for width in (7, 15, 31):
            yield case(
                checks.conv1d,
                3,
                6,
                301,
                width,
                padding=(width // 2, 1),
                data_format="NLC",
                dtype=dtype,
            )
        yield case(conv, 3, 6, 301, 31, padding=(15, 15), data_format="NLC")
        for padding in [(3, 0), (3, 3), (7, 7), (15, 15)]:
            for length in (701, 704):
                yield case(conv, 3, 2, length, sum(padding) + 1, padding=padding)
        yield case(conv, 3, 2, 704, 12, padding=(5, 6), stride=2)
        yield case(conv, 3, 2, 701, 3, padding=(16, 16), dilation=16)
        yield case(conv, 3, 2, 701, 3, padding=(5, 5), dilation=5)
        yield case(conv, 3, 2, 701, 5, padding=(12, 12), dilation=6)
        yield case(checks.conv1d, 3, 2, 704, 3, padding=(16, 8), dilation=16, dtype=dtype)
        yield case(
            checks.conv1d,
            3,
            136,
            61,
            3,
            padding=(16, 16),
            dilation=16,
            data_format="NLC",
            dtype=dtype,
        )
        for data_format in ("NCL", "NLC"):
            dilated = dict(padding=(20, 20), dilation=20, data_format=data_format)
            yield case(checks.conv1d, 3, 5, 301, 3, dtype=dtype, **dilated)
        for length in (11, 12):
            yield case(checks.conv1d, 70, 5, length, 3, padding=(1, 1), dtype=dtype)
        for width in (2, 3):
            yield case(checks.causal_conv1d, 5, 264, 1, width, dtype=dtype)
        for width in (4, 6):
            yield case(checks.causal_conv1d, 2, 2, 304, width, segments=True, dtype=dtype)
        for data_format in ("NCL", "NLC"):
            tiled = case(checks.conv1d, 2, padding=(7, 2), dtype=dtype, data_format=data_format)
            yield case(tiled, 9, 301, 7, outs=18, stride=3)
            yield case(tiled, 9, 301, 7, outs=27, stride=3)
            yield case(tiled, 16, 150, 12, stride=2)
            yield case(tiled, 5, 200, 45)
    for data_format in ("NCL", "NLC"):
        for dilation in (1, 3):
            yield case(
                checks.causal_conv1d,
                2,
                8,
                131,
                4,
                dilation=dilation,
                segments=True,
                data_format=data_format,
            )
    yield from dense_cases()
    for parts in (3, 70):
        yield case(checks.split, (9, 4 * parts), parts, 1)
        yield case(checks.split, (3, 1501 * parts), parts, 1, BF16)
        for dtype in (np.dtype(np.uint8), BF16, F32, F64):
            yield case(checks.split, (9, 3 * parts), parts, 1, dtype)


def own_plans():
    """Cases for the kernels that an estimate must choose."""
    return [*thin_cases(), *hopper_cases(), *slim_cases(), *relay_cases(), *banded_cases()]


if jax.default_backend() == "gpu":
    CASES = [*cases(), *own_plans()]
else:
    CASES = [*cases(), *STEERED]
    CASES += [functools.partial(thin, *case.args, **case.keywords) for case in thin_cases()]
    CASES += [functools.partial(slim, 3, 24, 131, 3, dtype=dtype) for dtype in (F16, BF16)]
    CASES += [
        functools.partial(relay, 2, channels, 132, 1, outs=24, data_format=data_format)
        for channels in (24, 40, 72)
        for data_format in ("NCL", "NLC")
    ]
    CASES += [functools.partial(banded, *case.args, **case.keywords) for case in banded_cases()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.func.__name__)
def test_variant(case):
    case()


@pytest.mark.host
def test_every_kernel_is_reached_in_both_thread_orders():
    for backwards, gpu in [(False, "no rings"), (True, "8.6")]:
        emulator.set_reversed(backwards)
        before = emulator.launches()
        for case in CASES:
            emulator.set_gpu(gpu)
            case()
        assert [name for name, count in emulator.launches().items() if count == before[name]] == []


def kernels_of(
    batch, channels, length, width, outs=None, dtype=F32, parameter_dtype=None, **options
):
    """Takes the arguments of a convolution's case, and computes nothing."""
    options = dict(data_format="NCL", groups=channels, implementation="cuda") | options
    weight = (outs or channels, channels // options["groups"], width)
    parameters = [huge.array(shape, parameter_dtype or dtype) for shape in [weight, weight[:1]]]
    x = huge.signal(options, batch, channels, length, dtype)
    return sample(functools.partial(jax_ops.conv1d, **options), [x, *parameters], 1)


@pytest.mark.host
@pytest.mark.emulates("9.0")
def test_an_h100_reaches_every_kernel_with_an_estimate_by_its_own_plans():
    """Nothing steers a GPU, and its sanitizers see only the kernels that it runs."""
    unused = {name for name in emulator.launches() if "dense" in name and "General" not in name}
    unused |= {name for name in emulator.launches() if "Banded" in name}
    for case in [*dense_cases(), *own_plans()]:
        unused -= set(kernels_of(*case.args, **case.keywords))
    assert unused == set()


@pytest.mark.host
@pytest.mark.emulates("9.0")
@pytest.mark.parametrize(
    ("kind", "case"),
    [*(("Slim", case) for case in slim_cases()), *(("Relay", case) for case in relay_cases())],
)
def test_an_h100_makes_both_gradients_of_these_cases_at_once(kind, case):
    kernels = " ".join(kernels_of(*case.args, **case.keywords))
    assert kind in kernels and "Correlation" not in kernels, kernels
