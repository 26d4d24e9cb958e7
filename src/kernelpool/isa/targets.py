"""The AMD architectures that the workbench knows, and how a code object names its own."""

from dataclasses import dataclass

from kernelpool.isa.errors import BinaryError

# EF_AMDGPU_MACH, the low byte of the ELF flags.
MACHINES = {0x3F: "gfx90a", 0x4C: "gfx942", 0x4F: "gfx950", 0x48: "gfx1200", 0x4E: "gfx1201", 0x49: "gfx1250"}
# Two bits each: unsupported, any, off, on.
FEATURE_SHIFTS = {"sramecc": 10, "xnack": 8}


def known_arch(arch: str) -> str:
    if arch not in MACHINES.values():
        raise BinaryError(f"{arch} is not supported; these are: {', '.join(MACHINES.values())}")
    return arch


def arch_of(target_id: str) -> str:
    return target_id.partition(":")[0]


def is_cdna(arch: str) -> bool:
    """64-wide waves, accumulation registers and one `s_waitcnt`; the others are GFX12."""
    return arch.startswith("gfx9")


def target_id(elf_flags: int) -> str:
    """The name that `.amdgcn_target` and offload bundles use, such as `gfx942:sramecc+:xnack-`."""
    machine = elf_flags & 0xFF
    name = known_arch(MACHINES.get(machine, f"AMD GPU number {machine:#x}"))
    settings = {feature: elf_flags >> shift & 3 for feature, shift in FEATURE_SHIFTS.items()}
    return name + "".join(f":{feature}{'-+'[value - 2]}" for feature, value in settings.items() if value > 1)


@dataclass(frozen=True)
class Dialect:
    """All that LLVM must be told to read or write a kernel's instructions."""

    target_id: str
    wave_size: int
    version: int = 5
    halves: bool = True  # GFX12 names the half of a register that a 16-bit operand is in: `v1.h`

    @property
    def arch(self) -> str:
        return arch_of(self.target_id)

    @property
    def features(self) -> str:
        features = [setting[-1] + setting[:-1] for setting in self.target_id.split(":")[1:]]
        if not is_cdna(self.arch):
            features.append(f"+wavefrontsize{self.wave_size}")
            features.append("+real-true16" if self.halves else "-real-true16")
        return ",".join(features)


def default_wave_size(arch: str) -> int:
    return 64 if is_cdna(arch) else 32
