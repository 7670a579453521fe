"""Kernels on slices, in updates in place, and with a result that is an operand's buffer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops
from tests.cases.operators import OPERATORS
from tests.lowered import calls_of
from tests.support import F32, integers, normal

KEY = np.array([0, 7], np.uint32)
# A kernel overwrites its input only where many blocks follow each other.
CHANNELS, LENGTH = (512, 8192) if jax.default_backend() == "gpu" else (8, 64)


@pytest.mark.parametrize(
    ("layer", "weight"),
    [
        (jax_ops.causal_conv1d, (CHANNELS, 4)),
        (lambda *xs, **kw: jax_ops.conv1d(*xs, padding="same", **kw), (CHANNELS, CHANNELS, 3)),
        (lambda *xs, **kw: jax_ops.conv_transpose1d(*xs, padding=1, **kw), (CHANNELS, CHANNELS, 3)),
    ],
    ids=["causal", "dense", "transposed"],
)
@pytest.mark.parametrize("donated", [(), (0,)], ids=["kept", "donated"])
def test_an_update_in_place_is_the_call_on_a_copy(layer, weight, donated):
    h, w = integers(0, (2, 4, CHANNELS, LENGTH)), integers(1, weight)
    expected = np.stack([h[0], layer(h[1], w, implementation="cuda")])
    update = lambda h, w: h.at[1].set(layer(h[1], w, implementation="cuda"))
    np.testing.assert_array_equal(
        jax.jit(update, donate_argnums=donated)(jnp.array(h), w), expected
    )


def frames(x, **kw):
    frame = lambda i: lax.dynamic_slice_in_dim(x, 441 * i, 1024)[None, None]
    return lax.map(lambda i: jax_ops.conv1d(frame(i), x[:9][None, None], **kw), jnp.arange(4))


SLICED = {
    "clip": lambda x, **kw: jax_ops.clip(x[1:1025], -1, 1, **kw),
    "conv1d": lambda x, **kw: jax_ops.conv1d(x[None, None, 1:], x[None, None, 3:8], **kw),
    "uniform": lambda x, **kw: x[:1025].at[1:].set(jax_ops.uniform(KEY, (1024,), **kw)),
    "dropout": lambda x, **kw: x.at[3:1027].set(jax_ops.dropout(KEY, x[3:1027], 0.5, **kw)),
    "split": lambda x, **kw: x.at[1:513].set(jax_ops.split(x[5:1029], 2, **kw)[1]),
    "expand_as": lambda x, **kw: jax_ops.expand_as(x[1:65], (4, 64), **kw),
    "gradient": lambda x, **kw: jax.grad(lambda x: frames(x, **kw).sum())(x),
    "frames": frames,
}


@pytest.mark.parametrize("name", SLICED)
def test_slices_at_any_offset(name):
    x = integers(0, 2500)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = SLICED[name](jnp.asarray(x), implementation="xla")
    np.testing.assert_array_equal(
        jax.jit(lambda x: SLICED[name](x, implementation="cuda"))(x), expected
    )


def run(call, operands, aliases):
    results = [jax.ShapeDtypeStruct(*y) for y in call.results]
    bound = jax.ffi.ffi_call(call.target, results, input_output_aliases=aliases)
    return jax.block_until_ready(jax.jit(lambda *xs: bound(*xs, **call.attributes))(*operands))


def is_in_place(call, operand, result):
    if "clip_backward" in call.target:
        return call.results[result].shape == call.operands[-1].shape
    if "snake" in call.target:
        return result == 0
    if "depthwise_v1" in call.target:
        return (operand, result) == (2, 1)  # the state of a step with no bias
    return any(name in call.target for name in ("clip", "dropout", "uniform"))


@pytest.mark.parametrize("operator", [op for op in OPERATORS if op.name != "split"], ids=str)
def test_a_shared_buffer_is_refused_unless_the_kernel_works_in_place(operator):
    """Programs exported by 0.1.0 can make such calls."""
    for call in calls_of(operator.value_and_gradients("cuda"), *operator.inputs(F32)):
        operands = [abs(normal(i, x.shape)).astype(x.dtype) for i, x in enumerate(call.operands)]
        expected = run(call, operands, {})
        for i, j in np.ndindex(len(call.operands), len(call.results)):
            if call.operands[i] != call.results[j]:
                continue
            if is_in_place(call, i, j):
                np.testing.assert_array_equal(run(call, operands, {i: j})[j], expected[j])
                continue
            with pytest.raises(
                (ValueError, RuntimeError), match=r"overlaps operand .* export it again"
            ):
                run(call, operands, {i: j})


@pytest.mark.gpu
def test_a_call_is_rehearsed_before_its_program_starts():
    """That loads its kernels. A spoiled call shows it, in a branch that never runs."""
    (call,) = calls_of(lambda x: jax_ops.clip(x, 0, 1, implementation="cuda"), np.ones(4, F32))

    def program(attributes):
        bound = jax.ffi.ffi_call(call.target, jax.ShapeDtypeStruct((4,), F32))
        branch = lambda taken, x: lax.cond(taken, lambda x: bound(x, **attributes), jnp.sin, x)
        return jax.block_until_ready(jax.jit(branch)(False, np.zeros(4, F32)))

    assert not program(call.attributes).any()
    with pytest.raises((ValueError, RuntimeError), match="min_absent = 2 is outside"):
        program({**call.attributes, "min_absent": np.int64(2)})
