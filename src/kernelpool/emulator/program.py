"""A kernel's instructions, compiled as they are reached, and the scheduler that takes waves through them."""

from itertools import count
from typing import NamedTuple

import numpy as np

from kernelpool.emulator.errors import EmulatorFault, Stop, Unsupported
from kernelpool.emulator.instructions import Compiled, compile_instruction
from kernelpool.emulator.instructions.control import ENDS_A_RUN, indexed_operands
from kernelpool.emulator.statement import Machine
from kernelpool.emulator.waves import ENDED, Waves
from kernelpool.isa.codeobject import CodeObject, Kernel
from kernelpool.isa.decode import Instruction, decode

# The waves at the lowest address go first, so that those that took different branches meet again. Now and
# then others have a turn, or a wave that spins on a flag would starve the one that sets it.
_TURNS_BETWEEN_YIELDS = 64
_DENORMALS_KEPT = 3


class Run(NamedTuple):
    """Instructions that waves enter only at the top and leave only at the bottom."""

    first: Instruction
    steps: list[Compiled]
    length: int
    end: int


class Program:
    def __init__(self, code: CodeObject, kernel: Kernel) -> None:
        self.code, self.kernel = code, kernel
        self._instructions: dict[int, Instruction] = {}
        self._targets: set[int | None] = set()
        self._runs: dict[int, Run] = {}
        self._decode(kernel.code, kernel.entry)
        descriptor = kernel.descriptor
        fields = descriptor.fields
        if fields["float_round_mode_32"] or fields["float_round_mode_16_64"]:
            raise EmulatorFault(f"{kernel.name}: the emulator rounds only to nearest")
        sets_mode = any(i.mnemonic.startswith("s_setreg") for i in self._instructions.values())
        self.machine = Machine(
            code.arch,
            descriptor.wave_size,
            descriptor.register_limits,
            flushes=fields["float_denorm_mode_32"] != _DENORMALS_KEPT,
            may_saturate=sets_mode or bool(fields["fp16_overflow"]),
        )

    def run(self, w: Waves, budget: int) -> None:
        """Until every wave has ended. None may run more than `budget` instructions."""
        executed = np.zeros(len(w.pc), np.int64)
        for turn in count(1):
            ready = w.ready()
            if (address := int(ready.min())) == ENDED:
                return
            if turn % _TURNS_BETWEEN_YIELDS == 0:
                waiting = np.unique(ready[ready != ENDED])
                address = int(waiting[turn // _TURNS_BETWEEN_YIELDS % len(waiting)])
            run = self._runs.get(address) or self._compile(address)
            w.select(np.flatnonzero(ready == address))
            executed[w.at] += run.length
            if executed.max() > budget:
                raise self._fault(run.first, f"a wave ran past the budget of {budget} instructions")
            w.pc[w.at] = run.end
            self._execute(run, w)

    def _execute(self, run: Run, w: Waves) -> None:
        for instruction, step, used in run.steps:
            try:
                w.waits.check_registers(used, w.at)
                step(w)
            except Stop as stop:
                raise self._fault(instruction, str(stop)) from None

    def _compile(self, start: int) -> Run:
        steps, address, length = [], start, 0
        indexed: tuple[int, ...] = ()
        while True:
            instruction = self._instruction_at(address)
            address, length = instruction.end, length + 1
            is_last = bool(ENDS_A_RUN.fullmatch(instruction.mnemonic))
            if instruction.mnemonic in ("s_set_gpr_idx_on", "s_set_gpr_idx_off"):
                indexed = indexed_operands(instruction.operands)
            try:
                if indexed and is_last:
                    raise Unsupported("register indexing across a branch")
                if compiled := compile_instruction(instruction, self.machine, indexed):
                    steps.append(compiled)
            except Stop as stop:
                raise self._fault(instruction, str(stop)) from None
            if is_last or (address in self._targets and not indexed):
                self._runs[start] = Run(self._instructions[start], steps, length, address)
                return self._runs[start]

    def _instruction_at(self, address: int) -> Instruction:
        if address not in self._instructions:  # in a function that the kernel calls
            for segment in self.code.segments:
                if segment.executable and 0 <= (offset := address - segment.address) < len(segment.data):
                    self._decode(segment.data[offset:], address)
        if address not in self._instructions:
            raise EmulatorFault(f"{self.kernel.name}: a wave ran to {address:#x}, where there is no code")
        return self._instructions[address]

    def _decode(self, code: bytes, address: int) -> None:
        instructions = decode(code, self.code.arch, address, self.kernel.descriptor.wave_size)
        self._instructions.update((instruction.address, instruction) for instruction in instructions)
        self._targets.update(instruction.branch_target for instruction in instructions)

    def _fault(self, instruction: Instruction, cause: str) -> EmulatorFault:
        return EmulatorFault(f"{self.kernel.name} at {instruction.address:#x}, `{instruction.text}`: {cause}")
