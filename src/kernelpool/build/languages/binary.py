"""Binaries that are built already: AMD code objects, cubins, and the containers that hold them."""

import hashlib
from pathlib import Path

from kernelpool.build.atomics import has_float_atomics
from kernelpool.build.languages import Binary
from kernelpool.isa import containers
from kernelpool.isa.errors import naming
from kernelpool.isa.listing import listings
from kernelpool.manifest import Launch, Source, Workspace
from kernelpool.manifest.guarantees import Guarantees


def fingerprint(source: Source) -> str:
    return hashlib.sha256(containers.read_file(Path(source.path))).hexdigest()


def recipe(launch: Launch, known: Guarantees) -> object:
    return None


def compile_launch(launch: Launch, known: Guarantees, arch: str) -> Binary:
    source = launch.source
    image = containers.load(Path(source.path), arch)
    with naming(source.path):
        lines = [
            line.text for kernel in listings(image) if kernel.name == source.entry for line in kernel.lines
        ]
    return Binary(image, has_float_atomics("\n".join(lines)))


def lower(launch: Launch, known: Guarantees, binary: Binary) -> tuple[Launch, list[Workspace]]:
    return launch, []
