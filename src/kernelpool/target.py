"""The identity of a device, as far as the choice of kernel depends on it."""

from dataclasses import dataclass

from kernelpool.amd_cards import visible_xcds
from kernelpool.errors import KernelpoolError

AMD_ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1201")

# The most shared memory (LDS on AMD) that one block may ask for, in KiB.
_SHARED_KIB = {
    "sm_80": 163,
    "sm_87": 163,
    "sm_90": 227,
    "sm_100": 227,
    "sm_103": 227,
    "gfx950": 160,
}


@dataclass(frozen=True)
class Target:
    arch: str  # "sm_90", "gfx942" or "cpu"
    sku: str
    cus: int  # the visible CUs or SMs, so that each partition mode has its own winners

    @property
    def vendor(self) -> str:
        return vendor_of(self.arch)

    @property
    def fp8(self) -> str:
        """The e4m3 flavour that the chip computes in."""
        return "fp8fnuz" if self.arch == "gfx942" else "fp8"

    @property
    def xcds(self) -> int:
        """The visible dies, each with an L2 cache of its own. Consecutive blocks go to them in turn."""
        return visible_xcds(self.arch, self.sku, self.cus)

    @property
    def shared_bytes(self) -> int:
        return shared_limit(self.arch)

    def __str__(self) -> str:
        return f"{self.arch}/{self.sku}/{self.cus}"

    @classmethod
    def parse(cls, text: str) -> "Target":
        arch, _, rest = text.partition("/")
        sku, _, cus = rest.rpartition("/")
        if not (sku and cus.strip().isdecimal()):
            raise KernelpoolError(f"target {text!r} is not ARCH/SKU/CUS, such as gfx942/MI300X/304")
        return cls(arch.strip().lower(), sku.strip(), int(cus))


def vendor_of(arch: str) -> str:
    return "nvidia" if arch.startswith("sm_") else "amd" if arch.startswith("gfx") else "cpu"


def shared_limit(arch: str) -> int:
    return 1024 * _SHARED_KIB.get(arch, 99 if vendor_of(arch) == "nvidia" else 64)
