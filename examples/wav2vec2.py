"""Runs the convolutions of a pretrained wav2vec2 on speech, with and without `accelerate`.

    python examples/wav2vec2.py speech.wav [--compare]

The model is plain `lax` code that knows nothing of jax_ops. Its weights are those of
facebook/wav2vec2-base-960h (Baevski, Zhou, Mohamed and Auli, 2020), a 378 MB download of which it
uses 37 MB. Needs the `examples` extra; `--compare` also needs torch and transformers.
"""

import argparse
import functools
import json
import pathlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import scipy.signal
import soundfile
from jax import lax

import jax_ops

SAMPLE_RATE = 16000
FILES = ("config.json", "model.safetensors")
LAYERS = ("feature_extractor.", "feature_projection.", "encoder.pos_conv_embed.")
# Shares of the largest feature. TF32 rounds each factor to 11 bits, in each of 9 layers.
TOLERANCES = {"highest": 1e-4, "default": 1e-2}


def read_audio(path: pathlib.Path) -> np.ndarray:
    """Mono at 16 kHz, with mean 0 and variance 1."""
    try:
        with path.open("rb") as file:
            channels, rate = soundfile.read(file, always_2d=True)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except soundfile.LibsndfileError as error:
        sys.exit(f"Cannot decode {path}: {error.error_string} WAV, FLAC, Ogg and MP3 files work.")
    if len(channels) < rate / 10:
        sys.exit(f"{path} holds {len(channels) / rate:.3f} s of sound, but 0.1 s is the least.")
    if not np.isfinite(channels).all():
        sys.exit(f"{path} holds samples that are NaN or infinite.")
    audio = scipy.signal.resample_poly(channels.mean(1), SAMPLE_RATE, rate)
    return ((audio - audio.mean()) / np.sqrt(audio.var() + 1e-7)).astype(np.float32)


def model_folder(model: str) -> pathlib.Path:
    if pathlib.Path(model).is_dir():
        return pathlib.Path(model)
    try:
        paths = [huggingface_hub.hf_hub_download(model, name) for name in FILES]
    except (OSError, ValueError) as error:
        sys.exit(f"{model} is no folder, and cannot be downloaded from Hugging Face: {error}")
    return pathlib.Path(paths[0]).parent


