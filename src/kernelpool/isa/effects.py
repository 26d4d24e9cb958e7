"""What an AMD instruction does to registers. A set of registers is an integer, with a bit for each."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kernelpool.isa.decode import Instruction

# Each file's first bit, and its size.
FILES = {"s": (0, 128), "v": (128, 1024), "a": (1152, 256)}
MATRIX = ("v_mfma", "v_smfmac", "v_wmma", "v_swmmac")
MEMORY = ("buffer_", "tbuffer_", "global_", "flat_", "scratch_", "image_", "cluster_", "tensor_")
DUAL = " :: "  # between two instructions that are issued as one
_REGISTER = re.compile(r"(?<![\w.])([sva])(?:(\d+)|\[(\d+):(\d+)\])(?!\w)")
_NO_RESULT = re.compile(
    r"s_(cmp|bitcmp|setreg|setpc|set_pc|cbranch|set_gpr|prefetch|buffer_prefetch|barrier|dcache|sleep)"
    r"|\w*_?(store|prefetch)|ds_write|tensor_|\w+_load_(async_to_)?lds"
)
_DS_RESULT = re.compile(r"ds_(read|load|swizzle|b?permute|append|consume|\w+_rtn)")
_ATOMIC_RETURNS = re.compile(r"\b(sc0|glc|th:TH_ATOMIC\w*_RETURN)\b")
_TWO_RESULTS = re.compile(r"v_(\w+_co_|mad_[iu]64_|div_scale|swap|permlane\d+_swap)")
_BANK = 256


class Effect(NamedTuple):
    operands: tuple[int, ...]
    writes: int
    reads: int


def effects(code: Sequence[Instruction]) -> list[Effect]:
    found, banks = [], 0
    for each in code:
        if each.mnemonic == "s_set_vgpr_msb":
            banks = each.raw[0]
        found.append(_effect(each.mnemonic, each.operands, banks))
    return found


def count(registers: int, file: str) -> int:
    """One more than the highest register of a file in the set."""
    first, size = FILES[file]
    return (registers >> first & (1 << size) - 1).bit_length()


def beyond(limits: dict[str, int]) -> int:
    """The registers from each file's limit upwards."""
    return union(_span(file, limit, FILES[file][1]) for file, limit in limits.items())


def name_of(registers: int) -> str:
    """The lowest run of registers in the set, as assembly spells it."""
    bit = _lowest_bit(registers)
    length = _lowest_bit(~(registers >> bit))
    file, first = next((file, bit - start) for file, (start, size) in FILES.items() if bit < start + size)
    return f"{file}{first}" if length == 1 else f"{file}[{first}:{first + length - 1}]"


def _lowest_bit(value: int) -> int:
    return (value & -value).bit_length() - 1


@functools.lru_cache(maxsize=1 << 17)
def _effect(mnemonic: str, text: str, banks: int) -> Effect:
    if DUAL in text:
        first, _, second = text.partition(DUAL)
        x, y = _effect(mnemonic, first, banks), _effect(*second.split(" ", 1), banks)
        return Effect(x.operands + y.operands, x.writes | y.writes, x.reads | y.reads)
    results = _result_count(mnemonic, text)
    parts = text.split(", ")
    operands = tuple(map(_registers, parts, _bank_of_each(mnemonic, results, banks)))
    return Effect(operands, union(operands[:results]), union(operands[results:]))


def union(sets: Iterable[int]) -> int:
    return functools.reduce(int.__or__, sets, 0)


def atomic_returns(operands: str) -> bool:
    """An atomic asks for the old value through its cache policy."""
    return _ATOMIC_RETURNS.search(operands) is not None


def _result_count(mnemonic: str, text: str) -> int:
    if mnemonic.startswith("ds_"):
        return int(bool(_DS_RESULT.match(mnemonic)))
    if "_atomic" in mnemonic:
        return int(atomic_returns(text))
    if _NO_RESULT.match(mnemonic) or text.endswith(" lds"):
        return 0
    return 2 if _TWO_RESULTS.match(mnemonic) else 1


def _bank_of_each(mnemonic: str, results: int, banks: int) -> Iterator[int]:
    """gfx1250 reaches its registers past 255 through a mode that has a bank for each of four operands."""
    *sources, destination = (banks >> shift & 3 for shift in (0, 2, 4, 6))
    yield from [destination] * (results or mnemonic.startswith("buffer_"))
    yield from [sources[0], 0, sources[2]] if "fmamk" in mnemonic else sources
    yield from [0] * 8


def _registers(operand: str, bank: int) -> int:
    found = 0
    for file, only, first, last in _REGISTER.findall(operand):
        base = bank * _BANK if file == "v" else 0
        found |= _span(file, base + int(only or first), base + int(only or last) + 1)
    return found


def _span(file: str, start: int, stop: int) -> int:
    return ((1 << stop) - (1 << start)) << FILES[file][0]
