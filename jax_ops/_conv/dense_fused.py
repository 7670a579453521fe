"""A dense or transposed layer with an activation on either side, a residual, or a path around it.

Each pass takes in what the selector expects to cost less than a pass of XLA's.
"""

import dataclasses
import math
from typing import Any

import jax
from jax import lax

from jax_ops._conv import choice
from jax_ops._conv.dense import Backward, Dense, DenseTranspose, InputGradient
from jax_ops._conv.geometry import Activation
from jax_ops._conv.neighbours import beside, pass_microseconds
from jax_ops._core import plans
from jax_ops._core.kernel import Arrays, Kernel, Run, accumulator, struct_of

_Pass = Dense | InputGradient
# Where XLA would run the plain dgrad, it may fuse its pass with the work beyond.
_MARGIN_OVER_XLA = 1.1
_DERIVATIVE = "the derivative of input_activation"


def _prologue(kernel: _Pass, x: jax.Array) -> jax.Array:
    return kernel.prologue(x)


def _with_sources(kernel: _Pass, sums: jax.Array, residual: Any, inputs: Any) -> jax.Array:
    wide = sums.astype(accumulator(sums.dtype))
    if inputs is None:
        return kernel.with_sources(wide, residual).astype(sums.dtype)
    # The barriers make it one pass. XLA would share float32 intermediates, through memory, with
    # the forward pass and with the sum for a bias.
    dx = kernel.with_sources(wide, residual, lax.optimization_barrier(inputs))
    return lax.optimization_barrier(dx.astype(sums.dtype))


def _unfused_microseconds(kernel: _Pass | Backward, *operands: Any) -> float:
    structs: list[Any] = [x if x is None else struct_of(x) for x in operands]
    try:
        if (
            isinstance(kernel, Dense)
            and kernel.activation.name
            and not kernel.preference(1, *structs)
        ):
            return plans.microseconds(kernel, *structs)  # the choice leaves out the epilogue
        return choice.microseconds(*kernel.which(1, *structs))
    except ValueError:  # no plan meets a wish
        return math.inf


