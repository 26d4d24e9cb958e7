"""What each instruction does, after AMD's CDNA 2, 3 and 4 and RDNA 4 ISA manuals."""

from dataclasses import replace
from typing import NamedTuple

from kernelpool.emulator.errors import Unsupported
from kernelpool.emulator.instructions import alu, control, lanes, lds, matrix, narrow, transfers
from kernelpool.emulator.instructions.registry import Step, builder_of
from kernelpool.emulator.statement import Machine, Statement, parse
from kernelpool.isa.decode import Instruction

__all__ = [
    "Compiled",
    "alu",
    "compile_instruction",
    "control",
    "lanes",
    "lds",
    "matrix",
    "narrow",
    "transfers",
]


class Compiled(NamedTuple):
    instruction: Instruction
    step: Step | None
    used: dict[int, str]


def compile_instruction(
    instruction: Instruction, machine: Machine, indexed: tuple[int, ...] = ()
) -> Compiled:
    """`indexed` lists the operands that `s_set_gpr_idx_on` has made relative to M0."""
    statements = [parse(text, machine) for text in instruction.text.split("::")]
    first = statements[0]
    first.end, first.target = instruction.end, instruction.branch_target
    for place in indexed if first.name.startswith("v_") else ():
        if place < len(first.operands) and first.operands[place].file == "v":
            first.operands[place] = replace(first.operands[place], indexed=True)
    step = alu.dual(statements) if len(statements) > 1 else _build(first)
    used: dict[int, str] = {}
    for statement in statements:
        if statement.modifiers:
            raise Unsupported(f"the modifier {min(statement.modifiers)} on this instruction")
        used |= statement.used
    return Compiled(instruction, step, used)


def _build(statement: Statement) -> Step | None:
    if found := builder_of(statement.name):
        return found[0](statement, *found[1])
    return alu.plain(statement)
