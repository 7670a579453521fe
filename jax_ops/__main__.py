"""`python -m jax_ops`: describes this installation and checks every operator on it."""

import argparse
import functools
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_ops
from jax_ops._core import extension, gpus

# Of the largest value. Float32 sums of a few hundred terms stay under it, and TF32 ones do not.
_TOLERANCE = 2e-5
_KEY = np.array([0x243F6A88, 0x85A308D3], np.uint32)


class _Check(NamedTuple):
    name: str
    shapes: Sequence[tuple[int, ...]]
    ours: Callable[..., Any]  # also takes `implementation`
    reference: Callable[..., Any]  # in NumPy float64


def _correlate(x: np.ndarray, w: np.ndarray, low: int, high: int, dilation: int = 1) -> np.ndarray:
    (batch, channels, _), (outputs, inputs, width) = x.shape, w.shape
    x = np.pad(x, ((0, 0), (0, 0), (low, high)))
    windows = np.lib.stride_tricks.sliding_window_view(x, (width - 1) * dilation + 1, 2)
    groups = channels // inputs
    taps = windows[..., ::dilation].reshape(batch, groups, inputs, -1, width)
    y = np.einsum("ngilk,goik->ngol", taps, w.reshape(groups, -1, inputs, width))
    return y.reshape(batch, outputs, -1)


def _upsample(x: np.ndarray, w: np.ndarray, stride: int) -> np.ndarray:
    extent = (x.shape[2] - 1) * stride + 1
    y = np.zeros((len(x), w.shape[1], extent + w.shape[2] - 1))
    for tap in range(w.shape[2]):
        y[..., tap : tap + extent : stride] += w[..., tap].T @ x
    return y


def _silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


