"""One small call of each operator, for the tests of what holds for all of them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from tests.support import normal


def key(seed):
    return np.array([5, seed], np.uint32)


def segment_ids(seed):
    return np.sort(np.random.default_rng(seed).integers(0, 3, (8, 6), np.int32))


def lengths(seed):
    return np.random.default_rng(seed).integers(0, 7, 8, np.int32)


def rate(seed):
    return np.float32(0.25 + seed / 8)


@dataclasses.dataclass(frozen=True)
class Operator:
    """`axes` names each argument's axes: "b" is the batch, "c" may be sharded too, "." may not."""

    name: str
    call: Callable
    shapes: tuple  # of the arguments that are differentiated
    axes: str
    others: tuple = ()  # for the rest, a function of a seed

    def __str__(self):
        return self.name

    @property
    def floats(self):
        return len(self.shapes)

    def inputs(self, dtype, seed=0):
        floats = [normal(10 * seed + i, shape, dtype) for i, shape in enumerate(self.shapes)]
        return floats + [make(seed) for make in self.others]

    def parted(self, args):
        return args[: self.floats], args[self.floats :]

    def function(self, implementation):
        return lambda *args: jax.tree.leaves(self.call(*args, implementation=implementation))

    def loss(self, implementation):
        return lambda *args: sum(jnp.sin(y).sum() for y in self.function(implementation)(*args))

    def value_and_gradients(self, implementation):
        def both(*args):
            floats, rest = self.parted(args)
            ys, pull_back = jax.vjp(lambda *xs: self.function(implementation)(*xs, *rest), *floats)
            return ys, pull_back([jnp.cos(y) for y in ys])

        return both


def _depthwise(data_format, **options):
    def call(x, w, b, **kw):
        return jax_ops.conv1d(
            x, w, b, groups=4, activation="silu", data_format=data_format, **options, **kw
        )

    return call


def _dense(x, w, b, **kw):
    return jax_ops.conv1d(
        x, w, b, groups=2, dilation=2, padding=2, activation="silu", precision="highest", **kw
    )


def _transposed(groups):
    return lambda *xs, **kw: jax_ops.conv_transpose1d(
        *xs, stride=2, padding=1, groups=groups, precision="highest", **kw
    )


def _packed(x, w, state, ids, ends, **kw):
    return jax_ops.causal_conv1d(
        x,
        w,
        initial_state=state,
        segment_ids=ids,
        initial_segment_ids=ids[:, 0],
        lengths=ends,
        return_state=True,
        data_format="NLC",
        **kw,
    )


def _step(x, w, state, **kw):
    return jax_ops.causal_conv1d(
        x, w, initial_state=state, return_state=True, activation="silu", **kw
    )


def _gated(x, w, alpha, residual, state, **kw):
    return jax_ops.causal_conv1d(
        x,
        w,
        input_slice=slice(4),
        input_activation=("snake", 2 + jnp.tanh(alpha)),
        input_gate=slice(4, 8),
        activation="silu",
        gate=slice(8, 12),
        residual=residual,
        split=[1, 3],
        initial_state=state,
        return_state=True,
        data_format="NLC",
        **kw,
    )


def _unit(x, w, **kw):
    return jax_ops.conv1d(
        x, w, groups=2, padding=1, input_activation="tanh", residual=x, precision="highest", **kw
    )


def _skipped(x, w, **kw):
    options = dict(groups=2, precision="highest", **kw)
    y, x = jax_ops.conv1d(x, w, activation="gelu", return_input=True, **options)
    return jax_ops.conv_transpose1d(y, w, padding_mode="replicate", residual=x, **options)


def _sibling(x, w, **kw):
    options = dict(groups=4, padding="causal", data_format="NLC", **kw)
    return jax_ops.conv1d(x, w, input_slice=slice(4, 8), return_input=slice(3), **options)


def _snake(x, w, alpha, state, **kw):
    options = dict(stride=2, padding="causal", initial_state=state, return_state=True)
    snake = ("snake", alpha, 2 + jnp.tanh(alpha))
    return jax_ops.conv1d(x, w, input_activation=snake, precision="highest", **options, **kw)


def _uniform(low, high, key, **kw):
    return jax_ops.uniform(key, (low.shape[0], 4, 3), low.dtype, low - 9, high + 9, **kw)


OPERATORS = [
    Operator(
        "expand_as",
        lambda x, **kw: jax_ops.expand_as(x, (x.shape[0], 3, 4), **kw),
        ((8, 1, 4),),
        "b.c",
    ),
    Operator("clip", jax_ops.clip, ((8, 4, 3), (4, 1), (4, 1)), "bc. c. c."),
    Operator("split", lambda x, **kw: jax_ops.split(x, [1, 0, 4], 1, **kw), ((8, 5, 4),), "b.c"),
    Operator("uniform", _uniform, ((8, 4, 1), (3,)), "bc. . .", (key,)),
    Operator(
        "dropout",
        lambda x, residual, key, rate, **kw: jax_ops.dropout(key, x, rate, residual=residual, **kw),
        ((8, 4, 3), (8, 4, 3)),
        "bc. bc. . ",
        (key, rate),
    ),
    Operator(
        "depthwise-ncl",
        _depthwise("NCL", padding="same"),
        ((8, 4, 7), (4, 1, 3), (4,)),
        "bc. c.. c",
    ),
    Operator(
        "depthwise-nlc", _depthwise("NLC", padding=2), ((8, 5, 4), (4, 1, 3), (4,)), "b.c c.. c"
    ),
    Operator("multiplier", _depthwise("NCL", stride=2), ((8, 4, 7), (8, 1, 3), (8,)), "bc. c.. c"),
    Operator(
        "packed", _packed, ((8, 6, 4), (4, 3), (8, 2, 4)), "b.c c. b.c b. b", (segment_ids, lengths)
    ),
    Operator("step", _step, ((8, 4, 1), (4, 3), (8, 4, 2)), "bc. c. bc."),
    Operator("gated", _gated, ((8, 5, 12), (4, 3), (4,), (8, 5, 4), (8, 2, 4)), "b.. .. . b.. b.."),
    Operator("unit", _unit, ((8, 4, 5), (4, 2, 3)), "b.. ..."),
    Operator("skipped", _skipped, ((8, 4, 5), (4, 2, 3)), "b.. ..."),
    Operator("sibling", _sibling, ((8, 5, 8), (4, 1, 3)), "b.. ..."),
    Operator("snake", _snake, ((8, 3, 4), (2, 3, 3), (3,), (8, 3, 2)), "b.. ... . b.."),
    Operator("dense", _dense, ((8, 4, 7), (8, 2, 3), (8,)), "b.. ... ."),
    Operator("dense-transposed", _transposed(1), ((8, 4, 3), (4, 2, 3), (2,)), "b.. ... ."),
    Operator("depthwise-transposed", _transposed(4), ((8, 4, 3), (4, 1, 3), (4,)), "bc. c.. c"),
]
