"""Parameters from the test suites of PyTorch, Paddle, CINN and causal-conv1d.

They are not in this repository: set JAX_OPS_PEER_CASES to the path of peer_cases.json.
"""

import functools
import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._split import MAX_PARTS
from tests import checks, reference
from tests.support import FLOATS, allowing, assert_exact, integers, value_and_gradients, wide

PATH = os.environ.get("JAX_OPS_PEER_CASES")
CASES = json.loads(pathlib.Path(PATH).read_text()) if PATH else []
pytestmark = pytest.mark.skipif(not PATH, reason="JAX_OPS_PEER_CASES is not set")


def is_refused(case):
    parts = case.get("num_or_sections")
    return "error" in case or (isinstance(parts, int) and parts > MAX_PARTS)


def cases(op, refused=False):
    chosen = [
        pytest.param(
            case,
            id=str(index),
            marks=[pytest.mark.gpu] if case.get("large") and not refused else [],
        )
        for index, case in enumerate(CASES)
        if case["op"] == op and is_refused(case) == refused
    ]
    return pytest.mark.parametrize("case", chosen)


def dtype_of(case, name="dtype"):
    return jnp.dtype(case.get(name, case.get("dtype", "float32")))


def test_every_case_has_a_test():
    assert {case["op"] for case in CASES} == {"clip", "conv1d", "expand_as", "split"}
    assert {case["op"] for case in CASES if is_refused(case)} == {"conv1d", "split"}


@cases("expand_as")
def test_expand_as(case):
    assert case["out"] == case["target"]
    checks.expand_as(tuple(case["x"]), tuple(case["target"]), dtype_of(case))


@cases("split")
def test_split(case):
    checks.split(tuple(case["x"]), case["num_or_sections"], case["axis"], dtype_of(case))


@cases("split", refused=True)
def test_split_refuses(case):
    x = np.zeros(case["x"], dtype_of(case))
    with pytest.raises((TypeError, ValueError), match=r"^split: "):
        jax_ops.split(x, case["num_or_sections"], case["axis"], implementation="cuda")


def clip_operand(case, name, seed):
    """Multiples of 1/4 if floating-point, so that they fall on both sides of a bound and on it."""
    given, dtype = case[name], dtype_of(case, f"{name}_dtype")
    if not isinstance(given, list):
        return given and given["scalar"]
    if f"{name}_fill" in case:
        return np.full(given, case[f"{name}_fill"]).astype(dtype)
    values = integers(seed, given, limit=10)
    return np.asarray(values / 4 if dtype in FLOATS else values).astype(dtype)


@cases("clip")
def test_clip(case):
    given = [clip_operand(case, name, seed) for seed, name in enumerate(("x", "min", "max"))]
    slots = [i for i, x in enumerate(given) if isinstance(x, np.ndarray) and x.dtype in FLOATS]

    def function(*floats):
        replaced = dict(zip(slots, floats, strict=True))
        return jax_ops.clip(
            *(replaced.get(i, x) for i, x in enumerate(given)), implementation="cuda"
        )

    with allowing(dtype_of(case)), jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(x for x in given if x is not None))
        dy = integers(3, case["out"], dtype)
        if slots:
            y, gradients = value_and_gradients(function, [given[i] for i in slots], dy)
        else:
            y, gradients = function(), []
    promoted = [None if x is None else np.asarray(x).astype(dtype) for x in given]
    expected, wanted = reference.clip(*promoted, dy)
    assert_exact(y, expected, dtype)
    for slot, gradient in zip(slots, gradients, strict=True):
        assert_exact(gradient, reference.sum_to(wanted[slot], given[slot].shape), given[slot].dtype)


def convolution(case):
    """The inputs in the case's own format, and the options."""
    x, w = integers(0, case["x"], dtype_of(case)), integers(1, case["w"], dtype_of(case))
    bias = [integers(2, case["w"][:1], dtype_of(case, "bias_dtype"))] if case["bias"] else []
    names = "stride", "padding", "dilation", "groups", "data_format", "padding_mode"
    x = x.swapaxes(1, 2) if case["data_format"] == "NLC" else x
    return [x, w, *bias], {name: case[name] for name in names if name in case}


def sides(case):
    padding = case["padding"]
    if padding == "same":
        span = (case["out"][2] - 1) * case["stride"] + (case["w"][2] - 1) * case["dilation"] + 1
        total = max(span - case["x"][2], 0)
        return total // 2, total - total // 2
    return (0, 0) if padding == "valid" else tuple(np.broadcast_to(padding, 2))


@cases("conv1d")
def test_conv1d(case):
    inputs, options = convolution(case)
    dy = integers(3, case["out"], dtype_of(case))
    dy = dy.swapaxes(1, 2) if case["data_format"] == "NLC" else dy
    function = lambda name: functools.partial(jax_ops.conv1d, implementation=name, **options)
    y, gradients = value_and_gradients(function("cuda"), inputs, dy)
    if case.get("large"):  # too slow in NumPy; whole numbers make any order of summing exact
        expected, wanted = value_and_gradients(function("xla"), inputs, dy)
        assert all(map(jnp.array_equal, (y, *gradients), (expected, *wanted)))
        return
    expected, pull_back = reference.conv1d(*inputs, **{**options, "padding": sides(case)})
    for actual, wanted in zip((y, *gradients), (expected, *pull_back(wide(dy))), strict=False):
        assert_exact(actual, wanted, dtype_of(case))


@cases("conv1d", refused=True)
def test_conv1d_refuses(case):
    inputs, options = convolution(case)
    with (
        allowing(dtype_of(case)),
        pytest.raises((TypeError, ValueError), match=r"^conv1d: ") as error,
    ):
        jax_ops.conv1d(*inputs, implementation="cuda", **options)
    assert "implementation" not in str(error.value)
