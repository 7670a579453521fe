host_targets: dict[str, object]
device_targets: dict[str, object]
thin_terms: int  # with so few channels times taps, one kernel can make both gradients
slim_channels: int  # likewise with so few 16-bit channels in a group, on both sides
relay_sums: int  # likewise with so few float32 weights in a group
tiled_stride: int  # the longest stride whose depthwise backward pass goes by tiles

def driver_version() -> int: ...
def reduce_workspace(elements: int, outputs: int, results: int, f64: bool, /) -> int: ...
def depthwise_workspace(positions: int, sums: int, f64: bool, /) -> int: ...
def product_workspace(
    sets: int, outs: int, channels: int, taps: int, element_bytes: int, /
) -> int: ...
def correlation_workspace(windows: int, sums: int, f64: bool, /) -> int: ...
def dense_microseconds(
    sizes: tuple[int, int, int, int, int, int],
    steps: tuple[int, int, int],
    channels_last: bool,
    element_bytes: int,
    /,
) -> list[float]: ...
