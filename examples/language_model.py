"""Trains a byte-level gated-convolution language model, with jax_ops and with lax side by side.

    python examples/language_model.py [text files]

With no files it reads the sources of Python's standard library. Needs the `examples` extra.
"""

import argparse
import functools
import math
import pathlib
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jax_ops

TAPS = 7  # of each convolution
PREFIX = 8  # learned positions in front of each sequence


class Size(NamedTuple):
    batch: int
    length: int
    width: int
    layers: int
    steps: int
    dtype: Any


GPU_SIZE = Size(batch=32, length=1024, width=256, layers=4, steps=150, dtype=jnp.bfloat16)
CPU_SIZE = Size(batch=8, length=64, width=48, layers=2, steps=100, dtype=jnp.float32)


class Operators(NamedTuple):
    """All that differs between the two models."""

    convolve: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    expand: Callable[[jax.Array, tuple[int, ...]], jax.Array]


def convolve_with_jax_ops(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return jax_ops.conv1d(
        x, weight, bias, padding="causal", groups=len(weight), data_format="NLC", activation="silu"
    )


def convolve_with_lax(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    y = lax.conv_general_dilated(
        x,
        weight,
        window_strides=(1,),
        padding=[(TAPS - 1, 0)],
        dimension_numbers=("NHC", "OIH", "NHC"),
        feature_group_count=len(weight),
    )
    return jax.nn.silu(y + bias[None, None])


MODELS = {
    "jax_ops": Operators(convolve_with_jax_ops, jax_ops.expand_as),
    "lax": Operators(convolve_with_lax, jnp.broadcast_to),
}


def initial_weights(size: Size) -> dict[str, Any]:
    rng, width, inner, layers = np.random.default_rng(0), size.width, 2 * size.width, size.layers

    def normal(fan_in: int, *shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / math.sqrt(fan_in)

    return {
        "embedding": normal(1, 256, width),
        "prefix": normal(1, PREFIX, width),
        "blocks": {
            "signal": normal(width, layers, width, inner),
            "gate": normal(width, layers, width, inner),
            "taps": normal(TAPS, layers, inner, 1, TAPS),
            "bias": np.zeros((layers, inner), np.float32),
            "output": normal(inner, layers, inner, width),
        },
        "head": np.zeros((width, 256), np.float32),
    }


def normalized(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def loss(weights: Any, text: jax.Array, operators: Operators, size: Size) -> jax.Array:
    """Bits for each byte of `text`, which is [batch, length]."""
    weights = jax.tree.map(lambda w: w.astype(size.dtype), weights)

    def block(x: jax.Array, own: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        h = normalized(x)
        mixed = operators.convolve(h @ own["signal"], own["taps"], own["bias"])
        return x + (mixed * (h @ own["gate"])) @ own["output"], None

    prefix = operators.expand(weights["prefix"], (size.batch, PREFIX, size.width))
    embedded = jax.nn.one_hot(text, 256, dtype=size.dtype) @ weights["embedding"]
    x, _ = lax.scan(block, jnp.concatenate([prefix, embedded], 1), weights["blocks"])
    logits = (normalized(x[:, PREFIX - 1 : -1]) @ weights["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, text).mean() / math.log(2)


def train(operators: Operators, size: Size, corpus: np.ndarray) -> tuple[list[float], float]:
    """The loss at each step, and the median seconds a step."""
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, size.steps, alpha=0.1))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, state: Any, text: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(weights, text, operators, size)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    weights = jax.device_put(initial_weights(size))
    state, rng = jax.jit(optimizer.init)(weights), np.random.default_rng(1)
    windows = np.lib.stride_tricks.sliding_window_view(corpus, size.length)
    losses, seconds = [], []
    for _ in range(size.steps):
        batch = windows[rng.integers(len(windows), size=size.batch)].astype(np.int32)
        text = jax.device_put(batch).block_until_ready()
        start = time.perf_counter()
        weights, state, value = jax.block_until_ready(step(weights, state, text))
        seconds.append(time.perf_counter() - start)
        losses.append(float(value))
    return losses, statistics.median(seconds[1:])  # the first step compiles


def read_corpus(files: Sequence[pathlib.Path], least: int) -> np.ndarray:
    files = files or sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    try:
        text = b"".join(file.read_bytes() for file in files)
    except OSError as error:
        sys.exit(f"Cannot read {error.filename}: {error.strerror}.")
    if len(text) < least:
        sys.exit(f"The text has {len(text)} bytes, but one sequence needs {least}.")
    return np.frombuffer(text, np.uint8)


def main(argv: Sequence[str] | None = None) -> None:
    size = CPU_SIZE if jax.default_backend() == "cpu" else GPU_SIZE
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=pathlib.Path, help="the text to learn")
    parser.add_argument("--steps", type=int, default=size.steps, help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.steps < 2:
        parser.error(f"--steps must be at least 2, got {options.steps}")
    size = size._replace(steps=options.steps)
    corpus = read_corpus(options.files, size.length)
    print(
        f"{jax.devices()[0].device_kind}: {size.layers} layers of width {size.width} in "
        f"{np.dtype(size.dtype)}, batches of {size.batch} x {size.length} bytes "
        f"out of {len(corpus):,}",
        flush=True,
    )

    losses, seconds = zip(*(train(model, size, corpus) for model in MODELS.values()), strict=True)
    print(f"{'bits a byte':<12}" + "".join(f"{name:>10}" for name in MODELS))
    for step in np.unique(np.linspace(0, size.steps - 1, 7, dtype=int)):
        print(f"{f'step {step + 1}':<12}" + "".join(f"{own[step]:10.3f}" for own in losses))
    print(f"{'ms a step':<12}" + "".join(f"{1e3 * median:10.2f}" for median in seconds))


if __name__ == "__main__":
    main()