@functools.cache
def _draws(tag: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """The start of the Philox4x32-10 stream of `_KEY`."""
    words: list[int] = []
    for block in range(np.prod(shape)):
        (k0, k1), (a, b, c, d) = map(int, _KEY), (block, 0, 0, int.from_bytes(tag))
        for _ in range(10):
            (p, q), (r, s) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
            a, b, c, d = r ^ b ^ k0, s, p ^ d ^ k1, q
            k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
        words += a, b, c, d
    return np.array(words, "<u4").view(dtype)[: np.prod(shape)].reshape(shape)


def _checks() -> list[_Check]:
    conv1d = functools.partial(jax_ops.conv1d, precision="highest")
    return [
        _Check(
            "expand_as",
            [(5, 1)],
            functools.partial(jax_ops.expand_as, target=(3, 5, 7)),
            lambda x: np.broadcast_to(x, (3, 5, 7)),
        ),
        _Check(
            "conv1d, depthwise",
            [(2, 8, 19), (8, 1, 5), (8,)],
            functools.partial(conv1d, padding="same", groups=8, activation="silu"),
            lambda x, w, b: _silu(_correlate(x, w, 2, 2) + b[:, None]),
        ),
        _Check(
            "conv1d, dense",
            [(2, 8, 19), (6, 8, 3), (6,)],
            functools.partial(conv1d, padding=(3, 1), dilation=2),
            lambda x, w, b: _correlate(x, w, 3, 1, 2) + b[:, None],
        ),
        _Check(
            "conv_transpose1d",
            [(2, 8, 9), (8, 6, 4)],
            functools.partial(jax_ops.conv_transpose1d, stride=2, precision="highest"),
            functools.partial(_upsample, stride=2),
        ),
        _Check(
            "causal_conv1d",
            [(2, 19, 8), (8, 1, 4)],
            functools.partial(jax_ops.causal_conv1d, data_format="NLC"),
            lambda x, w: _correlate(x.swapaxes(1, 2), w, 3, 0).swapaxes(1, 2),
        ),
        _Check(
            "clip",
            [(5, 21), (21,)],
            functools.partial(jax_ops.clip, max=0.75),
            lambda x, low: np.minimum(np.maximum(x, low), 0.75),
        ),
        _Check(
            "split",
            [(5, 21)],
            functools.partial(jax_ops.split, num_or_sections=[4, -1, 9], axis=1),
            lambda x: [x[:, :4], x[:, 4:12], x[:, 12:]],
        ),
        _Check(
            "uniform",
            [(21,)],
            functools.partial(jax_ops.uniform, _KEY, (5, 21), np.float32, maxval=8.0),
            lambda low: low + (8 - low) * (_draws(b"UNIF", "<u4", (5, 21)) >> 8) / 2**24,
        ),
        _Check(
            "dropout",
            [(5, 21)],
            functools.partial(jax_ops.dropout, _KEY, rate=0.25),
            lambda x: np.where(_draws(b"DROP", "<u2", (5, 21)) >= 2**14, x / 0.75, 0),
        ),
    ]


def _differences(function: Callable[..., float], inputs: list[np.ndarray]) -> list[np.ndarray]:
    """The gradient by central differences."""
    step, gradients = 1e-6, [np.zeros_like(x) for x in inputs]
    for x, gradient in zip(inputs, gradients, strict=True):
        for index, value in np.ndenumerate(x.copy()):
            for sign in (1, -1):
                x[index] = value + sign * step
                gradient[index] += sign * function(*inputs) / (2 * step)
            x[index] = value
    return gradients


def _error(actual: Any, expected: Any) -> float:
    """The largest difference as a share of its array's largest value; NaN if there is a NaN."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    errors = [
        np.abs(np.asarray(a) - b).max() / np.abs(b).max() if a.shape == b.shape else np.inf
        for a, b in pairs
    ]
    return float(np.max(errors))


def _measure(check: _Check, implementation: str) -> tuple[float, float]:
    """The errors of the value and of the gradient."""
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in check.shapes]
    wide = [x.astype(np.float64) for x in inputs]
    expected = jax.tree.leaves(check.reference(*wide))
    cotangents = [rng.standard_normal(y.shape, np.float32) for y in expected]

    def ours(*xs: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(check.ours(*xs, implementation=implementation))

    @jax.jit
    def both(inputs: list[jax.Array], cotangents: list[jax.Array]) -> tuple[Any, Any]:
        values, pull_back = jax.vjp(ours, *inputs)
        return values, pull_back(cotangents)

    def weighted(*xs: np.ndarray) -> float:
        return sum(map(np.vdot, jax.tree.leaves(check.reference(*xs)), cotangents))

    values, gradients = both(inputs, cotangents)
    return _error(values, expected), _error(gradients, _differences(weighted, wide))


def _passes(check: _Check, implementation: str) -> bool:
    try:
        errors = _measure(check, implementation)
    except Exception as error:  # One broken operator must not hide the others.
        print(f"{check.name:<18} FAILED    {type(error).__name__}: {error}")
        return False
    passed = all(error <= _TOLERANCE for error in errors)
    verdict = "ok" if passed else "MISMATCH"
    print(f"{check.name:<18} {verdict:<9} value error {errors[0]:.0e}, gradient {errors[1]:.0e}")
    return passed


def _version(distribution: str) -> str:
    try:
        return f"{distribution} {importlib.metadata.version(distribution)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{distribution} (not installed)"


def _obstacle() -> str | None:
    """Why the kernels do not run on the default device, if they do not."""
    try:
        on_cuda = jax.devices()[0] in jax.devices("cuda")
    except RuntimeError:
        on_cuda = False
    elsewhere = (
        f"JAX runs on {jax.default_backend()}, not on CUDA (an NVIDIA GPU needs its driver and the "
        "cuda12 or cuda13 extra of jax-ops)"
    )
    reasons = [None if on_cuda else elsewhere, extension.cuda_obstacle()]
    return "; ".join(filter(None, reasons)) or None


def _describe_kernels() -> None:
    gpu, native = gpus.at_hand(), extension.native
    code = extension.machine_code(extension.local_gpus()[0].compute_capability)
    print(
        "code:    ",
        f"native ({code})," if code else "PTX, which the driver compiles at first use,",
        f"built with {extension.cuda_version(native.toolkit_version)};",
        f"the driver supports {extension.cuda_version(native.driver_version())}",
    )
    print(
        "tuning:  ",
        f"tuned, with times from the {gpus.TUNED.name}"
        if gpu.is_tuned
        else f"not tuned; planned for {gpu.multiprocessors} SMs with the {gpus.TUNED.name}'s rates",
    )


def _main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python -m jax_ops", description=__doc__).parse_args(argv)
    versions = [*map(_version, ("jax-ops", "jax", "jaxlib")), f"Python {platform.python_version()}"]
    print("versions:", ", ".join(versions))
    devices, obstacle = jax.local_devices(), _obstacle()
    print(f"device:   {devices[0].device_kind} ({len(devices)} local)")
    print("kernels: ", f"not in use, plain JAX instead: {obstacle}" if obstacle else "in use")
    if not obstacle:
        _describe_kernels()
    print()
    # "cuda" also runs the kernels that "auto" might pass over at these small shapes.
    results = [_passes(check, "auto" if obstacle else "cuda") for check in _checks()]
    print(f"\n{sum(results)} of {len(results)} checks passed.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(_main())
