"""The mistakes that LLVM assembles without a word."""

import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelpool.isa import effects, source
from kernelpool.isa.codeobject import CodeObject
from kernelpool.isa.flow import Program, programs
from kernelpool.isa.hazards import hazards
from kernelpool.isa.waits import early_uses


@dataclass(frozen=True)
class Finding:
    kind: str  # "register", "wait", "hazard" or "address"
    kernel: str
    address: int
    instruction: str
    message: str
    line: int | None = None


def check(code_object: CodeObject, original: CodeObject | None = None) -> list[Finding]:
    """Given the original of an edit, only what the edit introduced."""
    if original and original.file.data == code_object.file.data:
        return []
    has_moved = original is not None and _code_extents(code_object) != _code_extents(original)
    found: list[Finding] = []
    stranded: list[Finding] = []
    for program in programs(code_object):
        found += _faults(program)
        stranded += _stranded_addresses(program) if has_moved else ()
    if original and found:
        found = list(_new_since(original, found))
    return sorted(found + stranded, key=lambda finding: finding.address)


def with_lines(findings: list[Finding], text: str, name: str, code_object: CodeObject) -> list[Finding]:
    """The findings, each with its line in the text that `code_object` was assembled from."""
    if not findings:
        return []
    built = source.read(text, name, code_object.target_id).assemble(mark_every_line=True)
    file = code_object.file
    starts = dict(zip(file.names, (section.address for section in file.sections), strict=True))
    marks = sorted(
        (starts[built.file.names[symbol.section]] + symbol.value, line)
        for line, symbol in built.marks()
        if symbol.section in built.contents and built.file.names[symbol.section] in starts
    )
    return [
        replace(each, line=marks[bisect.bisect(marks, (each.address + 1, 0)) - 1][1]) for each in findings
    ]


def _new_since(original: CodeObject, findings: list[Finding]) -> Iterator[Finding]:
    inherited = Counter(_identity(each) for program in programs(original) for each in _faults(program))
    for finding in findings:
        if inherited[_identity(finding)]:
            inherited[_identity(finding)] -= 1
        else:
            yield finding


def _identity(finding: Finding) -> tuple[str, ...]:
    return finding.kind, finding.kernel, finding.instruction, finding.message.partition(";")[0]


def _finding(kind: str, program: Program, index: int, message: str) -> Finding:
    instruction = program.code[index]
    return Finding(kind, program.kernel.name, instruction.address, instruction.text, message)


def _faults(program: Program) -> Iterator[Finding]:
    yield from _unallocated_registers(program)
    for use in early_uses(program):
        message = f"{effects.name_of(use.registers)} may still be loading; it needs {use.wait}"
        yield _finding("wait", program, use.position, message)
    for hazard in hazards(program):
        name, producer = effects.name_of(hazard.registers), program.code[hazard.producer].mnemonic
        message = f"{name} needs {hazard.needed} wait states after {producer}, and has {hazard.present}"
        yield _finding("hazard", program, hazard.position, message)


def _unallocated_registers(program: Program) -> Iterator[Finding]:
    descriptor = program.kernel.descriptor
    limits = descriptor.register_limits
    directives = {"s": ".amdhsa_next_free_sgpr", "v": ".amdhsa_next_free_vgpr", "a": ".amdhsa_next_free_vgpr"}
    if descriptor.accum_offset:
        directives["v"] = ".amdhsa_accum_offset and .amdhsa_next_free_vgpr"
    forbidden = effects.beyond(limits)
    for index in program.reachable:
        if outside := (program.effects[index].reads | program.effects[index].writes) & forbidden:
            forbidden &= ~outside  # once for each register
            name = effects.name_of(outside)
            cause = f"{name} is beyond the {limits[name[0]]} that the descriptor allocates"
            yield _finding("register", program, index, f"{cause}; raise {directives[name[0]]}")


def _code_extents(code_object: CodeObject) -> list[tuple[int, int]]:
    return [(segment.address, segment.size) for segment in code_object.segments if segment.executable]


def _stranded_addresses(program: Program) -> Iterator[Finding]:
    message = "the code changed size, and the address computed from this was not adjusted"
    for reference in program.own_references:
        if reference.target is None:
            yield _finding("address", program, reference.position, message)
