"""An object file put back into the code object that its source came from.

Whatever the source does not spell out keeps its bytes. A section that grows pushes all that follows it
by whole pages, so every alignment, and every segment's pairing of offset and address, still holds.
"""

from collections.abc import Iterable

from kernelpool.isa import codeobject, elf
from kernelpool.isa.codeobject import CodeObject
from kernelpool.isa.errors import AssemblyError, BinaryError
from kernelpool.isa.names import source_sections, source_symbols
from kernelpool.isa.relocate import RELATIVE64, Pointer, address_of, metadata_note, relocate
from kernelpool.isa.source import Object, Source

_ADDRESS_TAGS = (elf.DT_HASH, elf.DT_STRTAB, elf.DT_SYMTAB, elf.DT_RELA, elf.DT_GNU_HASH)
_MOST_ALIGNMENT = 1 << 21
_BUILD_FRESH = "build a fresh code object for that, without --into"


class _Layout:
    def __init__(self, file: elf.Elf, sizes: dict[int, int]) -> None:
        self.file = file
        page = max([elf.PAGE, *(segment.alignment for segment in file.segments)])
        if page > _MOST_ALIGNMENT:
            raise BinaryError(f"corrupt: a segment is aligned to {page} bytes")
        old = file.sections
        self.growth = {
            i: elf.align_up(size - old[i].size, page) for i, size in sizes.items() if size > old[i].size
        }
        self.sections = [
            section._replace(
                address=self.address(section.address, index)
                if section.flags & elf.SHF_ALLOC
                else section.address,
                offset=self.offset(section.offset, index),
                size=sizes.get(index, section.size),
            )
            for index, section in enumerate(old)
        ]

    def address(self, old: int, own: int | None = None) -> int:
        grown = ((self.file.sections[index], more) for index, more in self.growth.items() if index != own)
        return old + sum(more for section, more in grown if section.address + section.size <= old)

    def offset(self, old: int, own: int | None = None) -> int:
        grown = ((self.file.sections[index], more) for index, more in self.growth.items() if index != own)
        stored = ((section, more) for section, more in grown if section.type != elf.SHT_NOBITS)
        return old + sum(more for section, more in stored if section.offset + section.size <= old)

    def segment(self, old: elf.Segment) -> elf.Segment:
        inside = [
            (before, after)
            for before, after in zip(self.file.sections, self.sections, strict=True)
            if before.flags & elf.SHF_ALLOC
            and old.address <= before.address <= old.address + old.memory_size - max(before.size, 1)
        ]
        if not inside:
            return old
        address, offset = self.address(old.address), self.offset(old.offset)
        before, after = max(inside, key=lambda pair: pair[0].address)
        memory_size = old.memory_size + (after.address + after.size - address)
        memory_size -= before.address + before.size - old.address
        file_size = old.file_size
        if stored := [pair for pair in inside if pair[0].file_size]:
            before, after = max(stored, key=lambda pair: pair[0].offset)
            file_size += (after.offset + after.size - offset) - (before.offset + before.size - old.offset)
        physical = old.physical_address + address - old.address
        return elf.Segment(
            old.type, old.flags, offset, address, physical, file_size, memory_size, old.alignment
        )

    def write(self, contents: dict[int, bytes]) -> bytes:
        file, image = self.file, bytearray(self.file.data)
        for index in sorted(contents, key=lambda index: -file.sections[index].offset):
            if (old := file.sections[index]).type != elf.SHT_NOBITS:
                room = len(file.content(index)) + self.growth.get(index, 0)
                image[old.offset : old.offset + old.size] = contents[index].ljust(room, b"\0")
        header = file.header._replace(
            entry=self.address(file.header.entry),
            segments_offset=self.offset(file.header.segments_offset),
            sections_offset=self.offset(file.header.sections_offset),
        )
        for offset, table in (
            (0, elf.pack(header)),
            (header.segments_offset, elf.pack(*map(self.segment, file.segments))),
            (header.sections_offset, elf.pack(*self.sections)),
        ):
            image[offset : offset + len(table)] = table
        return bytes(image)


def patch(source: Source, built: Object, original: CodeObject) -> bytes:
    file = original.file
    homes = _match_sections(source, built, file)
    contents = _notes(built, original)
    sizes = {homes[index]: len(built.contents[index]) for index in homes}
    layout = _Layout(file, sizes | {index: len(content) for index, content in contents.items()})
    addresses = {index: layout.sections[home].address for index, home in homes.items()}
    for index, address in addresses.items():
        if address % max(built.file.sections[index].alignment, 1):
            raise AssemblyError(f"{source.name}: {built.file.names[index]} is aligned anew; {_BUILD_FRESH}")

    imports = {name for name, symbol in file.symbols if symbol.section == elf.SHN_UNDEF}
    pointers = relocate(source, built, dict.fromkeys(built.contents, 0) | addresses, imports)
    contents |= {home: bytes(built.contents[index]) for index, home in homes.items()}
    contents |= _symbol_tables(source, built, layout, homes, addresses)
    contents |= _loader_tables(source, layout, pointers)
    return layout.write(contents)


