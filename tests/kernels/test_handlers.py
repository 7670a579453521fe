"""Handlers called directly, with calls that Python would never make.

Each case spoils a valid call of one of the operators. The handler must refuse it or run it; under
AddressSanitizer (see tests/emulator) a stray access ends the process. With `-s`, the last line
printed is the call that did it.
"""

import copy
import functools
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._core.extension import native
from jax_ops._core.kernel import Struct
from tests import emulator
from tests.cases import operators
from tests.lowered import calls_of, nbytes
from tests.support import EXAMPLES, F32, FLOATS

pytestmark = pytest.mark.host
# One kernel makes both gradients of this layer, so it has the call for that.
OPERATORS = [
    *operators.OPERATORS,
    operators.Operator("dense-at-once", jax_ops.conv1d, ((2, 8, 7), (8, 8, 3), (8,)), "b.. ... ."),
]
each_operator = pytest.mark.parametrize("operator", OPERATORS, ids=str)

MAX_BYTES = 1 << 20
SIZES = [0, 0, 1, 1, 2, 3, 5, 8, 17, 64, 300, 2**31]
INTEGERS = [-(2**63), -(2**40), -9, -1, 0, 1, 2, 3, 7, 300, 2**30, 2**31, 2**32, 2**47, 2**63 - 1]
OTHER_TYPES = [
    bool,
    np.uint8,
    np.int16,
    np.int32,
    np.uint32,
    np.int64,
    jnp.float8_e5m2,
    np.complex128,
]
TYPES = FLOATS * 2 + [np.dtype(t) for t in OTHER_TYPES]


@functools.cache
def valid_calls(operator):
    calls = calls_of(operator.value_and_gradients("cuda"), *operator.inputs(F32))
    twins = [c._replace(target=c.target.replace("jax_ops_", "jax_ops_host_")) for c in calls]
    return calls + [twin for twin in twins if twin.target in native.host_targets]


def refusal(call):
    """The handler's message, or None if it ran. Any other failure is the handler's fault."""
    print(call)
    try:
        call.run(np.random.default_rng(0))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        assert "INVALID_ARGUMENT: jax_ops: " in str(error), call
        return str(error)
    return None


def any_buffer(rng, call):
    side = rng.choice([side for side in (call.operands, call.results) if side])
    return side, rng.randrange(len(side))


def change_all(call, change):
    for side in (call.operands, call.results):
        side[:] = map(change, side)


def one_shape(rng, call):
    """Adds, drops or resizes an axis."""
    side, index = any_buffer(rng, call)
    shape, dtype = side[index]
    axis = rng.randint(0, len(shape))
    middle = rng.choice([(), (rng.choice(SIZES),), (rng.choice(SIZES),)])
    side[index] = Struct(shape[:axis] + middle + shape[axis + rng.randint(0, 1) :], dtype)


def one_type(rng, call):
    side, index = any_buffer(rng, call)
    side[index] = side[index]._replace(dtype=rng.choice(TYPES))


# The next three change all buffers alike, which gets past the first checks.
def one_size_everywhere(rng, call):
    old = rng.choice([size for x in call.operands + call.results for size in x.shape] or [0])
    new = rng.choice(SIZES)
    change_all(call, lambda x: x._replace(shape=tuple(new if n == old else n for n in x.shape)))


def one_type_everywhere(rng, call):
    side, index = any_buffer(rng, call)
    old, new = side[index].dtype, rng.choice(TYPES)
    change_all(call, lambda x: x._replace(dtype=new) if x.dtype == old else x)


def a_group_axis(rng, call):
    size = rng.choice([0, 2, 3])
    change_all(call, lambda x: x._replace(shape=(rng.choice([size, size, size, 1]), *x.shape)))


def one_value(rng, call):
    names = [name for name in call.attributes if not name.endswith("_slots")]
    name = rng.choice(names or list(call.attributes))
    value = np.array(call.attributes[name])
    if value.size:
        choices = [np.nan, np.inf, -1.0, 1e300] if value.dtype.kind == "f" else INTEGERS
        value.flat[rng.randrange(value.size)] = rng.choice(choices)
    call.attributes[name] = value[()]


def one_kind_of_attribute(rng, call):
    name = rng.choice(list(call.attributes))
    value = np.ravel(call.attributes.pop(name))
    if rng.random() < 0.8:
        kinds = [np.int32(1), np.int64(1), np.float64(1), value[1:], np.tile(value, 2)]
        call.attributes[name] = rng.choice(kinds)


def one_slot(rng, call):
    """Empties or fills a slot, and mostly takes away or adds its buffer too."""
    name, side = rng.choice([("operand_slots", call.operands), ("result_slots", call.results)])
    slots = np.array(call.attributes.get(name, []), np.int64).ravel()
    if not slots.size:
        return
    slot = rng.randrange(slots.size)
    index = np.count_nonzero(slots[:slot])
    if rng.random() < 0.8:
        added = [] if slots[slot] else [rng.choice(call.operands + call.results)]
        side[index : index + bool(slots[slot])] = added
    slots[slot] = not slots[slot]
    call.attributes[name] = slots


CHANGES = [
    one_shape,
    one_type,
    one_size_everywhere,
    one_size_everywhere,
    one_type_everywhere,
    a_group_axis,
    one_value,
    one_value,
    one_kind_of_attribute,
    one_slot,
]


def spoiled(rng, valid):
    while True:
        call = copy.deepcopy(valid)
        for change in rng.choices(CHANGES, k=rng.choice([1, 1, 2, 3])):
            if call.attributes and call.results:
                change(rng, call)
        buffers = call.operands + call.results
        # NumPy and XLA refuse an empty array whose other sizes overflow, before any handler can.
        spans = (nbytes(x._replace(shape=[max(n, 1) for n in x.shape])) for x in buffers)
        if call.results and sum(map(nbytes, buffers)) <= MAX_BYTES and max(spans) < 2**62:
            return call


def test_the_operators_reach_every_handler():
    reached = {call.target for operator in OPERATORS for call in valid_calls(operator)}
    assert reached == {*emulator.targets(), *native.host_targets}


@each_operator
def test_a_spoiled_call_is_refused_or_runs(operator):
    rng = random.Random(operator.name)
    for valid in valid_calls(operator):
        assert refusal(valid) is None
        refusals = [refusal(spoiled(rng, valid)) for _ in range(EXAMPLES)]
        assert any(refusals)


@each_operator
def test_an_operand_of_a_foreign_type_is_refused(operator):
    for valid in valid_calls(operator):
        for index, operand in enumerate(valid.operands):
            call = copy.deepcopy(valid)
            call.operands[index] = operand._replace(dtype=np.dtype(np.complex64))
            assert refusal(call)


@each_operator
def test_sizes_that_overflow_are_refused_quickly(operator):
    for valid in valid_calls(operator):
        start = time.process_time()
        for side in ("operands", "results"):
            first, *rest = getattr(valid, side)
            huge = first._replace(shape=(0, 2**26, 2**26))
            assert "out of range" in refusal(valid._replace(**{side: [huge, *rest]}))
        for name, value in valid.attributes.items():
            # Slots are flags, and clip's bounds are any bits, unread beside an operand.
            if value.dtype.kind == "i" and not name.endswith(("_slots", "_bits", "_absent")):
                huge = np.full_like(value, 2**62)[()]
                assert refusal(valid._replace(attributes={**valid.attributes, name: huge}))
        assert time.process_time() - start < 5
