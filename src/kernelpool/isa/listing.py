"""A kernel's instructions in one form for both vendors, for counting and comparing."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kernelpool.isa import codeobject, cubin, effects, elf, nvidia
from kernelpool.isa.codeobject import Argument
from kernelpool.isa.flow import CALLS, Program, programs

CATEGORIES = ("matrix", "vector", "scalar", "global", "lds", "dpp", "wait")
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
_SASS_LABEL = re.compile(r"`\((\.L\w+)\)")


class Line(NamedTuple):
    address: int
    text: str  # with no address or offset of other code in it
    category: str
    target: int | None  # where it jumps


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
    references = filter(None, map(program.references.get, program.own))
    literals = {literal.position for each in references for literal in each.literals}
    lines = []
    for index in program.own:
        each = program.code[index]
        is_relative = index in literals or each.branch_target is not None
        text = re.sub(r"[^ ]+$", "<address>", each.text) if is_relative else each.text
        jumps = (
            []
            if each.mnemonic.startswith(CALLS)
            else [i for i in program.successors[index] if i != index + 1]
        )
        target = program.code[jumps[0]].address if jumps else each.branch_target
        lines.append(
            Line(
                each.address,
                text,
                _amd_category(each.mnemonic),
                None if each.mnemonic.startswith(CALLS) else target,
            )
        )
    named = effects.union([program.effects[i].reads | program.effects[i].writes for i in program.own])
    used = {kind: effects.count(named, kind[0]) for kind in ("vgpr", "agpr", "sgpr")}
    allocated = {"vgpr": descriptor.vgprs, "sgpr": descriptor.sgprs or 106}
    threads = kernel.metadata.get(".max_flat_workgroup_size")
    return Listing(
        kernel.name,
        program.arch,
        lines,
        kernel.args,
        used,
        allocated,
        descriptor.lds_bytes,
        descriptor.scratch_bytes,
        threads if isinstance(threads, int) and threads > 0 else None,
        descriptor.wave_size,
        descriptor.fields | {"accum_offset": descriptor.accum_offset or 0},
    )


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
    return "lds" if mnemonic.startswith("ds_") else "scalar" if mnemonic.startswith("s_") else "vector"


def _cubin_listings(image: bytes) -> Iterator[Listing]:
    kernels = cubin.kernels(image)
    parts = re.split(r"^\s*\.section\s+\.text\.([^,\s]+).*$", nvidia.disassemble(image), flags=re.MULTILINE)
    for name, text in zip(parts[1::2], parts[2::2], strict=True):
        if kernel := kernels.get(name):
            lines = _sass_lines(text)
            named = (int(number) + 1 for line in lines for number in re.findall(r"\bR(\d+)", line.text))
            block = math.prod(kernel.required_block) if kernel.required_block else kernel.most_threads
            yield Listing(
                name,
                cubin.arch_of(image),
                lines,
                kernel.args,
                {"registers": max(named, default=0)},
                {"registers": kernel.registers},
                kernel.shared_bytes,
                kernel.stack_bytes,
                block,
                32,
                {},
            )


def _sass_lines(text: str) -> list[Line]:
    found: list[re.Match[str]] = []
    labels = {}
    for line in text.splitlines():
        if instruction := _SASS_LINE.match(line):
            found.append(instruction)
        elif line.endswith(":"):
            labels[line[:-1]] = len(found)
    addresses = [int(each[1], 16) for each in found]
    lines = []
    for address, each in zip(addresses, found, strict=True):
        label = _SASS_LABEL.search(each[2]) if each[3] == "BRA" else None
        position = labels.get(label[1], len(found)) if label else len(found)
        category = next((name for name, pattern in _SASS.items() if pattern.match(each[3])), "vector")
        words = " ".join(_SASS_LABEL.sub("<address>", each[2]).split())
        lines.append(Line(address, words, category, addresses[position] if position < len(found) else None))
    # A kernel ends with a jump to itself and padding, neither of which runs.
    while lines and (lines[-1].text == "NOP" or lines[-1].target == lines[-1].address):
        lines.pop()
    return lines
