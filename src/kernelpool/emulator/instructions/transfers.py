"""Scalar, buffer, global, flat and scratch memory instructions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kernelpool.emulator import operands as io
from kernelpool.emulator.errors import Unsupported
from kernelpool.emulator.instructions import access
from kernelpool.emulator.instructions.access import Atomic, Locator, Place, Width
from kernelpool.emulator.instructions.arithmetic import wide
from kernelpool.emulator.instructions.lds import in_lds
from kernelpool.emulator.instructions.registry import Step, instruction
from kernelpool.emulator.statement import PRIVATE_APERTURE, SHARED_APERTURE, Operand, Statement
from kernelpool.emulator.waves import Waves
from kernelpool.isa.effects import atomic_returns

ADD_THREAD_ID = 1 << 23  # in a buffer resource's last word; it marks gfx90a's scratch
_RAW_RANGE_CHECK = 3  # GFX12's OOB_SELECT
_KINDS = "(s|buffer|global|flat|scratch)"


def _in_scratch(w: Waves, offsets: np.ndarray, size: int) -> Place:
    owners = w.ids[:, None] * w.width + w.lane
    return Place(w.scratch, w.scratch.locate(owners, offsets, size, w.lanes), w.lanes)


def _scalar(statement: Statement, operands: Sequence[Operand], offset: int) -> Locator:
    base = io.reader(statement, operands[0], "i64")
    extra = io.reader(statement, operands[1], "u32" if operands[1].file else "i32")
    # The address is rounded down to the size of the access, or to a dword.
    return lambda w, size: Place(
        w.memory, base(w) + extra(w) + offset & -min(size, 4), np.ones((len(w.ids), 1), bool)
    )


def _global(statement: Statement, operands: Sequence[Operand], offset: int) -> Locator:
    vector = io.reader(statement, operands[0], "i64" if operands[0].count == 2 else "u32")
    base = io.reader(statement, operands[1], "i64")
    return lambda w, size: Place(w.memory, base(w) + offset + vector(w), w.lanes)


def _flat(statement: Statement, operands: Sequence[Operand], offset: int) -> Locator:
    read = io.reader(statement, operands[0], "i64")

    def locate(w: Waves, size: int) -> Place:
        addresses = read(w) + offset
        apertures = addresses[w.lanes] >> 48 << 48
        if apertures.any() and (apertures == SHARED_APERTURE).all():
            return in_lds(w, addresses - SHARED_APERTURE, size)
        if apertures.any() and (apertures == PRIVATE_APERTURE).all():
            return _in_scratch(w, addresses - PRIVATE_APERTURE, size)
        return Place(w.memory, addresses, w.lanes)

    return locate


def _scratch(statement: Statement, operands: Sequence[Operand], offset: int) -> Locator:
    vector, scalar = (io.reader(statement, operand, "i32") for operand in operands)
    return lambda w, size: _in_scratch(w, wide(vector(w)) + scalar(w) + offset, size)


def _buffer(statement: Statement, operands: Sequence[Operand], offset: int) -> Locator:
    """The range check is on the index or, with none, on the whole offset.

    The manuals leave the scalar offset out of it. AMD's simulator, which was checked on chips, counts it.
    """
    is_cdna, address = statement.machine.is_cdna, operands[0]
    index = io.raw_reader(statement, address) if is_cdna and statement.flag("idxen") else None
    last = replace(address, index=address.index + address.count - 1, count=1)
    vector = io.raw_reader(statement, last if statement.flag("offen") else Operand("0"))
    resource, scalar = io.words_reader(statement, operands[1]), io.raw_reader(statement, operands[2])
    immediate = np.uint32(offset % (1 << 32))

    def locate(w: Waves, size: int) -> Place:
        low, high, records, flags = wide(resource(w))
        offsets = wide(vector(w) + immediate)
        if (flags & ADD_THREAD_ID).all():
            return _in_scratch(w, offsets + scalar(w) // w.width, size)
        if (high >> 31).any() or not (is_cdna or (flags >> 28 & 3 == _RAW_RANGE_CHECK).all()):
            raise Unsupported("swizzled buffers, or this kind of range check")
        addresses = ((high & 0xFFFF) << 32 | low) + scalar(w) + offsets
        if not index:
            return Place(w.memory, addresses, w.lanes, records - offsets - scalar(w))
        strides = high >> 16 & 0x3FFF
        if not strides.all():
            raise Unsupported("an index into a buffer that has no stride")
        return Place(w.memory, addresses + index(w) * strides, w.lanes, size * (index(w) < records))

    return locate


_LOCATORS = {"s": _scalar, "buffer": _buffer, "global": _global, "flat": _flat, "scratch": _scratch}


def _data_and_address(kind: str, operands: Sequence[Operand]) -> tuple[Operand, list[Operand]]:
    """For stores and atomics."""
    place = 0 if kind in ("s", "buffer") else 1
    return operands[place], [*operands[:place], *operands[place + 1 :]]


@instruction(rf"{_KINDS}_load_(lds_)?(\w+)")
def _load(statement: Statement, kind: str, to_lds: str | None, suffix: str) -> Step:
    width, offset = Width.parse(suffix), statement.number("offset")
    if to_lds or statement.flag("lds"):
        locate = _LOCATORS[kind](statement, statement.operands, offset)
        return _load_into_lds(statement, locate, width, offset)
    result, *address = statement.operands
    locate, unpack = _LOCATORS[kind](statement, address, offset), access.unpacker(statement, result, width)
    return lambda w: unpack(w, access.load(locate(w, width.size), width.size))


def _load_into_lds(statement: Statement, locate: Locator, width: Width, offset: int) -> Step:
    """Each lane's data goes to its own slot after the address in M0."""
    if width.size not in (4, 12, 16):
        raise Unsupported("loads of less than a dword into LDS")
    base, slot = io.raw_reader(statement, statement.special("m0")), 4 if width.size == 4 else 16
    reach = 0x3FFFF if statement.machine.arch == "gfx950" else 0xFFFF

    def step(w: Waves) -> None:
        place = in_lds(w, wide(base(w) & reach) + offset + slot * w.lane, width.size)
        access.store(place, access.load(locate(w, width.size), width.size))
        words = place.addresses[w.lanes][:, None] // 4 + np.arange(width.size // 4)
        w.waits.fill_lds(words, w.ids[w.lanes.nonzero()[0]][:, None], w.lds.data.size)

    return step


@instruction(rf"{_KINDS}_store_(\w+)")
def _store(statement: Statement, kind: str, suffix: str) -> Step:
    width, (data, address) = Width.parse(suffix), _data_and_address(kind, statement.operands)
    locate = _LOCATORS[kind](statement, address, statement.number("offset"))
    pack = access.packer(statement, data, width)
    return lambda w: access.store(locate(w, width.size), pack(w))


@instruction(rf"{_KINDS}_atomic_(\w+)")
def _atomic(statement: Statement, kind: str, suffix: str) -> Step:
    atomic, operands = Atomic.parse(suffix), list(statement.operands)
    result = None
    if atomic_returns(statement.instruction.operands):
        result = replace(operands[0], count=atomic.size // 4) if kind in ("s", "buffer") else operands.pop(0)
    data, address = _data_and_address(kind, operands)
    locate = _LOCATORS[kind](statement, address, statement.number("offset"))
    return atomic.step(statement, locate, [data], result)
