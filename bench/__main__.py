"""Checks and times jax_ops beside plain JAX and its peers. With no GPU the cases are small.

Modes combine, and then compile side by side. A miss is flagged in the table. A case that fails,
gives a wrong result or is left out by --seconds makes the exit status 1.
"""

import argparse
import math
import os
import pathlib
import re
import sys
import time

from bench import NO_COMMAND_BUFFERS
from bench.harness import results
from bench.report import chart, tables

_MODES = {
    "cases": "each operator beside its floor, its target, plain JAX and the peers (the default)",
    "blocks": "convolutions with their neighbours, beside plain JAX and torch.compile",
    "elementwise": "the other operators inside five realistic expressions, beside plain JAX",
    "compile": "the time to trace and compile each operator with its gradient",
    "models": "a training step of whole models: wall time and peak memory",
    "serving": "a chunk of a streaming codec, and a step of decoding",
    "mesh": "the form that calls take on an Auto mesh, beside that on one GPU",
    "choice": 'convolutions under "auto", under "cuda" and in lax',
    "cliffs": "awkward shapes of each family, against the floor",
    "accuracy": "the error of dense convolutions against float64, ours and XLA's",
}
_PROFILED = {"cases", "blocks", "elementwise", "mesh", "choice", "cliffs"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add, path = parser.add_argument, pathlib.Path
    add("filter", nargs="?", default="", help="a regular expression to search case names for")
    modes = parser.add_argument_group("modes")
    for mode, text in _MODES.items():
        modes.add_argument(f"--{mode}", dest="modes", action="append_const", const=mode, help=text)
    who = parser.add_mutually_exclusive_group().add_argument
    who("--no-peers", dest="peers", action="store_false", help="skip PyTorch and its libraries")
    who("--only-peers", action="store_true", help="time them alone, to merge with --report")
    add(
        "--no-rivals",
        dest="rivals",
        action="store_false",
        help="skip plain JAX in --cases, --blocks, --elementwise, --models and --compile",
    )
    add("--small", action="store_true", help="run the small cases on a GPU too")
    add("--seconds", type=float, default=math.inf, help="start no case after so many seconds")
    add("--json", type=path, default=path("bench-results.json"), help="default: %(default)s")
    add("--chart", type=path, help="a PNG or SVG file; default: a PNG beside the JSON file")
    add(
        "--report",
        type=path,
        nargs="+",
        metavar="JSON",
        help="measure nothing: merge saved runs, print their tables and draw their chart",
    )
    choice = parser.add_argument_group("options of --choice").add_argument
    choice("--layers", type=path, metavar="JSON", help="others than the published layers")
    choice("--seed", type=int, default=0, help="of the random layers; default: %(default)s")
    choice("--wide", action="store_true", help="draw large ones of 128 to 1,024 channels")
    choice(
        "--parts",
        action="store_true",
        help='also time the forward pass and each gradient alone, under "cuda" and "xla"',
    )
    return parser


def _measure(args: argparse.Namespace) -> results.Results:
    deadline = time.monotonic() + args.seconds
    args.modes = args.modes or ["cases"]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peers share the GPU
    if _PROFILED & set(args.modes):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {NO_COMMAND_BUFFERS}".strip()
    from bench import modes  # JAX must find the environment set, and --report does without it

    return modes.run(args, deadline)


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    picture = args.chart or args.json.with_suffix(".png")
    try:
        measured = results.load(args.report) if args.report else _measure(args)
        print(tables.markdown(measured), flush=True)
        written = [] if args.report else [args.json]
        written += [picture] if chart.draw(measured, picture) else []
    except (OSError, ValueError, re.error) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    if written:
        print("Wrote", " and ".join(map(str, written)), file=sys.stderr)
    return 1 if measured.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
