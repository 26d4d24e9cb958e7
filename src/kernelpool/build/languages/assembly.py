"""AMD assembly, through LLVM. Constants become symbols."""

import re
from pathlib import Path

from kernelpool.build.languages import Binary
from kernelpool.build.native import binary_of, definitions, fingerprint, lower, require_vendor
from kernelpool.errors import BuildError
from kernelpool.isa import containers
from kernelpool.isa.assemble import assemble
from kernelpool.isa.errors import AssemblyError
from kernelpool.manifest import Launch
from kernelpool.manifest.guarantees import Guarantees

__all__ = ["compile_launch", "fingerprint", "lower", "recipe"]


def recipe(launch: Launch, known: Guarantees) -> object:
    return None


def compile_launch(launch: Launch, known: Guarantees, arch: str) -> Binary:
    source = launch.source
    require_vendor(source, arch, "amd")
    symbols = [f".set {name}, {value}\n" for name, value in definitions(source).items()]
    try:
        image = assemble("".join(symbols) + containers.read_text(Path(source.path)), arch, source.path)
    except AssemblyError as error:
        line = re.compile(rf"(?<={re.escape(source.path)}:)\d+")
        raise BuildError(line.sub(lambda number: str(int(number[0]) - len(symbols)), str(error))) from None
    return binary_of(image, source, arch)
