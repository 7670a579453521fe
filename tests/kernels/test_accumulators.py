"""No kernel rounds a sum before its end.

The variants' small whole numbers add up exactly in float16 too. Here the same cases run on numbers
that do not. bfloat16 is left out: it shares float16's templates, and cannot hold those numbers.
"""

import inspect

import pytest

from tests import checks
from tests.cases import variants
from tests.support import F16, F32

CASES = [case for cases in variants.CASES.values() for case in cases]
# The operands that each check's sums are made of. A causal layer's dx is two rounded terms.
SUMMED = {
    checks.expand_as: ["dy"],
    checks.clip: ["dy"],
    checks.conv1d: ["x", "dy"],
    checks.causal_conv1d: ["x"],
}


def sums_exactly(case):
    """Cases that name no type reach the float32-only kernels. An activation brings normal draws."""
    given = inspect.signature(case.func).bind(*case.args, **case.keywords).arguments
    given |= given.get("options", {})
    return ("dtype" not in given or given["dtype"] == F16) and not given.get("activation")


@pytest.mark.parametrize(
    ("case", "fine"),
    [(case, fine) for case in CASES for fine in SUMMED.get(case.func, []) if sums_exactly(case)],
    ids=lambda value: value if isinstance(value, str) else value.func.__name__,
)
def test_sums_are_rounded_once(case, fine):
    # The gradient of a float32 parameter shows the errors that a last rounding would hide.
    # The banded kernels take float16 with no other type, and weights that are not packed neither.
    plan = case.keywords.get("plan", "")
    keeps_type = case.func is not checks.conv1d or "banded" in plan or "packs=0" in plan
    case(fine=fine, **({} if keeps_type else dict(parameter_dtype=F32)))


def is_tf32(case):
    given = case.keywords
    rounds = given.get("dtype", F32) == F32 and not given.get("precision")
    return case.func is checks.conv1d and given.get("groups") == 1 and rounds


@pytest.mark.parametrize("case", list(filter(is_tf32, CASES)), ids=lambda case: case.func.__name__)
def test_every_operand_is_rounded_to_tf32(case):
    case(shrunk=True, parameter_dtype=F32)
