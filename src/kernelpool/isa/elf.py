"""The records of a little-endian ELF64 file, each with the one layout that both reads and writes it.

pyelftools only reads, and an edited code object must be written back byte for byte.
"""

import struct
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from kernelpool.isa.errors import BinaryError

MAGIC = b"\x7fELF"
ET_DYN = 3
EM_CUDA, EM_AMDGPU = 190, 224
PAGE = 0x1000
MOST_ZERO_BYTES = 1 << 30
PT_LOAD, PT_DYNAMIC, PT_NOTE, PT_PHDR = 1, 2, 4, 6
SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_DYNAMIC, SHT_NOTE, SHT_NOBITS = 1, 2, 3, 4, 6, 7, 8
SHT_HASH, SHT_DYNSYM = 5, 11
DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ, DT_RELAENT, DT_STRSZ, DT_SYMENT = range(4, 12)
DT_GNU_HASH = 0x6FFFFEF5
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR = 1, 2, 4
STT_OBJECT, STT_FUNC = 1, 2
STB_LOCAL, STB_WEAK = 0, 2
SHN_UNDEF = 0


class Header(NamedTuple):
    ident: bytes
    type: int
    machine: int
    version: int
    entry: int
    segments_offset: int
    sections_offset: int
    flags: int
    size: int
    segment_entry_size: int
    segment_count: int
    section_entry_size: int
    section_count: int
    names_section: int


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int


class Section(NamedTuple):
    name_offset: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    @property
    def file_size(self) -> int:
        return 0 if self.type == SHT_NOBITS else self.size


class Symbol(NamedTuple):
    name_offset: int
    info: int
    other: int
    section: int
    value: int
    size: int

    @property
    def type(self) -> int:
        return self.info & 0xF

    @property
    def binding(self) -> int:
        return self.info >> 4


class Relocation(NamedTuple):
    offset: int
    type: int
    symbol: int
    addend: int


class DynamicEntry(NamedTuple):
    tag: int
    value: int


class NoteHeader(NamedTuple):
    owner_size: int
    size: int
    type: int


class Note(NamedTuple):
    owner: bytes
    type: int
    content: bytes

    def pack(self) -> bytes:
        padded = (part.ljust(align_up(len(part), 4), b"\0") for part in (self.owner, self.content))
        return pack(NoteHeader(len(self.owner), len(self.content), self.type)) + b"".join(padded)


LAYOUTS: dict[type, struct.Struct] = {
    Header: struct.Struct("<16sHHIQQQIHHHHHH"),
    Segment: struct.Struct("<IIQQQQQQ"),
    Section: struct.Struct("<IIQQQQIIQQ"),
    Symbol: struct.Struct("<IBBHQQ"),
    Relocation: struct.Struct("<QIIq"),
    DynamicEntry: struct.Struct("<qQ"),
    NoteHeader: struct.Struct("<III"),
}


def pack(*records: tuple[Any, ...]) -> bytes:
    try:
        return b"".join(LAYOUTS[type(record)].pack(*record) for record in records)
    except struct.error:
        raise BinaryError("corrupt: an address or size in its tables is out of range") from None


def unpack[Record](kind: type[Record], table: bytes) -> list[Record]:
    if len(table) % LAYOUTS[kind].size:
        raise BinaryError(f"corrupt: a {kind.__name__.lower()} table ends in the middle of an entry")
    return [kind(*fields) for fields in LAYOUTS[kind].iter_unpack(table)]


def align_up(value: int, alignment: int) -> int:
    return value + -value % max(alignment, 1)


def zeros(size: int) -> bytes:
    if size > MOST_ZERO_BYTES:
        raise BinaryError(f"a section has {size} bytes of zeros, and the limit is {MOST_ZERO_BYTES}")
    return bytes(size)


def cut(data: bytes, offset: int, size: int, what: str) -> bytes:
    if size and offset + size > len(data):
        raise BinaryError(f"truncated or corrupt: {what} would end at byte {offset + size} of {len(data)}")
    return data[offset : offset + size]


def split_notes(data: bytes) -> Iterator[Note]:
    offset, header_size = 0, LAYOUTS[NoteHeader].size
    while offset < len(data):
        [header] = unpack(NoteHeader, cut(data, offset, header_size, "a note's header"))
        owner = cut(data, offset + header_size, header.owner_size, "a note's owner")
        offset = align_up(offset + header_size + header.owner_size, 4)
        yield Note(owner, header.type, cut(data, offset, header.size, "a note"))
        offset = align_up(offset + header.size, 4)


class Elf:
    """A file whose tables are known to lie inside it. Sections are referred to by index."""

    def __init__(self, data: bytes) -> None:
        if not data.startswith(MAGIC):
            raise BinaryError("not an ELF file" if data else "the file is empty")
        self.data = data
        [self.header] = self._table(Header, 0, 1, "the ELF header")
        header = self.header
        if header.ident[4:6] != b"\x02\x01":
            raise BinaryError("not a 64-bit little-endian ELF file")
        self.segments = self._table(
            Segment, header.segments_offset, header.segment_count, "the segment table"
        )
        self.sections = self._table(
            Section, header.sections_offset, header.section_count, "the section table"
        )
        self.names = [self.string(header.names_section, section.name_offset) for section in self.sections]

    def _table[Record](self, kind: type[Record], offset: int, count: int, what: str) -> list[Record]:
        return unpack(kind, cut(self.data, offset, count * LAYOUTS[kind].size, what))

    def section(self, index: int) -> Section:
        if index >= len(self.sections):
            raise BinaryError(f"corrupt: it refers to section {index} but has {len(self.sections)}")
        return self.sections[index]

    def content(self, index: int) -> bytes:
        section = self.section(index)
        return cut(self.data, section.offset, section.file_size, f"section {index}")

    def string(self, table: int, offset: int) -> str:
        section = self.section(table)
        start = min(section.offset + offset, len(self.data))
        end = self.data.find(b"\0", start, min(section.offset + section.size, len(self.data)))
        if end < 0:
            raise BinaryError(f"truncated or corrupt: a name lies outside the strings of section {table}")
        return self.data[start:end].decode(errors="replace")

    def indices(self, *types: int) -> list[int]:
        return [index for index, section in enumerate(self.sections) if section.type in types]

    def symbol_table(self, index: int) -> list[tuple[str, Symbol]]:
        strings = self.section(index).link
        symbols = unpack(Symbol, self.content(index))
        return [(self.string(strings, symbol.name_offset), symbol) for symbol in symbols]

    @cached_property
    def symbols(self) -> list[tuple[str, Symbol]]:
        """The full table, or the dynamic one of a stripped file."""
        tables = self.indices(SHT_SYMTAB) or self.indices(SHT_DYNSYM)
        return self.symbol_table(tables[0]) if tables else []

    def notes(self) -> Iterator[Note]:
        for index in self.indices(SHT_NOTE):
            yield from split_notes(self.content(index))

    def loader_relocations(self) -> dict[int, list[Relocation]]:
        loaded = (index for index in self.indices(SHT_RELA) if self.sections[index].flags & SHF_ALLOC)
        return {index: unpack(Relocation, self.content(index)) for index in loaded}

    def section_at(self, address: int) -> int | None:
        """The loaded section that holds an address, or else the one that ends there."""
        loaded = [
            (index, section) for index, section in enumerate(self.sections) if section.flags & SHF_ALLOC
        ]
        inside = (index for index, section in loaded if 0 <= address - section.address < section.size)
        ending = (index for index, section in loaded if address == section.address + section.size)
        return next(inside, next(ending, None))
