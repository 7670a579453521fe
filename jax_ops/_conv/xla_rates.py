"""The microseconds on an H100 of each thing that `choice.xla_work` counts.

Each pair is for fprop or dgrad, and for wgrad. `python -m bench.tuning fit` writes the numbers.
"""

RATES = {
    "launch": (1.25, 6.8),
    "float32": (0.75, 7.8),
    "float32 dgrad": (1.5, 0),
    "stride": (1.15, 0.85),
    "taps": (1.05, 0),
    "weights": (0.9, 0),
    "channels first": (2.6, 1.2),
    "transposed": (0.77, 0.89),
    "uneven": (1.8, 0.55),
    "padded": (0.52, 0.37),
    "activated": (0.5, 0),
    "ragged": (4.3, 1.7),
    "ragged 16-bit": (2.7, 2.7),
    "widened": (1.25, 1.2),
    "read": (0.073, 0),
    "written": (0.45, 0.32),
    "products": (1.23, 1.2),
    "overlap": (0.5, 0),
    "wide products": (0, 0.56),
    "float32 products": (0, 0.88),
    "windows": (0.66, 0),
    "upsampled": (4.4, 0),
    "long sum": (3.6, 0),
    "split sum": (0, 4.2),
}
