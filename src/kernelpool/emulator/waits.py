"""Which loads are still in flight. Their data arrives at once here, so only this notices a missing wait."""

import numpy as np

from kernelpool.emulator.errors import Stop
from kernelpool.isa.counters import Counter

Selection = np.ndarray | slice


class Waits:
    """Each access takes the next ticket of its counter, and a wait says up to which ticket all is done."""

    def __init__(self, waves: int, registers: int) -> None:
        self._issued = np.zeros((len(Counter), waves), np.int32)
        self._done = np.zeros_like(self._issued)
        self._tickets = np.zeros((len(Counter), registers, waves), np.int32)
        self._suspects: set[int] = set()  # registers that some wave may still be loading
        # For each LDS word, the wave and ticket that last filled it.
        self._lds_loads: np.ndarray | None = None

    def issue(self, counter: Counter, at: Selection, registers: range) -> None:
        self._issued[counter, at] += 1
        if registers:
            self._tickets[counter, registers.start : registers.stop][:, at] = self._issued[counter, at]
            self._suspects.update(registers)

    def wait(self, counter: Counter, at: Selection, outstanding: int) -> None:
        if counter == Counter.SCALAR and outstanding:  # these return in any order
            return
        finished = self._issued[counter, at] - outstanding
        self._done[counter, at] = np.maximum(self._done[counter, at], finished)

    def check_registers(self, used: dict[int, str], at: Selection) -> None:
        """`used` has the text of each register's operand."""
        if self._suspects.isdisjoint(used):
            return
        suspects = list(self._suspects.intersection(used))
        flying = self._tickets[:, suspects] > self._done[:, None]
        if not flying.any():
            self._suspects.difference_update(suspects)
        elif (late := flying[:, :, at].any(axis=(0, 2))).any():
            raise Stop(f"{used[suspects[late.argmax()]]} is used before its load was waited for")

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
