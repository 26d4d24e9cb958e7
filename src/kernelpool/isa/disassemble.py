"""A code object as a source that assembles back to the same bytes, and stays right when it is edited."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kernelpool.isa import descriptor, elf
from kernelpool.isa.codeobject import CodeObject, Kernel
from kernelpool.isa.decode import BRANCHES, INVALID, Instruction, decode_section, position_of
from kernelpool.isa.errors import BinaryError
from kernelpool.isa.metadata import to_yaml
from kernelpool.isa.names import source_sections, source_symbols
from kernelpool.isa.references import Reference, references
from kernelpool.isa.relocate import RELATIVE64
from kernelpool.isa.spelling import descriptor_block, spell, words

_PADDING = (b"\x00\x00\x80\xbf", b"\x00\x00\x9f\xbf")  # s_nop 0 and s_code_end
_TYPES = {elf.STT_FUNC: "function", elf.STT_OBJECT: "object"}
_SECTION_FLAGS = {elf.SHF_ALLOC: "a", elf.SHF_WRITE: "w", elf.SHF_EXECINSTR: "x"}
_VISIBILITIES = {1: ".internal", 2: ".hidden", 3: ".protected"}
_LEGEND = (
    "; A `; xor MASK` note flips those bits of the line's encoding, where LLVM's differs from the original."
)


@dataclass(frozen=True)
class Disassembly:
    text: str
    instructions: int
    noted: int  # instructions with an `xor` note
    raw: int  # instructions left as raw words


def disassemble(code_object: CodeObject, remarks: Mapping[int, str] | None = None) -> Disassembly:
    """`remarks` are comments for the instructions at their addresses."""
    return _Writer(code_object, remarks or {}).write()


class _Block(NamedTuple):
    """Directives that stand for some bytes of data."""

    size: int
    text: str


class _Writer:
    def __init__(self, code_object: CodeObject, remarks: Mapping[int, str]) -> None:
        self.object, self.file, self.remarks = code_object, code_object.file, remarks
        self.sections = source_sections(self.file)
        self.dialect = code_object.dialect
        # By section: the names that stand at each address.
        self.labels: dict[int, dict[int, list[str]]] = {i: defaultdict(list) for i in self.sections.values()}
        self.declarations: dict[str, str] = {}
        self.blocks: dict[int, _Block] = {}  # by address
        self.sizes: list[str] = []
        self.instructions = self.noted = self.raw = 0

    def write(self) -> Disassembly:
        self._name_symbols()
        self._name_pointers()
        executable = [i for i in self.sections.values() if self.file.sections[i].flags & elf.SHF_EXECINSTR]
        # Code comes first, because it asks for labels in the other sections.
        code = {index: self._code(index) for index in executable}
        lines = [f'.amdgcn_target "amdgcn-amd-amdhsa--{self.object.target_id}"']
        lines += [f".amdhsa_code_object_version {self.object.version}", _LEGEND]
        for index in sorted(self.sections.values(), key=lambda index: index not in code):
            lines += self._section(index, *(code[index] if index in code else self._data(index)))
        lines += ["", *self.sizes]
        if self.object.metadata.get("amdhsa.kernels"):
            lines += [".amdgpu_metadata", to_yaml(self.object.metadata), ".end_amdgpu_metadata"]
        return Disassembly("\n".join(lines) + "\n", self.instructions, self.noted, self.raw)

    def _name_symbols(self) -> None:
        names = source_symbols(self.file)
        spelled = {name: self.file.symbols[index][1] for index, name in names.items()}
        for kernel in self.object.kernels.values():
            if self._describe(kernel, spelled):
                del spelled[f"{kernel.name}.kd"]  # the block defines it
        for name, symbol in spelled.items():
            self.labels[symbol.section][symbol.value].append(name)
            directives = [".weak" if symbol.binding == elf.STB_WEAK else ".globl"] if symbol.binding else []
            directives += [_VISIBILITIES[symbol.other & 3]] if symbol.other & 3 else []
            self.declarations[name] = "".join(f"{directive} {name}\n" for directive in directives)
            if symbol.type in _TYPES:
                self.declarations[name] += f".type {name},@{_TYPES[symbol.type]}\n"
            if symbol.size:
                self.labels[symbol.section][symbol.value + symbol.size].insert(0, f".Lend_{name}")
                self.sizes.append(f".size {name}, .Lend_{name}-{name}")

    def _describe(self, kernel: Kernel, spelled: dict[str, elf.Symbol]) -> bool:
        """Whether the kernel's descriptor could be written as directives."""
        entry, own = spelled.get(kernel.name), spelled.get(f"{kernel.name}.kd")
        start = kernel.descriptor_address
        is_usual = entry and own and entry.value == kernel.entry and own.size == descriptor.SIZE
        if own and is_usual and (block := descriptor_block(kernel.name, kernel.descriptor, self.dialect)):
            is_placed = start % 64 or start == self.file.sections[own.section].address
            self.blocks[start] = _Block(descriptor.SIZE, block if is_placed else f".p2align 6\n{block}")
            return True
        offset = descriptor.ENTRY_OFFSET.start
        self.blocks[start + offset] = _Block(8, f"\t.quad {self._label(kernel.entry)}-.+{offset}")
        return False

    def _name_pointers(self) -> None:
        for index, table in self.file.loader_relocations().items():
            symbols = self.file.symbol_table(self.file.sections[index].link)
            for each in table:
                if each.type == RELATIVE64:
                    target = self._label(each.addend)
                else:
                    name = symbols[each.symbol][0] if each.symbol < len(symbols) else ""
                    target = f"{name}{each.addend:+}" if name.isidentifier() and name.isascii() else None
                if not target:
                    raise BinaryError(f"the pointer at {each.offset:#x} leads to nothing that has a name")
                self.blocks[each.offset] = _Block(8, f"\t.quad {target}")

    def _label(self, address: int, section: int | None = None) -> str | None:
        """A name for an address, made if it has none, or None if it lies outside the source."""
        index = self.file.section_at(address) if section is None else section
        if index is None or index not in self.labels:
            return None
        names = self.labels[index][address]
        # A branch to an exported name would be left for the link, and hide the jump from the reader.
        is_exported = bool(names) and self.declarations.get(names[-1], "").startswith((".globl", ".weak"))
        if not names or is_exported or names[-1].startswith(".Lend_"):
            names.append(f".L{address:x}")
        return names[-1]

    def _code(self, section: int) -> tuple[list[int], list[str]]:
        """The address and the line of each instruction."""
        code = decode_section(self.object, section)
        spelled = spell(code, self.dialect)
        lines = [spelled[each.raw] for each in code]
        body = "\n".join(lines)
        self.instructions += len(code)
        self.noted += body.count("; xor ")
        self.raw += body.count(f"\t{INVALID} ")
        for index in [index for index, each in enumerate(code) if each.mnemonic.startswith(BRANCHES)]:
            target = code[index].branch_target
            if target is not None and code[0].address <= target <= code[-1].end and ";" not in lines[index]:
                lines[index] = f"{lines[index].rpartition(' ')[0]} {self._label(target, section)}"
        for reference in references(code) if "pc_" in body else ():
            self._refer(reference, section, code, lines)
        for index, each in enumerate(code) if self.remarks else ():
            if each.address in self.remarks:
                lines[index] = f"{lines[index]:<80} ; {self.remarks[each.address]}"
        self._fold_padding(section, code, lines)
        return [each.address for each in itertools.compress(code, lines)], list(filter(None, lines))

    def _refer(self, reference: Reference, section: int, code: list[Instruction], lines: list[str]) -> None:
        target = None if reference.target is None else self._label(reference.target)
        if not target:
            lines[reference.position] += " ; the address computed from this will not follow an edit"
            return
        distance = f"{target}-{self._label(reference.base, section)}"
        for literal in reference.literals:
            each = code[literal.position]
            if not literal.is_high:
                value = f"{distance}-{literal.bias}" if literal.bias else distance
            elif self.file.section_at(reference.target or 0) == section:
                value = f"({distance})>>32"
            else:  # only the sign matters, which the few bytes from the base cannot change
                value = f"{target}@rel32@hi"
            operands = each.operands.split(", ")
            operands[literal.operand] = value
            if each.mnemonic.endswith("64") and each.size == 8:
                operands[literal.operand] = f"lit({value})"
            lines[literal.position] = f"\t{each.mnemonic} {', '.join(operands)}"

    def _fold_padding(self, section: int, code: list[Instruction], lines: list[str]) -> None:
        """Padding becomes the directive that made it, and its other lines become empty."""
        if not code:
            return

        def fold(start: int, stop: int, directive: str) -> None:
            word = f"{int.from_bytes(code[start].raw, 'little'):#x}"
            lines[start:stop] = [f"{directive}, {word} ; {code[start].text}"] + [""] * (stop - start - 1)

        tail = self._padding_start(section, code, len(code), len(code))
        if tail < len(code):
            fold(tail, len(code), f".fill {len(code) - tail}, 4")
        for entry in self._entry_points():
            stop = position_of(code, entry)
            if not 0 < stop <= tail or stop == len(code) or code[stop].address != entry:
                continue
            start = self._padding_start(section, code, stop, descriptor.ENTRY_ALIGNMENT // 4 - 1)
            if start < stop:
                fold(start, stop, ".p2alignl 8")
            else:
                lines[stop - 1] += f"\n.p2alignl 8, {int.from_bytes(_PADDING[0], 'little'):#x}"

    def _entry_points(self) -> set[int]:
        kernels = self.object.kernels.values()
        preloaded = (k.entry + descriptor.PRELOAD_HEADER for k in kernels if k.descriptor.preloads_arguments)
        entries = {*(kernel.entry for kernel in kernels), *preloaded}
        return {entry for entry in entries if entry % descriptor.ENTRY_ALIGNMENT == 0}

    def _padding_start(self, section: int, code: list[Instruction], stop: int, most: int) -> int:
        """Where the run of padding that ends at `stop` starts. It holds no label but at its start."""
        start, fill = stop, code[stop - 1].raw
        while start > max(stop - most, 0) and fill in _PADDING and code[start - 1].raw == fill:
            start -= 1
            if code[start].address in self.labels[section]:
                break
        return start

    def _data(self, index: int) -> tuple[list[int], list[str]]:
        section, content = self.file.sections[index], self.file.content(index)
        first, last = section.address, section.address + section.size
        blocks = {start: start + each.size for start, each in self.blocks.items() if first <= start < last}
        cuts = sorted({first, last, *self.labels[index], *blocks, *blocks.values()})
        addresses, lines, covered = [], [], first
        for start, stop in itertools.pairwise(cuts):
            if start >= covered:
                addresses.append(start)
                covered = blocks.get(start, stop)
                data = content[start - first : stop - first]
                lines.append(self.blocks[start].text if start in blocks else _rows(data, stop - start))
        return addresses, lines

    def _section(self, index: int, addresses: list[int], lines: list[str]) -> Iterator[str]:
        section = self.file.sections[index]
        flags = "".join(letter for flag, letter in _SECTION_FLAGS.items() if section.flags & flag)
        kind = "nobits" if section.type == elf.SHT_NOBITS else "progbits"
        yield f'\n.section {self.file.names[index]},"{flags}",@{kind}'
        yield f".p2align {min(max(section.alignment, 1).bit_length() - 1, 16)}"
        addresses, done = [*addresses, section.address + section.size], 0
        for address, names in sorted(self.labels[index].items()):
            position = max(bisect.bisect_right(addresses, address) - 1, 0)
            yield from lines[done:position]
            done, inside = position, address - addresses[position]
            for name in names:
                yield self.declarations.get(name, "") + (f"{name} = .+{inside}" if inside else f"{name}:")
        yield from lines[done:]


def _rows(data: bytes, size: int) -> str:
    if not any(data):
        return f"\t.zero {size}"
    return "\n".join(f"\t{words(data[start : start + 16])}" for start in range(0, size, 16))
