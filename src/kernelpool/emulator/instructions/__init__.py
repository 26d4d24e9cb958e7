"""What each instruction does, after AMD's CDNA 2, 3 and 4 and RDNA 4 ISA manuals."""

from dataclasses import replace
from typing import NamedTuple

from kernelpool.emulator.errors import Unsupported
from kernelpool.emulator.instructions import alu, control, lanes, lds, matrix, narrow, transfers  # noqa: F401
from kernelpool.emulator.instructions.registry import Step, builder_of
from kernelpool.emulator.statement import Machine, Statement, parse
from kernelpool.emulator.waves import Waves
from kernelpool.isa.counters import counted
from kernelpool.isa.decode import Instruction


class Compiled(NamedTuple):
    instruction: Instruction
    step: Step
    used: dict[int, str]


def compile_instruction(
    instruction: Instruction, machine: Machine, indexed: tuple[int, ...] = ()
) -> Compiled | None:
    """None if it has no effect. `indexed` lists the operands that `s_set_gpr_idx_on` made relative to M0."""
    statements = parse(instruction, machine)
    first = statements[0]
    for place in indexed if first.name.startswith("v_") else ():
        if place < len(first.operands) and first.operands[place].file == "v":
            first.operands[place] = replace(first.operands[place], indexed=True)
    step = alu.dual(statements) if len(statements) > 1 else _counting(first, _build(first))
    used: dict[int, str] = {}
    for statement in statements:
        if statement.modifiers:
            raise Unsupported(f"the modifier {min(statement.modifiers)} on this instruction")
        used |= statement.used
    return step and Compiled(instruction, step, used)


def _build(statement: Statement) -> Step | None:
    if found := builder_of(statement.name):
        return found[0](statement, *found[1])
    return alu.plain(statement)


def _counting(statement: Statement, step: Step | None) -> Step | None:
    """A memory access takes a ticket from each of its counters before it acts."""
    loaded = statement.loaded
    ordered, unordered = counted(statement.instruction.mnemonic, bool(loaded), statement.machine.is_cdna)
    if not (counters := ordered + unordered):
        return step

    def counted_step(w: Waves) -> None:
        for counter in counters:
            w.waits.issue(counter, w.at, loaded)
        if step:
            step(w)

    return counted_step
