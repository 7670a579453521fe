"""The custom calls that a function lowers to, in a form that can be changed and run."""

from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from jax_ops._core.kernel import Struct


class CustomCall(NamedTuple):
    target: str
    operands: list[Struct]
    results: list[Struct]
    attributes: dict

    def run(self, rng):
        """Calls the handler with nothing in between, on operands of random bytes."""
        operands = [
            np.frombuffer(rng.bytes(nbytes(x)), x.dtype).reshape(x.shape) for x in self.operands
        ]
        results = [jax.ShapeDtypeStruct(*y) for y in self.results]
        call = jax.ffi.ffi_call(self.target, results, has_side_effect=True)
        with jax.enable_x64():
            program = jax.jit(lambda *xs: call(*xs, **self.attributes))
            return jax.block_until_ready(program(*operands))


def nbytes(buffer):
    return int(np.prod(buffer.shape, dtype=object)) * buffer.dtype.itemsize


def calls_of(function, *args):
    calls, original = [], jax.ffi.ffi_lowering

    def recording(target, **options):
        def rule(ctx, *operands, **attributes):
            sides = (
                [Struct(x.shape, x.dtype) for x in side] for side in (ctx.avals_in, ctx.avals_out)
            )
            calls.append(CustomCall(target, *sides, attributes))
            return original(target, **options)(ctx, *operands, **attributes)

        return rule

    with mock.patch.object(jax.ffi, "ffi_lowering", recording):
        jax.jit(lambda *xs: function(*xs)).trace(*args).lower(lowering_platforms=("cuda",))
    return calls
