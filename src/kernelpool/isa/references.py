"""Addresses that code computes from the program counter: calls, long branches and data."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelpool.isa.decode import Instruction

GET_PC = ("s_getpc_b64", "s_get_pc_i64")
_WINDOW = 16
_PAIR = re.compile(r"s\[(\d+):\d+\]")
_ADD = re.compile(r"s_add(?P<carry>c_u32|_co_ci_u32)?(_co)?(_[ui]32)? (?P<to>s\d+), (?P<a>\S+), (?P<b>\S+)")


class Literal(NamedTuple):
    """An instruction's constant, which is the distance from `base` to `target`, less `bias`."""

    position: int
    operand: int
    is_high: bool = False  # the upper half of it
    bias: int = 0


class Reference(NamedTuple):
    """`target` is None where the code does something with the counter that is not understood."""

    position: int
    base: int
    target: int | None = None
    literals: tuple[Literal, ...] = ()


def references(code: Sequence[Instruction]) -> Iterator[Reference]:
    for index, instruction in enumerate(code):
        if instruction.mnemonic in GET_PC:
            if reference := _follow(code, index):
                yield reference
        elif instruction.mnemonic == "s_add_pc_i64":
            literals = (Literal(index, 0),) if instruction.size > 4 else ()
            target = instruction.end + _literal(instruction) if literals else None
            yield Reference(index, instruction.end, target, literals)


def _follow(code: Sequence[Instruction], start: int) -> Reference | None:
    base, pair = code[start].end, _PAIR.fullmatch(code[start].operands)
    if not pair:
        return Reference(start, base)
    low, high = f"s{pair[1]}", f"s{int(pair[1]) + 1}"
    found = Reference(start, base)
    for index in range(start + 1, min(start + _WINDOW, len(code))):
        each = code[index]
        if each.mnemonic == "s_prefetch_inst" and each.operands.startswith(pair[0]) and not found.literals:
            return None  # only a hint
        if each.text.startswith(f"s_add_nc_u64 {pair[0]}, {pair[0]}, ") and each.size > 4:
            return Reference(start, base, base + _literal(each), (Literal(index, 2),))
        if not (add := _ADD.fullmatch(each.text)) or each.size == 4:
            continue
        operand = 1 if add["b"] in (low, high, "4") else 2
        if found.literals:
            if add["carry"] and high in (add["a"], add["b"]):
                return found._replace(literals=(*found.literals, Literal(index, operand, is_high=True)))
        elif low in (add["a"], add["b"]):
            found = Reference(start, base, base + _literal(each), (Literal(index, operand),))
        elif index == start + 1 and add["b"] == "4":  # Tensile's long branch: `s_add_i32 s, label, 4`
            return Reference(start, base, base + _literal(each) + 4, (Literal(index, 1, bias=4),))
    return found


def _literal(instruction: Instruction) -> int:
    return int.from_bytes(instruction.raw[4:], "little", signed=True)