@dataclasses.dataclass(frozen=True)
class FusedDense(Kernel):
    """Takes (x, weight, bias?, residual?), and gives y and, if it `hands_on`, x."""

    operator = "conv1d"
    linear_in = (3,)

    base: Dense | DenseTranspose
    activation: Activation  # of x
    hands_on: bool
    adds_x: bool  # the residual is x itself

    def activated(self, kernel: Any) -> Any:
        return dataclasses.replace(kernel, input_activation=self.activation)

    def u(self, x: jax.Array) -> jax.Array:
        """XLA makes it once, if both passes ask."""
        if not self.activation.name:
            return x
        return beside("input_activation", _prologue, self.activated(self.base), x)

    def convolve(self, run: Run, base: _Pass, operands: Arrays, needs_u: bool) -> Arrays:
        x, weight, bias, residual = operands
        y = base.signature(*jax.tree.map(struct_of, (x, weight, bias))).results[0]

        def call(takes_input: bool, takes_residual: bool) -> tuple[_Pass, Arrays]:
            sources = [residual, None] * takes_residual
            return self.activated(base) if takes_input else base, [weight, bias, *sources]

        def microseconds(option: tuple[bool, bool]) -> float:
            kernel, others = call(*option)
            own = (plans.microseconds if any(option) else _unfused_microseconds)(kernel, x, *others)
            return own - option[0] * pass_microseconds(x) - option[1] * pass_microseconds(y, 1)

        inputs = [False, True] if self.activation.name and not needs_u else [False]
        options = [(a, b) for a in inputs for b in ([False] if residual is None else [False, True])]
        takes_input, takes_residual = min(options, key=microseconds)
        kernel, others = call(takes_input, takes_residual)
        y, *rest = run(kernel, x if takes_input else self.u(x), *others)
        if residual is not None and not takes_residual:
            y = beside("residual", _with_sources, base, y, residual, None)
        return [y, *rest]

    def evaluate(self, run: Run, operands: Arrays) -> Arrays:
        return [
            self.convolve(run, self.base, operands, False)[0],
            operands[0] if self.hands_on else None,
        ]

    def unfused(
        self, run: Run, x: jax.Array, weight: jax.Array, bias: Any, residual: Any
    ) -> Arrays:
        y = self.base.unfused(run, self.u(x), weight, bias)[0]
        return [y if residual is None else y + residual, x if self.hands_on else None]

    def forward(self, run: Run, operands: Arrays) -> tuple[Arrays, Any]:
        (x, weight, bias, _), base = operands, self.base
        dy = base.signature(*jax.tree.map(struct_of, (x, weight, bias))).results[0]
        needs_u = not self.is_at_once(x, weight, dy, x if self.hands_on or self.adds_x else None)
        if isinstance(base, Dense):
            base = dataclasses.replace(base, saves=base.activation.name is not None)
        y, *before = self.convolve(run, base, operands, needs_u)
        return [y, x if self.hands_on else None], (x, weight, before[0] if before else None)

    def dgrad(self, x: Any) -> _Pass:
        if isinstance(self.base, Dense):
            return InputGradient(*self.base.shared, x.shape[self.base.geometry.length_axis])
        return Dense(*self.base.shared, upsamples=True)

    def pass_after(self, x: Any, skip: Any) -> float:
        """The microseconds that XLA takes for the derivative and the skip path."""
        return pass_microseconds(x, bool(self.activation.name) + (skip is not None))

    def dgrad_gain(self, x: Any, weight: Any, dy: Any, skip: Any) -> float:
        """The microseconds that a dgrad saves by taking in the derivative and the skip path."""
        dgrad, inputs = self.dgrad(x), x if self.activation.name else None
        fused = plans.microseconds(self.activated(dgrad), dy, weight, None, skip, inputs)
        if fused < math.inf and dgrad.preference(1, struct_of(dy), struct_of(weight), None):
            fused *= _MARGIN_OVER_XLA
        return _unfused_microseconds(dgrad, dy, weight, None) + self.pass_after(x, skip) - fused

    def loss_apart(self, x: Any, weight: Any, dy: Any) -> float:
        """The microseconds that two calls for the gradients lose to the best unfused way."""
        if not isinstance(self.base, Dense):
            return 0
        layer = self.base.layer(1, struct_of(x), struct_of(weight))
        if not choice.shares_backward(layer):
            return 0
        apart = sum(choice.microseconds(layer, which) for which in choice.GRADIENTS)
        return apart - choice.microseconds(layer, choice.Pass.BACKWARD)

    def backward_microseconds(self, x: Any, weight: Any, dy: Any, skip: Any) -> tuple[float, float]:
        """From the cotangent of the sums on: in one fused call, and with XLA's passes."""
        kernel = Backward(*self.base.shared, None)
        unfused = _unfused_microseconds(kernel, x, weight, dy)
        if self.activation.name or skip is not None:
            unfused += self.pass_after(x, skip) + bool(self.activation.name) * pass_microseconds(x)
        return plans.microseconds(self.activated(kernel), x, weight, dy, skip, None), unfused

    def is_at_once(self, x: Any, weight: Any, dy: Any, skip: Any) -> bool:
        """Whether one fused call should make all gradients, so that neither pass needs u."""
        if not isinstance(self.base, Dense) or not (self.activation.name or skip is not None):
            return False
        fused, unfused = self.backward_microseconds(x, weight, dy, skip)
        # The steps that it may take are all kernels, where XLA may be faster at one.
        layer = self.base.layer(1, struct_of(x), struct_of(weight))
        return fused < unfused and bool(self.activation.name or choice.shares_backward(layer))

    def pulls_back(self, x: Any, weight: Any, dy: Any, skip: Any) -> bool:
        """Whether that call should take dy back through the output's activation too."""
        kernel = self.activated(Backward(*self.base.shared, None, activation=self.base.activation))
        apart = min(self.backward_microseconds(x, weight, dy, skip)) + pass_microseconds(dy, 1)
        return plans.microseconds(kernel, x, weight, dy, skip, dy) < apart

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        (x, weight, before), (dy, skip), base = saved, cotangents, self.base
        if dy is None:
            return [skip, None, None, None]
        skip, dresidual = (dy, None) if self.adds_x and skip is None else (skip, dy)
        wants_both = wanted[0] and wanted[1]
        kernel = self.activated(Backward(*base.shared, wanted[2]))
        if wants_both and before is not None and self.pulls_back(x, weight, dy, skip):
            kernel = dataclasses.replace(kernel, activation=base.activation)
            return [*run(kernel, x, weight, dy, skip, before), dresidual]
        dy = base.through_activation(before, dy) if isinstance(base, Dense) else dy
        if wants_both and self.is_at_once(x, weight, dy, skip):
            return [*run(kernel, x, weight, dy, skip, None), dresidual]
        return [*self.gradients_apart(run, x, weight, dy, skip, wanted), dresidual]

    def gradients_apart(
        self, run: Run, x: jax.Array, weight: jax.Array, dy: jax.Array, skip: Any, wanted: Arrays
    ) -> Arrays:
        """The dgrad, or else XLA, takes in the activation's derivative and the skip path."""
        inputs = x if self.activation.name else None
        has_sources = takes = bool(wanted[0]) and (inputs is not None or skip is not None)
        if has_sources:
            loss = self.loss_apart(x, weight, dy) if wanted[1] else 0
            takes = self.dgrad_gain(x, weight, dy, skip) > loss
        u, others = self.u(x) if wanted[1] else x, [None if takes else wanted[0], *wanted[1:3]]
        dx, dweight, dbias = self.base.gradients(run, u, weight, dy, others)
        if takes:
            dx = run(self.activated(self.dgrad(x)), dy, weight, None, skip, inputs)[0]
        elif has_sources:
            what = "the sum with the skip path" if inputs is None else _DERIVATIVE
            dx = beside(what, _with_sources, self.activated(self.base), dx, skip, inputs)
        return [dx, dweight, dbias]
