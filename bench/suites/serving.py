"""Inference: a chunk of a streaming codec, in wall time, and a step of decoding, in device time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from bench.baselines import spellings
from bench.harness import runner, timing
from bench.harness.batches import Prepared, Trial
from bench.harness.results import Row
from bench.harness.workloads import random
from examples import streaming_codec

_CHUNKS = 50  # of one timed run
_ALONE = {**runner.TUNED, "xla_gpu_enable_command_buffer": ""}


class _Stream:
    """Runs `function(fixed, states, x) -> (states, y)`, and donates the states each time."""

    def __init__(
        self, function: Callable[..., Any], fixed: Any, states: Any, x: Any, options: Any
    ) -> None:
        lowered = jax.jit(function, donate_argnums=1).lower(fixed, states, x)
        self.program, self.fixed, self.x = lowered.compile(options), fixed, x
        self.states = jax.tree.map(jnp.copy, states)

    def __call__(self) -> Any:
        self.states, y = self.program(self.fixed, self.states, self.x)
        return y


def _contest(streams: dict[str, _Stream], tensor_cores: bool) -> Prepared:
    def verify() -> None:
        for _ in range(2):
            ys = {who: stream() for who, stream in streams.items()}
            runner.check("step", ys["ours"], ys["usual"], tensor_cores)

    return Prepared({(who, "step"): stream for who, stream in streams.items()}, verify)


def _concatenating(
    spelling: str, layer: Any, x: jax.Array, filters: Any, state: Any, residual: Any
) -> Any:
    joined = jnp.concatenate([state, jax.nn.elu(x) if layer.input_activation else x], 1)
    options: dict[str, Any] = {"stride": layer.stride, "data_format": "NLC", "spelling": spelling}
    if layer.transposed:
        y = spellings.conv_transpose(joined, *filters, padding=layer.stride, **options)
    else:
        y = spellings.conv(joined, *filters, **options)
    return y if residual is None else y + residual, joined[:, x.shape[1] :]


def _codec(batch: int, channels: int, row: Row) -> Prepared:
    layers = streaming_codec.architecture(channels)
    args = (
        streaming_codec.random_weights(layers),
        streaming_codec.silence(layers, batch),
        random(0, (batch, streaming_codec.CHUNK, 1), jnp.float32),
    )
    ways: Any = {name: functools.partial(_concatenating, name) for name in ("usual", "height-1")}
    functions = {
        who: functools.partial(streaming_codec.codec, layers, convolve=convolve)
        for who, convolve in {**ways, "ours": streaming_codec.convolve}.items()
    }
    return _contest({who: _Stream(f, *args, runner.TUNED) for who, f in functions.items()}, True)


def _chunk_clock(thunks: Any) -> Any:
    """Each chunk is waited for, as a server would."""
    return timing.one_by_one(functools.partial(timing.wall_time, repeats=_CHUNKS), thunks)


def _step(channels: int, is_pooled: bool, row: Row) -> Prepared:
    """64 rows, which either have slots in a pool of 256 or may each begin a segment."""

    def ours(fixed: Any, states: jax.Array, x: jax.Array) -> Any:
        weight, bias, indices, ids = fixed
        own = {"segment_ids": ids, "initial_segment_ids": indices}
        options: Any = {"state_indices": indices} if is_pooled else own
        options |= {"activation": "silu", "data_format": "NLC", "return_state": True}
        return jax_ops.causal_conv1d(x, weight, bias, initial_state=states, **options)[::-1]

    def usual(fixed: Any, states: jax.Array, x: jax.Array) -> Any:
        weight, bias, indices, ids = fixed
        past = (
            states[indices]
            if is_pooled
            else states * (ids[..., None] == indices[:, None, None]).astype(x.dtype)
        )
        joined = jnp.concatenate([past, x], 1)
        sums = (joined.astype(np.float32) * weight.T.astype(np.float32)[None]).sum(1, keepdims=True)
        y = jax.nn.silu(sums + bias.astype(np.float32)[None, None]).astype(x.dtype)
        kept = joined[:, 1:]
        return states.at[indices].set(kept, unique_indices=True) if is_pooled else kept, y

    shapes = [
        (channels, 4),
        (channels,),
        (256 if is_pooled else 64, 3, channels),
        (64, 1, channels),
    ]
    weight, bias, states, x = (random(i, shape, jnp.bfloat16) for i, shape in enumerate(shapes))
    indices = np.random.default_rng(0).permutation(256)[:64].astype(np.int32)
    fixed = weight, bias, *jax.device_put((indices, indices[:, None] + (indices[:, None] % 8 == 0)))
    row.facts["target"] = [5] * is_pooled
    functions = {"usual": usual, "ours": ours}
    return _contest(
        {who: _Stream(f, fixed, states, x, _ALONE) for who, f in functions.items()}, False
    )


def trials(small: bool) -> list[Trial]:
    channels, partial = 64 if small else 8192, functools.partial
    return [
        *(
            Trial(
                "serving",
                f"codec-batch-{n}",
                partial(_codec, n, 2 if small else 32),
                0,
                _chunk_clock,
            )
            for n in ((1,) if small else (1, 64))
        ),
        Trial("serving", "step-pool", partial(_step, channels, True), 0),
        Trial("serving", "step-segments", partial(_step, channels, False), 0),
    ]
