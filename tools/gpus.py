"""The GPUs that the emulator can stand for."""

# By compute capability: the bytes of shared memory that a block may have, and whether the module
# holds Hopper's instructions for it. The other GPUs are like one of these.
GPUS = {
    "8.0": (163 << 10, False),
    "8.6": (99 << 10, False),
    "9.0": (227 << 10, True),
    "10.0": (227 << 10, False),
}
