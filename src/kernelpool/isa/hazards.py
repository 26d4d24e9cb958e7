"""Instructions that follow a matrix instruction too closely: the hardware does not wait for its result.

The numbers are the required wait states that LLVM's hazard recognizer takes from the ISA manuals.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from kernelpool.isa.decode import Instruction
from kernelpool.isa.effects import MATRIX, MEMORY, Effect
from kernelpool.isa.flow import Program
from kernelpool.isa.targets import is_cdna

_SHAPE = re.compile(r"_(\d+)x\d+x(\d+)")
_NARROW_FORMATS = re.compile(r"cbsz:[234] blgp:[234]")
_SINGLE = re.compile(r"\d(_\d+b_|_)?f32$")


class Hazard(NamedTuple):
    position: int
    producer: int
    registers: int
    needed: int
    present: int


class _Delays(NamedTuple):
    result: int  # before anything reads or overwrites the result, except as an accumulator
    overlap: int  # before a matrix instruction accumulates on a part of it
    same: int  # before one accumulates on exactly it
    accumulator: int  # before a vector instruction overwrites the accumulator that it reads


def hazards(program: Program) -> Iterator[Hazard]:
    for index in program.reachable:
        if program.code[index].mnemonic.startswith(MATRIX) and (hazard := _first_hazard(program, index)):
            yield hazard


def _first_hazard(program: Program, producer: int) -> Hazard | None:
    made, cdna = program.effects[producer], is_cdna(program.arch)
    if len(made.operands) < 4:
        return None
    delays = _delays(program.code[producer], program.arch)
    pending = [(index, 0) for index in program.successors[producer]]
    seen = set(pending)
    while pending:
        index, elapsed = pending.pop()
        instruction, effect = program.code[index], program.effects[index]
        for registers, needed in _needs(instruction.mnemonic, effect, made, delays, cdna):
            if registers and elapsed < needed:
                return Hazard(index, producer, registers, needed, elapsed)
        if effect.writes & made.writes:  # what follows depends on this one instead
            continue
        if cdna:
            elapsed += 1 + (instruction.raw[0] & 15 if instruction.mnemonic == "s_nop" else 0)
        else:
            elapsed += instruction.mnemonic.startswith("v_")
        following = {(each, elapsed) for each in program.successors[index] if elapsed < max(delays)}
        pending += following - seen
        seen |= following
    return None


def _needs(
    mnemonic: str, effect: Effect, made: Effect, delays: _Delays, cdna: bool
) -> Iterator[tuple[int, int]]:
    if mnemonic.startswith(MATRIX) and len(effect.operands) >= 4:
        yield (effect.operands[1] | effect.operands[2]) & made.writes, delays.result
        accumulator = effect.operands[0 if "mmac" in mnemonic or "fmac" in mnemonic else 3]
        yield accumulator & made.writes, delays.same if accumulator == made.writes else delays.overlap
    elif cdna and mnemonic.startswith(("v_", "ds_", *MEMORY)):
        yield (effect.reads | effect.writes) & made.writes, delays.result
        yield effect.writes & made.operands[3], delays.accumulator


def _delays(instruction: Instruction, arch: str) -> _Delays:
    is_narrow = _NARROW_FORMATS.search(instruction.operands) is not None
    return _delays_of(instruction.mnemonic.removesuffix("_e64"), is_narrow, arch)


@functools.cache
def _delays_of(mnemonic: str, is_narrow: bool, arch: str) -> _Delays:
    shape = _SHAPE.search(mnemonic)
    if not is_cdna(arch) or not shape:
        return _Delays(1, 0, 0, 0)  # one other vector instruction, such as v_nop
    side, depth = int(shape[1]), int(shape[2])
    if "_f64" in mnemonic:
        return _Delays(6, 4, 4, 0) if side == 4 else _Delays(19 if arch == "gfx950" else 11, 9, 0, 0)
    passes = side // 2
    if arch == "gfx90a":
        return _Delays(passes + 3, passes, 0, passes - 1)
    if _SINGLE.search(mnemonic):  # fp32 inputs do not use the matrix core's fast path
        return _Delays(passes + 2, passes, 2 * (passes == 2), 0)
    is_blocked = re.search(r"_\d+b_", mnemonic)
    if not (is_blocked or (side * depth >= 2048 and "f8f6f4" in mnemonic and not is_narrow)):
        passes //= 2
    extra = arch == "gfx950" and passes > 2
    reads_accumulator = not mnemonic.startswith("v_smfmac")
    return _Delays(
        passes + 3 + extra, passes + 1 + extra, 2 * (passes == 2), (passes - 1) * reads_accumulator
    )
