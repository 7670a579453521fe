"""Exports programs that reach every custom call, with their inputs and results.

Run it once for a release, in a checkout of that release and on the oldest JAX that it supports:

    PYTHONPATH=. python record.py FOLDER
"""

import pathlib
import sys

import jax
import numpy as np

import jax_ops
from jax_ops._core import extension
from tests.cases.operators import OPERATORS, key
from tests.support import BF16, F32, integers, with_gradients

ACTIVATIONS = [None, "silu", "relu", "gelu", "gelu_tanh", ("leaky_relu", 0.25)]


def others(chosen, x, w):
    """The attributes and the slots that OPERATORS leaves out."""
    kw = dict(implementation=chosen)
    dense = lambda x, w: jax_ops.conv1d(x, w, stride=2, padding=(3, 0), data_format="NLC", **kw)
    parts = lambda x: jax_ops.split(x, 40, 1, implementation="auto" if chosen == "cuda" else chosen)
    return [
        [jax_ops.conv1d(x, w, activation=name, data_format="NLC", **kw) for name in ACTIVATIONS],
        [
            y.astype(F32)
            for y in with_gradients(dense, [x.astype(BF16), w], np.ones((2, 21, 8), BF16))
        ],
        jax.grad(lambda w: dense(x, w).sum())(w),
        with_gradients(lambda x: jax_ops.clip(x, -1, None, **kw), [x]),
        jax_ops.dropout(key(1), x, 0.25, broadcast_dims=[1], return_mask=True, **kw),
        jax_ops.uniform(key(2), (3, 5), minval=-2, maxval=6, **kw),
        with_gradients(parts, [x]),
    ]


def every_call(chosen, inputs):
    results = [
        op.value_and_gradients(chosen)(*xs) for op, xs in zip(OPERATORS, inputs, strict=False)
    ]
    return jax.tree.leaves([results, others(chosen, *inputs[-1])])


def record(folder):
    jax.config.update("jax_traceback_in_locations_limit", 0)
    extension._emulated.update(extension.native.device_targets)  # so the CPU's half has them too
    export = lambda function, *args: jax.export.export(
        jax.jit(function), platforms=("cpu", "cuda"), disabled_checks=jax_ops.export_checks()
    )(*args).serialize()
    inputs = [op.inputs(F32) for op in OPERATORS] + [
        [integers(0, (2, 40, 8)), integers(1, (8, 8, 3))]
    ]
    arrays, structure = jax.tree.flatten(inputs)
    program = export(lambda *xs: every_call("cuda", structure.unflatten(xs)), *arrays)
    (folder / "every_call.bin").write_bytes(program)
    np.savez_compressed(folder / "inputs.npz", *arrays)
    np.savez_compressed(folder / "results.npz", *every_call("xla", inputs))
    update = lambda h, w: h.at[1].set(jax_ops.causal_conv1d(h[1], w))
    program = export(update, np.ones((2, 4, 64, 512), F32), np.ones((64, 4), F32))
    (folder / "update_in_place.bin").write_bytes(program)


if __name__ == "__main__":
    record(pathlib.Path(sys.argv[1]))
