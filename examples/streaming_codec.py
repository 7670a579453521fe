"""Streams a signal through a causal codec in chunks of 80 ms, and checks it against one call.

    python examples/streaming_codec.py [--seconds 10] [--batch 1]

The convolutions have the shapes of EnCodec's 24 kHz model (Défossez et al., 2022), with random
weights. Its LSTMs and its quantizer are left out.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops

SAMPLE_RATE, CHUNK = 24_000, 1920
STRIDES, LATENT = (2, 4, 5, 8), 128


class Layer(NamedTuple):
    ins: int
    outs: int
    width: int
    stride: int = 1
    transposed: bool = False
    input_activation: str | None = "elu"
    ends_unit: bool = False  # adds the input of the layer before it

    @property
    def kept(self) -> int:
        """The positions of its state."""
        return (self.width - 1) // self.stride if self.transposed else self.width - self.stride


def architecture(channels: int = 32) -> list[Layer]:
    unit = lambda size: [Layer(size, size // 2, 3), Layer(size // 2, size, 1, ends_unit=True)]
    layers = [Layer(1, channels, 7, input_activation=None)]
    for stride in STRIDES:
        layers += [*unit(channels), Layer(channels, 2 * channels, 2 * stride, stride)]
        channels *= 2
    layers += [Layer(channels, LATENT, 7), Layer(LATENT, channels, 7, input_activation=None)]
    for stride in reversed(STRIDES):
        channels //= 2
        layers += [Layer(2 * channels, channels, 2 * stride, stride, True), *unit(channels)]
    return [*layers, Layer(channels, 1, 7)]


def random_weights(layers: Sequence[Layer]) -> list[Any]:
    generator, weights = np.random.default_rng(0), []
    for layer in layers:
        sides = (layer.ins, layer.outs) if layer.transposed else (layer.outs, layer.ins)
        terms = layer.ins * layer.width // (layer.stride if layer.transposed else 1)
        weight = generator.standard_normal((*sides, layer.width), np.float32) * terms**-0.5
        weights.append((weight, generator.standard_normal(layer.outs, np.float32) / 10))
    return jax.device_put(weights)


def silence(layers: Sequence[Layer], batch: int) -> list[jax.Array]:
    """The states before the first chunk."""
    return [jnp.zeros((batch, layer.kept, layer.ins), np.float32) for layer in layers]


def convolve(layer: Layer, x: jax.Array, filters: Any, state: Any, residual: Any) -> Any:
    """One layer's output, and its next state."""
    function: Any = jax_ops.conv_transpose1d if layer.transposed else jax_ops.conv1d
    return function(
        x,
        *filters,
        stride=layer.stride,
        padding="causal" if layer.transposed else (layer.kept, 0),
        data_format="NLC",
        input_activation=layer.input_activation,
        residual=residual,
        initial_state=state,
        return_state=True,
    )


def codec(
    layers: Sequence[Layer],
    weights: Sequence[Any],
    states: Sequence[Any],
    x: jax.Array,
    convolve: Callable[..., Any] = convolve,
) -> tuple[list[jax.Array], jax.Array]:
    """Encodes and decodes `x`, which is [batch, samples, 1]. A state of None is silence."""
    before, following = x, []
    for layer, filters, state in zip(layers, weights, states, strict=True):
        y, state = convolve(layer, x, filters, state, before if layer.ends_unit else None)
        before, x = x, y
        following.append(state)
    return following, x


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=10, help="of audio; default: %(default)s")
    parser.add_argument("--batch", type=int, default=1, help="streams; default: %(default)s")
    args = parser.parse_args(argv)
    if not 0.16 <= args.seconds <= 600 or args.batch < 1:
        parser.error("--seconds must be from 0.16 to 600, and --batch at least 1")

    layers, count = architecture(), round(args.seconds * SAMPLE_RATE / CHUNK)
    weights, states = random_weights(layers), silence(layers, args.batch)
    signal = np.random.default_rng(1).standard_normal((args.batch, count * CHUNK, 1), np.float32)
    step = jax.jit(functools.partial(codec, layers), donate_argnums=1)
    chunks, seconds = [], []
    for chunk in np.split(signal, count, 1):
        start = time.perf_counter()
        states, decoded = step(weights, states, chunk)
        chunks.append(np.asarray(decoded))
        seconds.append(time.perf_counter() - start)

    whole = np.asarray(step(weights, [None] * len(layers), signal)[1])
    error = np.linalg.norm(np.concatenate(chunks, 1) - whole) / np.linalg.norm(whole)
    print(f"{count} chunks of 80 ms, in {1000 * np.median(seconds[1:]):.2f} ms each")
    print(f"They differ from one call by {error:.1e} of its norm.")
    if not error < 2e-3:  # tensor cores round their operands to 11 bits
        raise SystemExit("That is more than rounding.")


if __name__ == "__main__":
    main()
