"""A fresh code object from one object file, laid out as `ld.lld -shared` does it."""

import struct
from dataclasses import dataclass

from kernelpool.isa import elf
from kernelpool.isa.relocate import RELATIVE64, address_of, metadata_note, relocate
from kernelpool.isa.source import Object, Source

_ALLOC, _WRITE, _EXECUTE = elf.SHF_ALLOC, elf.SHF_WRITE, elf.SHF_EXECINSTR
# Section flags -> the flags of the segment that loads them, in address order.
_LOADS = {_ALLOC: 4, _ALLOC | _EXECUTE: 5, _ALLOC | _WRITE: 6}
_MOST_SEGMENTS = len(_LOADS) + 3
_DYNAMIC_ENTRIES = 9


@dataclass
class _Part:
    name: str
    type: int
    flags: int
    content: bytes | bytearray
    alignment: int = 8
    entry_size: int = 0
    link: str = ""
    info: int = 0
    origin: int | None = None  # its index in the object file
    address: int = 0
    offset: int = 0


def link(source: Source, built: Object) -> bytes:
    kept = {
        name: symbol
        for name, symbol in built.symbols.items()
        if symbol.section in built.contents and symbol.type <= elf.STT_FUNC
    }
    local = [name for name, symbol in kept.items() if symbol.binding == elf.STB_LOCAL]
    exported = [name for name, symbol in kept.items() if symbol.binding != elf.STB_LOCAL]
    parts = _parts(built, local, exported, len(relocate(source, built, dict.fromkeys(built.contents, 0))))
    end = _place(parts)
    addresses = {part.origin: part.address for part in parts if part.origin is not None}
    numbers = {part.origin: number for number, part in enumerate(parts, start=1)}
    named = {part.name: part for part in parts if part.origin is None}

    for table, names in ((".dynsym", exported), (".symtab", local + exported)):
        _, offsets = _strings(names)
        symbols = (
            kept[name]._replace(
                name_offset=offset,
                section=numbers[kept[name].section],
                value=address_of(kept[name], addresses),
            )
            for name, offset in zip(names, offsets, strict=True)
        )
        named[table].content = elf.pack(elf.Symbol(0, 0, 0, 0, 0, 0), *symbols)
    pointers = relocate(source, built, addresses)
    if pointers:
        relocations = (elf.Relocation(each.place, RELATIVE64, 0, each.target or 0) for each in pointers)
        named[".rela.dyn"].content = elf.pack(*relocations)
    named[".dynamic"].content = _dynamic(named)
    return _write(built.file.header, parts, elf.align_up(end, 8))


def _parts(built: Object, local: list[str], exported: list[str], pointers: int) -> list[_Part]:
    """Every section at its final size. The tables that hold addresses are still blank."""
    symbol_size, count = elf.LAYOUTS[elf.Symbol].size, len(exported) + 1
    # One bucket, whose chain runs through every symbol.
    hashes = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))
    parts = [
        _Part(".note", elf.SHT_NOTE, _ALLOC, metadata_note(built).pack(), 4),
        _Part(".dynsym", elf.SHT_DYNSYM, _ALLOC, bytes(symbol_size * count), 8, symbol_size, ".dynstr", 1),
        _Part(".hash", elf.SHT_HASH, _ALLOC, hashes, 4, 4, ".dynsym"),
        _Part(".dynstr", elf.SHT_STRTAB, _ALLOC, _strings(exported)[0], 1),
        _Part(".dynamic", elf.SHT_DYNAMIC, _ALLOC | _WRITE, bytes(16 * _DYNAMIC_ENTRIES), 8, 16, ".dynstr"),
    ]
    if pointers:
        parts.append(_Part(".rela.dyn", elf.SHT_RELA, _ALLOC, bytes(24 * pointers), 8, 24, ".dynsym"))
    for index, content in built.contents.items():
        section = built.file.sections[index]
        flags = _ALLOC | (section.flags & _EXECUTE or section.flags & _WRITE)
        parts.append(
            _Part(built.file.names[index], section.type, flags, content, section.alignment, origin=index)
        )
    parts.sort(key=lambda part: (list(_LOADS).index(part.flags), part.type == elf.SHT_NOBITS))
    blank = bytes(symbol_size * (len(local) + count))
    parts.append(_Part(".symtab", elf.SHT_SYMTAB, 0, blank, 8, symbol_size, ".strtab", len(local) + 1))
    parts.append(_Part(".strtab", elf.SHT_STRTAB, 0, _strings(local + exported)[0], 1))
    names, _ = _strings([*(part.name for part in parts), ".shstrtab"])
    return [*parts, _Part(".shstrtab", elf.SHT_STRTAB, 0, names, 1)]


