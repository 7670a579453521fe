"""The GPUs that the emulator can stand for."""

from jax_ops._core.gpus import H100, Gpu

GPUS = {
    "H100": H100,
    "H100-PCIe": Gpu("NVIDIA H100 PCIe", 114, 227 << 10, 8, True),
    # The smallest slice of an H100 PCIe, with less room for clusters than any is known to have.
    "MIG": Gpu("NVIDIA H100 PCIe MIG 1g.10gb", 14, 227 << 10, 2, True),
    "A100": Gpu("NVIDIA A100", 108, 163 << 10, 1, False),
    "L4": Gpu("NVIDIA L4", 58, 99 << 10, 1, False),
    "B200": Gpu("NVIDIA B200", 148, 227 << 10, 1, False),
    "RTX-5090": Gpu("NVIDIA GeForce RTX 5090", 170, 99 << 10, 1, False),
}
