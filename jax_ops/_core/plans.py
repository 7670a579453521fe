"""Asks the selector which plans would run a convolution, and lets tests force others."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jax_ops._core import gpus
from jax_ops._core.call import Call, fill, present
from jax_ops._core.extension import native
from jax_ops._core.gpus import Gpu
from jax_ops._core.kernel import Kernel, Struct, struct_of

# Of an H100 under load, on random data.
CYCLES_OF_MICROSECOND = 1620

_wish = jax.make_user_context("")


def forcing(wish: str) -> contextlib.AbstractContextManager[Any]:
    """Convolutions that are lowered in here take a plan that meets `wish`, or fail when they run.

    xla_ext/ops/conv/wish.h has the syntax.
    """
    return _wish(wish)


def forced() -> dict[str, str]:
    """The attribute that says so, if any."""
    return {"plan": _wish.value} if _wish.value else {}


def call_of(kernel: Kernel, *slots: Struct | None) -> tuple[Call, list[Struct]]:
    return Call(kernel, "cuda", tuple(x is not None for x in slots)), present(slots)


def buffers(call: Call, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The operands and the results as the handler sees them, with None in the empty slots."""
    return fill(call.slots, map(struct_of, operands)), call.buffers(operands)[0]


def direct(call: Call, operands: Sequence[Any], addresses: Iterable[int] | None = None) -> Any:
    """The call without XLA. To run, it needs the address of each of its `buffers` that exists."""
    rest = itertools.repeat(1) if addresses is None else iter(addresses)
    slots = (
        [x and (x.shape, x.dtype.name, x.dtype.itemsize, next(rest)) for x in side]
        for side in buffers(call, operands)
    )
    return native.Call(*slots, call.kernel.attributes(*call.structs(operands)))


def route(call: Call, operands: Sequence[Any], gpu: Gpu) -> list[Any]:
    """The plans that would run in turn. Each has a `label` and estimated `cycles`."""
    return native.plans(call.kernel.target, direct(call, operands), native.Gpu(*gpu[1:]), False)


def estimate(call: Call, operands: Sequence[Any]) -> float:
    """Microseconds on the GPU at hand, were it as large as the one that XLA was timed on."""
    steps = route(call, operands, gpus.at_hand().at_tuned_size())
    return sum(step.cycles for step in steps) / CYCLES_OF_MICROSECOND


def microseconds(kernel: Kernel, *slots: Any) -> float:
    """The same, and infinite if no plan can run the call."""
    try:
        return estimate(*call_of(kernel, *(x if x is None else struct_of(x) for x in slots)))
    except ValueError:
        return math.inf


def candidates(call: Call, operands: Sequence[Any], gpu: Gpu) -> list[Any]:
    """Every plan that could run the call alone."""
    return native.plans(call.kernel.target, direct(call, operands), native.Gpu(*gpu[1:]), True)


def name_of(label: str) -> str:
    """The family, its kernel if it has several, and the pass."""
    return " ".join(word for word in label.split() if "=" not in word)
