"""How many waves of a kernel a chip can hold at once, and what stops it holding more."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kernelpool.isa.elf import align_up
from kernelpool.isa.listing import Listing
from kernelpool.isa.targets import is_cdna
from kernelpool.target import shared_limit

_SIMDS = 4  # in a CU, in a GFX12 workgroup processor and in an SM alike
_CDNA_SGPRS = 800
_NVIDIA_RESERVED_SHARED = 1024
_NVIDIA_DATACENTER = ("sm_80", "sm_90", "sm_100", "sm_103")


class _Chip(NamedTuple):
    waves: int  # for each SIMD
    registers: int  # for each lane of a SIMD, at the chip's own wave size
    granule: int
    shared_kib: int


_AMD = {
    "gfx90a": _Chip(8, 512, 8, 64),
    "gfx942": _Chip(8, 512, 8, 64),
    "gfx950": _Chip(8, 512, 8, 160),
    "gfx1200": _Chip(16, 1536, 24, 128),
    "gfx1201": _Chip(16, 1536, 24, 128),
    "gfx1250": _Chip(16, 1024, 16, 320),
}


@dataclass(frozen=True)
class Occupancy:
    """In waves (warps) for each SIMD (quarter of an SM)."""

    waves: float
    most: int
    limited_by: list[str]
    threads: int


def occupancy(kernel: Listing, threads: int | None = None, dynamic_shared: int = 0) -> Occupancy:
    chip = _AMD.get(kernel.arch) or _nvidia(kernel.arch)
    threads = threads or kernel.threads or kernel.wave_size
    block_waves = math.ceil(threads / kernel.wave_size)
    blocks = {cause: count * _SIMDS // block_waves for cause, count in _wave_limits(kernel, chip).items()}
    blocks |= _block_limits(kernel, chip, kernel.shared_bytes + dynamic_shared)
    least = min(blocks.values())
    causes = [cause for cause, count in blocks.items() if count == least]
    is_full = least * block_waves >= chip.waves * _SIMDS
    return Occupancy(least * block_waves / _SIMDS, chip.waves, causes[:1] if is_full else causes, threads)


def _wave_limits(kernel: Listing, chip: _Chip) -> dict[str, int]:
    """The most waves for each SIMD, by cause."""
    allocated = kernel.allocated["vgpr" if kernel.arch in _AMD else "registers"]
    # A wave of twice the chip's own width takes twice the registers.
    widths = 2 if kernel.wave_size == 64 and not is_cdna(kernel.arch) else 1
    registers = align_up(max(allocated, 1) * widths, chip.granule)
    limits = {"the hardware's wave slots": chip.waves, "vector registers": chip.registers // registers}
    if is_cdna(kernel.arch):
        limits["scalar registers"] = _CDNA_SGPRS // kernel.allocated["sgpr"]
    return limits


def _block_limits(kernel: Listing, chip: _Chip, shared: int) -> dict[str, int]:
    """The most blocks for each CU or SM, by cause."""
    capacity = chip.shared_kib * 1024
    if kernel.arch in _AMD:
        return {"LDS": capacity // shared} if shared else {}
    limits = {}
    if shared:
        # A cubin for sm_90 or later counts the reserved part as its own.
        is_counted = kernel.shared_bytes >= _NVIDIA_RESERVED_SHARED and int(kernel.arch[3:]) >= 90
        limits["shared memory"] = capacity // (shared if is_counted else shared + _NVIDIA_RESERVED_SHARED)
    slots = 32 if kernel.arch in _NVIDIA_DATACENTER else 24 if kernel.arch == "sm_89" else 16
    return limits | {"the hardware's block slots": slots}


def _nvidia(arch: str) -> _Chip:
    waves = 16 if arch in _NVIDIA_DATACENTER else 12
    return _Chip(waves, 512, 8, (shared_limit(arch) + _NVIDIA_RESERVED_SHARED) // 1024)
