"""The kernels of a depthwise convolution with its neighbours."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_ops._conv import halo
from jax_ops._conv.depthwise import Depthwise, DepthwiseBackward
from jax_ops._conv.geometry import Activation, Geometry
from jax_ops._conv.neighbours import Neighbours, Span
from jax_ops._conv.slots import MAX_SPLIT, Gradients, Operands, part_slots
from jax_ops._conv.trim import pad_length
from jax_ops._core import dispatch
from jax_ops._core.call import present
from jax_ops._core.kernel import Arrays, Axes, Kernel, Result, Run, Signature, accumulator
from jax_ops._core.zeros import zeros_like


class Slices(NamedTuple):
    """One value for each neighbour that may be some channels of x."""

    input: Any
    input_gate: Any = None
    gate: Any = None
    residual: Any = None


@dataclasses.dataclass(frozen=True)
class _Fused(Kernel):
    operator = "conv1d"
    has_plans = True

    base: Depthwise
    neighbours: Neighbours  # without its arrays

    @property
    def geometry(self) -> Geometry:
        return self.base.geometry

    @property
    def spans(self) -> Slices:
        own = self.neighbours
        return Slices(own.input_slice or Span(), own.input_gate, own.gate, own.residual)

    def channels(self, x: Any) -> int:
        return len(self.spans.input.within(x.shape[self.geometry.channel_axis]))

    def labels(self) -> Operands:
        signal, _, channel, *_ = unfused = self.base.labels()
        labels: list[Axes] = [*unfused, signal, signal, signal, channel, channel]
        if self.neighbours.has_parts:
            labels = [tuple(None if name == "channel" else name for name in own) for own in labels]
        return Operands(*labels)

    def halo(self, *operands: Any) -> int | None:
        return halo.positions(self, self.geometry, self.channels(operands[0]), *operands)

    def attributes(self, *operands: Any) -> dict[str, Any]:
        return {
            **self.base.attributes(),
            **(self.neighbours.input_activation or Activation()).as_input(),
            **({"channels": self.channels(operands[0])} if self.neighbours.input_slice else {}),
            "slices": tuple(span.start if span else -1 for span in self.spans),
        }


@dataclasses.dataclass(frozen=True)
class FusedDepthwise(_Fused):
    """Its results are y's first part, the next state?, y's further parts? and x?."""

    target = Depthwise.target

    @classmethod
    def of(cls, base: Depthwise, neighbours: Neighbours) -> "FusedDepthwise":
        return cls(base, Operands().put_in(neighbours))

    def fused(self, *filled: bool) -> Sequence[str]:
        return Operands(*(flag or None for flag in filled)).put_in(self.neighbours).parts

    def part_shapes(self, own: Operands) -> list[tuple[int, ...]]:
        outs, width = own.weight.shape
        sizes = self.neighbours.split or [outs]
        return [self.geometry.out_shape(own.x.shape, size, width) for size in sizes]

    def signature(self, *operands: Any) -> Signature:
        own, labels = Operands(*operands), self.labels()
        parts = [Result(shape, own.x.dtype, labels.x) for shape in self.part_shapes(own)]
        following = Result(own.state.shape, own.x.dtype, labels.state) if self.base.step else None
        first, *rest = part_slots(parts)
        return Signature(labels, [first, following, *rest])

    def around(self, convolve: Any, own: Operands) -> Arrays:
        """The neighbours in plain JAX, around a function of the unfused operands."""
        neighbours = own.put_in(self.neighbours)
        u = neighbours.before(own.x, self.geometry).astype(own.x.dtype)
        y, following = convolve(*own.unfused(u))
        first, *rest = part_slots(neighbours.after(own.x, y, self.geometry))
        return [first, following, *rest]

    def plain(self, *operands: Any) -> Arrays:
        return self.around(self.base.plain, Operands(*operands))

    def evaluate(self, run: Run, operands: Arrays) -> Arrays:
        return [*run(self, *operands), operands[0] if self.neighbours.hands_on else None]

    def unfused(self, run: Run, *operands: Any) -> Arrays:
        results = self.around(lambda *slots: self.base.unfused(run, *slots), Operands(*operands))
        return [*results, operands[0] if self.neighbours.hands_on else None]

    def with_halos(self, run: Run, count: int, operands: Arrays) -> Arrays:
        own = Operands(*operands)
        ends = halo.Halos(self.geometry, count, own.x, own.put_in(self.neighbours))
        return run(self, *own._replace(state=ends.states(own.state)))

    def gradient_call(
        self, own: Operands, dys: Arrays, skip: Any, wanted: Operands
    ) -> tuple["FusedBackward", Arrays, Slices]:
        """The kernel, its operands, and the channels of x to which dx and the rest are added."""
        count = own.x.shape[self.geometry.channel_axis]
        spans = Slices(*(span.within(count) if span and wanted.x else None for span in self.spans))
        if skip is None and spans.residual and spans.residual == spans.input and len(dys) == 1:
            skip, spans = dys[0], spans._replace(residual=None)
        ordered = sorted(present(spans), key=lambda span: span.start)
        are_adjacent = all(a.stop == b.start for a, b in itertools.pairwise(ordered))
        placed, apart = (spans, Slices(None)) if are_adjacent else (Slices(spans.input), spans)
        has_gaps = self.neighbours.leaves_gaps and are_adjacent
        first = 0 if has_gaps else min((span.start for span in present(placed)), default=0)
        asked = Gradients.of(wanted)._replace(
            input_gate=apart.input_gate or wanted.input_gate, gate=apart.gate or wanted.gate
        )
        kernel = FusedBackward(
            dataclasses.replace(self.base, step=False),
            self.neighbours.replace(residual=None, hands_on=False, leaves_gaps=has_gaps),
            Gradients(*map(bool, asked)),
            Slices(*(span.start - first if span else -1 for span in placed)),
        )
        slots = own._replace(residual=skip if wanted.x else None).for_backward(dys)
        return kernel, slots, apart._replace(input=range(first, count))

    def gradients(
        self, run: Run, own: Operands, dys: Arrays, skip: Any, wanted: Operands
    ) -> Operands:
        """Given the cotangents of all the parts of y, and of the x that was handed on."""
        kernel, slots, spans = self.gradient_call(own, dys, skip, wanted)
        made = Gradients(*run(kernel, *slots)) if any(kernel.wanted) else Gradients()
        axis = self.geometry.channel_axis
        dy, count = lax.concatenate(dys, axis), own.x.shape[axis]
        terms = [
            pad_length(term, axis, span.start, count - span.start - term.shape[axis])
            for term, span in zip((made.x, made.input_gate, made.gate, dy), spans, strict=True)
            if span and term is not None and wanted.x
        ]
        dx = sum(terms[1:], terms[0]) if terms else None
        return Operands(**made._replace(x=dx)._asdict(), residual=dy)

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Arrays) -> Arrays:
        own, (first, dfollowing, *rest, skip) = Operands(*saved), cotangents
        gradients = Operands(skip)
        if given := present([first, *rest]):
            parts = zip(self.part_shapes(own), [first, *rest], strict=False)
            dys = [zeros_like(given[0], shape) if dy is None else dy for shape, dy in parts]
            gradients = self.gradients(run, own, dys, skip, Operands(*wanted))
        if dfollowing is None:
            return gradients
        following = lambda *operands: dispatch.run(self, *operands, implementation="xla")[1]
        extras = jax.vjp(following, *saved)[1](dfollowing)
        return [
            extra if term is None else term if extra is None else term + extra.astype(term.dtype)
            for term, extra in zip(gradients, extras, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class FusedBackward(_Fused):
    """Takes `Operands.for_backward`, whose residual it adds to dx, and gives `Gradients`."""

    target = DepthwiseBackward.target
    workspace_slot = 4

    wanted: Gradients  # of bools
    placed: Slices  # the channel of dx at which each one's gradient begins, or -1

    def fused(self, *filled: bool) -> Sequence[str]:
        own, _ = Operands.of_backward([flag or None for flag in filled])
        return own.put_in(self.neighbours).parts

    def signature(self, *operands: Any) -> Signature:
        (own, _), labels, geometry = Operands.of_backward(operands), self.labels(), self.geometry
        x, channels, (outs, width) = own.x, self.channels(own.x), own.weight.shape

        def like_x(size: int) -> Result:
            shape = geometry.ordered(x.shape[0], size, x.shape[geometry.length_axis])
            return Result(shape, x.dtype, labels.x)

        summed = lambda array, axes: array and Result(array.shape, array.dtype, axes, summed=True)
        sizes = zip(Slices(channels, channels, outs, outs), self.placed, strict=True)
        filled = sum(size for size, start in sizes if start >= 0)
        results = Gradients(
            x=like_x(x.shape[geometry.channel_axis] if self.neighbours.leaves_gaps else filled),
            weight=summed(own.weight, labels.weight),
            bias=summed(own.bias, labels.bias),
            state=own.state and Result(own.state.shape, x.dtype, labels.state),
            input_gate=like_x(channels),
            gate=Result(geometry.out_shape(x.shape, outs, width), x.dtype, labels.x),
            alpha=summed(own.alpha, labels.alpha),
            beta=summed(own.beta, labels.beta),
        )
        return Signature(labels.for_backward([labels.x] * MAX_SPLIT), results.only(self.wanted))

    def attributes(self, *operands: Any) -> dict[str, Any]:
        gaps = {"leaves_gaps": True} if self.neighbours.leaves_gaps else {}
        return super().attributes(*operands) | {"gradient_slices": tuple(self.placed), **gaps}

    def workspace(self, instances: int, *operands: Any) -> int:
        (own, dys), results = Operands.of_backward(operands), self.signature(*operands).results
        count = sum(math.prod(y.shape) for y in present(results) if y.summed)
        return self.base.partial_bytes(instances * count, own.x, dys[0])

    def with_halos(self, run: Run, count: int, operands: Arrays) -> Arrays:
        own, dys = Operands.of_backward(operands)
        ends = halo.Halos(self.geometry, count, own.x, own.put_in(self.neighbours))
        kernel = dataclasses.replace(self, wanted=self.wanted._replace(state=True))
        slots = own._replace(state=ends.states(own.state)).for_backward(dys)
        made = Gradients(*run(kernel, *slots))
        dstate, dinput, down = ends.gradients(own.state, made.state)
        dx = made.x
        for end, channel in zip((dinput, down.input_gate), self.placed, strict=False):
            dx = dx if channel < 0 else ends.add(dx, end, channel)
        plus = lambda total, term: total if total is None else total + term.astype(total.dtype)
        return made._replace(
            x=dx,
            state=dstate,
            input_gate=ends.add(made.input_gate, down.input_gate)
            if self.wanted.input_gate
            else None,
            alpha=plus(made.alpha, down.alpha),
            beta=plus(made.beta, down.beta),
        ).only(self.wanted)

    def joined(self, x: jax.Array, gradients: Slices) -> jax.Array | None:
        """dx: those of the `gradients` that are `placed` in it, side by side."""
        axis, pairs = self.geometry.channel_axis, zip(self.placed, gradients, strict=True)
        if not (pieces := {start: piece for start, piece in pairs if start >= 0}):
            return None
        dx, low = lax.concatenate([pieces[start] for start in sorted(pieces)], axis), min(pieces)
        if not self.neighbours.leaves_gaps:
            return dx
        return pad_length(dx, axis, low, x.shape[axis] - low - dx.shape[axis])

    def plain(self, *operands: Any) -> Arrays:
        own, dys = Operands.of_backward(operands)
        x, axis, wide = own.x, self.geometry.channel_axis, accumulator(own.x.dtype)
        arrays = own._replace(residual=None).put_in(self.neighbours).cut_from(x, axis)

        def convolve(signal: jax.Array, weight: jax.Array, *others: Any) -> jax.Array:
            bias, state, neighbours = others
            u = neighbours.before(signal, self.geometry).astype(x.dtype)
            y = self.base.convolve(u, weight, bias, state, own.taps)
            return y if neighbours.gate is None else y * neighbours.gate

        signal, arrays = self.spans.input.of(x, axis), arrays.replace(input_slice=None)
        point = signal, own.weight, own.bias, own.state, arrays
        point = jax.tree.map(lambda array: array.astype(wide), point)
        dy = lax.concatenate(dys, axis).astype(wide)
        dinput, dweight, dbias, dstate, down = jax.vjp(convolve, *point)[1](dy)
        dinput = dinput if own.residual is None else dinput + own.residual.astype(wide)
        dx = self.joined(x, Slices(dinput, down.input_gate, down.gate, dy))
        made = Operands(dx, dweight, dbias, dstate).taken_from(down)
        return Gradients.of(made).only(self.wanted)
