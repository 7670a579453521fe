"""Times many plans of many layers, and fits the selector's rates to those times."""

import argparse
import pathlib

from bench.tuning import data, fit, layers, worth
from jax_ops._core import gpus


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.tuning", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    timed = commands.add_parser("measure", help="time plans and XLA on this GPU")
    timed.add_argument("output", type=pathlib.Path, help="a .jsonl.gz file")
    timed.add_argument("--commit", required=True, help="the one that is measured")
    timed.add_argument("--layers", type=int, default=600, help="random ones of each kind")
    timed.add_argument("--seed", type=int, default=0)
    timed.add_argument("--seconds", type=float, default=150, help="for the plans, and for XLA")
    timed.add_argument("--kind", choices=layers.KINDS, default="plain", help="of the layers")
    fitted = commands.add_parser("fit", help="rewrite rates.h and xla_rates.py from the times")
    fitted.add_argument("only", nargs="?", default="", help='such as "depthwise|single_wave|xla"')
    fitted.add_argument("--rounds", type=int, default=10, help="the best one is kept")
    fitted.add_argument("--fused", action="store_true", help="only the neighbours' rates")
    fitted.add_argument("--card", default=gpus.TUNED.name, help="as the files' names begin")
    commands.add_parser("worth", help="print what would be lost without each kernel")
    args = parser.parse_args(argv)
    if args.command == "measure":
        from bench.tuning import measure

        measure.run(args.output, args.commit, args.layers, args.seed, args.seconds, args.kind)
    elif args.command == "fit":
        fit.run(data.load(args.card), args.only, args.rounds, args.fused)
    else:
        worth.run(data.load())


if __name__ == "__main__":
    main()
