"""A whole training step of each model: wall time and peak memory."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from bench import NO_COMMAND_BUFFERS
from bench.baselines import networks, spellings
from bench.harness import runner, timing
from bench.harness.batches import Prepared, Trial
from bench.harness.results import Row
from bench.harness.workloads import random

Network = Callable[[networks.Layers, jax.Array], jax.Array]

# Every column multiplies with cuBLAS: a search through Triton kernels takes minutes at this size.
OPTIONS = {**runner.TUNED, "xla_gpu_enable_triton_gemm": False}
_OWN_PROJECTION = ", own projection"
# "ours" is the usual spelling under `accelerate`, and this swaps the convolutions alone.
_UNFUSED = "ours, unfused calls"
_REPEATS = 40  # the host makes a step vary
_GRADIENT_TOLERANCE = 0.1  # of the gradient's norm; bf16 rounding differs with the spelling


class _Model(NamedTuple):
    network: Callable[..., jax.Array]
    shape: tuple[int, ...]
    columns: Sequence[str]


def _models(small: bool) -> dict[str, _Model]:
    dense = ["usual", "height-1", "ours", _UNFUSED]
    depthwise = [*dense, "slices"]
    unsliced = [*depthwise, "slices" + _OWN_PROJECTION]
    sized = lambda network, width: functools.partial(network, width=32 if small else width)
    hifigan = functools.partial(networks.hifigan, widths=(3,)) if small else networks.hifigan
    return {
        "hifigan": _Model(sized(hifigan, 512), (1, 80, 4) if small else (16, 80, 32), dense),
        "dac": _Model(sized(networks.dac, 1536), (1, 16, 2) if small else (16, 1024, 32), dense),
        "wav2vec2": _Model(
            sized(networks.wav2vec2, 512), (1, 4000, 1) if small else (8, 160000, 1), dense
        ),
        "mamba2": _Model(networks.mamba2, (2, 32, 64) if small else (4, 2048, 2048), unsliced),
        "lfm2": _Model(networks.lfm2, (2, 32, 32) if small else (4, 4096, 2048), depthwise),
        "conformer": _Model(
            networks.conformer, (2, 50, 32) if small else (64, 750, 512), depthwise
        ),
    }


def _layers(column: str, parameter: Callable[..., jax.Array]) -> networks.Layers:
    if column == _UNFUSED:
        return networks.Layers(parameter, jax_ops.conv1d, jax_ops.conv_transpose1d)
    spelling = "usual" if column == "ours" else column.removesuffix(_OWN_PROJECTION)
    return networks.Layers(
        parameter,
        functools.partial(spellings.conv, spelling=spelling),
        functools.partial(spellings.conv_transpose, spelling=spelling),
    )


def _initial(network: Network, x: jax.Array) -> list[np.ndarray]:
    generator, parameters = np.random.default_rng(0), []

    def draw(shape: Sequence[int], fan_in: int) -> jax.Array:
        parameters.append(generator.standard_normal(shape, np.float32) * fan_in**-0.5)
        return jnp.zeros(shape, x.dtype)

    jax.eval_shape(functools.partial(network, _layers("usual", draw)), x)
    return parameters


def _step(network: Callable[..., jax.Array], column: str) -> Callable[..., Any]:
    """Gradient descent with momentum, on f32 parameters and bf16 activations."""
    if column.endswith(_OWN_PROJECTION):
        network = functools.partial(network, own_projection=True)

    def loss(parameters: list[jax.Array], x: jax.Array) -> jax.Array:
        rest = iter(parameters)
        y = network(_layers(column, lambda shape, fan_in: next(rest).astype(x.dtype)), x)
        return jnp.square(y.astype(jnp.float32)).mean()

    def step(parameters: list[jax.Array], momenta: list[jax.Array], x: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(
            jax_ops.accelerate(loss) if column == "ours" else loss
        )(parameters, x)
        momenta = jax.tree.map(lambda m, g: 0.9 * m + g, momenta, gradients)
        return value, jax.tree.map(lambda p, m: p - 1e-3 * m, parameters, momenta), momenta

    return step


def _verify(row: Row, programs: dict[runner.Key, runner.Program], reference: str) -> None:
    """The momenta start at zero, so one step leaves the gradient in them."""
    gradient = lambda key: np.concatenate([np.asarray(m).ravel() for m in programs[key]()[2]])
    expected = gradient((reference, "step"))
    for key in programs.keys() - {(reference, "step")}:
        try:
            error = float(np.linalg.norm(gradient(key) - expected) / np.linalg.norm(expected))
            row.column(key[0]).rounding["step"] = error
            if not error <= _GRADIENT_TOLERANCE:
                raise AssertionError(f"the gradient is off by {error:.2g} of its norm")
        except Exception as failure:
            row.fail(key[0], failure)


def _arguments(model: _Model) -> tuple[Any, ...]:
    x = random(0, model.shape, jnp.bfloat16)
    parameters = _initial(model.network, x)
    return *jax.device_put((parameters, [np.zeros_like(p) for p in parameters])), x


def accelerated_step(name: str, small: bool) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    model = _models(small)[name]
    return _step(model.network, "ours"), _arguments(model)


def _prepare(model: _Model, rivals: bool, row: Row) -> Prepared:
    args, columns = _arguments(model), model.columns if rivals else [_UNFUSED, "ours"]
    calls = {
        (column, "step"): runner.Call(_step(model.network, column), args, OPTIONS)
        for column in columns
    }
    programs = runner.compile_all(calls, row)
    for (column, _), program in programs.items():
        row.column(column).bytes["step"] = runner.peak_bytes(program)
    row.facts.update(
        shape=model.shape,
        parameters=sum(p.size for p in args[0]),
        command_buffers=NO_COMMAND_BUFFERS not in os.environ.get("XLA_FLAGS", "").split(),
    )
    return Prepared(programs, lambda: _verify(row, programs, columns[0]))


def trials(small: bool, rivals: bool) -> list[Trial]:
    footprint = 0 if small else 6 << 30
    clock = functools.partial(timing.wall_clock, repeats=timing.REPEATS if small else _REPEATS)
    return [
        Trial("models", name, functools.partial(_prepare, model, rivals), footprint, clock)
        for name, model in _models(small).items()
    ]
