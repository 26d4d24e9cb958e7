"""The targets that a pack is built for, by name. They never come from the machine that builds it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kernelpool.errors import KernelpoolError
from kernelpool.runtime import amd_identity
from kernelpool.store.archive import Archive, PackError
from kernelpool.target import AMD_ARCHS, Target, vendor_of

# The card whose SM count the defaults of a bare architecture are chosen for.
_NVIDIA = {
    target.arch: target
    for target in (
        Target("sm_80", "A100", 108),
        Target("sm_86", "A10", 72),
        Target("sm_89", "L40S", 142),
        Target("sm_90", "H100", 132),
        Target("sm_100", "B200", 148),
        Target("sm_120", "GeForce RTX 5090", 170),
    )
}
_ARCH = re.compile(r"cpu|sm_\d+|gfx\w+")


@dataclass(frozen=True)
class Wanted:
    target: Target
    is_bare: bool  # an architecture, which stands for all of its SKUs

    def includes(self, other: Target) -> bool:
        return other.arch == self.target.arch if self.is_bare else other == self.target


def wanted_targets(names: Sequence[str]) -> list[Wanted]:
    """With no names, those of GPU_ARCHS and CU_NUM."""
    if not names:
        return [Wanted(target, is_bare=True) for target in amd_identity.build_targets()]
    return list(map(_wanted, _split(names)))


def archs_named(names: Sequence[str]) -> list[str]:
    """Of cards, or of any architectures: a foreign kernel may be for one that has no built-in kernels."""
    return [name if _ARCH.fullmatch(name) else _wanted(name).target.arch for name in _split(names)]


def targets_in(archive: Archive, names: Sequence[str]) -> list[Target]:
    """The named targets, which the pack must have, or else a card for each of its architectures."""
    tables = archive.index.tables
    if not names:
        return [
            _wanted(arch).target if arch in (*_NVIDIA, *AMD_ARCHS) else Target(arch, arch, 1)
            for arch in tables
        ]
    targets = [want.target for want in wanted_targets(names)]
    if absent := [target.arch for target in targets if target.arch not in tables]:
        raise PackError(f"{archive.path} has no kernels for {absent[0]}; it has {', '.join(tables)}")
    return targets


def _split(names: Sequence[str]) -> list[str]:
    return [name.strip() for listed in names for name in listed.split(",")]


def _wanted(name: str) -> Wanted:
    for target in _NVIDIA.values():
        if name.lower() in (target.arch, f"{target.arch}a", target.sku.lower()):
            return Wanted(target, is_bare=True)
    try:
        target = amd_identity.target_named(name)
    except KernelpoolError as error:
        raise KernelpoolError(
            f"{error}; for NVIDIA there are {', '.join(_NVIDIA)}, or ARCH/SKU/SMS"
        ) from None
    is_nvidia = vendor_of(target.arch) == "nvidia" and target.arch.removeprefix("sm_").isdecimal()
    if not (is_nvidia or target.arch in AMD_ARCHS):
        raise KernelpoolError(f"target {name!r}: there are no kernels for {target.arch}")
    return Wanted(target, is_bare=name.lower() in AMD_ARCHS)
