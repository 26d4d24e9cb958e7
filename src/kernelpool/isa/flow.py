"""A kernel's instructions, and where control can go from each."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kernelpool.isa.codeobject import CodeObject, Kernel
from kernelpool.isa.decode import Instruction
from kernelpool.isa.disassemble import decode_section
from kernelpool.isa.effects import Effect, effects
from kernelpool.isa.references import Reference, references

CALLS = ("s_swappc", "s_swap_pc", "s_call")
_INDIRECT = ("s_setpc", "s_set_pc", "s_add_pc")
_NO_FALL_THROUGH = ("s_endpgm", "s_branch", "s_code_end", *_INDIRECT)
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
        return min(self._first_from(self.kernel.entry), len(self.code) - 1)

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
        inside = range(self.entry, self._first_from(self.kernel.entry + len(self.kernel.code)))
        unpadded = (index for index in inside if self.code[index].text not in ("s_nop 0", "s_code_end"))
        return sorted({*unpadded, *self.reachable})

    def _first_from(self, address: int) -> int:
        return bisect.bisect_left(self.code, address, key=lambda instruction: instruction.address)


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


def _successors(code: list[Instruction], found_references: dict[int, Reference]) -> list[tuple[int, ...]]:
    at = {each.address: index for index, each in enumerate(code)}
    computed = {}
    for reference in found_references.values():
        nearby = range(reference.position, min(reference.position + _LONGEST_JUMP_SEQUENCE, len(code)))
        jumps = (index for index in nearby if code[index].mnemonic.startswith(_INDIRECT + CALLS))
        computed[next(jumps, None)] = reference.target
    found = []
    for index, each in enumerate(code):
        falls = not each.mnemonic.startswith(_NO_FALL_THROUGH) and index + 1 < len(code)
        target = computed.get(index) or each.branch_target
        found.append((index + 1,) * falls + ((at[target],) if target is not None and target in at else ()))
    return found
