"""The state of many waves. An instruction acts on all those that are at its address, in one numpy call."""

from functools import cached_property

import numpy as np

from kernelpool.emulator.memory import POISON, Memory, Partitioned
from kernelpool.emulator.waits import Selection, Waits

# Rows of the scalar file. The last two are state that no operand names.
VCC, TTMP, M0, EXEC, SCC, SATURATE = 106, 108, 124, 126, 128, 129
SCALARS = 130
ENDED = np.iinfo(np.int64).max


def to_lanes(words: np.ndarray) -> np.ndarray:
    """Masks held as [words, waves, 1] to booleans [waves, lanes]."""
    octets = np.ascontiguousarray(words[:, :, 0].T).view(np.uint8)
    return np.unpackbits(octets, axis=1, bitorder="little").view(bool)


def to_words(lanes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.packbits(lanes, axis=1, bitorder="little")).view(np.uint32).T[:, :, None]


class Waves:
    """Vector values are [waves, lanes] and scalar ones [waves, 1], over the selected waves alone."""

    def __init__(
        self, blocks: int, per_block: int, width: int, vgprs: int, lds: int, scratch: int, memory: Memory
    ) -> None:
        count = blocks * per_block
        self.per_block, self.width, self.memory = per_block, width, memory
        self.v = np.full((vgprs, count, width), POISON, np.uint32)
        self.s = np.full((SCALARS, count, 1), POISON, np.uint32)
        self.lds = Partitioned("LDS", blocks, lds)
        self.scratch = Partitioned("scratch", count * width, scratch)
        self.waits = Waits(count, SCALARS + vgprs)
        self.lane = np.arange(width)[None, :]
        self.image = 0  # where the code object lies in memory
        self.pc = np.zeros(count, np.int64)  # relative to `image`
        self.arrivals = np.zeros(count, np.int64)  # barriers signalled
        self.awaited = np.zeros(count, np.int64)  # how many the whole block must have signalled
        self.select(np.arange(count))

    def select(self, ids: np.ndarray) -> None:
        self.ids = ids
        first, last = int(ids[0]), int(ids[-1])
        self.at: Selection = slice(first, last + 1) if last - first + 1 == len(ids) else ids
        self.exec_changed()

    def exec_changed(self) -> None:
        self.__dict__.pop("lanes", None)
        self.__dict__.pop("all_lanes", None)

    @cached_property
    def lanes(self) -> np.ndarray:
        """EXEC."""
        return to_lanes(self.s[EXEC : EXEC + self.width // 32, self.at])

    @cached_property
    def all_lanes(self) -> bool:
        return bool(self.lanes.all())

    @property
    def block(self) -> np.ndarray:
        return self.ids[:, None] // self.per_block

    def set_vector(self, rows: int | slice, values: np.ndarray) -> None:
        """Write the lanes that EXEC enables."""
        if self.all_lanes:
            self.v[rows, self.at] = values
        elif isinstance(self.at, slice):
            np.copyto(self.v[rows, self.at], values, where=self.lanes)
        else:
            self.v[rows, self.at] = np.where(self.lanes, values, self.v[rows, self.at])

    def ready(self) -> np.ndarray:
        """Each wave's address, or `ENDED` for one that has ended or is held at a barrier."""
        slowest = self.arrivals.reshape(-1, self.per_block).min(axis=1).repeat(self.per_block)
        return np.where(self.awaited <= slowest, self.pc, ENDED)
