"""Compares a convolution and its neighbours with the reference: the value and every gradient."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from tests import reference
from tests.checks import forcing_if_named
from tests.support import (
    F32,
    allowing,
    assert_close,
    assert_exact,
    integers,
    normal,
    value_and_gradients,
    wide,
)

ARRAY = "array"  # stands for a gate or a residual that is no slice of x
EXACT = (None, "relu", ("leaky_relu", 0.5))


def _prologue(name, x, alpha, beta):
    """The value, and a function from its cotangent to those of x, alpha and beta."""
    if name == "glu":
        a, g = np.split(x, 2, 1)
        s, slope = reference.activation("sigmoid", g)
        return a * s, lambda du: (np.concatenate([du * s, du * a * slope], 1), None, None)
    if name != "snake":
        u, slope = reference.activation(name, x)
        return u, lambda du: (du * slope, None, None)
    a, b = wide(alpha)[:, None], wide(alpha if beta is None else beta)[:, None]

    def pull_back(du):
        slope = du * np.sin(2 * a * x) / b
        dalpha, dbeta = (slope * x).sum((0, 2)), -(du * (np.sin(a * x) / b) ** 2).sum((0, 2))
        return du + a * slope, dalpha + dbeta * (beta is None), dbeta

    return x + np.sin(a * x) ** 2 / b, pull_back


def _linear(u, w, transposed, options):
    """The value, and a function from its cotangent to (du, dw)."""
    if not transposed:
        y, pull_back = reference.conv1d(u, w, **options)
        return y, lambda dy: pull_back(dy)[:2]
    reach = (w.shape[2] - 1) * options.get("dilation", 1)
    length = (u.shape[2] - 1) * options.get("stride", 1) + reach + 1 - sum(options["padding"])
    y = np.zeros((len(u), w.shape[1] * options["groups"], length))

    def pull_back(dy):
        du, back = reference.conv1d(dy, w, **options)
        return du, back(u)[1]

    return reference.conv1d(y, w, **options)[1](u)[0], pull_back


def conv1d(
    batch,
    channels,
    length,
    width,
    *,
    outs=None,
    groups=None,
    spare=0,
    dtype=F32,
    data_format="NCL",
    input_slice=None,
    input_activation=None,
    input_gate=None,
    activation=None,
    gate=None,
    residual=None,
    split=None,
    beta=True,
    transposed=False,
    skip=None,
    implementation="cuda",
    plan=None,
    wanted=None,
    padding=(0, 0),
    **options,
):
    """x has `spare` channels more than the convolution's input needs. Depthwise by default.

    `skip` is a slice of the channels of x that the layer returns too.
    """
    outs, groups = outs or channels, groups or channels
    exact = (
        input_activation in EXACT and activation in EXACT and options.get("padding_mode") is None
    )
    draw = (lambda *args: integers(*args, limit=2)) if exact else normal
    count = channels * (1 + (input_activation == "glu")) + spare
    shape = (channels, outs // groups, width) if transposed else (outs, channels // groups, width)
    scale = 1 if exact else (width * channels // groups) ** -0.5
    arrays = {
        "x": draw(0, (batch, count, length), dtype),
        "w": (draw(1, shape, F32) * scale).astype(dtype),
        "b": draw(2, (outs,), dtype),
    }
    if input_activation == "snake":
        for seed, name in enumerate(["alpha", "beta"][: 1 + beta]):
            arrays[name] = (1 + abs(normal(seed, (channels,))) / 2).astype(
                np.promote_types(dtype, F32)
            )
    x, given = wide(arrays["x"]), dict(input_gate=input_gate, gate=gate, residual=residual)

    def neighbour(name, shape, absent):
        if given[name] is ARRAY:
            arrays[name] = draw(len(name), shape, dtype)
            return wide(arrays[name])
        return absent if given[name] is None else x[:, given[name]]

    options |= dict(groups=groups, padding=padding)
    own = input_slice or slice(None)
    activated, through_prologue = _prologue(
        input_activation, x[:, own], arrays.get("alpha"), arrays.get("beta")
    )
    factor = neighbour("input_gate", activated.shape, 1)
    sums, through_sums = _linear(
        wide((activated * factor).astype(dtype)), arrays["w"], transposed, options
    )
    y, slope = reference.activation(activation, sums + wide(arrays["b"])[:, None])
    scaled = neighbour("gate", y.shape, 1)
    expected = y * scaled + neighbour("residual", y.shape, 0)

    dy = draw(9, y.shape, dtype)
    dsums = wide(dy) * scaled * slope
    du, dw = through_sums(dsums)
    gradients = dict(
        x=np.zeros(x.shape),
        w=dw,
        b=dsums.sum((0, 2)),
        input_gate=du * activated,
        gate=wide(dy) * y,
        residual=wide(dy),
    )
    gradients["x"][:, own], gradients["alpha"], gradients["beta"] = through_prologue(du * factor)
    for name, value in given.items():
        if isinstance(value, slice):
            gradients["x"][:, value] += gradients[name]

    dskip = skip and draw(10, x[:, skip].shape, dtype)
    if skip:
        gradients["x"][:, skip] += wide(dskip)

    turn = lambda a: a.swapaxes(1, 2) if data_format == "NLC" and a.ndim == 3 else a

    def function(chosen):
        every = {name: a if name == "w" else turn(a) for name, a in (arrays | chosen).items()}
        named = {name: every.get(name, value) for name, value in given.items()} | dict(
            input_slice=input_slice, split=split
        )
        snake = ("snake", *(every[name] for name in ("alpha", "beta") if name in every))
        ys = (jax_ops.conv_transpose1d if transposed else jax_ops.conv1d)(
            every["x"],
            every["w"],
            every["b"],
            input_activation=snake if input_activation == "snake" else input_activation,
            activation=activation,
            data_format=data_format,
            implementation=implementation,
            **{name: value for name, value in named.items() if value is not None},
            **options,
            **({"return_input": skip} if skip else {}),
        )
        ys, handed = ys if skip else (ys, None)
        assert split is None or [turn(part).shape[1] for part in ys] == list(split)
        return jnp.concatenate(list(map(turn, jax.tree.leaves(ys))), 1), jax.tree.map(turn, handed)

    chosen = {name: a for name, a in arrays.items() if wanted is None or name in wanted}
    with allowing(dtype), forcing_if_named(plan):
        (actual, handed), (found,) = value_and_gradients(function, [chosen], (dy, dskip))
    if skip:
        assert_exact(handed, x[:, skip], dtype)
    # u and its cotangent are rounded, and so is whatever passes between a kernel and plain JAX.
    is_dense = groups != channels or outs > channels == 1
    error = 2 * max(float(jnp.finfo(dtype).eps), 2.0**-10 * (is_dense and dtype.itemsize < 8))
    for name, got in {"y": actual, **found}.items():
        print(name)
        wanted = expected if name == "y" else gradients[name]
        if exact and abs(wanted).max(initial=0) < 64:
            assert_exact(got, wanted, got.dtype)
        else:
            assert_close(got, wanted, got.dtype, error)
