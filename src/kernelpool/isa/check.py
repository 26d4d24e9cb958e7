"""The mistakes that LLVM assembles without a word."""

import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelpool.isa import effects, source
from kernelpool.isa.codeobject import CodeObject
from kernelpool.isa.descriptor import Descriptor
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
    found = _findings(code_object)
    if original:
        inherited = Counter(map(_identity, _findings(original)))
        found = [each for each in found if not _take(inherited, _identity(each))]
        found += _stranded_addresses(code_object, original)
    return sorted(found, key=lambda finding: finding.address)


def with_lines(findings: list[Finding], text: str, name: str, code_object: CodeObject) -> list[Finding]:
    """The findings, each with its line in the text that `code_object` was assembled from."""
    if not findings:
        return []
    built, file = (
        source.read(text, name, code_object.target_id).assemble(mark_every_line=True),
        code_object.file,
    )
    starts = dict(zip(file.names, (section.address for section in file.sections), strict=True))
    marks = sorted(
        (starts[built.file.names[symbol.section]] + symbol.value, line)
        for line, symbol in built.marks()
        if symbol.section in built.contents and built.file.names[symbol.section] in starts
    )
    return [
        replace(each, line=marks[bisect.bisect(marks, (each.address + 1, 0)) - 1][1]) for each in findings
    ]


def register_limits(descriptor: Descriptor) -> dict[str, int]:
    vector = descriptor.accum_offset or descriptor.vgprs
    # VCC, and from gfx942 on the XNACK mask and flat scratch too, lie at the top of the allocation.
    scalar = descriptor.sgprs - (0 if descriptor.arch == "gfx90a" else 6) if descriptor.sgprs else 106
    return {"s": scalar, "v": min(vector, descriptor.vgprs), "a": min(max(descriptor.vgprs - vector, 0), 256)}


def _identity(finding: Finding) -> tuple[str, ...]:
    return finding.kind, finding.kernel, finding.instruction, finding.message.partition(";")[0]


def _take(counter: Counter[tuple[str, ...]], key: tuple[str, ...]) -> bool:
    counter[key] -= 1
    return counter[key] >= 0


def _findings(code_object: CodeObject) -> list[Finding]:
    return [
        Finding(kind, program.kernel.name, program.code[index].address, program.code[index].text, message)
        for program in programs(code_object)
        for kind, index, message in _faults(program)
    ]


def _faults(program: Program) -> Iterator[tuple[str, int, str]]:
    limits = register_limits(program.kernel.descriptor)
    forbidden = effects.beyond(limits)
    for index in program.reachable:
        if outside := (program.effects[index].reads | program.effects[index].writes) & forbidden:
            name = effects.name_of(outside)
            forbidden &= ~outside  # once for each register
            field = {"s": "next_free_sgpr"}
            if name[0] == "v" and program.kernel.descriptor.accum_offset:
                field["v"] = "accum_offset and .amdhsa_next_free_vgpr"
            remedy = f"raise .amdhsa_{field.get(name[0], 'next_free_vgpr')}"
            yield (
                "register",
                index,
                f"{name} is beyond the {limits[name[0]]} that the descriptor allocates; {remedy}",
            )
    for use in early_uses(program):
        yield (
            "wait",
            use.position,
            f"{effects.name_of(use.registers)} may still be loading; it needs {use.wait}",
        )
    for hazard in hazards(program):
        producer = program.code[hazard.producer].mnemonic
        yield (
            "hazard",
            hazard.position,
            f"{effects.name_of(hazard.registers)} needs {hazard.needed} wait states after {producer}, "
            f"and has {hazard.present}",
        )


def _stranded_addresses(edited: CodeObject, original: CodeObject) -> Iterator[Finding]:
    def extents(code_object: CodeObject) -> list[tuple[int, int]]:
        return [(segment.address, segment.size) for segment in code_object.segments if segment.executable]

    if extents(edited) == extents(original):
        return
    for program in programs(edited):
        for reference in filter(None, map(program.references.get, program.own)):
            if reference.target is None:
                each = program.code[reference.position]
                message = "the code changed size, and the address computed from this was not adjusted"
                yield Finding("address", program.kernel.name, each.address, each.text, message)
