"""Assembly text to an object file, through LLVM, with errors that name the line and column."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kernelpool.isa import elf, llvm
from kernelpool.isa.decode import decode
from kernelpool.isa.errors import AssemblyError, naming
from kernelpool.isa.targets import Dialect, arch_of, default_wave_size, is_cdna, known_arch

MOST_SOURCE_BYTES = 1 << 28
MOST_ERRORS = 20
# Labels of our own, which never reach a code object.
MARK = "kernelpool$"
LLVM_PLACE = re.compile(r"<inline asm>:(\d+):(\d+): ")

_TARGET = re.compile(r'\.amdgcn_target\s+"amd[\w.]+-amd-amdhsa-\w*-(gfx\w+(?::(?:xnack|sramecc)[+-])*)"')
_VERSION = re.compile(r"\.amdhsa_code_object_version\s+([456])\b")
_WAVE32 = re.compile(r"\.amdhsa_wavefront_size32\s+([01])\b")
_HALF = re.compile(r"\.[lh]\b(?<=[\d\]]..)")
_XOR_NOTE = re.compile(r";\s*xor (0x[0-9a-fA-F]{1,128})\b")
_OPENS = (".macro", ".rept", ".irp", ".amdhsa_kernel", ".amdgpu_metadata")
_CLOSES = (".endm", ".endr", ".end_amdhsa_kernel", ".end_amdgpu_metadata")


@dataclass(frozen=True)
class Object:
    """Unlinked code. `contents` has each loaded section but the notes, by index, with `xor` notes applied."""

    file: elf.Elf
    contents: dict[int, bytearray]

    @cached_property
    def symbols(self) -> dict[str, elf.Symbol]:
        return {name: symbol for name, symbol in self.file.symbols if name and not name.startswith(MARK)}

    def marks(self) -> Iterator[tuple[int, elf.Symbol]]:
        """Line numbers, each with where that line's bytes start."""
        for name, symbol in self.file.symbols:
            if name.startswith(MARK) and name[len(MARK) :].isdecimal():
                yield int(name[len(MARK) :]), symbol


@dataclass(frozen=True)
class Source:
    text: str
    name: str
    dialect: Dialect

    def assemble(self, mark_every_line: bool = False) -> Object:
        lines = self.text.split("\n") if mark_every_line or "xor 0x" in self.text else []
        masks = dict(self._masks(lines))
        for number in {*masks, *(_statements(lines) if mark_every_line else ())}:
            line = lines[number - 1]
            # A descriptor's bytes are emitted by the directive that ends it.
            is_end = line.lstrip().startswith(".end_amdhsa_kernel")
            lines[number - 1] = f"{line}\n{MARK}{number}=.-64" if is_end else f"{MARK}{number}:\n{line}"
        data, errors = self._run("\n".join(lines) if lines else self.text)
        if errors:  # again without the marks, which move the lines
            raise self._failure((lines and self._run(self.text)[1]) or errors)
        with naming(self.name):
            built = _object(elf.Elf(data))
        if masks:
            self._flip(built, masks)
        return built

    def place_of(self, word: str) -> str:
        """`file:line:column` of the first use of a name."""
        use = re.compile(rf"(?<![\w.$]){re.escape(word)}(?![\w.$])")
        for number, line in enumerate(self.text.split("\n"), start=1):
            if word in line and (found := use.search(re.split(";|//", line)[0])):
                return f"{self.name}:{number}:{found.start() + 1}"
        return self.name

    def _run(self, text: str) -> tuple[bytes, tuple[str, ...]]:
        try:
            return llvm.assemble(f"{text}\n.text\n{MARK}end:\n", self.dialect)
        except llvm.LlvmCrash as crash:
            raise AssemblyError(f"{self.name}: {crash}") from None

    def _failure(self, errors: tuple[str, ...]) -> AssemblyError:
        messages = []
        for error in errors[:MOST_ERRORS]:
            if place := LLVM_PLACE.match(error):
                messages.append(f"{self.name}:{place[1]}:{place[2]}: {error[place.end() :].rstrip()}")
            elif label := re.search(r"Undefined temporary symbol (\S+)", error):
                messages.append(f"{self.place_of(label[1])}: undefined label {label[1]}")
            else:
                messages.append(f"{self.name}: {error.strip().removeprefix('<unknown>:0: ')}")
        more = [f"and {len(errors) - MOST_ERRORS} more errors"] if len(errors) > MOST_ERRORS else []
        return AssemblyError("\n".join(messages + more))

    def _masks(self, lines: list[str]) -> Iterator[tuple[int, int]]:
        for number, line in enumerate(lines, start=1):
            if "xor 0x" in line and (note := _XOR_NOTE.search(line)):
                statement = re.split(";|//", line)[0].strip()
                if statement:  # a line that was commented out keeps its note
                    yield number, int(note[1], 16)

    def _flip(self, built: Object, masks: dict[int, int]) -> None:
        lines, verified = self.text.split("\n"), set()
        for number, symbol in built.marks():
            if number not in masks or symbol.section not in built.contents:
                continue
            content, start, mask = built.contents[symbol.section], symbol.value, masks[number]
            size = (mask.bit_length() + 7) // 8
            before = bytes(content[start : start + max(size, 20)])
            after = (int.from_bytes(before, "little") ^ mask).to_bytes(max(len(before), size), "little")
            kind = lines[number - 1].split()[0], mask
            if kind not in verified and kind[0] != ".end_amdhsa_kernel":
                old, new = (decode(code or bytes(4), self.dialect.arch)[0] for code in (before, after))
                if old.size < size or (old.mnemonic, old.size) != (new.mnemonic, new.size):
                    column = lines[number - 1].index("xor 0x") + 1
                    raise AssemblyError(
                        f"{self.name}:{number}:{column}: this note belongs to another instruction; delete it"
                    )
                verified.add(kind)
            content[start : start + size] = after[:size]


