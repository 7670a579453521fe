"""Small cases that between them reach every kernel instantiation, by the kernels' namespaces."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np

from tests import checks, fused
from tests.fused import ARRAY
from tests.support import BF16, F16, F32, F64, FLOATS

case = functools.partial
NARROW, FORMATS = (F16, BF16, F32), ("NCL", "NLC")
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
# Rows, long rows, columns and scalar columns; the last two are split between blocks.
SUMS = [((3, 1), (2, 3, 64)), ((5, 1), (5, 4099)), ((1, 16), (2500, 16)), ((2, 1, 7), (2, 751, 7))]
SUMS += [((1, 7), (1501, 7))]  # rows are folded into vectors, and some are left over


def dense(plan, *shape, **options):
    return case(checks.conv1d, *shape, **dict(groups=1, padding=(1, 1), plan=plan) | options)


def unit(plan, *shape, **options):
    """Its backward pass takes the residual's gradient in too."""
    usual = dict(groups=1, padding=(1, 1), input_activation="relu", residual=slice(None), plan=plan)
    return case(fused.conv1d, *shape, **usual | options)


def gated(plan, batch, channels, *shape, **options):
    """With every neighbour that a depthwise kernel takes."""
    spans = (slice(i * channels, (i + 1) * channels) for i in (1, 3, 0, 2))
    named = dict(zip(("input_slice", "input_gate", "gate", "residual"), spans, strict=True))
    usual = dict(
        spare=3 * channels,
        input_activation="snake",
        activation="silu",
        split=(4, channels - 4),
        plan=plan,
    )
    return case(fused.conv1d, batch, channels, *shape, **named | usual | options)


def multistage():
    for dtype, data_format in itertools.product(NARROW, FORMATS):
        yield unit(
            "multistage", 2, 24, 136 + (dtype == F16), 3, dtype=dtype, data_format=data_format
        )
    for tile, columns in enumerate([8, 32, 32, 48, 64, 128]):
        for index, dtype in enumerate(NARROW):
            options = dict(
                outs=columns - tile % 2, dtype=dtype, data_format=FORMATS[(tile + index) % 2]
            )
            # Weights that need no packing take another way to shared memory.
            packs = (tile + index) // 2 % 2
            plan = f"multistage tile={tile} packs={packs}|multistage wgrad tile={tile}"
            yield dense(
                f"{plan}, multistage@{tile}", 3, 16 + 8 * (tile % 3), 136 + tile % 2, 3, **options
            )
    yield dense("multistage", 3, 16, 136, 3, outs=40, bias=False)  # TMA rounds dy
    for tile in (3, 4, 5):
        yield unit(f"multistage tile={tile}", 1, 72, 140, 3, data_format=FORMATS[tile % 2])
    for dtype, data_format in itertools.product(NARROW, FORMATS):
        mixed = functools.partial(
            dense, "multistage", dtype=dtype, parameter_dtype=BF16, data_format=data_format
        )
        yield mixed(2, 24, 99, 4, outs=9, stride=2)
        yield mixed(2, 16, 304, 3, outs=1)
        yield mixed(3, 21, 101, 7, outs=19, stride=4)
        yield mixed(1, 264, 8, 9, outs=16)


