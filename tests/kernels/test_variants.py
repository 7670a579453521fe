"""Every kernel instantiation runs, in both thread orders. compute-sanitizer runs this file."""

import re

import jax
import pytest

from tests import checks, emulator
from tests.cases.resident import IN_16_BITS, IN_TF32
from tests.cases.variants import CASES
from tests.support import BF16, F32


def run(cases):
    for case in cases:
        print(case)
        case()


@pytest.mark.emulates("H100", "H100 reversed")
@pytest.mark.parametrize("kernels", CASES)
def test_every_instantiation_is_right(kernels):
    if jax.default_backend() == "gpu":
        return run(CASES[kernels])
    before = emulator.launches()
    run(CASES[kernels])
    own = {name for name in before if re.match(kernels, name)}
    assert own and own - set(emulator.launched_since(before)) == set()


@pytest.mark.host
def test_every_instantiation_has_cases():
    assert [
        name for name in emulator.launches() if not re.match("|".join([*CASES, "device"]), name)
    ] == []


@pytest.mark.host
@pytest.mark.emulates("L4 reversed")
@pytest.mark.parametrize("family", ["multistage", "single_wave", "one_channel_backward"])
def test_the_kernels_that_differ_without_hopper(family):
    run(CASES[f"dense::{family}::"])


@pytest.mark.gpu
@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize(
    ("family", "dtype", "name"),
    [("sm90_resident_16bit", BF16, name) for name in IN_16_BITS]
    + [("sm90_resident_tf32", F32, name) for name in IN_TF32],
)
def test_blocks_that_go_round_their_stages(family, dtype, name, data_format):
    (batch, channels, length, width), options = (IN_TF32 if dtype == F32 else IN_16_BITS)[name]
    rows = max(batch, 3_000_000 // (max(channels, options.get("outs", 0)) * length))
    chosen = dict(groups=1, dtype=dtype, data_format=data_format, plan=family) | options
    checks.conv1d(rows, channels, length, width, **chosen)