def declared_target(text: str) -> str | None:
    found = _directive(_TARGET, text)
    return found and found[1]


def read(text: str, name: str, fallback: str | None = None) -> Source:
    """`fallback` is the target of a source that has no `.amdgcn_target`."""
    if len(text) > MOST_SOURCE_BYTES:
        raise AssemblyError(f"{name}: larger than the limit of {MOST_SOURCE_BYTES} bytes")
    if "\0" in text:
        raise AssemblyError(f"{name}: not assembly text")
    target = declared_target(text) or fallback
    if not target:
        raise AssemblyError(f"{name}: it has no .amdgcn_target, so a target such as gfx942 must be given")
    with naming(name):
        known_arch(arch_of(target))
    wave32 = None if is_cdna(target) else _directive(_WAVE32, text)
    version = _directive(_VERSION, text)
    wave_size = (32 if wave32[1] == "1" else 64) if wave32 else default_wave_size(target)
    halves = is_cdna(target) or _HALF.search(text) is not None
    if declared := _directive(_TARGET, text):  # newer compilers spell the triple as this LLVM cannot read it
        text = text.replace(declared[0], f'.amdgcn_target "amdgcn-amd-amdhsa--{target}"')
    # They also have a function for the lines of code to prefetch: the size in units of 128, up to 255.
    text = re.sub(r"instprefsize\(([^()\n]*)\)", r"(0-max(0-(\1+127)/128,-255))", text)
    return Source(text, name, Dialect(target, wave_size, int(version[1]) if version else 5, halves))


def _directive(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    """The first match that is not in a comment."""
    for found in pattern.finditer(text):
        if not text[text.rfind("\n", 0, found.start()) + 1 : found.start()].strip():
            return found
    return None


def _statements(lines: list[str]) -> Iterator[int]:
    """The numbers of the lines that a label may be put in front of: those outside macros and blocks."""
    depth = 0
    for number, line in enumerate(map(str.lstrip, lines), start=1):
        if depth == 0 and line:
            yield number
        depth = max(depth + line.startswith(_OPENS) - line.startswith(_CLOSES), 0)


def _object(file: elf.Elf) -> Object:
    end = next((symbol for name, symbol in file.symbols if name == f"{MARK}end"), None)
    contents = {}
    for index, section in enumerate(file.sections):
        if section.flags & elf.SHF_ALLOC and section.type in (elf.SHT_PROGBITS, elf.SHT_NOBITS):
            content = file.content(index) if section.file_size else elf.zeros(section.size)
            # LLVM pads the code of the module that it takes the source to be a part of.
            contents[index] = bytearray(content[: end.value] if end and end.section == index else content)
    return Object(file, contents)