def _match_sections(source: Source, built: Object, file: elf.Elf) -> dict[int, int]:
    """The index of each of the object's sections in the original."""
    theirs = source_sections(file)
    ours = {built.file.names[index]: index for index in built.contents}
    for name, index in ours.items():
        if name not in theirs and built.contents[index]:
            raise AssemblyError(
                f"{source.place_of(name)}: the original has no section {name}; {_BUILD_FRESH}"
            )
    if missing := [name for name in theirs if name not in ours]:
        raise AssemblyError(f"{source.name}: it lacks the original's section {missing[0]}; {_BUILD_FRESH}")
    return {ours[name]: home for name, home in theirs.items()}


def _notes(built: Object, original: CodeObject) -> dict[int, bytes]:
    """The note sections that an edit of the metadata changes."""
    new = metadata_note(built)
    document = codeobject.merge_metadata([new])
    if document == original.metadata or not (document["amdhsa.kernels"] or original.metadata):
        return {}
    contents, pending = {}, [new]
    for index in original.file.indices(elf.SHT_NOTE):
        notes = elf.split_notes(original.file.content(index))
        others = [note for note in notes if (note.owner, note.type) != codeobject.METADATA_NOTE]
        contents[index], pending = b"".join(note.pack() for note in pending + others), []
    return contents


def _symbol_tables(
    source: Source, built: Object, layout: _Layout, homes: dict[int, int], addresses: dict[int, int]
) -> dict[int, bytes]:
    file = layout.file
    spelled = source_symbols(file)
    defined = {name: symbol for name, symbol in built.symbols.items() if symbol.section in homes}
    for name in defined.keys() - spelled.values():
        if defined[name].binding != elf.STB_LOCAL:
            raise AssemblyError(
                f"{source.place_of(name)}: the original does not export {name}; {_BUILD_FRESH}"
            )

    def moved(symbol: elf.Symbol, spelling: str | None) -> elf.Symbol | None:
        if spelling is None:
            if not 0 < symbol.section < len(file.sections):
                return symbol
            shift = layout.sections[symbol.section].address - file.sections[symbol.section].address
            return symbol._replace(value=symbol.value + shift)
        if new := defined.get(spelling):
            return symbol._replace(
                section=homes[new.section], value=address_of(new, addresses), size=new.size
            )
        if symbol.binding != elf.STB_LOCAL:
            raise AssemblyError(f"{source.name}: it lacks the original's symbol {spelling}; {_BUILD_FRESH}")
        return None  # a label that the edit deleted

    by_place = {
        (file.symbols[index][0], file.symbols[index][1].value): name for index, name in spelled.items()
    }
    contents = {}
    for index in file.indices(elf.SHT_SYMTAB, elf.SHT_DYNSYM):
        old = file.symbol_table(index)
        new = [each for name, symbol in old if (each := moved(symbol, by_place.get((name, symbol.value))))]
        contents[index], section = elf.pack(*new), layout.sections[index]
        layout.sections[index] = section._replace(
            size=len(contents[index]), info=section.info - len(old) + len(new)
        )
    return contents


def _loader_tables(source: Source, layout: _Layout, pointers: list[Pointer]) -> dict[int, bytes]:
    file, contents, left = layout.file, {}, iter(pointers)
    for index in file.indices(elf.SHT_DYNAMIC):
        entries = elf.unpack(elf.DynamicEntry, file.content(index))
        contents[index] = elf.pack(
            *(
                each._replace(value=layout.address(each.value)) if each.tag in _ADDRESS_TAGS else each
                for each in entries
            )
        )
    tables = file.loader_relocations()
    if sum(map(len, tables.values())) != len(pointers):
        raise AssemblyError(
            f"{source.name}: it has more or fewer pointers in data than the original; {_BUILD_FRESH}"
        )
    for index, table in tables.items():
        symbols = file.symbol_table(file.sections[index].link)
        contents[index] = elf.pack(*_relocations(source, table, left, [name for name, _ in symbols]))
    return contents


def _relocations(
    source: Source, table: list[elf.Relocation], pointers: Iterable[Pointer], names: list[str]
) -> list[elf.Relocation]:
    """The table in its own order, which is not that of the addresses."""
    new = {}
    for old, pointer in zip(sorted(table), pointers, strict=False):
        if old.type == RELATIVE64 and pointer.target is not None:
            new[old] = old._replace(offset=pointer.place, addend=pointer.target)
        elif old.type != RELATIVE64 and pointer.symbol and pointer.symbol in names:
            new[old] = elf.Relocation(pointer.place, old.type, names.index(pointer.symbol), pointer.addend)
        else:
            raise AssemblyError(f"{source.name}: a pointer in data changed its kind; {_BUILD_FRESH}")
    return [new[old] for old in table]
