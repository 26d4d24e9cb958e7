"""Kernels that are built already: cubins, fatbins, AMD code objects and offload bundles."""

from pathlib import Path

from kernelpool.build.languages import Binary
from kernelpool.build.native import binary_of, fingerprint, lower
from kernelpool.errors import BuildError
from kernelpool.isa import containers, cubin, nvidia
from kernelpool.isa.errors import naming
from kernelpool.manifest import Launch
from kernelpool.manifest.guarantees import Guarantees
from kernelpool.target import vendor_of

__all__ = ["compile_launch", "fingerprint", "lower", "recipe"]


def recipe(launch: Launch, known: Guarantees) -> object:
    return None


def compile_launch(launch: Launch, known: Guarantees, arch: str) -> Binary:
    path = launch.source.path
    data = containers.read_file(Path(path))
    with naming(path):
        held = containers.images(data)
        # Of an AMD bundle's entries for one chip, the one with the fewest demands has the shortest name.
        if fitting := [target for target in held if _runs_on(target, arch)]:
            return binary_of(held[max(fitting, key=lambda name: (-len(name), name))], launch.source, arch)
        is_fatbin = data.startswith(cubin.FATBIN_MAGIC) and vendor_of(arch) == "nvidia"
        if is_fatbin and (texts := nvidia.fatbin_ptx(data)):
            return binary_of(nvidia.assemble_ptx(texts[-1], arch, path), launch.source, arch)
    raise BuildError(f"{path} holds code for {', '.join(held) or 'no GPU'}, and none for {arch}")


def _runs_on(target: str, arch: str) -> bool:
    """A cubin also runs on later chips of its generation."""
    if vendor_of(target) == vendor_of(arch) == "nvidia":
        return target[:-1] == arch[:-1] and target <= arch
    return target.partition(":")[0] == arch
