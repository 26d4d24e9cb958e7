"""A thread trace's `stats_*.csv`: the cycles that waves spent at each instruction."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from kernelpool.errors import KernelpoolError
from kernelpool.isa.codeobject import CodeObject
from kernelpool.isa.decode import decode_section
from kernelpool.isa.disassemble import disassemble
from kernelpool.tables import read_table

_NUMBERS = ("codeobj", "vaddr", "hitcount", "latency", "stall", "idle")
_COLUMNS = {*_NUMBERS, "instruction"}
_LEAST_MATCH = 0.9


@dataclass(frozen=True)
class Sample:
    """Cycles are summed over the traced waves. `latency` includes `stall`; `idle` is the gap before."""

    code_object: int
    address: int
    hits: int
    latency: int
    stall: int
    idle: int
    instruction: str


def read_samples(path: Path) -> list[Sample]:
    samples = []
    for row in read_table(path, _COLUMNS.issubset, "the columns of a thread trace"):
        texts = [row.cells[column] for column in _NUMBERS]
        try:
            code, address, hits, latency, stall, idle = (
                int(text, 16 if "x" in text else 10) for text in texts
            )
        except ValueError:
            raise KernelpoolError(f"{row.place}: {', '.join(_NUMBERS)} must be whole numbers") from None
        if not all(0 <= value < 1 << 64 for value in (code, address, hits, latency, stall, idle)):
            raise KernelpoolError(f"{row.place}: a number is out of range")
        if not row.cells["instruction"].startswith(";"):  # a function's name
            samples.append(Sample(code, address, hits, latency, stall, idle, row.cells["instruction"]))
    if not samples:
        raise KernelpoolError(f"{path}: it records no instruction; no wave ran on the traced compute unit")
    return samples


def annotate(samples: list[Sample], code_object: CodeObject, name: str) -> str:
    """The binary's source, with the samples of the traced code object that matches it as comments."""
    sections = {code_object.file.section_at(kernel.entry) or 0 for kernel in code_object.kernels.values()}
    mnemonics = {each.address: each.mnemonic for i in sections for each in decode_section(code_object, i)}
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.code_object].append(sample)

    def matching(group: list[Sample]) -> list[Sample]:
        return [each for each in group if mnemonics.get(each.address) == each.instruction.partition(" ")[0]]

    fitting = [group for group in groups.values() if len(matching(group)) >= _LEAST_MATCH * len(group)]
    if not fitting:
        raise KernelpoolError(f"{name}: its instructions are not those of the trace; was it rebuilt since?")
    group = matching(max(fitting, key=len))
    stalled = sum(each.stall for each in group) or 1
    remarks = {
        each.address: f"stall {each.stall / stalled:6.1%} {each.stall:>9}, latency {each.latency:>9}, "
        f"idle {each.idle:>7}, hits {each.hits:>6}"
        for each in group
        if each.hits
    }
    return disassemble(code_object, remarks).text
