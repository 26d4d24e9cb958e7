"""What a cubin declares about its kernels, in the `.nv.info` records that `cuobjdump -elf` lists."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from kernelpool.isa import elf
from kernelpool.isa.codeobject import Argument
from kernelpool.isa.errors import BinaryError

FATBIN_MAGIC = b"\x50\xed\x55\xba"
_SIZED_RECORD = 4  # EIFMT_SVAL; every other format has its value in the 4-byte header
_MAX_THREADS, _REQNTID, _FRAME_SIZE, _REGCOUNT = 0x05, 0x10, 0x11, 0x2F
_KPARAM_INFO, _KPARAM_INFO_V2 = 0x17, 0x45
_STO_CUDA_ENTRY = 0x10


@dataclass(frozen=True)
class Kernel:
    name: str
    args: tuple[Argument, ...]  # cubins keep no names
    registers: int
    stack_bytes: int
    shared_bytes: int  # static
    most_threads: int | None  # from `__launch_bounds__`
    required_block: tuple[int, ...] | None


def is_cubin(image: bytes) -> bool:
    return image.startswith(elf.MAGIC) and image[18:20] == elf.EM_CUDA.to_bytes(2, "little")


def arch_of(image: bytes) -> str:
    header = elf.Elf(image).header
    return f"sm_{header.flags >> (8 if header.ident[8] >= 8 else 0) & 0xFF}"


def kernels(image: bytes) -> dict[str, Kernel]:
    file = elf.Elf(image)
    sections = {name: index for index, name in enumerate(file.names)}
    by_symbol = {
        (attribute, value[:4]): int.from_bytes(value[4:8], "little")
        for attribute, value in _records(file, sections.get(".nv.info"))
    }
    found = {}
    for number, (name, symbol) in enumerate(file.symbols):
        if symbol.type != elf.STT_FUNC or not symbol.other & _STO_CUDA_ENTRY:
            continue
        records = list(_records(file, sections.get(f".nv.info.{name}")))
        blocks = {key: struct.unpack("<3I", value) for key, value in records if len(value) == 12}
        key, shared = number.to_bytes(4, "little"), sections.get(f".nv.shared.{name}")
        found[name] = Kernel(
            name,
            tuple(sorted(_arguments(records), key=lambda argument: argument.offset)),
            by_symbol.get((_REGCOUNT, key), 0),
            by_symbol.get((_FRAME_SIZE, key), 0),
            file.sections[shared].size if shared else 0,
            math.prod(blocks[_MAX_THREADS]) if _MAX_THREADS in blocks else None,
            blocks.get(_REQNTID),
        )
    return found


def _records(file: elf.Elf, section: int | None) -> Iterator[tuple[int, bytes]]:
    data, position = file.content(section) if section else b"", 0
    while position < len(data):
        if position + 4 > len(data):
            raise BinaryError("corrupt: a kernel attribute is cut off")
        form, attribute, size = struct.unpack_from("<BBH", data, position)
        size = size if form == _SIZED_RECORD else 0
        yield attribute, elf.cut(data, position + 4, size, "a kernel attribute")
        position += 4 + size


def _arguments(records: list[tuple[int, bytes]]) -> Iterator[Argument]:
    for attribute, value in records:
        if attribute in (_KPARAM_INFO, _KPARAM_INFO_V2) and len(value) == 12:
            _, _, offset, packed = struct.unpack("<IHHI", value)
            size = packed >> 18 if attribute == _KPARAM_INFO else packed & 0xFFFF
            yield Argument(None, offset, size, "by_value")
