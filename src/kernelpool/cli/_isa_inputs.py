"""What the `isa` commands take in place of a binary: a file, a source, or a kernel of the pool."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelpool.cli._output import note
from kernelpool.errors import KernelpoolError
from kernelpool.isa import codeobject, containers, cubin, nvidia
from kernelpool.isa.assemble import assemble, assemble_into
from kernelpool.isa.codeobject import CodeObject
from kernelpool.isa.errors import AssemblyError, naming
from kernelpool.isa.listing import Listing, listings
from kernelpool.isa.targets import arch_of
from kernelpool.manifest import Kernel, Manifest
from kernelpool.target import AMD_ARCHS, Target

AMD_SOURCES = (".s", ".S", ".asm", ".amdgcn")
_TYPICAL_CUS = 128
_FILE_SUFFIXES = (*AMD_SOURCES, ".co", ".hsaco", ".hipfb", ".cubin", ".fatbin", ".ptx")


class Input(NamedTuple):
    image: bytes
    entry: str | None = None
    threads: int | None = None
    dynamic_shared: int = 0


def is_pool_name(name: str) -> bool:
    from kernelpool.problem import problem_types

    op, _, rest = name.partition(".")
    is_file = not rest or name.endswith(_FILE_SUFFIXES) or os.access(name, os.F_OK)
    return op in problem_types() and not is_file


def pool_manifest(name: str, target: str | None) -> tuple[Manifest, str]:
    from kernelpool.runtime import catalogue

    if not target:
        raise KernelpoolError(f"{name} names a kernel of the pool; give it a target, as in --target gfx942")
    op, _, family = name.partition(".")
    arch = arch_of(target)
    kernel = _first_of(op, family, arch) if family in catalogue.families(op) else catalogue.find(name)
    if not isinstance(kernel, Manifest):
        raise KernelpoolError(f"{name} is a Python callable, which has no binary of its own")
    return kernel, arch


def _first_of(op: str, family: str, arch: str) -> Kernel:
    """A built-in family stands for its first guess on the op's first sample that it has one for."""
    from kernelpool.runtime import catalogue
    from kernelpool.runtime.amd_identity import target_named
    from kernelpool.runtime.op import op_named

    target = target_named(arch) if arch in AMD_ARCHS else Target(arch, "any", _TYPICAL_CUS)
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
        return [Input(assemble(amd_source(path), target, name))]
    return [Input(containers.load(path, target))]


def amd_source(path: Path) -> str:
    text = containers.read_text(path)
    if nvidia.ptx_target(text):
        raise KernelpoolError(
            f"{path}: NVIDIA code is assembled only from a .ptx file, as `isa disasm --ptx` writes it"
        )
    return text


def launches(name: str, target: str | None, kernel: str | None) -> list[Input]:
    """Of a pool kernel, those that `kernel` chooses."""
    found = inputs(name, target)
    if found[0].entry is None:
        return found
    return [found[index] for index in chosen_launches(name, [each.entry for each in found], kernel)]


def chosen_launches(name: str, entries: Sequence[str | None], kernel: str | None) -> list[int]:
    """A launch goes by its entry or by its number, since two may share an entry."""
    if chosen := [index for index, entry in enumerate(entries) if kernel in (None, entry, str(index + 1))]:
        return chosen
    raise KernelpoolError(f"{name} has no launch {kernel}; it has {_numbered(entries)}")


def _numbered(entries: Sequence[str | None]) -> str:
    return ", ".join(f"{number} ({entry})" for number, entry in enumerate(entries, start=1))


def one_image(name: str, target: str | None, kernel: str | None = None) -> bytes:
    images = {each.image for each in launches(name, target, kernel)}
    if len(images) > 1:
        entries = _numbered([each.entry for each in inputs(name, target)])
        raise KernelpoolError(f"{name} has the launches {entries}; choose one with --kernel")
    return images.pop()


def code_object(name: str, target: str | None, kernel: str | None = None) -> CodeObject:
    return codeobject.parse(one_image(name, target, kernel), name)


def edited(text: str, name: str, target: str | None, original: CodeObject | None) -> CodeObject:
    """The source as `asm --into` builds it, or afresh where only that can build it."""
    if original:
        with contextlib.suppress(AssemblyError):
            return codeobject.parse(assemble_into(text, original, name), name)
        target = original.target_id
    return codeobject.parse(assemble(text, target, name), name)


def kernels(name: str, target: str | None, kernel: str | None) -> list[tuple[Listing, Input]]:
    """The one called `kernel`, or else all that have it in their names."""
    number = kernel if kernel and kernel.isdecimal() and is_pool_name(name) else None
    with naming(name):
        found = [
            (listing, each) for each in launches(name, target, number) for listing in listings(each.image)
        ]
    found = [(listing, each) for listing, each in found if each.entry in (listing.name, None)]
    if not found:
        raise KernelpoolError(f"{name}: it holds no kernel")
    similar = [(listing, each) for listing, each in found if number or (kernel or "") in listing.name]
    if not similar:
        names = ", ".join(listing.name for listing, _ in found)
        raise KernelpoolError(f"{name}: there is no kernel like {kernel}; it has {names}")
    return [(listing, each) for listing, each in similar if listing.name == kernel] or similar


def ptx_of(name: str, target: str | None, kernel: str | None) -> str:
    texts = set(_pool_ptx(name, target, kernel) if is_pool_name(name) else _file_ptx(Path(name), target))
    if len(texts) > 1:
        raise KernelpoolError(f"{name}: it has several PTX modules; choose one with --target or --kernel")
    if not texts:
        raise KernelpoolError(f"{name}: it has no PTX")
    return texts.pop()


def _pool_ptx(name: str, target: str | None, kernel: str | None) -> Iterator[str]:
    from kernelpool.build.built import units_of
    from kernelpool.build.languages import language

    units = list(units_of(*pool_manifest(name, target)))
    for index in chosen_launches(name, [unit.launch.source.entry for unit in units], kernel):
        unit = units[index]
        compiler = language(unit.launch.source.language)
        if unit.arch.startswith("sm_") and hasattr(compiler, "ptx"):
            yield compiler.ptx(unit.launch, unit.known, unit.arch)


def _file_ptx(path: Path, target: str | None) -> list[str]:
    if path.suffix == ".ptx":
        return [containers.read_text(path)]
    data = containers.read_file(path)
    texts = nvidia.fatbin_ptx(data) if data.startswith(cubin.FATBIN_MAGIC) else []
    return [text for text in texts if not target or (nvidia.ptx_target(text) or "").rstrip("af") == target]
