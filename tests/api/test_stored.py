"""Programs that 0.1.0 exported, by cases/stored/record.py. Never record them again."""

import pathlib
import re

import jax
import numpy as np
import pytest

import jax_ops
from tests.support import F32

STORED = pathlib.Path(__file__).parents[1] / "cases" / "stored" / "0.1.0"


def program(name):
    return jax.export.deserialize(bytearray((STORED / f"{name}.bin").read_bytes()))


def arrays(name):
    with np.load(STORED / f"{name}.npz") as stored:
        return list(stored.values())


def test_the_program_has_every_call_of_its_release():
    targets = set(re.findall(r"custom_call @(jax_ops_\w+)", program("every_call").mlir_module()))
    assert len(targets) == 16
    assert targets <= {check.is_custom_call() for check in jax_ops.export_checks()}


def test_it_gives_the_results_that_it_gave():
    results = program("every_call").call(*arrays("inputs"))
    for actual, expected in zip(results, arrays("results"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5, strict=True)


@pytest.mark.gpu
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="XLA does not share the buffer yet")
def test_an_update_that_would_be_wrong_is_refused():
    update = jax.jit(program("update_in_place").call, donate_argnums=0)
    with pytest.raises((ValueError, RuntimeError), match=r"overlaps operand 0.*export it again"):
        jax.block_until_ready(update(jax.numpy.ones((2, 4, 64, 512)), np.ones((64, 4), F32)))
