"""PTX, through ptxas."""

from pathlib import Path

from kernelpool.build.languages import Binary
from kernelpool.build.native import binary_of, fingerprint, lower, require_vendor
from kernelpool.errors import BuildError
from kernelpool.isa import containers, nvidia
from kernelpool.isa.errors import AssemblyError
from kernelpool.manifest import Launch
from kernelpool.manifest.guarantees import Guarantees

__all__ = ["compile_launch", "fingerprint", "lower", "ptx", "recipe"]


def recipe(launch: Launch, known: Guarantees) -> object:
    return nvidia.tool("ptxas").stat().st_size  # stands for its version, which takes a process to ask for


def ptx(launch: Launch, known: Guarantees, arch: str) -> str:
    return containers.read_text(Path(launch.source.path))


def compile_launch(launch: Launch, known: Guarantees, arch: str) -> Binary:
    require_vendor(launch.source, arch, "nvidia")
    try:
        image = nvidia.assemble_ptx(ptx(launch, known, arch), arch, launch.source.path)
    except AssemblyError as error:
        raise BuildError(str(error)) from None
    return binary_of(image, launch.source, arch)
