"""What every link does once sections have addresses: fill in the references between them."""

import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

import msgpack

from kernelpool.isa import codeobject, elf
from kernelpool.isa.errors import AssemblyError
from kernelpool.isa.source import Object, Source

ABS64, RELATIVE64 = 3, 13
_REL16 = 14
# R_AMDGPU_REL32, REL64, REL32_LO and REL32_HI -> the bytes written, and the bits shifted out.
_PC_RELATIVE = {4: (4, 0), 5: (8, 0), 10: (4, 0), 11: (4, 32)}


class Pointer(NamedTuple):
    """An address in data, which the loader must fill in."""

    place: int
    symbol: str
    addend: int
    target: int | None  # None for a symbol that another code object defines


def address_of(symbol: elf.Symbol, addresses: dict[int, int]) -> int:
    return addresses.get(symbol.section, 0) + symbol.value


def relocate(
    source: Source, built: Object, addresses: dict[int, int], imports: Collection[str] = ()
) -> list[Pointer]:
    """Complete `built.contents` for sections at `addresses`, and return what is left for the loader."""
    pointers = []
    for section, relocation in _relocations(built):
        name, symbol = built.file.symbols[relocation.symbol]
        is_defined = symbol.section != elf.SHN_UNDEF
        if not is_defined and not (name in imports and relocation.type == ABS64):
            raise AssemblyError(f"{source.place_of(name)}: undefined label {name}")
        place = addresses[section] + relocation.offset
        target = address_of(symbol, addresses) + relocation.addend
        if relocation.type == ABS64:
            pointers.append(Pointer(place, name, relocation.addend, target if is_defined else None))
            continue
        if relocation.type == _REL16 and -(1 << 17) <= target - place - 4 < 1 << 17:
            patch = struct.pack("<h", (target - place - 4) // 4)
        elif relocation.type in _PC_RELATIVE:
            size, shift = _PC_RELATIVE[relocation.type]
            patch = ((target - place) >> shift).to_bytes(8, "little", signed=True)[:size]
        else:
            raise AssemblyError(
                f"{source.place_of(name)}: cannot link this reference to {name or 'a label'} "
                f"(relocation type {relocation.type}); refer to it by @rel32 or .quad, or use ld.lld"
            )
        built.contents[section][relocation.offset : relocation.offset + len(patch)] = patch
    return sorted(pointers, key=lambda pointer: pointer.place)


def metadata_note(built: Object) -> elf.Note:
    """The source's own metadata. LLVM adds a last note, for the empty module around the source."""
    notes = [note for note in built.file.notes() if (note.owner, note.type) == codeobject.METADATA_NOTE]
    own = notes[:-1] or notes
    if len(own) == 1:
        return own[0]
    return elf.Note(*codeobject.METADATA_NOTE, msgpack.packb(codeobject.merge_metadata(own)))


def _relocations(built: Object) -> Iterator[tuple[int, elf.Relocation]]:
    for index in built.file.indices(elf.SHT_RELA):
        if (section := built.file.sections[index].info) in built.contents:
            for relocation in elf.unpack(elf.Relocation, built.file.content(index)):
                yield section, relocation
