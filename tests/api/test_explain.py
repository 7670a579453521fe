"""`explain` says what the CUDA lowering and `accelerate` then do."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import jax_ops
from jax_ops._conv.depthwise import Depthwise
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._core import autodiff, extension, gpus
from tests.cases.operators import OPERATORS
from tests.support import F32, custom_calls, integers
from tools.gpus import GPUS

X, W = integers(0, (2, 4, 9)), integers(1, (4, 1, 3))
depthwise = functools.partial(jax_ops.conv1d, groups=4, padding="same")


def rows(*args, **kwargs):
    header, *lines = (
        re.split(" {2,}", line) for line in jax_ops.explain(*args, **kwargs).split("\n")
    )
    return [dict(zip(header, line, strict=True)) for line in lines]


def columns(table, *names):
    return [tuple(row[name] for name in names) for row in table]


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=4)


def test_the_table():
    step = jax.value_and_grad(lambda w, x: depthwise(x, w).sum())
    table = jax_ops.explain(step, W, jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert repr(table) == str(table)
    assert len({re.search("path|kernel", line).start() for line in table.split("\n")}) == 1
    assert columns(rows(step, W, X), "call", "shapes", "path") == [
        ("conv1d (depthwise)", "f32[2,4,9] f32[4,3] -> f32[2,4,9]", "kernel"),
        ("conv1d (depthwise_backward)", "f32[2,4,9] f32[4,3] f32[2,4,9] -> f32[4,3]", "kernel"),
    ]


@pytest.mark.host
def test_names_the_kernel_for_the_gpu_at_hand(monkeypatch):
    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(64, 32, 8192), (32, 32, 3)])
    (row,) = rows(jax_ops.conv1d, x, w, padding=1)
    assert row["kernel on an H100 (assumed)"] == "sm90_resident_16bit fprop"
    monkeypatch.setattr(gpus, "at_hand", lambda: GPUS["A100"])
    (row,) = rows(jax_ops.conv1d, x, w, padding=1, implementation="cuda")
    assert row["kernel on NVIDIA A100"] == "multistage fprop"


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_agrees_with_the_lowering(operator):
    both, args = operator.value_and_gradients("auto"), operator.inputs(F32)
    listed = {
        re.findall(r"\w+", row["call"])[-1] for row in rows(both, *args) if row["path"] == "kernel"
    }
    assert listed == set(custom_calls(both, *args))


def test_nested_and_repeated_calls():
    @jax.jit
    def block(x):
        return lax.cond(
            x.sum() > 0, lambda x: jax_ops.clip(jax_ops.clip(x, x[0]), x[1]), jnp.negative, x
        )

    def model(x, *, steps):
        step = jax.checkpoint(lambda x, _: (block(depthwise(x, W, implementation="xla")), None))
        return lax.scan(step, x, length=steps)

    assert columns(rows(model, X, steps=2), "count", "call", "inside", "path", "why") == [
        ("1", "conv1d", "scan/checkpoint", "XLA", 'implementation="xla"'),
        ("2", "clip", "scan/checkpoint/block/cond", "kernel", "the default on CUDA"),
    ]


def test_a_type_with_no_kernel():
    loss = lambda x: jax_ops.expand_as(x, (3, 2)).sum()
    table = rows(jax.grad(loss, holomorphic=True), jnp.ones(2, jnp.complex64))
    assert columns(table, "path", "why")[-1] == ("XLA", "no kernel sums complex64")


@pytest.mark.parametrize(
    ("implementation", "expected"),
    [("auto", ("XLA", "XLA is faster")), ("cuda", ("kernel", 'implementation="cuda"'))],
)
def test_a_preference(implementation, expected):
    @dataclasses.dataclass(frozen=True)
    class Reluctant(Depthwise):
        def preference(self, *operands):
            return "XLA is faster"

    kernel = Reluctant(Geometry(1, 1, 0, 0, False), Activation())
    call = lambda x, w: autodiff.apply(
        kernel, x, w, None, None, None, implementation=implementation
    )
    assert columns(rows(call, X, W[:, 0]), "path", "why") == [expected]
    assert bool(custom_calls(call, X, W[:, 0])) == (expected[0] == "kernel")


@pytest.mark.parametrize(("implementation", "path"), [("auto", "XLA"), ("cuda", "error")])
def test_a_gpu_that_cannot_run_the_kernels(monkeypatch, implementation, path):
    monkeypatch.setattr(extension, "cuda_obstacle", lambda: "the driver is old")
    table = rows(depthwise, X, W, implementation=implementation)
    assert columns(table, "path", "why") == [(path, "the driver is old")]


def test_a_flax_module_before_and_after_accelerate():
    rngs = nnx.Rngs(0)
    layer = nnx.Conv(9, 9, 3, padding="CAUSAL", feature_group_count=9, rngs=rngs)
    model = nnx.Sequential(layer, nnx.Dropout(0.5, rngs=rngs))
    assert columns(rows(model, X), "call", "why") == [
        (
            "lax.conv_general_dilated",
            "accelerate would replace it with conv1d and fold in its bias and padding",
        )
    ]
    after = rows(jax_ops.accelerate(lambda model, x: model(x)), model, X)
    assert columns(after, "call", "path") == [("conv1d (depthwise)", "kernel")]
    assert model.layers[1].rngs.count[...] == 0


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: lax.conv(x[None], x[None], (1, 1), "SAME"), "it is 2-D"),
        (lambda x, w: conv(x.astype(int), w.astype(int)), "no kernel convolves int32"),
        (jax.grad(lambda x, w: conv(x, w).sum(), 1), "it has a batch_group_count"),
        (jax.grad(lambda x, w: lax.conv(x[:, :1], w, (1,), "SAME").sum(), 1), "it looks like a w"),
    ],
)
def test_why_accelerate_leaves_a_convolution(function, reason):
    assert rows(function, X, W)[-1]["why"].startswith(f"accelerate leaves it: {reason}")


def test_many_parts_are_abridged():
    (row,) = rows(jax_ops.split, jnp.ones(100), 100)
    assert row["shapes"].endswith("f32[1] and 95 more")


def test_nothing_to_list():
    assert jax_ops.explain(jnp.sin, X) == "No jax_ops calls and no lax convolutions."
    with pytest.raises(TypeError, match="explain: fn must be a function or a module, got 3"):
        jax_ops.explain(3)


@pytest.mark.parametrize(
    ("function", "path", "why"),
    [
        (lambda x: jax_ops.clip(x, 0, 1), "XLA", "XLA can fuse scalar and full-size bounds"),
        (lambda x: jax_ops.clip(x, x.min(), -x), "XLA", "XLA can fuse scalar and full-size bounds"),
        (lambda x: jax_ops.clip(x, x[0]), "kernel", "the default"),
        (lambda x: jax_ops.split(x[..., :8], 8, 2), "XLA", "XLA can fuse up to 8 parts"),
        (lambda x: jax_ops.split(x, 9, 2), "kernel", "the default"),
    ],
)
def test_where_a_kernel_would_only_stop_fusion(function, path, why):
    table = rows(jax.value_and_grad(lambda x: jax.tree.leaves(function(x))[0].sum()), X)
    assert all(row["path"] == path and row["why"].startswith(why) for row in table[:2])


def test_a_tangent_is_listed():
    table = rows(lambda x, w: jax.jvp(lambda x: depthwise(x, w), [x], [x]), X, W)
    assert ("conv1d (depthwise)", "jvp", "kernel") in columns(table, "call", "inside", "path")