def load(folder: pathlib.Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The configuration, and the weights up to the transformer."""
    try:
        config = json.loads((folder / "config.json").read_text())
        with safetensors.safe_open(folder / "model.safetensors", "numpy") as file:
            names = {name.removeprefix("wav2vec2."): name for name in file.keys()}  # noqa: SIM118
            weights = {
                short: file.get_tensor(name).astype(np.float32)
                for short, name in names.items()
                if short.startswith(LAYERS)
            }
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        sys.exit(f"Cannot load {' and '.join(FILES)} from {folder}: {error}")
    if config.get("feat_extract_norm") != "group" or config.get("conv_bias"):
        sys.exit(
            f"{folder} is not a wav2vec2 of the base kind: group norm and no convolution bias."
        )

    # The positional convolution is stored as a direction and a norm for each tap, under one of two
    # pairs of names.
    prefix = "encoder.pos_conv_embed.conv."
    norm, direction = (
        weights.pop(
            prefix + old if prefix + old in weights else f"{prefix}parametrizations.weight.{new}"
        )
        for old, new in (("weight_g", "original0"), ("weight_v", "original1"))
    )
    lengths = np.sqrt(np.square(direction, dtype=np.float64).sum((0, 1), keepdims=True))
    weights[prefix + "weight"] = (direction * norm / lengths).astype(np.float32)
    return config, weights


def front_end(config: dict[str, Any], weights: Any, audio: jax.Array) -> dict[str, jax.Array]:
    """From [batch, samples] to the encoder's features and their positional embeddings."""

    def normalize(x: jax.Array, axis: int, layer: str, epsilon: float) -> jax.Array:
        x = (x - x.mean(axis, keepdims=True)) * lax.rsqrt(x.var(axis, keepdims=True) + epsilon)
        return x * per_channel(f"{layer}.weight") + per_channel(f"{layer}.bias")

    def per_channel(name: str) -> jax.Array:
        return weights[name][None, :, None]

    x = audio[:, None]
    for index, stride in enumerate(config["conv_stride"]):
        layer = f"feature_extractor.conv_layers.{index}"
        x = lax.conv_general_dilated(x, weights[f"{layer}.conv.weight"], (stride,), "VALID")
        if index == 0:
            x = normalize(x, 2, f"{layer}.layer_norm", 1e-5)
        x = jax.nn.gelu(x, approximate=False)
    features = x

    x = normalize(x, 1, "feature_projection.layer_norm", config["layer_norm_eps"])
    x = jnp.einsum("oc,ncl->nol", weights["feature_projection.projection.weight"], x)
    x += per_channel("feature_projection.projection.bias")

    width = config["num_conv_pos_embeddings"]
    x = lax.conv_general_dilated(
        x,
        weights["encoder.pos_conv_embed.conv.weight"],
        window_strides=(1,),
        padding=[(width // 2, (width - 1) // 2)],
        feature_group_count=config["num_conv_pos_embedding_groups"],
    )
    x += per_channel("encoder.pos_conv_embed.conv.bias")
    return {"features": features, "positions": jax.nn.gelu(x, approximate=False)}


def with_transformers(folder: pathlib.Path, audio: np.ndarray) -> dict[str, np.ndarray]:
    try:
        import torch
        import transformers
    except ImportError as error:
        sys.exit(f"--compare needs torch and transformers: {error}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.Wav2Vec2Model.from_pretrained(folder, num_hidden_layers=0).double()
    with torch.no_grad():
        features = model.feature_extractor(torch.from_numpy(audio).double())
        positions = model.encoder.pos_conv_embed(model.feature_projection(features.mT)[0])
    return {"features": features.numpy(), "positions": positions.mT.numpy()}


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The result, and the median seconds of a call."""
    seconds = []
    for _ in range(4 if jax.default_backend() == "cpu" else 50):
        start = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        seconds.append(time.perf_counter() - start)
    return jax.device_get(result), statistics.median(seconds[1:])  # the first call compiles


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio", type=pathlib.Path, help="any sample rate, mono or stereo")
    parser.add_argument(
        "--model",
        default="facebook/wav2vec2-base-960h",
        help=f"a name on Hugging Face, or a folder with {' and '.join(FILES)}",
    )
    parser.add_argument(
        "--precision", choices=TOLERANCES, default="highest", help='"default" allows TF32 on a GPU'
    )
    parser.add_argument("--implementation", choices=("auto", "cuda", "xla"), default="auto")
    parser.add_argument("--compare", action="store_true", help="check against transformers")
    options = parser.parse_args(argv)

    audio = read_audio(options.audio)[None]
    folder = model_folder(options.model)
    config, weights = load(folder)
    args = jax.device_put((weights, audio))
    plain = functools.partial(front_end, config)
    fast = jax_ops.accelerate(plain, implementation=options.implementation)
    with jax.default_matmul_precision(options.precision):
        print(f"On CUDA:\n{jax_ops.explain(fast, *args)}\n")
        runs = {"lax": timed(jax.jit(plain), *args), "accelerate": timed(jax.jit(fast), *args)}

    expected = with_transformers(folder, audio) if options.compare else runs["lax"][0]
    print(
        f"{audio.size / SAMPLE_RATE:.1f} s of audio gives features {expected['features'].shape} on "
        f"{jax.devices()[0].device_kind}. Errors, as shares of the largest value, are against "
        f"{'transformers in float64' if options.compare else 'lax'}."
    )
    tolerance, matches = TOLERANCES[options.precision], True
    for name, (result, seconds) in runs.items():
        errors = {
            key: np.abs(result[key] - y).max() / np.abs(y).max() for key, y in expected.items()
        }
        listed = ", ".join(f"{key} {error:.1e}" for key, error in errors.items())
        print(f"{name:<10} {1e3 * seconds:8.2f} ms   {listed}")
        matches &= all(error <= tolerance for error in errors.values())
    if not matches:
        sys.exit(f"The features differ by more than {tolerance}.")
    print("The features match.")


if __name__ == "__main__":
    main()
