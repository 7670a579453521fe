"""Every operator in NumPy float64, written from its definition."""

import numpy as np
from scipy import special

from tests.support import wide


def sum_to(x, shape):
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    return wide(x).sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)


def activation(name, x):
    """The value and the derivative."""
    if name is None:
        return x, np.ones_like(x)
    if name == "relu":
        return np.maximum(x, 0), 1.0 * (x > 0)
    if name == "elu":
        return np.where(x > 0, x, np.expm1(np.minimum(x, 0))), np.exp(np.minimum(x, 0))
    if name == "tanh":
        return np.tanh(x), 1 - np.tanh(x) ** 2
    if name == "sigmoid":
        return special.expit(x), special.expit(x) * special.expit(-x)
    if name == "silu":
        gate, slope = special.expit(x), special.expit(x) * special.expit(-x)
    elif name == "gelu":
        gate, slope = special.ndtr(x), np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    elif name == "gelu_tanh":
        t = np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
        gate, slope = (1 + t) / 2, (1 - t * t) / 2 * np.sqrt(2 / np.pi) * (1 + 3 * 0.044715 * x * x)
    else:
        gate, slope = np.where(x >= 0, 1, name[1]), 0
    return x * gate, gate + x * slope


def _links(length, width, stride, padding, dilation, mode):
    """The output length, and for each tap the outputs it serves and the inputs they read."""
    low, high = padding
    outputs = np.arange(max((length + low + high - (width - 1) * dilation - 1) // stride + 1, 0))
    source = np.arange(length)
    if mode != "zeros":
        name = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]
        source, low = np.pad(source, (max(low, 0), max(high, 0)), name), min(low, 0)
    links = []
    for tap in range(width):
        at = outputs * stride - low + tap * dilation
        inside = (at >= 0) & (at < len(source))
        links.append((outputs[inside], source[at[inside]]))
    return len(outputs), links


def _product(a, b):
    """Given an infinity, OpenBLAS on AVX-512 can flag an invalid value that is in no result."""
    with np.errstate(invalid="ignore"):
        return a @ b


def conv1d(
    x,
    w,
    b=None,
    *,
    stride=1,
    padding=(0, 0),
    dilation=1,
    groups=1,
    data_format="NCL",
    padding_mode="zeros",
    activation_name=None,
):
    """The output, and a function from its cotangent to (dx, dw, db)."""
    turn = (lambda a: a.swapaxes(1, 2)) if data_format == "NLC" else (lambda a: a)
    x, w = turn(wide(x)), wide(w)
    (batch, _, length), (outs, per_group, width) = x.shape, w.shape
    count, links = _links(length, width, stride, padding, dilation, padding_mode)
    xg = x.reshape(batch, groups, per_group, length)
    wg = w.reshape(groups, outs // groups, per_group, width)
    before = np.zeros((batch, groups, outs // groups, count))
    for tap, (outputs, inputs) in enumerate(links):
        before[..., outputs] += _product(wg[..., tap], xg[..., inputs])
    if b is not None:
        before += wide(b).reshape(groups, -1, 1)
    y, slope = activation(activation_name, before)

    def pull_back(dy):
        g = turn(wide(dy)).reshape(before.shape) * slope
        dx, dw = np.zeros_like(xg), np.zeros_like(wg)
        for tap, (outputs, inputs) in enumerate(links):
            np.add.at(dx, (..., inputs), _product(wg[..., tap].swapaxes(1, 2), g[..., outputs]))
            dw[..., tap] = _product(g[..., outputs], xg[..., inputs].swapaxes(2, 3)).sum(0)
        return turn(dx.reshape(x.shape)), dw.reshape(w.shape), g.sum((0, 3)).reshape(outs)

    return turn(y.reshape(batch, outs, count)), pull_back


def clip(x, low, high, dy):
    """The output, and the three gradients at its size."""
    x, low, high, dy = np.broadcast_arrays(
        wide(x),
        -np.inf if low is None else wide(low),
        np.inf if high is None else wide(high),
        wide(dy),
    )
    raised = np.maximum(x, low)
    to_high = (raised > high) + 0.5 * (raised == high)
    to_low = (x < low) + 0.5 * (x == low)
    return np.minimum(raised, high), (
        dy * (1 - to_high) * (1 - to_low),
        dy * (1 - to_high) * to_low,
        dy * to_high,
    )


def philox(key, counter):
    (k0, k1), (c0, c1, c2, c3) = (
        key,
        (np.asarray(c, np.uint64) for c in np.broadcast_arrays(*counter)),
    )
    for step in range(10):
        p0, p1 = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        keys = [
            np.uint64((int(k) + step * weyl) % 2**32)
            for k, weyl in ((k0, 0x9E3779B9), (k1, 0xBB67AE85))
        ]
        c0, c1, c2, c3 = (
            (p1 >> 32) ^ c1 ^ keys[0],
            p1 % 2**32,
            (p0 >> 32) ^ c3 ^ keys[1],
            p0 % 2**32,
        )
    return np.stack([c0, c1, c2, c3], -1).astype("<u4")


def draws(words, tag, indices, bits):
    """The stream of docs/random.md."""
    words, rest = [*map(int, words), 0][: max(len(words), 2)], 0
    for word in words[2:]:
        rest = (rest * 0x9E3779B9 + word) % 2**32
    block, place = np.divmod(np.asarray(indices, np.uint64).ravel(), np.uint64(128 // bits))
    counter = block % 2**32, block >> 32, np.uint64(rest), np.uint64(int.from_bytes(tag, "big"))
    blocks = philox(words[:2], counter).view(f"<u{bits // 8}")
    return blocks[np.arange(len(place)), place].reshape(np.shape(indices))


def unit_draws(words, shape, dtype):
    """Draws on [0, 1), before they are rounded down to `dtype`."""
    bits = 8 * dtype.itemsize
    used = {16: 16, 32: 24, 64: 53}[bits]
    indices = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return (draws(words, b"UNIF", indices, bits) >> (bits - used)).astype(np.float64) / 2**used


def round_down(x, dtype):
    nearest = np.asarray(x).astype(dtype)
    return wide(
        np.where(wide(nearest) > x, np.nextafter(nearest, np.asarray(-np.inf, dtype)), nearest)
    )


def dropout_mask(words, shape, rate, shared=()):
    own = tuple(1 if axis in shared else size for axis, size in enumerate(shape))
    indices = np.arange(np.prod(own, dtype=int)).reshape(own)
    return np.broadcast_to(
        draws(words, b"DROP", indices, 16) >= np.rint(np.float32(rate) * 65536), shape
    )
