"""What each kernel is worth: how much longer the best plans would take without it."""

import math
from collections.abc import Sequence

import tabulate

from bench.tuning.data import Record
from bench.tuning.fit import geometric_mean
from bench.tuning.layers import Layer
from jax_ops._core import plans


def _best(
    calls: dict[str, dict[str, float]], is_depthwise: bool, without: str | None
) -> list[float]:
    """Forward and backward. Infinite if no other plan was timed."""

    def fastest(call: str) -> float:
        times = calls.get(call, {}).items()
        others = (us for label, us in times if not (without and label.startswith(without)))
        return min(others, default=math.inf)

    apart = math.inf if is_depthwise else fastest("dgrad") + fastest("wgrad")
    return [fastest("fprop"), min(fastest("backward"), apart)]


def run(records: Sequence[Record]) -> None:
    layers: dict[Layer, dict[str, dict[str, float]]] = {}
    kernels = set()
    for record in records:
        layer, call, us = record.layer, record.call, {p.label: us for p, us in record.plans()}
        layers.setdefault(layer, {})[call] = us
        names = (plans.name_of(label) for label in us)
        for name in names:
            # A dense family's passes are kernels of their own.
            own = [name.split()[0], name.rpartition(" ")[0], *[name] * (not layer.is_depthwise)]
            kernels |= {(layer.is_depthwise, prefix) for prefix in own}
    rows = []
    for is_depthwise, kernel in sorted(kernels):
        ratios = [
            (slower / best, layer)
            for layer, calls in layers.items()
            if layer.is_depthwise == is_depthwise
            for best, slower in zip(
                *(_best(calls, is_depthwise, x) for x in (None, kernel)), strict=True
            )
            if slower > best
        ]
        rivalled = [ratio for ratio, _ in ratios if ratio < math.inf]
        worst = max(
            ((ratio, layer.name) for ratio, layer in ratios if not layer.is_random), default=None
        )
        rows.append(
            [
                ("depthwise " if is_depthwise else "dense ") + kernel,
                len(ratios),
                len(ratios) - len(rivalled),
                f"{geometric_mean(rivalled):.2f}" if rivalled else "",
                f"{worst[0]:.2f} ({worst[1]})" if worst else "",
            ]
        )
    headings = [
        "kernel",
        "passes that it wins",
        "with no timed rival",
        "the rival's time, on average",
        "at worst, in the benchmark",
    ]
    print(tabulate.tabulate(rows, headings, "github", disable_numparse=True))
