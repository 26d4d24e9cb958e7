"""Bytes to instructions."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from kernelpool.isa import elf, llvm
from kernelpool.isa.codeobject import CodeObject
from kernelpool.isa.targets import Dialect, default_wave_size, known_arch

INVALID = ".long"
BRANCHES = ("s_branch", "s_cbranch_", "s_call_")


class Instruction(NamedTuple):
    """`operands` is LLVM's text, modifiers included. A word that is no instruction has mnemonic `INVALID`."""

    address: int
    raw: bytes
    mnemonic: str
    operands: str

    @property
    def size(self) -> int:
        return len(self.raw)

    @property
    def end(self) -> int:
        return self.address + len(self.raw)

    @property
    def text(self) -> str:
        return f"{self.mnemonic} {self.operands}" if self.operands else self.mnemonic

    @property
    def branch_target(self) -> int | None:
        """Where a direct branch or call goes."""
        if not self.mnemonic.startswith(BRANCHES) or self.mnemonic.endswith(("_join", "_g_fork")):
            return None
        return self.address + 4 + 4 * int.from_bytes(self.raw[:2], "little", signed=True)


def position_of(code: Sequence[Instruction], address: int) -> int:
    """Of the first instruction at or after the address; `len(code)` if there is none."""
    return bisect.bisect_left(code, address, key=lambda instruction: instruction.address)


def decode(code: bytes, arch: str, address: int = 0, wave_size: int | None = None) -> list[Instruction]:
    """Every instruction in `code`, whose first byte is at `address`. No bytes make this fail."""
    dialect = Dialect(known_arch(arch), wave_size or default_wave_size(arch))
    instructions, offset = [], 0
    for size, text in llvm.decode(code, dialect):
        raw = code[offset : offset + size]
        mnemonic, _, operands = text.partition(" ")
        if not text:
            mnemonic, operands = INVALID, f"{int.from_bytes(raw, 'little'):#010x}"
        instructions.append(Instruction(address + offset, raw, mnemonic, operands))
        offset += size
    return instructions


def decode_section(code_object: CodeObject, index: int) -> list[Instruction]:
    """All of it, since code may lie outside every symbol. Decoding starts afresh at each function."""
    file, section = code_object.file, code_object.file.sections[index]
    starts = {symbol.value - section.address for _, symbol in file.symbols if symbol.type == elf.STT_FUNC}
    content, dialect = file.content(index), code_object.dialect
    cuts = sorted({0, len(content), *(start for start in starts if 0 < start < len(content))})
    pieces = (
        decode(content[start:end], dialect.arch, section.address + start, dialect.wave_size)
        for start, end in itertools.pairwise(cuts)
    )
    return list(itertools.chain.from_iterable(pieces))
