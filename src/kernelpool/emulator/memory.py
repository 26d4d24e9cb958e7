"""Address spaces. Each takes many addresses at once, and stops at one that is out of bounds."""

import ctypes
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from kernelpool.emulator.errors import Stop
from kernelpool.isa.elf import align_up

# Fills whatever starts undefined. It is a NaN as fp32, fp16, bf16 and e4m3.
POISON = 0x7FFF7FFF


class Space(Protocol):
    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """A row of `size` bytes for each address."""

    def store(self, addresses: np.ndarray, rows: np.ndarray) -> None: ...


class Bytes:
    """A flat array, whose caller has checked the offsets."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data

    def _items(self, size: int) -> np.ndarray:
        """Overlapping items, one starting at every byte, so that alignment does not matter."""
        return np.ndarray((self.data.nbytes - size + 1,), f"V{size}", self.data.data, strides=(1,))

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        return self._items(size)[addresses].view(np.uint8).reshape(-1, size)

    def store(self, addresses: np.ndarray, rows: np.ndarray) -> None:
        size = rows.shape[1]
        self._items(size)[addresses] = np.ascontiguousarray(rows).view(f"V{size}")[:, 0]


class Partitioned(Bytes):
    """`size` bytes for each of many owners: LDS for blocks, scratch for lanes."""

    def __init__(self, name: str, owners: int, size: int) -> None:
        self.name, self.size, self.pitch = name, size, align_up(size, 4)
        super().__init__(np.full(owners * self.pitch // 4, POISON, np.uint32))

    def locate(self, owners: np.ndarray, offsets: np.ndarray, size: int, lanes: np.ndarray) -> np.ndarray:
        if (outside := lanes & ((offsets < 0) | (offsets > self.size - size))).any():
            offset = np.broadcast_to(offsets, outside.shape)[outside][0]
            raise Stop(f"{size} bytes at {self.name} offset {offset} are outside its {self.size} bytes")
        return owners * self.pitch + offsets


@dataclass(frozen=True)
class Buffer:
    """Host memory that a kernel may touch. A device address is the host address."""

    name: str
    start: int
    size: int
    writable: bool = True

    @classmethod
    def of(cls, name: str, array: np.ndarray, writable: bool = True) -> "Buffer":
        return cls(name, array.ctypes.data, array.nbytes, writable)

    @property
    def end(self) -> int:
        return self.start + self.size

    @cached_property
    def content(self) -> Bytes:
        return Bytes(np.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(self.start)))


class Memory:
    """Global memory: the buffers of one launch, and nothing between them. Buffers may overlap."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self._buffers = sorted((buffer for buffer in buffers if buffer.size), key=lambda buffer: buffer.start)
        self._starts = [buffer.start for buffer in self._buffers]

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        rows = np.empty((len(addresses), size), np.uint8)
        for buffer, which in self._split(addresses, size, "load"):
            rows[which] = buffer.content.load(addresses[which] - buffer.start, size)
        return rows

    def store(self, addresses: np.ndarray, rows: np.ndarray) -> None:
        for buffer, which in list(self._split(addresses, rows.shape[1], "store")):
            buffer.content.store(addresses[which] - buffer.start, rows[which])

    def _split(
        self, addresses: np.ndarray, size: int, verb: str
    ) -> Iterator[tuple[Buffer, np.ndarray | slice]]:
        buffer = self._holder(int(addresses.min()), size, verb)
        if addresses.max() <= buffer.end - size:
            yield buffer, slice(None)
            return
        left = np.ones(len(addresses), bool)
        while left.any():
            buffer = self._holder(int(addresses[left].min()), size, verb)
            which = left & (addresses <= buffer.end - size)
            yield buffer, which
            left = left & ~which

    def _holder(self, address: int, size: int, verb: str) -> Buffer:
        holders = [b for b in self._buffers[: bisect_right(self._starts, address)] if address + size <= b.end]
        for buffer in holders:
            if buffer.writable or verb == "load":
                return buffer
        what = f"a {verb} of {size} bytes at {address:#x}"
        if holders:
            raise Stop(f"{what} is into {holders[0].name}, which is read-only")
        near = min(self._buffers, key=lambda buffer: max(buffer.start - address, address - buffer.end))
        raise Stop(
            f"{what} is outside every buffer: at offset {address - near.start} of the nearest, "
            f"{near.name}, which has {near.size} bytes"
        )
