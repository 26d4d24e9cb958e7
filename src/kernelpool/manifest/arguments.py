"""The argument buffer: where each named argument lies, its bytes, and its check against a binary."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from kernelpool.errors import ManifestError
from kernelpool.manifest.expression import Facts, evaluate
from kernelpool.manifest.model import Arg

SCALARS = {
    name: struct.Struct(f"<{code}")
    for name, code in zip(
        ("i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "fp16", "fp32", "fp64"),
        "bBhHiIqQefd",
        strict=True,
    )
}
POINTER_BYTES = 8
TENSOR_MAP_BYTES = 128
MOST_BUFFER_BYTES = 1 << 15


@dataclass(frozen=True)
class Parameter:
    """One parameter as the binary itself declares it. Cubins keep no names."""

    offset: int
    size: int
    name: str = ""


def size_of(arg: Arg) -> int:
    if arg.is_address:
        return TENSOR_MAP_BYTES if arg.type == "tensormap" else POINTER_BYTES
    if arg.type not in SCALARS:
        raise ManifestError(f"argument {arg.name} has the unknown type {arg.type!r}")
    return SCALARS[arg.type].size


def lay_out(args: Sequence[Arg]) -> tuple[list[int], int]:
    """Each argument's offset, and the size of the buffer."""
    offsets, end = [], 0
    for arg in args:
        size = size_of(arg)
        offset = end + -end % min(size, 64) if arg.offset is None else arg.offset
        # Tensile packs pointers on any multiple of four.
        if offset < end or offset % min(size, 4) or arg.padding < 0:
            raise ManifestError(f"argument {arg.name} at byte {offset} is misaligned or overlaps another")
        offsets.append(offset)
        end = offset + size + arg.padding
    if end > MOST_BUFFER_BYTES:
        raise ManifestError(f"the arguments take {end} bytes, and the limit is {MOST_BUFFER_BYTES}")
    return offsets, end


def pack_scalars(args: Sequence[Arg], facts: Facts) -> bytearray:
    """The buffer with every scalar in place and every address still zero."""
    offsets, size = lay_out(args)
    buffer = bytearray(size)
    for arg, offset in zip(args, offsets, strict=True):
        if not arg.is_address:
            value = evaluate(arg.value, facts)
            try:
                SCALARS[arg.type].pack_into(buffer, offset, value)
            except (struct.error, OverflowError):
                raise ManifestError(f"argument {arg.name} = {value} does not fit {arg.type}") from None
    return buffer


def check_signature(args: Sequence[Arg], parameters: Sequence[Parameter]) -> None:
    """Refuse arguments that do not fill the binary's parameters exactly."""
    offsets, end = lay_out(args)
    names = [parameter.name for parameter in parameters]
    named = {p.name: p for p in parameters if p.name and names.count(p.name) == 1}
    for arg, offset in zip(args, offsets, strict=True):
        size = size_of(arg)
        if arg.name in named and named[arg.name].offset != offset:
            raise ManifestError(
                f"argument {arg.name} is at byte {offset}, and the binary has it at {named[arg.name].offset}"
            )
        if not any(_holds(parameter, offset, size) for parameter in parameters):
            raise ManifestError(
                f"argument {arg.name} takes bytes {offset} to {offset + size}, where the binary has no such "
                f"parameter; it has {', '.join(f'{p.offset} to {p.offset + p.size}' for p in parameters)}"
            )
    given = [(offset, offset + size_of(arg) + arg.padding) for arg, offset in zip(args, offsets, strict=True)]
    for parameter in parameters:
        if not any(start <= parameter.offset < stop for start, stop in given):
            raise ManifestError(f"nothing is passed for the binary's parameter at byte {parameter.offset}")
    expected = max((parameter.offset + parameter.size for parameter in parameters), default=0)
    if not expected <= end < expected + 16:
        raise ManifestError(f"the arguments take {end} bytes, and the binary takes {expected}")


def _holds(parameter: Parameter, offset: int, size: int) -> bool:
    if parameter.size <= POINTER_BYTES:
        return (parameter.offset, parameter.size) == (offset, size)
    # A struct passed by value: the binary does not describe its members.
    return parameter.offset <= offset and offset + size <= parameter.offset + parameter.size
