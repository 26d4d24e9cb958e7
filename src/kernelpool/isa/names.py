"""Which sections and symbols of a code object its source spells out, and under which names."""

import re

from kernelpool.isa import elf
from kernelpool.isa.errors import BinaryError

_PLAIN = re.compile(r"[A-Za-z_.$][\w.$]*", re.ASCII)
_REGISTER = re.compile(r"[vsa]\d+|ttmp\d+|m0|(vcc|exec)(_lo|_hi)?|scc|null|off|\.")
# The linker makes these.
_DERIVED = (".relro_padding", ".eh_frame", ".eh_frame_hdr")


def source_sections(file: elf.Elf) -> dict[str, int]:
    sections: dict[str, int] = {}
    for index in file.indices(elf.SHT_PROGBITS, elf.SHT_NOBITS):
        name = file.names[index]
        if file.sections[index].flags & elf.SHF_ALLOC and name not in _DERIVED:
            if name in sections or not _PLAIN.fullmatch(name):
                raise BinaryError(f"section {index} has a name that assembly cannot tell apart: {name!r}")
            sections[name] = index
    return sections


def source_symbols(file: elf.Elf) -> dict[int, str]:
    """By index in `file.symbols`. A name that assembly cannot spell, or that is taken, is replaced."""
    sections, names, taken = set(source_sections(file).values()), {}, set()
    by_precedence = sorted(enumerate(file.symbols), key=lambda entry: entry[1][1].binding == elf.STB_LOCAL)
    for index, (name, symbol) in by_precedence:
        if symbol.section not in sections or symbol.type > elf.STT_FUNC:
            continue
        section = file.sections[symbol.section]
        if symbol.value < section.address or symbol.value + symbol.size > section.address + section.size:
            continue
        is_reserved = name.startswith(".L") or _REGISTER.fullmatch(name) or name in file.names
        is_usable = _PLAIN.fullmatch(name) and not is_reserved and name not in taken
        names[index] = name if is_usable else f"symbol.{index}"
        taken.add(name)
    return dict(sorted(names.items()))
