"""The GPU that plans and estimates are made for."""

import functools
from typing import NamedTuple

from jax_ops._core import extension


class Gpu(NamedTuple):
    """After the name, the fields of `Gpu` in xla_ext/device/runtime.h."""

    name: str
    multiprocessors: int
    shared_bytes: int
    max_cluster: int
    is_hopper: bool

    @property
    def is_tuned(self) -> bool:
        return self[1:] == TUNED[1:]

    def at_tuned_size(self) -> "Gpu":
        """For estimates that are compared with XLA's, which know of no other size."""
        return self._replace(multiprocessors=TUNED.multiprocessors)


H100 = Gpu("an H100 (assumed)", 132, 232448, 8, True)

# The one whose times the rates were fitted to. `python -m bench.tuning fit` writes the numbers.
TUNED = Gpu("H100", 132, 232448, 8, True)


@functools.cache
def _described(name: str, ordinal: int) -> Gpu:
    return Gpu(name, *extension.native.gpu_of(ordinal).astuple())


def at_hand() -> Gpu:
    """The first local GPU if it can run the kernels, and otherwise an H100."""
    devices = extension.local_gpus()
    if not devices or extension.cuda_obstacle():
        return H100
    return _described(devices[0].device_kind, devices[0].local_hardware_id)
