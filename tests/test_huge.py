"""Kernels on arrays that would fill a GPU, where offsets outgrow 32 bits.

No value is computed. A stray access ends the process, and so does a signed overflow in the
sanitized emulator. With `-s`, the last line printed is the call that did it.
"""

import functools
import os
import random

import numpy as np
import pytest

import jax_ops
from tests import emulator, huge
from tests.lowered import calls_of
from tests.support import F16, F32

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("x64")]

CASES = int(os.environ.get("JAX_OPS_EXAMPLES", "40"))  # for each family
ACCESSES = 60_000


def unallocated(buffers):
    return [x._replace(shape=(0, *x.shape)) for x in buffers]


def launches_of(function, arguments):
    before = sum(emulator.launches().values())
    with emulator.sampling(ACCESSES):
        for call in calls_of(huge.with_gradients(function), *arguments):
            print(call)
            blank = call._replace(
                operands=unallocated(call.operands), results=unallocated(call.results)
            )
            blank.run(np.random.default_rng(0))
    return sum(emulator.launches().values()) - before


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("family", huge.FAMILIES)
def test_random_shapes(family, seed):
    assert launches_of(*huge.draw(random.Random(f"{family}{seed}"), family))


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
    layer = functools.partial(jax_ops.conv1d, groups=4, implementation="cuda", **options)
    shapes = [(1, 4 * channels, length), (4, channels, width)]
    assert launches_of(layer, [huge.array(shape, dtype) for shape in shapes])
