"""The microseconds on an H100 of each thing that `choice.xla_work` counts.

Each pair is for fprop or dgrad, and for wgrad. `python -m bench.tuning fit` writes the numbers.
"""

RATES = {
    "launch": (1.25, 10.7),
    "float32": (0.75, 0.869),
    "float32 dgrad": (1.5, 0),
    "stride": (1.15, 1.23),
    "taps": (1.05, 0),
    "weights": (0.9, 0),
    "channels first": (2.6, 0.535),
    "transposed": (0.77, 0.777),
    "uneven": (1.8, 0.576),
    "padded": (0.52, 0.587),
    "activated": (0.5, 1.25),
    "ragged": (4.3, 2.05),
    "ragged 16-bit": (2.7, 2.77),
    "widened": (1.25, 2.18),
    "read": (0.073, 0),
    "written": (0.45, 0.401),
    "products": (1.23, 0.567),
    "overlap": (0.5, 0),
    "far products": (0.717, 0),
    "wide products": (0, 0.428),
    "float32 products": (0, 1.55),
    "windows": (0.66, 0),
    "upsampled": (4.4, 0),
    "long sum": (3.6, 0),
    "split sum": (0, 5.12),
}