def sm90_specialized():
    for dtype, data_format in itertools.product(NARROW, FORMATS):
        options = dict(
            dtype=dtype, data_format=data_format, activation="relu" if dtype == F16 else None
        )
        yield unit(
            "sm90_specialized|multistage wgrad", 3, 42 if dtype == F16 else 40, 56, 3, **options
        )
    for tile, columns in enumerate([16, 32, 32, 48, 64, 64, 96, 128, 128]):
        for seed, (dtype, data_format) in enumerate(
            [(F16, "NCL"), (BF16, "NLC"), (F32, FORMATS[tile % 2])]
        ):
            plan = f"sm90_specialized tile={tile}, sm90_specialized, multistage wgrad@{tile + seed}"
            options = dict(outs=columns - tile % 2, dtype=dtype, data_format=data_format)
            yield dense(plan, 3, 40 + tile % 3, 50, 3, **options)
    for tile, dtype in itertools.product((6, 7, 8), (BF16, F32)):
        plan = f"sm90_specialized runs tile={tile}, multistage"
        yield dense(plan, 2, 16, 301, 3, outs=90, dtype=dtype, stride=1 + tile % 2, padding=(1, 1))
    shapes = [(64, 3), (96, 3), (128, 2), (128, 3)]
    for (columns, consumers), data_format in itertools.product(shapes, FORMATS):
        plan = f"sm90_specialized wgrad columns={columns} consumers={consumers}, multistage fprop"
        window = dict(stride=consumers - 1, dilation=1 + columns // 96 * 20, padding=(2, 1))
        yield dense(plan, 2, 72, 141, 5, outs=columns + 4, data_format=data_format, **window)


def sm90_resident_16bit():
    for dtype, data_format in itertools.product((F16, BF16), FORMATS):
        yield unit("sm90_resident_16bit", 3, 24, 392, 3, dtype=dtype, data_format=data_format)
        options = dict(dtype=dtype, data_format=data_format)
        yield unit("sm90_resident_16bit", 3, 24, 392, 3, activation="relu", **options)
        for length in (131, 136):
            yield dense(
                "sm90_resident_16bit@1", 3, 24, length, 3, dtype=dtype, data_format=data_format
            )


def sm90_resident_tf32():
    for channels, data_format in itertools.product((24, 40, 72), FORMATS):
        options = dict(outs=24, padding=(0, 0), data_format=data_format)
        yield dense("sm90_resident_tf32@1", 2, channels, 132, 1, **options)
        yield unit("sm90_resident_tf32", 2, channels, 132, 1, **options | dict(residual=ARRAY))
        yield unit("sm90_resident_tf32", 2, channels, 132, 1, **options | dict(outs=None))
        yield dense("sm90_resident_tf32", 2, channels, 132, 1, activation="relu", **options)


def single_wave():
    for tile in range(4):
        yield dense(
            f"single_wave tile={tile}", 2, 20, 70, 2, outs=70, data_format=FORMATS[tile % 2]
        )
    yield dense("single_wave fprop|single_wave wgrad", 1, 200, 540, 1, outs=16)


def few_channels():
    for (channels, outs), dtype, data_format in itertools.product(
        [(2, 40), (40, 2)], NARROW, FORMATS
    ):
        options = dict(dtype=dtype, parameter_dtype=BF16, data_format=data_format, padding=(3, 3))
        yield dense("few_channels", 3, channels, 264, 7, outs=outs, **options)
    yield dense("few_channels", 100, 2, 268, 7, outs=40, padding=(3, 3))  # squares overlap


def one_channel_backward():
    for dtype, data_format in itertools.product(NARROW, FORMATS):
        options = dict(dtype=dtype, parameter_dtype=BF16, data_format=data_format, stride=2)
        outs = 104 if dtype == F32 else 136  # as many as the least shared memory holds
        yield dense("one_channel_backward|multistage fprop", 9, 1, 300, 5, outs=outs, **options)


def dense_general():
    for dtype in NARROW:
        yield unit("general", 2, 3, 50, 3, dtype=dtype)
        yield unit("general", 2, 3, 50, 3, activation="relu", dtype=dtype)
    for dtype in FLOATS:
        yield dense("general", 2, 3, 50, 2, outs=5, stride=3, dtype=dtype, precision="highest")


def direct():
    for dtype in NARROW:
        conv = functools.partial(case, checks.conv1d, dtype=dtype)
        yield conv(3, 2, 704, 4, padding=(3, 0), activation="silu", plan="direct causal")
        yield conv(3, 2, 704, 3, padding=(16, 8), dilation=16, plan="direct spaced")
        yield case(
            checks.causal_conv1d, 2, 2, 304, 4, segments=True, dtype=dtype, plan="direct causal"
        )


def short_rows():
    for dtype, length in itertools.product(NARROW, (11, 12)):
        yield case(checks.conv1d, 70, 5, length, 3, padding=(1, 1), dtype=dtype, plan="short_rows")


def register_window():
    for dtype, tile in itertools.product(NARROW, range(2)):
        lean = dict(
            input_activation=None, input_gate=None, gate=None, residual=slice(12, 24), split=None
        )
        options = dict(padding=(3, 0), dtype=dtype, data_format="NLC") | ({} if tile else lean)
        yield gated(f"register_window tile={tile}", 3, 12, 101, 4, **options)
    for dtype in NARROW:
        conv = functools.partial(case, checks.conv1d, dtype=dtype, data_format="NLC")
        plain = functools.partial(conv, plan="register_window plain")
        mirrored = functools.partial(conv, plan="register_window fprop|register_window mirrored")
        for channels, width in [(12, 4), (5, 4), (6, 9), (5, 7), (6, 15), (5, 31), (6, 31)]:
            yield plain(3, channels, 301, width, padding=(width // 2, 1), activation="silu")
        for width in (7, 15, 31):
            yield mirrored(3, 6, 301, width, padding=(width // 2, 1))
        yield plain(
            3, 2, 701, 3, padding=(16, 16), dilation=16, data_format="NCL", activation="silu"
        )
        yield mirrored(3, 136, 61, 3, padding=(16, 16), dilation=16)
        for data_format in FORMATS:
            yield mirrored(3, 5, 301, 3, padding=(20, 20), dilation=20, data_format=data_format)
    for dilation in (1, 3):
        options = dict(dilation=dilation, segments=True, data_format="NLC", plan="register_window")
        yield case(checks.causal_conv1d, 2, 8, 131, 4, **options)


def warp_shuffle():
    for dtype in NARROW:
        for padding in [(3, 3), (7, 7)]:
            yield gated("warp_shuffle", 2, 5, 304, sum(padding) + 1, padding=padding, dtype=dtype)
        yield gated(
            "warp_shuffle",
            2,
            5,
            304,
            12,
            padding=(5, 6),
            stride=2,
            gate=ARRAY,
            residual=ARRAY,
            dtype=dtype,
        )
        yield case(
            checks.causal_conv1d,
            2,
            2,
            304,
            4,
            segments=True,
            gated=True,
            dtype=dtype,
            plan="warp_shuffle",
        )
    for dtype in NARROW:
        conv = functools.partial(case, checks.conv1d, 3, 2, dtype=dtype, plan="warp_shuffle")
        for padding, length in itertools.product([(3, 3), (7, 7), (15, 15)], (701, 704)):
            activation = "silu" if length % 2 else None
            yield conv(length, sum(padding) + 1, padding=padding, activation=activation)
        yield conv(704, 12, padding=(5, 6), stride=2, activation="silu")
        yield conv(701, 3, padding=(5, 5), dilation=5)
        # All but the last channels read on into the next row.
        yield case(checks.conv1d, 3, 11, 45, 9, padding=(4, 4), dtype=dtype, plan="warp_shuffle")
        yield case(
            checks.causal_conv1d, 2, 2, 304, 6, segments=True, dtype=dtype, plan="warp_shuffle"
        )


def tiled():
    for dtype, data_format in itertools.product(NARROW, FORMATS):
        options = dict(padding=(7, 2), dtype=dtype, data_format=data_format, plan="tiled")
        conv = functools.partial(case, checks.conv1d, 2, **options)
        yield conv(9, 301, 7, outs=18, stride=3)
        yield conv(9, 301, 7, outs=27, stride=3)
        yield conv(16, 150, 12, stride=2)
        yield conv(5, 200, 45)


def sm90_banded():
    for width, dtype, data_format in itertools.product((17, 31), (F16, BF16), FORMATS):
        options = dict(
            padding=(width // 2,) * 2, dtype=dtype, data_format=data_format, plan="sm90_banded"
        )
        yield case(fused.conv1d, 1, 8, 264, width, input_activation="glu", **options)
    for width, dtype, data_format in itertools.product((17, 31, 49, 121), (F16, BF16), FORMATS):
        options = dict(padding=(width // 2,) * 2, dtype=dtype, data_format=data_format)
        yield case(checks.conv1d, 1, 8, 264, width, plan="sm90_banded", **options)
    for dtype in NARROW:
        yield case(
            checks.conv1d, 2, 2, 301, 150, padding=(99, 9), dtype=dtype, plan="sm90_banded long"
        )


def step():
    for dtype in NARROW:
        yield case(checks.causal_conv1d, 11, 6, 1, 3, gated=True, dtype=dtype)
        for data_format in FORMATS:
            options = dict(padding=(3, 0), dtype=dtype, data_format=data_format)
            yield case(checks.conv1d, 5, 264, 1, 4, plan="step|general backward", **options)
    for dtype in FLOATS:
        yield case(checks.causal_conv1d, 6, 5, 1, 4, dtype=dtype)
        for width in (2, 3, 4):
            for segments in (False, True):
                yield case(checks.causal_conv1d, 5, 264, 1, width, dtype=dtype, segments=segments)


def depthwise_general():
    for dtype, data_format in itertools.product(NARROW, FORMATS):
        yield gated(
            "general",
            2,
            5,
            150,
            3,
            padding=(1, 3),
            dilation=2,
            dtype=dtype,
            data_format=data_format,
        )
    for dtype, data_format in itertools.product(FLOATS, FORMATS):
        options = dict(stride=3, dilation=2, padding=(7, 2), dtype=dtype, data_format=data_format)
        yield case(checks.conv1d, 2, 3, 150, 10, outs=6, activation="silu", **options)
    for data_format in FORMATS:
        yield case(checks.conv1d, 3, 5, 150, 4, padding=(2, 1), dtype=F64, data_format=data_format)
    yield case(checks.causal_conv1d, 2, 8, 131, 4, dilation=3, segments=True)


def sums():
    yield case(checks.expand_as, (5, 1), (3, 5, 37), np.dtype(jnp.int8))
    yield case(checks.expand_as, (5, 1), (5, 37), np.dtype(jnp.int8))
    # Short rows are read as columns, which are scattered among the partial sums.
    yield case(checks.expand_as, (3, 1), (301, 3, 49), F16)
    yield case(checks.clip, (301, 3, 49), (3, 1), (3, 1), F16)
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
        yield case(checks.expand_as, (5, 1), (5, 64), dtype)
        yield case(checks.clip, (9, 37), -1, (9, 37), dtype)
    # So many partial sums that they are added as vectors.
    yield dense("sm90_resident_16bit@1", 33, 64, 64, 3, dtype=BF16)


def snake():
    shapes = [(2, 3, 64, "NCL"), (1, 5, 4099, "NCL"), (2, 8, 1250, "NLC"), (9, 3, 7, "NCL")]
    for dtype, (*shape, data_format) in itertools.product(NARROW, [*shapes, (1, 7, 9, "NLC")]):
        options = dict(dtype=dtype, data_format=data_format, input_activation="snake")
        yield case(fused.conv1d, *shape, 1, groups=1, **options)


def random():
    yield case(checks.dropout, (5003,), dtype=F64)
    for dtype in FLOATS:
        yield case(checks.uniform, (3, 101), dtype)
        yield case(checks.uniform, (3, 101), dtype, (3, 1))
        yield case(checks.dropout, (3, 101), dtype=dtype)
    for dtype in (F16, BF16):
        yield case(checks.dropout, (3, 101), dtype=dtype, residual_dtype=F32)


def split():
    for parts in (3, 70):
        yield case(checks.split, (9, 4 * parts), parts, 1)
        yield case(checks.split, (3, 1501 * parts), parts, 1, BF16)
        for dtype in (np.dtype(np.uint8), BF16, F32, F64):
            yield case(checks.split, (9, 3 * parts), parts, 1, dtype)


_DENSE = [
    multistage,
    sm90_specialized,
    sm90_resident_16bit,
    sm90_resident_tf32,
    single_wave,
    few_channels,
    one_channel_backward,
]
_DEPTHWISE = [direct, short_rows, register_window, warp_shuffle, tiled, sm90_banded, step]
# The keys are regular expressions for the beginnings of the kernels' names.
CASES = {
    **{f"dense::{family.__name__}::": list(family()) for family in _DENSE},
    **{f"depthwise::{family.__name__}::": list(family()) for family in _DEPTHWISE},
    "dense::general::": list(dense_general()),
    "depthwise::general::": list(depthwise_general()),
    "(?!.*snake)(broadcast|elementwise|reduce)": list(sums()),
    ".*snake": list(snake()),
    "random": list(random()),
    "split": list(split()),
}
