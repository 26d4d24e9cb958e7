"""Loads, stores and atomics between registers and any address space."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelpool.emulator import operands as io
from kernelpool.emulator.errors import Stop, Unsupported
from kernelpool.emulator.formats import DTYPES
from kernelpool.emulator.instructions.arithmetic import Function, larger, smaller
from kernelpool.emulator.instructions.registry import Step
from kernelpool.emulator.memory import Space
from kernelpool.emulator.statement import Operand, Statement
from kernelpool.emulator.waves import Waves

_WIDTHS = {
    "ubyte": "u8",
    "sbyte": "i8",
    "byte": "b8",
    "ushort": "u16",
    "sshort": "i16",
    "short": "b16",
    "dword": "b32",
    **{f"dwordx{n}": f"b{32 * n}" for n in (2, 3, 4, 8, 16)},
}
_ATOMICS: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "min": smaller,
    "max": larger,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "swap": lambda old, new: new,
    "cmpswap": lambda old, new, expected: np.where(old == expected, new, old),
    "inc": lambda old, top: np.where(old >= top, 0, old + 1),
    "dec": lambda old, top: np.where((old == 0) | (old > top), top, old - 1),
}


class Place(NamedTuple):
    space: Space
    addresses: np.ndarray
    lanes: np.ndarray
    room: np.ndarray | None = None  # bytes up to the end of a buffer's range; beyond it loads give zero


Locator = Callable[[Waves, int], Place]  # given the size of the access


class Width(NamedTuple):
    size: int
    signed: bool
    half: str  # "l" or "h" where only that half of the register takes part

    @classmethod
    def parse(cls, text: str) -> "Width":
        half = "h" if "d16_hi" in text else "l" if "d16" in text else ""
        name = re.sub(r"_?d16(_hi)?_?", "", text)
        if not (found := re.fullmatch(r"([uib])(\d+)", _WIDTHS.get(name, name))):
            raise Unsupported("this instruction")
        return cls(int(found[2]) // 8, found[1] == "i", half)


def load(place: Place, size: int) -> np.ndarray:
    """Bytes as [waves, lanes, size]."""
    shape = (*place.lanes.shape, size)
    data = None
    for first, length, lanes, addresses in _pieces(place, size):
        rows = place.space.load(addresses, length)
        if rows.size == place.lanes.size * size:
            return rows.reshape(shape)
        data = np.zeros(shape, np.uint8) if data is None else data
        data[..., first : first + length].view(f"V{length}")[lanes] = rows.view(f"V{length}")
    return np.zeros(shape, np.uint8) if data is None else data


def store(place: Place, data: np.ndarray) -> None:
    for first, length, lanes, addresses in _pieces(place, data.shape[-1]):
        items = data[..., first : first + length].view(f"V{length}")[lanes]
        place.space.store(addresses, items.view(np.uint8))


def _pieces(place: Place, size: int) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
    """One piece, or a dword at a time where the end of a buffer's range cuts through an access."""
    addresses, pieces = np.broadcast_to(place.addresses, place.lanes.shape), [(0, size)]
    if place.room is not None and size > 4 and ((place.room >= 4) & (place.room < size)).any():
        pieces = [(first, 4) for first in range(0, size, 4)]
    for first, length in pieces:
        lanes = place.lanes if place.room is None else place.lanes & (place.room >= first + length)
        if len(chosen := addresses[lanes]):
            yield first, length, lanes, chosen + first


def unpacker(statement: Statement, operand: Operand, width: Width) -> io.Writer:
    """Writes loaded bytes to registers."""
    statement.loaded = operand.registers
    write, shift = io.words_writer(operand), 16 * (width.half == "h")
    if width.size >= 4:
        return lambda w, data: write(w, data.view(np.uint32).transpose(2, 0, 1))
    dtype = f"{'i' if width.signed else 'u'}{width.size}"
    # With SRAM ECC, which CDNA cards have, a load into one half of a register clears the other.
    kept = 0 if statement.machine.is_cdna else 0xFFFF0000 >> shift

    def unpack(w: Waves, data: np.ndarray) -> None:
        value: np.ndarray = data.view(dtype)[..., 0].astype(np.uint32)
        if width.half:
            value = w.v[operand.index, w.at] & kept | (value & 0xFFFF) << shift
        write(w, value)

    return unpack


def packer(statement: Statement, operand: Operand, width: Width | None = None) -> io.Reader:
    """Reads registers as the bytes to store."""
    first = 2 * (width is not None and width.half == "h")
    end = first + width.size if width else None
    words = io.words_reader(statement, operand)
    return lambda w: np.ascontiguousarray(words(w).transpose(1, 2, 0)).view(np.uint8)[..., first:end]


class Atomic(NamedTuple):
    function: Function
    dtype: np.dtype
    size: int

    @classmethod
    def parse(cls, text: str) -> "Atomic":
        found = re.fullmatch(rf"(pk_)?([su](?=m))?({'|'.join(_ATOMICS)})(_x2)?(?:_(b?[fuib]\d\d))?", text)
        if not found:
            raise Unsupported("this atomic")
        is_pair, sign, name, is_wide, kind = found.groups()
        dtype = DTYPES[kind or f"{'i' if sign == 's' else 'u'}{64 if is_wide else 32}"]
        return cls(_ATOMICS[name], dtype, 4 if is_pair else dtype.itemsize)

    def step(
        self, statement: Statement, locate: Locator, sources: Sequence[Operand], result: Operand | None
    ) -> Step:
        """`result` takes the old value."""
        packers = [packer(statement, operand) for operand in sources]
        unpack = result and unpacker(statement, result, Width(self.size, False, ""))

        def step(w: Waves) -> None:
            old = self._apply(locate(w, self.size), np.concatenate([pack(w) for pack in packers], axis=2))
            if unpack:
                unpack(w, old)

        return step

    def _apply(self, place: Place, data: np.ndarray) -> np.ndarray:
        """The old bytes. Lanes that share an address take turns, in the order of waves and lanes."""
        old = np.zeros((*place.lanes.shape, self.size), np.uint8)
        lanes = place.lanes if place.room is None else place.lanes & (place.room >= self.size)
        addresses = np.broadcast_to(place.addresses, lanes.shape)[lanes]
        if (addresses % self.size).any():
            raise Stop(f"an atomic at {addresses[addresses % self.size != 0][0]:#x} is not aligned")
        rows, seen = data[lanes], old[lanes]
        for turn in _turns(addresses):
            seen[turn] = before = place.space.load(addresses[turn], self.size)
            values = np.split(rows[turn].view(self.dtype), rows.shape[1] // self.size, axis=1)
            after = self.function(before.view(self.dtype), *values).astype(self.dtype)
            place.space.store(addresses[turn], np.ascontiguousarray(after).view(np.uint8))
        old[lanes] = seen
        return old


def _turns(addresses: np.ndarray) -> list[np.ndarray]:
    """Indices in groups, the nth of which has the nth use of each address."""
    if not len(addresses):
        return []
    order = np.argsort(addresses, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    return np.split(order[np.argsort(ranks, kind="stable")], np.bincount(ranks).cumsum()[:-1])
