"""Uses of a register whose load may not have finished, on any path through the kernel."""

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from kernelpool.isa.counters import Counted, Counter, counted, limits, wait_for
from kernelpool.isa.effects import union
from kernelpool.isa.flow import CALLS, Program
from kernelpool.isa.targets import is_cdna

_MOST_IN_FLIGHT = 64


class EarlyUse(NamedTuple):
    position: int
    registers: int
    wait: str  # the instruction that would make it safe


class _Queue(NamedTuple):
    """The registers that the accesses of one counter are still loading."""

    unordered: int = 0
    ordered: tuple[int, ...] = ()  # the latest first

    def after_wait(self, limit: int) -> "_Queue":
        return _Queue(self.unordered if limit else 0, self.ordered[:limit])

    def merged(self, other: "_Queue") -> "_Queue":
        pairs = itertools.zip_longest(self.ordered, other.ordered, fillvalue=0)
        return _Queue(self.unordered | other.unordered, tuple(a | b for a, b in pairs))


_State = tuple[_Queue, ...]  # by counter
_IDLE: _State = (_Queue(),) * len(Counter)


def early_uses(program: Program) -> Iterator[EarlyUse]:
    """Up to the next wait, only the first use of a load's registers: the others would repeat it."""
    uses = _Search(program).run()
    reported, previous = 0, 0
    for index, use in sorted(uses.items()):
        if reported and any(each.mnemonic.startswith("s_wait") for each in program.code[previous:index]):
            reported = 0
        if use.registers & ~reported:
            yield use
        reported, previous = reported | use.registers, index


class _Search:
    def __init__(self, program: Program) -> None:
        self.program, self.cdna = program, is_cdna(program.arch)
        self.uses: dict[int, EarlyUse] = {}
        self.joins = {
            to for index in program.reachable for to in program.successors[index] if to != index + 1
        }

    def run(self) -> dict[int, EarlyUse]:
        """Goes through each block again until what may be in flight at its start stops growing."""
        entry = self.program.entry
        states, pending = {entry: _IDLE}, [entry]
        while pending:
            start = heapq.heappop(pending)
            if pending and pending[0] == start:
                continue
            last, state = self._through_block(start, states[start])
            for target in self.program.successors[last]:
                merged = tuple(map(_Queue.merged, states.get(target, state), state))
                if merged != states.get(target):
                    states[target] = merged
                    heapq.heappush(pending, target)
        return self.uses

    def _through_block(self, index: int, state: _State) -> tuple[int, _State]:
        """The block's last instruction, and the state after it."""
        program, in_flight = self.program, _in_flight(state)
        while True:
            instruction, effect = program.code[index], program.effects[index]
            if instruction.mnemonic.startswith(CALLS):  # a function starts by waiting for everything
                state, in_flight = _IDLE, 0
            elif instruction.mnemonic.startswith("s_wait"):
                state = _after_wait(state, limits(instruction, self.cdna))
                in_flight = _in_flight(state)
            else:
                counters = counted(instruction.mnemonic, bool(effect.writes), self.cdna)
                if (effect.reads | effect.writes) & in_flight:
                    self._record_use(index, state, counters)
                if any(counters):
                    # GFX12 can use one half of a register while the other is loaded.
                    loaded = 0 if not self.cdna and "_d16" in instruction.mnemonic else effect.writes
                    state, in_flight = _after_access(state, counters, loaded), in_flight | loaded
            if program.successors[index] != (index + 1,) or index + 1 in self.joins:
                return index, state
            index += 1

    def _record_use(self, index: int, state: _State, counters: Counted) -> None:
        effect = self.program.effects[index]
        named = effect.reads | effect.writes
        for counter, queue in zip(Counter, state, strict=True):
            # A later load of the same counter may share a register, since it lands later.
            used = effect.reads if counter in counters.ordered else named
            clashes = [(0, queue.unordered & named), *enumerate(loading & used for loading in queue.ordered)]
            for later, registers in clashes:
                if registers:
                    self.uses[index] = EarlyUse(index, registers, wait_for(counter, later, self.cdna))
                    break


def _in_flight(state: _State) -> int:
    return union(registers for queue in state for registers in (queue.unordered, *queue.ordered))


def _after_wait(state: _State, most: dict[Counter, int]) -> _State:
    queues = list(state)
    for counter, limit in most.items():
        queues[counter] = queues[counter].after_wait(limit)
    return tuple(queues)


def _after_access(state: _State, counters: Counted, loaded: int) -> _State:
    queues = list(state)
    for counter in counters.unordered:
        queues[counter] = _Queue(state[counter].unordered | loaded, state[counter].ordered)
    for counter in counters.ordered:
        queues[counter] = _Queue(
            state[counter].unordered, (loaded, *state[counter].ordered)[:_MOST_IN_FLIGHT]
        )
    return tuple(queues)
