"""A kernel's instructions in one form for both vendors, for counting and comparing."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kernelpool.isa import codeobject, cubin, effects, elf, nvidia
from kernelpool.isa.codeobject import Argument
from kernelpool.isa.descriptor import GFX12_SGPRS
from kernelpool.isa.flow import CALLS, NO_FALL_THROUGH, Program, programs

CATEGORIES = ("matrix", "vector", "scalar", "global", "lds", "dpp", "wait")
ADDRESS = "<address>"
_DPP = re.compile(r"v_\w+_dpp|v_permlane|ds_(swizzle|b?permute)")
_SASS = {
    "matrix": re.compile(r"\w*MMA"),
    "global": re.compile(
        r"(LDG|STG|LDL|STL|RED$|REDG|ATOM$|ATOMG|LD$|ST$|UTMA|UBLK|TEX|TLD|SU[LS])(?!DEPBAR)"
    ),
    "lds": re.compile(r"LDS|STS|ATOMS|STAS"),
    "dpp": re.compile(r"SHFL|REDUX|VOTE|MATCH|MOVM"),
    "wait": re.compile(r"\w*BAR$|SYNCS|WARPSYNC|WARPGROUP|BSYNC|NOP|FENCE|NANOSLEEP"),
    "scalar": re.compile(r"U|S2UR|R2UR|LDC|BRA|BRX|BSSY|CALL|RET|EXIT|JMP"),
}
_SASS_LINE = re.compile(r"\s*/\*([0-9a-f]{4,})\*/\s+((?:@!?\w+\s+)?(\w+).*?)\s*;")
_SASS_LEAVES = (f"BRA {ADDRESS}", "EXIT", "RET")
_SASS_LABEL = re.compile(r"`\((\.L\w+)\)")


class Line(NamedTuple):
    address: int
    text: str  # with `ADDRESS` for any address or offset of other code
    category: str
    target: int | None  # where it jumps
    continues: bool = True  # whether the next line may run after it


@dataclass(frozen=True)
class Listing:
    name: str
    arch: str
    lines: list[Line]
    args: tuple[Argument, ...]
    used: dict[str, int]  # registers that the code names, by kind
    allocated: dict[str, int]
    shared_bytes: int  # static LDS or shared memory
    scratch_bytes: int  # for each thread
    threads: int | None  # the block that it was compiled for, or the largest
    wave_size: int
    settings: dict[str, int]  # the descriptor's fields


def listings(image: bytes) -> list[Listing]:
    if cubin.is_cubin(image):
        return list(_cubin_listings(image))
    return [_amd_listing(program) for program in programs(codeobject.from_elf(elf.Elf(image)))]


def _amd_listing(program: Program) -> Listing:
    kernel, descriptor = program.kernel, program.kernel.descriptor
    named = effects.union(program.effects[i].reads | program.effects[i].writes for i in program.own)
    return Listing(
        name=kernel.name,
        arch=program.arch,
        lines=list(_amd_lines(program)),
        args=kernel.args,
        used={kind: effects.count(named, kind[0]) for kind in ("vgpr", "agpr", "sgpr")},
        allocated={"vgpr": descriptor.vgprs, "sgpr": descriptor.sgprs or GFX12_SGPRS},
        shared_bytes=descriptor.lds_bytes,
        scratch_bytes=descriptor.scratch_bytes,
        threads=kernel.most_threads,
        wave_size=descriptor.wave_size,
        settings=descriptor.fields | {"accum_offset": descriptor.accum_offset or 0},
    )


def _amd_lines(program: Program) -> Iterator[Line]:
    literals = {literal.position for each in program.own_references for literal in each.literals}
    for index in program.own:
        each = program.code[index]
        text, target = each.text, each.branch_target
        if index in literals or target is not None:
            text = re.sub(r"[^ ]+$", ADDRESS, text)
        if each.mnemonic.startswith(CALLS):  # control comes back from it
            target = None
        elif (successors := program.successors[index]) and successors[-1] != index + 1:
            target = program.code[successors[-1]].address
        continues = not each.mnemonic.startswith(NO_FALL_THROUGH)
        yield Line(each.address, text, _amd_category(each.mnemonic), target, continues)


@functools.cache
def _amd_category(mnemonic: str) -> str:
    if mnemonic.startswith(effects.MATRIX):
        return "matrix"
    if _DPP.match(mnemonic):
        return "dpp"
    if mnemonic.startswith(("s_wait", "s_nop", "v_nop", "s_barrier", "s_delay_alu", "s_sleep")):
        return "wait"
    if mnemonic.startswith((*effects.MEMORY, "s_load", "s_buffer_load", "s_store", "s_atomic")):
        return "global"
    if mnemonic.startswith("ds_"):
        return "lds"
    return "scalar" if mnemonic.startswith("s_") else "vector"


@functools.cache
def _sass_category(opcode: str) -> str:
    return next((name for name, pattern in _SASS.items() if pattern.match(opcode)), "vector")


def _cubin_listings(image: bytes) -> Iterator[Listing]:
    kernels, arch = cubin.kernels(image), cubin.arch_of(image)
    parts = re.split(r"^\s*\.section\s+\.text\.([^,\s]+).*$", nvidia.disassemble(image), flags=re.MULTILINE)
    for name, text in zip(parts[1::2], parts[2::2], strict=True):
        if kernel := kernels.get(name):
            lines = _sass_lines(text)
            named = (int(number) + 1 for line in lines for number in re.findall(r"\bR(\d+)", line.text))
            yield Listing(
                name=name,
                arch=arch,
                lines=lines,
                args=kernel.args,
                used={"registers": max(named, default=0)},
                allocated={"registers": kernel.registers},
                shared_bytes=kernel.shared_bytes,
                scratch_bytes=kernel.stack_bytes,
                threads=math.prod(kernel.required_block) if kernel.required_block else kernel.most_threads,
                wave_size=32,
                settings={},
            )


def _sass_lines(text: str) -> list[Line]:
    found = []
    labels: dict[str, int] = {}
    unplaced: list[str] = []
    for line in text.splitlines():
        if instruction := _SASS_LINE.match(line):
            address = int(instruction[1], 16)
            found.append((address, instruction[2], instruction[3]))
            while unplaced:
                labels[unplaced.pop()] = address
        elif line.endswith(":"):
            unplaced.append(line[:-1])
    lines = []
    for address, statement, opcode in found:
        label = _SASS_LABEL.search(statement) if opcode == "BRA" else None
        target = labels.get(label[1]) if label else None
        words = " ".join(_SASS_LABEL.sub(ADDRESS, statement).split())
        lines.append(Line(address, words, _sass_category(opcode), target, not words.startswith(_SASS_LEAVES)))
    # A kernel ends with a jump to itself and padding, neither of which runs.
    while lines and (lines[-1].text == "NOP" or lines[-1].target == lines[-1].address):
        lines.pop()
    return lines
