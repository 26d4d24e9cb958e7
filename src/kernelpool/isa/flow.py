"""A kernel's instructions, and where control can go from each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kernelpool.isa.codeobject import CodeObject, Kernel
from kernelpool.isa.decode import BRANCHES, Instruction, decode_section, position_of
from kernelpool.isa.effects import Effect, effects
from kernelpool.isa.references import Reference, references

CALLS = ("s_swappc", "s_swap_pc", "s_call")
_INDIRECT = ("s_setpc", "s_set_pc", "s_add_pc")
NO_FALL_THROUGH = ("s_endpgm", "s_branch", "s_code_end", *_INDIRECT)
_LONGEST_JUMP_SEQUENCE = 8


@dataclass(frozen=True)
class Program:
    """`code` is the whole section, since a kernel may jump outside its own symbol."""

    kernel: Kernel
    arch: str
    code: list[Instruction]
    effects: list[Effect]
    references: dict[int, Reference]  # by position
    successors: list[tuple[int, ...]]

    @cached_property
    def entry(self) -> int:
        return min(position_of(self.code, self.kernel.entry), len(self.code) - 1)

    @cached_property
    def reachable(self) -> list[int]:
        """The instructions that may run, callees included, in address order."""
        seen, pending = set(), [self.entry]
        while pending:
            if (index := pending.pop()) not in seen:
                seen.add(index)
                pending += self.successors[index]
        return sorted(seen)

    @cached_property
    def own(self) -> list[int]:
        """What is reachable, and any other code in the symbol: a computed jump may lead there."""
        inside = range(self.entry, position_of(self.code, self.kernel.entry + len(self.kernel.code)))
        unpadded = (index for index in inside if self.code[index].text not in ("s_nop 0", "s_code_end"))
        return sorted({*unpadded, *self.reachable})

    @property
    def own_references(self) -> list[Reference]:
        return [self.references[index] for index in self.own if index in self.references]


def programs(code_object: CodeObject) -> Iterator[Program]:
    sections: dict[int, Program] = {}
    for kernel in code_object.kernels.values():
        index = code_object.file.section_at(kernel.entry) or 0
        if index not in sections:
            code = decode_section(code_object, index)
            found = {reference.position: reference for reference in references(code)}
            sections[index] = Program(
                kernel, code_object.arch, code, effects(code), found, _successors(code, found)
            )
        yield replace(sections[index], kernel=kernel)


def _successors(code: list[Instruction], found: dict[int, Reference]) -> list[tuple[int, ...]]:
    successors: list[tuple[int, ...]] = [
        () if each.mnemonic.startswith(NO_FALL_THROUGH) or following == len(code) else (following,)
        for following, each in enumerate(code, start=1)
    ]
    targets = {i: each.branch_target for i, each in enumerate(code) if each.mnemonic.startswith(BRANCHES)}
    for index, address in (targets | _computed_jumps(code, found)).items():
        if address is not None and (position := position_of(code, address)) < len(code):
            successors[index] += (position,) if code[position].address == address else ()
    return successors


def _computed_jumps(code: list[Instruction], found: dict[int, Reference]) -> dict[int, int]:
    """An address that is computed from the program counter is the target of the jump that soon follows."""
    targets = {}
    for reference in found.values():
        nearby = range(reference.position, min(reference.position + _LONGEST_JUMP_SEQUENCE, len(code)))
        jump = next((index for index in nearby if code[index].mnemonic.startswith(_INDIRECT + CALLS)), None)
        if jump is not None and reference.target is not None:
            targets[jump] = reference.target
    return targets
