"""Prints the plans of a few thousand layers on each emulated GPU."""

import argparse

from bench.tuning import layers
from jax_ops._core import plans
from tools.gpus import GPUS


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.plans", description=__doc__)
    parser.add_argument("--layers", type=int, default=1000, help="random ones of each kind")
    args = parser.parse_args()
    for layer in [*layers.of_benchmark(), *layers.drawn(args.layers, seed=0)]:
        for name, call in layer.calls().items():
            for model, gpu in GPUS.items():
                route = plans.route(*call, gpu)
                print(layer.name, name, model, " + ".join(step.label for step in route))


if __name__ == "__main__":
    main()
