"""How an emulated run stops."""

from kernelpool.errors import DriverError


class EmulatorFault(DriverError):
    """A kernel did something wrong or unknown. The message names it, the address and the instruction."""


class Stop(Exception):
    """Raised inside an instruction, which does not know where it is; the program adds that."""


class Unsupported(Stop):
    def __init__(self, what: str) -> None:
        super().__init__(f"the emulator does not know {what}")
