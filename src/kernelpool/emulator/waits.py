"""Which loads are still in flight. Their data arrives at once here, so only this notices a missing wait."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np

from kernelpool.emulator.errors import Stop

Selection = np.ndarray | slice


class Counter(IntEnum):
    MEMORY = 0
    LDS = 1
    SCALAR = 2  # returns out of order, so only a wait for zero proves anything


class Waits:
    """Each access takes the next ticket of its counter, and a wait says up to which ticket all is done."""

    def __init__(self, waves: int, registers: int) -> None:
        self._issued = np.zeros((len(Counter), waves), np.int32)
        self._done = np.zeros_like(self._issued)
        self._tickets = np.zeros((len(Counter), registers, waves), np.int32)
        self.suspects: set[int] = set()  # registers that some wave may still be loading
        self._lds_loads: np.ndarray | None = (
            None  # for each LDS word, the wave and ticket that last filled it
        )

    def issue(self, counter: Counter, at: Selection, registers: range = range(0)) -> None:
        self._issued[counter, at] += 1
        if registers:
            self._tickets[counter, registers.start : registers.stop][:, at] = self._issued[counter, at]
            self.suspects.update(registers)

    def wait(self, counter: Counter, at: Selection, outstanding: int) -> None:
        if counter != Counter.SCALAR or outstanding == 0:
            self._done[counter, at] = np.maximum(
                self._done[counter, at], self._issued[counter, at] - outstanding
            )

    def first_in_flight(self, registers: Iterable[int], at: Selection) -> int | None:
        suspects = list(self.suspects.intersection(registers))
        flying = self._tickets[:, suspects] > self._done[:, None]
        if not flying.any():
            self.suspects.difference_update(suspects)
            return None
        late = flying[:, :, at].any(axis=(0, 2))
        return suspects[late.argmax()] if late.any() else None

    def fill_lds(self, words: np.ndarray, waves: np.ndarray, total_words: int) -> None:
        """Note that the latest memory access of `waves` goes straight into these LDS words."""
        if self._lds_loads is None:
            self._lds_loads = np.zeros((2, total_words), np.int32)
        self._lds_loads[0, words] = waves
        self._lds_loads[1, words] = self._issued[Counter.MEMORY, waves]

    def check_lds(self, addresses: np.ndarray, lanes: np.ndarray) -> None:
        if self._lds_loads is not None:
            waves, tickets = self._lds_loads[:, np.broadcast_to(addresses, lanes.shape)[lanes] // 4]
            if (tickets > self._done[Counter.MEMORY, waves]).any():
                raise Stop("LDS is read before the load into it was waited for")