def _place(parts: list[_Part]) -> int:
    """Give each part its address and offset, and return where the last one ends in the file."""
    offset = address = elf.LAYOUTS[elf.Header].size + _MOST_SEGMENTS * elf.LAYOUTS[elf.Segment].size
    flags = _ALLOC
    for part in parts:
        if part.flags != flags:  # a new segment, on a page of its own
            flags, address = part.flags, elf.align_up(address, elf.PAGE) + offset % elf.PAGE
        gap = -address % max(part.alignment, 1)
        part.address, part.offset = address + gap if flags else 0, offset + gap
        address += gap + len(part.content)
        offset += 0 if part.type == elf.SHT_NOBITS else gap + len(part.content)
    return offset


def _strings(names: list[str]) -> tuple[bytes, list[int]]:
    table, offsets = bytearray(1), []
    for name in names:
        offsets.append(len(table))
        table += name.encode() + b"\0"
    return bytes(table), offsets


def _dynamic(named: dict[str, _Part]) -> bytes:
    tags = {
        elf.DT_SYMTAB: named[".dynsym"].address,
        elf.DT_SYMENT: named[".dynsym"].entry_size,
        elf.DT_STRTAB: named[".dynstr"].address,
        elf.DT_STRSZ: len(named[".dynstr"].content),
        elf.DT_HASH: named[".hash"].address,
    }
    if rela := named.get(".rela.dyn"):
        tags |= {elf.DT_RELA: rela.address, elf.DT_RELASZ: len(rela.content), elf.DT_RELAENT: rela.entry_size}
    return elf.pack(*(elf.DynamicEntry(*tag) for tag in tags.items())).ljust(16 * _DYNAMIC_ENTRIES, b"\0")


def _segment(kind: int, flags: int, parts: list[_Part], alignment: int) -> elf.Segment:
    first, last = parts[0], parts[-1]
    stored = [part.offset + len(part.content) for part in parts if part.type != elf.SHT_NOBITS]
    sizes = max(stored, default=first.offset) - first.offset, last.address + len(last.content) - first.address
    return elf.Segment(kind, flags, first.offset, first.address, first.address, *sizes, alignment)


def _write(template: elf.Header, parts: list[_Part], sections_offset: int) -> bytes:
    header_size, segment_size = elf.LAYOUTS[elf.Header].size, elf.LAYOUTS[elf.Segment].size
    headers = _Part("", elf.SHT_PROGBITS, _ALLOC, b"")
    groups = {flags: [part for part in (headers, *parts) if part.flags == flags] for flags in _LOADS}
    segments = [
        _segment(elf.PT_LOAD, _LOADS[flags], group, elf.PAGE) for flags, group in groups.items() if group
    ]
    for kind, flags, name in ((elf.PT_DYNAMIC, 6, ".dynamic"), (elf.PT_NOTE, 4, ".note")):
        part = next(part for part in parts if part.name == name)
        segments.append(_segment(kind, flags, [part], part.alignment))
    size = (len(segments) + 1) * segment_size
    segments.insert(0, elf.Segment(elf.PT_PHDR, 4, header_size, header_size, header_size, size, size, 8))

    names = [part.name for part in parts]
    sections = [elf.Section(*[0] * 10)]
    image = bytearray(sections_offset)
    for part, name_offset in zip(parts, _strings(names)[1], strict=True):
        linked = names.index(part.link) + 1 if part.link else 0
        place = part.address, part.offset, len(part.content)
        sections.append(
            elf.Section(
                name_offset, part.type, part.flags, *place, linked, part.info, part.alignment, part.entry_size
            )
        )
        if part.type != elf.SHT_NOBITS:
            image[part.offset : part.offset + len(part.content)] = part.content
    header = template._replace(
        type=elf.ET_DYN,
        segments_offset=header_size,
        segment_entry_size=segment_size,
        segment_count=len(segments),
        sections_offset=sections_offset,
        section_count=len(sections),
        names_section=len(parts),
    )
    image[: header_size + size] = elf.pack(header, *segments)
    return bytes(image) + elf.pack(*sections)
