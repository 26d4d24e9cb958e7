"""What the `isa` commands take in place of a binary: a file, a source, or a kernel of the pool."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from kernelpool.cli._output import note
from kernelpool.errors import KernelpoolError
from kernelpool.isa import containers, cubin, nvidia
from kernelpool.isa.assemble import assemble
from kernelpool.isa.errors import naming
from kernelpool.isa.listing import Listing, listings
from kernelpool.manifest import Kernel, Manifest
from kernelpool.target import Target

AMD_SOURCES = (".s", ".S", ".asm", ".amdgcn")
_TYPICAL_CUS = 128
_FILE_SUFFIXES = (*AMD_SOURCES, ".", ".co", ".hsaco", ".cubin", ".fatbin", ".ptx")


class Input(NamedTuple):
    image: bytes
    entry: str | None = None
    threads: int | None = None
    dynamic_shared: int = 0


def is_pool_name(name: str) -> bool:
    from kernelpool.problem import problem_types

    op, _, rest = name.partition(".")
    return op in problem_types() and f".{rest}" not in _FILE_SUFFIXES and not os.access(name, os.F_OK)


def pool_manifest(name: str, target: str | None) -> tuple[Manifest, str]:
    from kernelpool.runtime import catalogue

    if not target:
        raise KernelpoolError(f"{name} names a kernel of the pool; give it a target, as in --target gfx942")
    op, _, family = name.partition(".")
    kernel = _first_of(op, family, target) if family in catalogue.families(op) else catalogue.find(name)
    if not isinstance(kernel, Manifest):
        raise KernelpoolError(f"{name} is a Python callable, which has no binary of its own")
    return kernel, target


def _first_of(op: str, family: str, arch: str) -> Kernel:
    """A built-in family stands for its first guess on the op's first sample that it has one for."""
    from kernelpool.runtime import catalogue
    from kernelpool.runtime.op import op_named

    target = Target(arch, "any", _TYPICAL_CUS)
    for problem in op_named(op).samples:
        for kernel in catalogue.members(family, problem.native(target), target):
            note(f"{op}.{family} stands for {kernel.name}")
            return kernel
    raise KernelpoolError(f"{op}.{family} has no kernel for {arch}")


def inputs(name: str, target: str | None) -> list[Input]:
    """One for a file, and one for each launch of a pool kernel."""
    if is_pool_name(name):
        from kernelpool.build import build

        built = build(*pool_manifest(name, target))
        return [
            Input(image, launch.source.entry, math.prod(launch.block), launch.shared)
            for image, launch in zip(built.images, built.manifest.launches, strict=True)
        ]
    path = Path(name)
    if path.suffix == ".ptx":
        return [Input(nvidia.assemble_ptx(containers.read_text(path), target, name))]
    if path.suffix in AMD_SOURCES:
        return [Input(assemble(containers.read_text(path), target, name))]
    return [Input(containers.load(path, target))]


def one_image(name: str, target: str | None, kernel: str | None = None) -> bytes:
    found = [each for each in inputs(name, target) if kernel is None or each.entry in (kernel, None)]
    if len({each.image for each in found}) != 1:
        entries = ", ".join(str(each.entry) for each in inputs(name, target))
        raise KernelpoolError(f"{name} launches {entries}; choose one with --kernel")
    return found[0].image


def kernels(name: str, target: str | None, kernel: str | None) -> list[tuple[Listing, Input]]:
    with naming(name):
        found = [(listing, each) for each in inputs(name, target) for listing in listings(each.image)]
    found = [(listing, each) for listing, each in found if each.entry in (listing.name, None)]
    chosen = [pair for pair in found if pair[0].name == kernel] or [
        p for p in found if (kernel or "") in p[0].name
    ]
    if not chosen:
        names = ", ".join(listing.name for listing, _ in found) or "none"
        raise KernelpoolError(
            f"{name}: there is no kernel{f' like {kernel}' if kernel else ''}; it has {names}"
        )
    return chosen


def ptx_of(name: str, target: str | None, kernel: str | None) -> str:
    if is_pool_name(name):
        from kernelpool.build.built import units_of
        from kernelpool.build.languages import language

        units = [u for u in units_of(*pool_manifest(name, target)) if kernel in (u.launch.source.entry, None)]
        modules = [
            (language(unit.launch.source.language), unit) for unit in units if unit.arch.startswith("sm_")
        ]
        texts = [each.ptx(u.launch, u.known, u.arch) for each, u in modules if hasattr(each, "ptx")]
    else:
        data = containers.read_file(Path(name))
        texts = nvidia.fatbin_ptx(data) if data.startswith(cubin.FATBIN_MAGIC) else []
        texts = [
            text for text in texts if not target or (nvidia.ptx_target(text) or "").rstrip("af") == target
        ]
    if len(set(texts)) != 1:
        advice = "several PTX modules; choose one with --target or --kernel" if texts else "no PTX"
        raise KernelpoolError(f"{name}: it has {advice}")
    return texts[0]
