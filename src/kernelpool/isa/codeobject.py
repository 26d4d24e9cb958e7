"""An AMD code object as a loader sees it: segments, kernels and their arguments. It needs no LLVM."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgpack

from kernelpool.isa import descriptor, elf
from kernelpool.isa.descriptor import Descriptor
from kernelpool.isa.errors import BinaryError, naming
from kernelpool.isa.targets import Dialect, arch_of, default_wave_size, target_id

METADATA_NOTE = (b"AMDGPU\0", 32)
MAX_IMAGE_BYTES = 1 << 32
_OSABI_HSA = 64
# EI_ABIVERSION -> code object version.
_VERSIONS = {2: 4, 3: 5, 4: 6}


@dataclass(frozen=True)
class Segment:
    """`data` belongs at `address`, followed by zeros up to `size`."""

    address: int
    size: int
    data: bytes
    writable: bool
    executable: bool


@dataclass(frozen=True)
class Argument:
    name: str | None
    offset: int
    size: int
    kind: str  # `.value_kind`: "global_buffer", "by_value", "hidden_block_count_x", ...


@dataclass(frozen=True)
class Kernel:
    """`code` runs from `entry` to the symbol's end or, where it has no size, to the next function."""

    name: str
    entry: int
    code: bytes
    descriptor_address: int
    descriptor: Descriptor
    args: tuple[Argument, ...]
    kernarg_size: int
    metadata: dict[str, Any]  # this kernel's entry in `amdhsa.kernels`, keys as written: ".vgpr_count"

    @property
    def most_threads(self) -> int | None:
        """The largest block that it was compiled for, where the metadata says."""
        declared = self.metadata.get(".max_flat_workgroup_size")
        return declared if isinstance(declared, int) and declared > 0 else None


@dataclass(frozen=True)
class CodeObject:
    target_id: str
    version: int
    segments: tuple[Segment, ...]
    kernels: dict[str, Kernel]
    metadata: dict[str, Any]
    file: elf.Elf

    @property
    def arch(self) -> str:
        return self.dialect.arch

    @property
    def dialect(self) -> Dialect:
        sizes = (kernel.descriptor.wave_size for kernel in self.kernels.values())
        return Dialect(self.target_id, next(sizes, default_wave_size(self.target_id)), self.version)


def parse(data: bytes, name: str = "code object") -> CodeObject:
    """Read a linked code object, or raise a `KernelpoolError` that starts with `name`."""
    with naming(name):
        return from_elf(elf.Elf(data))


def from_elf(file: elf.Elf) -> CodeObject:
    header = file.header
    if header.machine == elf.EM_CUDA:
        raise BinaryError("it is NVIDIA code, where an AMD code object is expected")
    if header.machine != elf.EM_AMDGPU or header.ident[7] != _OSABI_HSA:
        raise BinaryError(f"an ELF file, but not an AMD HSA code object (machine {header.machine})")
    if header.ident[8] not in _VERSIONS:
        raise BinaryError(f"code object version {header.ident[8] + 2} is not supported; 4, 5 and 6 are")
    if header.type != elf.ET_DYN:
        raise BinaryError("not a linked code object; link it with `ld.lld -shared`")
    target = target_id(header.flags)
    segments = tuple(_segment(file, segment) for segment in file.segments if segment.type == elf.PT_LOAD)
    metadata = merge_metadata(file.notes())
    return CodeObject(
        target, _VERSIONS[header.ident[8]], segments, _kernels(file, target, metadata), metadata, file
    )


def _unpack_metadata(content: bytes) -> dict[str, Any]:
    try:
        metadata = msgpack.unpackb(content)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise BinaryError("corrupt: the metadata note is not valid MessagePack") from None
    if not isinstance(metadata, dict) or not _is_list_of_maps(metadata.get("amdhsa.kernels", [])):
        raise BinaryError("corrupt: the metadata note holds no list of kernels")
    return metadata


def merge_metadata(notes: Iterable[elf.Note]) -> dict[str, Any]:
    """The notes as one document: a file linked from several objects has a note from each."""
    documents = [_unpack_metadata(note.content) for note in notes if (note.owner, note.type) == METADATA_NOTE]
    merged: dict[str, Any] = {}
    for document in documents:
        merged = document | merged
    kernels = [kernel for document in documents for kernel in document.get("amdhsa.kernels", [])]
    return merged | {"amdhsa.kernels": kernels} if documents else {}


def _is_list_of_maps(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _segment(file: elf.Elf, segment: elf.Segment) -> Segment:
    if segment.file_size > segment.memory_size or segment.address + segment.memory_size > MAX_IMAGE_BYTES:
        raise BinaryError(f"corrupt: the segment at {segment.address:#x} has an impossible size")
    data = elf.cut(file.data, segment.offset, segment.file_size, "a segment")
    return Segment(
        segment.address, segment.memory_size, data, bool(segment.flags & 2), bool(segment.flags & 1)
    )


def _kernels(file: elf.Elf, target: str, metadata: dict[str, Any]) -> dict[str, Kernel]:
    described = {str(entry.get(".symbol")): entry for entry in metadata.get("amdhsa.kernels", [])}
    sizes = {symbol.value: symbol.size for _, symbol in file.symbols if symbol.type == elf.STT_FUNC}
    kernels, starts = [], sorted([*sizes, MAX_IMAGE_BYTES])
    for name, symbol in file.symbols:
        if not name.endswith(".kd") or symbol.type != elf.STT_OBJECT or symbol.section == elf.SHN_UNDEF:
            continue
        raw = _bytes_at(file, symbol.value, descriptor.SIZE)
        if len(raw) < descriptor.SIZE:
            raise BinaryError(f"corrupt: the descriptor {name} lies outside the file's sections")
        decoded = Descriptor(raw, arch_of(target))
        entry = symbol.value + decoded.entry_offset
        following = starts[min(bisect.bisect(starts, entry), len(starts) - 1)]
        code = _bytes_at(file, entry, sizes.get(entry) or following - entry, elf.SHF_EXECINSTR)
        if not code:
            raise BinaryError(f"corrupt: the descriptor {name} points at {entry:#x}, where there is no code")
        own = described.get(name, {})
        # Hand-written kernels leave the descriptor's size at zero, so the note's comes first.
        size = _integer(own, ".kernarg_segment_size", decoded.fields["kernarg_size"])
        kernels.append(Kernel(name[:-3], entry, code, symbol.value, decoded, _arguments(own), size, own))
    return {kernel.name: kernel for kernel in sorted(kernels, key=lambda kernel: kernel.entry)}


def _bytes_at(file: elf.Elf, address: int, size: int, flags: int = 0) -> bytes:
    index = file.section_at(address)
    if index is None or file.sections[index].flags & flags != flags:
        return b""
    section = file.sections[index]
    start = address - section.address
    return elf.cut(
        file.data, section.offset + start, max(min(size, section.file_size - start), 0), "a kernel"
    )


def _integer(mapping: dict[str, Any], key: str, default: int | None = None) -> int:
    value = mapping.get(key, default)
    if not isinstance(value, int):
        raise BinaryError(f"corrupt: {key} in the metadata is not a number")
    return value


def _arguments(kernel: dict[str, Any]) -> tuple[Argument, ...]:
    args = kernel.get(".args", [])
    if not _is_list_of_maps(args):
        raise BinaryError("corrupt: .args in the metadata is not a list of arguments")
    return tuple(
        Argument(
            str(arg[".name"]) if ".name" in arg else None,
            _integer(arg, ".offset"),
            _integer(arg, ".size"),
            str(arg.get(".value_kind")),
        )
        for arg in args
    )
