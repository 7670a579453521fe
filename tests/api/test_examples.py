"""The scripts of `examples/`, small and offline."""

import functools
import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy

import jax_ops
from examples import language_model, streaming_codec
from tests import reference
from tests.support import BF16, F32, custom_calls, normal, wide


@pytest.fixture
def tiny(monkeypatch):
    size = language_model.Size(batch=4, length=24, width=16, layers=2, steps=150, dtype=F32)
    monkeypatch.setattr(language_model, "CPU_SIZE", size)
    monkeypatch.setattr(language_model, "GPU_SIZE", size)
    return size


def test_the_language_model_learns_as_the_lax_one_does(tiny, capsys):
    # Optax's schedules do not run under strict promotion.
    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        language_model.main([])
    printed = capsys.readouterr().out
    ours, theirs = np.array(re.findall(r"^step \d+ +(\S+) +(\S+)$", printed, re.M), float).T
    assert ours[0] == 8 and ours[-1] < 6
    np.testing.assert_allclose(ours, theirs, atol=0.005)
    assert re.search(r"ms a step +[\d.]+ +[\d.]+", printed)


def test_the_language_model_runs_on_the_kernels(tiny):
    size, operators = tiny._replace(dtype=BF16), language_model.MODELS["jax_ops"]
    step = jax.value_and_grad(
        functools.partial(language_model.loss, operators=operators, size=size)
    )
    calls = custom_calls(step, language_model.initial_weights(size), np.zeros((4, 24), np.int32))
    assert set(calls) == {"broadcast", "reduce", "depthwise", "depthwise_backward"}


def test_the_language_model_names_a_bad_file(tmp_path):
    file = tmp_path / "text.txt"
    with pytest.raises(SystemExit, match=r"Cannot read .*text\.txt: No such file"):
        language_model.main([str(file)])
    file.write_text("short")
    with pytest.raises(SystemExit, match="has 5 bytes"):
        language_model.main([str(file)])


@pytest.fixture
def soundfile():
    return pytest.importorskip("soundfile")


@pytest.fixture
def wav2vec2(soundfile):
    from examples import wav2vec2

    return wav2vec2


SHAPES = {
    "feature_extractor.conv_layers.0.conv.weight": (8, 1, 10),
    "feature_extractor.conv_layers.0.layer_norm.weight": (8,),
    "feature_extractor.conv_layers.0.layer_norm.bias": (8,),
    "feature_extractor.conv_layers.1.conv.weight": (8, 8, 3),
    "feature_projection.layer_norm.weight": (8,),
    "feature_projection.layer_norm.bias": (8,),
    "feature_projection.projection.weight": (12, 8),
    "feature_projection.projection.bias": (12,),
    "encoder.pos_conv_embed.conv.weight_g": (1, 1, 6),
    "encoder.pos_conv_embed.conv.weight_v": (12, 4, 6),
    "encoder.pos_conv_embed.conv.bias": (12,),
}
WEIGHTS = {name: normal(seed, shape) for seed, (name, shape) in enumerate(SHAPES.items())}
CONFIG = {
    "conv_stride": [5, 2],
    "feat_extract_norm": "group",
    "layer_norm_eps": 1e-5,
    "num_conv_pos_embeddings": 6,
    "num_conv_pos_embedding_groups": 3,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    named = {f"wav2vec2.{name}": weight for name, weight in WEIGHTS.items()}
    safetensors.numpy.save_file(named, tmp_path / "model.safetensors")
    return tmp_path


def expected_front_end(audio):
    first, gain, shift, second, gain2, shift2, matrix, offset, norm, direction, bias = map(
        wide, WEIGHTS.values()
    )

    def standard(x, axis):
        return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)

    x = standard(reference.conv1d(audio[:, None], first, stride=5)[0], 2)
    x = reference.activation("gelu", x * gain[:, None] + shift[:, None])[0]
    features = reference.conv1d(x, second, stride=2, activation_name="gelu")[0]
    x = matrix @ (standard(features, 1) * gain2[:, None] + shift2[:, None]) + offset[:, None]
    weight = norm * direction / np.linalg.norm(direction, axis=(0, 1))
    y = reference.conv1d(x, weight, bias, padding=(3, 3), groups=3, activation_name="gelu")[0]
    return {"features": features, "positions": y[..., :-1]}


def test_wav2vec2_on_the_kernels(wav2vec2, folder):
    (config, weights), audio = wav2vec2.load(folder), normal(0, (1, 200))
    model = jax_ops.accelerate(functools.partial(wav2vec2.front_end, config), implementation="cuda")
    with jax.default_matmul_precision("highest"):
        result = jax.jit(model)(weights, audio)
    for name, expected in expected_front_end(audio).items():
        np.testing.assert_allclose(result[name], expected, atol=1e-5 * np.abs(expected).max())


def test_the_wav2vec2_command(wav2vec2, soundfile, folder, capsys, monkeypatch):
    soundfile.write(folder / "speech.wav", normal(0, 1600) / 8, 16000)
    argv = [str(folder / "speech.wav"), "--model", str(folder)]
    wav2vec2.main(argv)
    assert capsys.readouterr().out.endswith("The features match.\n")
    monkeypatch.setattr(wav2vec2, "with_transformers", lambda _, audio: expected_front_end(-audio))
    with pytest.raises(SystemExit, match="The features differ"):
        wav2vec2.main([*argv, "--compare"])


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 16000, 1, "PCM_16"),
        ("a.wav", 44100, 2, "FLOAT"),
        ("a.wav", 8000, 2, "PCM_16"),
        ("a.flac", 48000, 2, "PCM_24"),
    ],
)
def test_audio_as_people_have_it(wav2vec2, soundfile, tmp_path, name, rate, channels, subtype):
    tone = lambda rate: np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    only_last = np.outer(tone(rate) / 2, np.arange(channels) == channels - 1)
    soundfile.write(tmp_path / name, only_last, rate, subtype)
    audio = wav2vec2.read_audio(tmp_path / name)
    np.testing.assert_allclose(audio[50:-50], np.sqrt(2) * tone(16000)[50:-50], atol=0.01)


def test_wav2vec2_names_what_it_cannot_read(wav2vec2, soundfile, tmp_path):
    (tmp_path / "text.wav").write_text("not audio, though named so")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 16000)
    soundfile.write(tmp_path / "nan.wav", np.full(2000, np.nan), 16000, "FLOAT")
    causes = {
        "none": "No such file",
        "text": "Format not recognised",
        "empty": "0.000 s",
        "nan": "NaN",
    }
    for name, cause in causes.items():
        with pytest.raises(SystemExit, match=f"{name}.wav.*{cause}"):
            wav2vec2.read_audio(tmp_path / f"{name}.wav")
    with pytest.raises(SystemExit, match=r"Cannot load .*config\.json"):
        wav2vec2.load(tmp_path)


def test_the_codec_streams(capsys):
    streaming_codec.main(["--seconds", "0.24"])
    assert re.match(r"3 chunks of 80 ms.*\nThey differ from one call by", capsys.readouterr().out)


def test_the_codec_notices_a_lost_state(monkeypatch):
    codec = streaming_codec.codec
    forgetful = lambda layers, weights, states, x: (states, codec(layers, weights, states, x)[1])
    monkeypatch.setattr(streaming_codec, "codec", forgetful)
    with pytest.raises(SystemExit, match="more than rounding"):
        streaming_codec.main(["--seconds", "0.16"])
