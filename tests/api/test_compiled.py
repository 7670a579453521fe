"""Where a kernel meets XLA: the final HLO of programs for H100s."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._core import lowering
from tests import compiled
from tests.cases.operators import OPERATORS
from tests.support import BF16, F32

each_operator = pytest.mark.parametrize("operator", OPERATORS, ids=str)


def between_slices(operator):
    """Every operand is a slice and every result an update. XLA joins only those of some size."""
    inputs, mapped = operator.inputs(F32), jax.vmap(operator.value_and_gradients("cuda"))
    sliced = lambda buffers: jax.tree.leaves(mapped(*(x[1:] for x in buffers[: len(inputs)])))

    def program(*buffers):
        pairs = zip(buffers[len(inputs) :], sliced(buffers), strict=True)
        return [lax.dynamic_update_slice_in_dim(space, y, 1, 0) for space, y in pairs]

    buffers = [jax.ShapeDtypeStruct((257, *x.shape), x.dtype) for x in inputs]
    buffers += [y.update(shape=(257, *y.shape[1:])) for y in jax.eval_shape(sliced, buffers)]
    return compiled.final_hlo(program, *buffers)


def in_place(layer, weight):
    update = lambda h, w: h.at[1].set(layer(h[1], w, implementation="cuda"))
    h = jax.ShapeDtypeStruct((2, 4, 512, 8192), F32)
    return compiled.final_hlo(update, h, np.zeros(weight, F32), donate_argnums=0)


def assert_apart(hlo):
    assert compiled.kernel_calls(hlo)
    assert compiled.fused_kernel_calls(hlo) == []
    assert not any("output_to_operand_aliasing" in line for line in compiled.kernel_calls(hlo))


@each_operator
def test_no_kernel_gets_part_of_a_buffer(operator):
    assert_apart(between_slices(operator))


@pytest.mark.parametrize(
    ("layer", "weight"), [(jax_ops.causal_conv1d, (512, 4)), (jax_ops.conv1d, (512, 512, 1))]
)
def test_no_kernel_writes_over_its_operand(layer, weight):
    assert_apart(in_place(layer, weight))


def test_no_kernel_gets_a_frame_of_a_scan():
    def frames(wave, w):
        frame = lambda i: lax.dynamic_slice_in_dim(wave, 441 * i, 1024, 2)
        return lax.map(lambda i: jax_ops.conv1d(frame(i), w), jnp.arange(8))

    assert_apart(compiled.final_hlo(frames, np.zeros((1, 1, 8192), F32), np.zeros((4, 1, 9), F32)))


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="XLA makes no such fusion yet")
@each_operator
def test_xla_would_do_so_without_the_barriers(operator, monkeypatch):
    monkeypatch.setattr(lowering, "_fenced", list)
    assert compiled.fused_kernel_calls(between_slices(operator))


def test_the_barriers_cost_no_copy_and_no_second_call():
    def twice(x, w):
        layer = lambda x: jax_ops.causal_conv1d(x, w, data_format="NLC")
        return layer(layer(x)), layer(x)

    hlo = compiled.final_hlo(twice, np.zeros((4, 256, 64), BF16), np.zeros((64, 4), BF16))
    assert len(compiled.kernel_calls(hlo)) == 2
    assert compiled.count(hlo, "copy") == compiled.count(hlo, "fusion") == 0


@each_operator
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_step_with_a_sharded_batch_gathers_nothing(operator, axis_type):
    specs = [P("b") if axes.startswith("b") else P() for axes in operator.axes.split(" ")]
    step = operator.value_and_gradients("cuda")
    hlo = compiled.final_hlo(step, *operator.inputs(F32), specs=specs, axis_type=axis_type)
    assert compiled.kernel_calls(hlo)
    assert compiled.count(hlo, "all-gather") == compiled.count(hlo, "all-to-all") == 0


def test_repeated_ends_cost_no_copy_and_no_kernel_call():
    options = dict(padding=(5, 6), padding_mode="replicate", stride=2, groups=192)
    layer = lambda x, w: jax_ops.conv1d(x, w, **options)
    both = lambda x, w, dy: (layer(x, w), jax.vjp(layer, x, w)[1](dy))
    shapes = (8, 192, 16384), (192, 1, 12), (8, 192, 8192)
    hlo = compiled.final_hlo(both, *(jax.ShapeDtypeStruct(shape, BF16) for shape in shapes))
    assert len(compiled.kernel_calls(hlo)) == compiled.count(hlo, "scatter") == 2
    assert compiled.count(hlo, "copy") == 0 and "cudnn" not in hlo


@pytest.mark.parametrize(
    "specs", [[P("b"), P()], [P(None, "b"), P("b")]], ids=["batch", "channels"]
)
def test_repeated_ends_gather_nothing_on_an_auto_mesh(specs):
    layer = lambda x, w: jax_ops.conv1d(x, w, padding=3, padding_mode="reflect", groups=192)
    step = jax.value_and_grad(lambda x, w: jnp.sin(layer(x, w)).sum(), (0, 1))
    x, w = (jax.ShapeDtypeStruct(shape, BF16) for shape in [(8, 192, 16384), (192, 1, 7)])
    hlo = compiled.final_hlo(step, x, w, specs=specs)
    assert compiled.count(hlo, "scatter")
    assert compiled.count(hlo, "all-gather") == compiled.count(hlo, "all-to-all") == 0


def test_a_gather_would_be_seen():
    x, w = np.zeros((2, 8, 64), F32), np.zeros((8, 8, 3), F32)
    layer = lambda x, w: jax_ops.conv1d(x, w, implementation="cuda")
    assert compiled.count(compiled.final_hlo(layer, x, w, specs=[P(None, "b"), P()]), "all-gather")


def test_cudnn_gets_no_float32_bias_that_a_transposition_can_add():
    def calls(data_format):
        layer = lambda *xs: jax_ops.conv1d(*xs, data_format=data_format, implementation="xla")
        arrays = (
            jax.ShapeDtypeStruct(shape, F32) for shape in [(8, 384, 384), (512, 384, 3), (512,)]
        )
        return compiled.final_hlo(layer, *arrays)

    assert "convBiasActivationForward" in calls("NLC")
    assert "__cudnn$convForward" in calls("NCL")
