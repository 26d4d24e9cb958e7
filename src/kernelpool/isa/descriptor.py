"""The 64-byte kernel descriptor, as the fields of an `.amdhsa_kernel` block."""

from dataclasses import dataclass
from functools import cached_property

from kernelpool.isa.targets import is_cdna

SIZE = 64
ENTRY_OFFSET = slice(16, 24)
ENTRY_ALIGNMENT = 256
PRELOAD_HEADER = 256  # code for firmware that cannot preload arguments, which other firmware skips
GFX12_SGPRS = 106
RESERVED_SGPRS = 6  # VCC, the XNACK mask and flat scratch
_RSRC3, _RSRC1, _RSRC2, _PROPERTIES, _PRELOAD = 44 * 8, 48 * 8, 52 * 8, 56 * 8, 58 * 8

# Directive -> (first bit, width), from the "Kernel Descriptor" tables of LLVM's AMDGPU guide.
_COMMON = {
    "group_segment_fixed_size": (0, 32),
    "private_segment_fixed_size": (32, 32),
    "kernarg_size": (64, 32),
    "user_sgpr_count": (_RSRC2 + 1, 5),
    "user_sgpr_dispatch_ptr": (_PROPERTIES + 1, 1),
    "user_sgpr_queue_ptr": (_PROPERTIES + 2, 1),
    "user_sgpr_kernarg_segment_ptr": (_PROPERTIES + 3, 1),
    "user_sgpr_dispatch_id": (_PROPERTIES + 4, 1),
    "user_sgpr_private_segment_size": (_PROPERTIES + 6, 1),
    "uses_dynamic_stack": (_PROPERTIES + 11, 1),
    "system_sgpr_workgroup_id_x": (_RSRC2 + 7, 1),
    "system_sgpr_workgroup_id_y": (_RSRC2 + 8, 1),
    "system_sgpr_workgroup_id_z": (_RSRC2 + 9, 1),
    "system_sgpr_workgroup_info": (_RSRC2 + 10, 1),
    "system_vgpr_workitem_id": (_RSRC2 + 11, 2),
    "float_round_mode_32": (_RSRC1 + 12, 2),
    "float_round_mode_16_64": (_RSRC1 + 14, 2),
    "float_denorm_mode_32": (_RSRC1 + 16, 2),
    "float_denorm_mode_16_64": (_RSRC1 + 18, 2),
    "fp16_overflow": (_RSRC1 + 26, 1),
    "exception_fp_ieee_invalid_op": (_RSRC2 + 24, 1),
    "exception_fp_denorm_src": (_RSRC2 + 25, 1),
    "exception_fp_ieee_div_zero": (_RSRC2 + 26, 1),
    "exception_fp_ieee_overflow": (_RSRC2 + 27, 1),
    "exception_fp_ieee_underflow": (_RSRC2 + 28, 1),
    "exception_fp_ieee_inexact": (_RSRC2 + 29, 1),
    "exception_int_div_zero": (_RSRC2 + 30, 1),
}
_KERNARG_PRELOAD = {
    "user_sgpr_kernarg_preload_length": (_PRELOAD, 7),
    "user_sgpr_kernarg_preload_offset": (_PRELOAD + 7, 9),
}
_ARCHITECTED_SCRATCH = {"enable_private_segment": (_RSRC2, 1)}
_CDNA = {"dx10_clamp": (_RSRC1 + 21, 1), "ieee_mode": (_RSRC1 + 23, 1), "tg_split": (_RSRC3 + 16, 1)}
_GFX90A = {
    "user_sgpr_private_segment_buffer": (_PROPERTIES, 1),
    "user_sgpr_flat_scratch_init": (_PROPERTIES + 5, 1),
    "system_sgpr_private_segment_wavefront_offset": (_RSRC2, 1),
}
_GFX12 = {
    "wavefront_size32": (_PROPERTIES + 10, 1),
    "round_robin_scheduling": (_RSRC1 + 21, 1),
    "memory_ordered": (_RSRC1 + 30, 1),
    "forward_progress": (_RSRC1 + 31, 1),
    "inst_pref_size": (_RSRC3 + 4, 8),
}
_RDNA4 = _COMMON | _ARCHITECTED_SCRATCH | _GFX12 | {"workgroup_processor_mode": (_RSRC1 + 29, 1)}
_CDNA3 = _COMMON | _KERNARG_PRELOAD | _ARCHITECTED_SCRATCH | _CDNA
_GFX1250 = {"user_sgpr_count": (_RSRC2 + 1, 6)}
_FIELDS = {
    "gfx90a": _COMMON | _KERNARG_PRELOAD | _GFX90A | _CDNA,
    "gfx942": _CDNA3,
    "gfx950": _CDNA3,
    "gfx1200": _RDNA4,
    "gfx1201": _RDNA4,
    "gfx1250": _COMMON | _KERNARG_PRELOAD | _ARCHITECTED_SCRATCH | _GFX12 | _GFX1250,
}


@dataclass(frozen=True)
class Descriptor:
    """`fields` is keyed by directive, less its `.amdhsa_` prefix; one that the chip lacks is absent."""

    raw: bytes
    arch: str

    def _bits(self, first: int, width: int) -> int:
        return int.from_bytes(self.raw, "little") >> first & (1 << width) - 1

    @cached_property
    def fields(self) -> dict[str, int]:
        return {name: self._bits(*place) for name, place in _FIELDS[self.arch].items()}

    @property
    def entry_offset(self) -> int:
        return int.from_bytes(self.raw[ENTRY_OFFSET], "little", signed=True)

    @property
    def lds_bytes(self) -> int:
        """Static LDS only: a launch may ask for more."""
        return self.fields["group_segment_fixed_size"]

    @property
    def scratch_bytes(self) -> int:
        """Per work-item."""
        return self.fields["private_segment_fixed_size"]

    @property
    def wave_size(self) -> int:
        return 32 if self.fields.get("wavefront_size32") else 64

    @property
    def preloads_arguments(self) -> bool:
        return bool(self.fields.get("user_sgpr_kernarg_preload_length"))

    @property
    def vgpr_granule(self) -> int:
        if self.arch == "gfx1250":
            return 16
        return 8 if is_cdna(self.arch) or self.wave_size == 32 else 4

    @property
    def vgprs(self) -> int:
        """Vector registers allocated per lane; on CDNA, accumulation registers included."""
        return (self._bits(_RSRC1, 6) + 1) * self.vgpr_granule

    @property
    def accum_offset(self) -> int | None:
        """Where `a0` sits among the vector registers, and so how many `v` registers there are."""
        return (self._bits(_RSRC3, 6) + 1) * 4 if is_cdna(self.arch) else None

    @property
    def sgprs(self) -> int | None:
        """Scalar registers allocated, VCC and the like included. GFX12 always gives a wave all of them."""
        return (self._bits(_RSRC1 + 6, 4) + 1) * 8 if is_cdna(self.arch) else None

    @property
    def register_limits(self) -> dict[str, int]:
        """How many `s`, `v` and `a` registers the code may name."""
        vector = min(self.accum_offset or self.vgprs, self.vgprs)
        # From gfx942 on, the reserved registers always lie at the top of the allocation.
        reserved = 0 if self.arch == "gfx90a" else RESERVED_SGPRS
        scalar = self.sgprs - reserved if self.sgprs else GFX12_SGPRS
        return {"s": scalar, "v": vector, "a": min(self.vgprs - vector, 256)}
