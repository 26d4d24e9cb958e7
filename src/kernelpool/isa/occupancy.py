"""How many waves of a kernel a chip can hold at once, and what stops it holding more."""

from dataclasses import dataclass
from typing import NamedTuple

from kernelpool.isa.elf import align_up
from kernelpool.isa.listing import Listing
from kernelpool.target import shared_limit

_SIMDS = 4  # in a CU, in a GFX12 workgroup processor and in an SM alike
_CDNA_SGPRS = 800
_NVIDIA_RESERVED_SHARED = 1024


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
    block_waves = -(-threads // kernel.wave_size)
    halving = 2 if kernel.arch.startswith("gfx12") and kernel.wave_size == 64 else 1
    name = "vgpr" if kernel.arch in _AMD else "registers"
    registers = align_up(max(kernel.allocated[name], 1), chip.granule // halving) * halving
    waves = {"the hardware's wave slots": chip.waves, "vector registers": chip.registers // registers}
    if kernel.arch.startswith("gfx9"):
        waves["scalar registers"] = _CDNA_SGPRS // kernel.allocated["sgpr"]
    blocks = {cause: count * _SIMDS // block_waves for cause, count in waves.items()}
    if shared := kernel.shared_bytes + dynamic_shared:
        if kernel.arch in _AMD:
            blocks["LDS"] = (chip.shared_kib << 10) // shared
        else:  # a cubin for sm_90 or later counts the reserved part as its own
            is_counted = kernel.shared_bytes >= _NVIDIA_RESERVED_SHARED and int(kernel.arch[3:]) >= 90
            blocks["shared memory"] = (chip.shared_kib << 10) // (
                shared + _NVIDIA_RESERVED_SHARED * (not is_counted)
            )
    if kernel.arch not in _AMD:
        blocks["the hardware's block slots"] = (
            32 if chip.waves == 16 else 24 if kernel.arch == "sm_89" else 16
        )
    least = min(blocks.values())
    causes = [cause for cause, count in blocks.items() if count == least]
    causes = causes[:1] if least * block_waves >= chip.waves * _SIMDS else causes
    return Occupancy(least * block_waves / _SIMDS, chip.waves, causes, threads)


def _nvidia(arch: str) -> _Chip:
    waves = 16 if arch in ("sm_80", "sm_90", "sm_100", "sm_103") else 12
    return _Chip(waves, 512, 8, shared_limit(arch) + _NVIDIA_RESERVED_SHARED >> 10)
