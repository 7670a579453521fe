"""How a convolution is spread over Explicit mesh axes, when its devices must exchange data."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops._conv.geometry import Geometry
from jax_ops._conv.neighbours import Neighbours
from jax_ops._core.kernel import are_positive
from jax_ops._core.sharding import MeshAxes, mesh_axes


def names_of(array: Any, axis: int) -> MeshAxes:
    return mesh_axes(jax.typeof(array).sharding.spec[axis])


def labels(
    geometry: Geometry, neighbours: Neighbours, batch: int | None, by_channel: bool
) -> list[Any]:
    """Of x, weight, bias and neighbours, for `agreed`, where the devices exchange nothing."""
    channel = "channel" if by_channel and not neighbours.has_parts else None
    signal = geometry.ordered(batch, channel, None)
    return [
        signal,
        (channel, None, None),
        (channel,),
        neighbours.described(signal, signal, (channel,)),
    ]


class Layout(NamedTuple):
    """The mesh axes over which each axis is sharded."""

    mesh: Any
    geometry: Geometry
    batch: MeshAxes
    length: MeshAxes
    ins: MeshAxes = ()
    outs: MeshAxes = ()

    @classmethod
    def of(cls, x: Any, geometry: Geometry, halo: int | None, stride: int = 1) -> "Layout":
        """With x's batch, and its length if each piece is whole strides and longer than `halo`."""
        mesh, size = jax.typeof(x).sharding.mesh, x.shape[geometry.length_axis]
        whole, names = cls(mesh, geometry, names_of(x, 0), ()), names_of(x, geometry.length_axis)
        if halo is None or not names or not are_positive(*x.shape):
            return whole
        piece = size // whole.count(names)
        # `ppermute` numbers the devices in the mesh's order of axes, whatever it is given.
        is_ordered = list(names) == sorted(names, key=mesh.axis_names.index)
        return (
            whole._replace(length=names)
            if is_ordered and piece > halo and piece % stride == 0
            else whole
        )

    def count(self, names: MeshAxes) -> int:  # type: ignore[override]
        return math.prod(self.mesh.shape[name] for name in names)

    def depthwise(self, x: Any, neighbours: Neighbours) -> "Layout":
        names = () if neighbours.has_parts else names_of(x, self.geometry.channel_axis)
        return self._replace(ins=names, outs=names)

    def signal(self, channels: MeshAxes) -> P:
        return spec(*self.geometry.ordered(self.batch, channels, self.length))

    def state(self) -> P:
        return self._replace(length=()).signal(self.ins)

    def of_neighbours(self, neighbours: Neighbours) -> Neighbours:
        return neighbours.described(self.signal(self.ins), self.signal(self.outs), spec(self.ins))

    def run(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        specs: Sequence[Any],
        out_specs: Any,
    ) -> Any:
        """`function` of each device's pieces. An argument that is None ignores its spec."""
        own = tuple(None if arg is None else s for arg, s in zip(args, specs, strict=True))
        place = lambda x, s: jax.reshard(x, NamedSharding(self.mesh, s))
        names = {*self.batch, *self.length, *self.ins, *self.outs}
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=own, out_specs=out_specs, axis_names=names
        )
        return mapped(*jax.tree.map(place, tuple(args), own))

    def passed(self, piece: jax.Array, step: int, edge: Any) -> jax.Array:
        """The `piece` of the device `step` before this one along the length, or else `edge`.

        With no `edge`, the devices make a ring.
        """
        count = self.count(self.length)
        ring = [(source, (source + step) % count) for source in range(count)]
        received = lax.ppermute(piece, self.length, ring)
        is_edge = lax.axis_index(self.length) == (0 if step > 0 else count - 1)
        return received if edge is None else jnp.where(is_edge, edge, received)


def spec(*axes: MeshAxes) -> P:
    return P(*(names or None for names in axes))
