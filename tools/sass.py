"""Prints, for each kernel of a built module, a hash of its SASS, its registers and its spills."""

import argparse
import hashlib
import pathlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from importlib import metadata

from elftools.elf.elffile import ELFFile

from jax_ops._core.extension import native

_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)")


def _cuobjdump(*arguments: object, folder: str | None = None) -> str:
    package = metadata.distribution("nvidia-cuda-cuobjdump")
    command = [str(word) for word in (package.locate_file("nvidia/cu13/bin/cuobjdump"), *arguments)]
    return subprocess.check_output(command, cwd=folder, text=True)


def _kernels(cubin: pathlib.Path) -> Iterator[str]:
    with cubin.open("rb") as file:
        sections = {section.name: section for section in ELFFile(file).iter_sections()}
        for name, registers, stack in _USAGE.findall(_cuobjdump("--dump-resource-usage", cubin)):
            code = hashlib.sha256(sections[f".text.{name}"].data()).hexdigest()
            yield f"{code[:12]} registers={registers:<3} stack={stack:<4} {name}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.sass", description=__doc__)
    parser.add_argument("module", nargs="?", type=pathlib.Path, default=native.__file__)
    parser.add_argument("--arch", default="sm_90", help="sm_90 takes in sm_90a")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _cuobjdump("--extract-elf", "all", args.module.resolve(), folder=folder)
        cubins = pathlib.Path(folder).glob(f"*.{args.arch}*.cubin")
        mangled = "\n".join(line for cubin in cubins for line in _kernels(cubin))
    lines = subprocess.check_output(["c++filt", "--no-params"], input=mangled, text=True)
    named = lines.replace("jax_ops::", "").splitlines()
    print(*sorted(named, key=lambda line: line.split(maxsplit=3)[3]), sep="\n")


if __name__ == "__main__":
    main()
