"""AMD binaries on the CPU: a functional emulator that is also a sanitizer. It models no timing."""

import functools
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from kernelpool.emulator.errors import EmulatorFault
from kernelpool.errors import KernelpoolError
from kernelpool.isa.errors import needing_extra
from kernelpool.runtime.amd_identity import target_named
from kernelpool.target import AMD_ARCHS, Target

if TYPE_CHECKING:
    from kernelpool.runtime.device import Device

__all__ = ["EmulatorFault", "emulate", "emulated_device"]

DEFAULT_BUDGET = 2_000_000


def emulate(target: str | Target, *, budget: int = DEFAULT_BUDGET) -> AbstractContextManager[None]:
    """Run this thread's calls on CPU tensors as the binaries of an AMD GPU, such as "gfx942" or "MI300A".

    `EmulatorFault` is raised for an access outside the call's buffers, a register that is used before its
    load was waited for, an unknown instruction, and a wave that runs more than `budget` instructions.
    """
    from kernelpool.runtime.settings import override

    return override(device=emulated_device(target, budget))


def emulated_device(target: str | Target, budget: int = DEFAULT_BUDGET) -> "Device":
    """The device that `emulate` sends calls to, for the gate."""
    if not isinstance(target, str | Target):
        raise TypeError(f'target must be a name such as "gfx942", not {type(target).__name__}')
    if not isinstance(budget, int) or budget < 1:
        raise ValueError(f"budget must be a positive number of instructions, not {budget!r}")
    return _device(target_named(target) if isinstance(target, str) else target, budget)


@functools.cache
def _device(target: Target, budget: int) -> "Device":
    if target.arch not in AMD_ARCHS:
        raise KernelpoolError(f"the emulator runs {', '.join(AMD_ARCHS)}, and not {target.arch}")
    import torch

    from kernelpool.runtime.device import Device

    with needing_extra("emulator"):
        from kernelpool.emulator.driver import EmulatedDriver
    return Device(target, torch.device("cpu"), EmulatedDriver(target, budget))
