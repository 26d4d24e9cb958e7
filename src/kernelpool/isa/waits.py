"""Uses of a register whose load may not have finished, on any path through the kernel.

Loads of one counter return in order, so a wait for N finishes all but the last N. Scalar and flat loads
return in any order, so only a wait for zero finishes them.
"""

import functools
import heapq
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from kernelpool.isa.decode import Instruction
from kernelpool.isa.effects import MEMORY, union
from kernelpool.isa.flow import CALLS, Program
from kernelpool.isa.targets import is_cdna

_VECTOR, _LDS, _SCALAR = range(3)
_MOST_IN_FLIGHT = 64
# For each counter: the registers of its unordered loads, then those of each ordered one, the latest first.
_State = tuple[tuple[int, ...], ...]
_IDLE: _State = ((0,), (0,), (0,))
_SCALAR_LOAD = re.compile(r"s_((buffer_|scratch_)?(load|atomic)|mem(real)?time|sendmsg_rtn)")
_GFX12_WAITS = {"loadcnt": _VECTOR, "samplecnt": _VECTOR, "dscnt": _LDS, "kmcnt": _SCALAR}


class EarlyUse(NamedTuple):
    position: int
    registers: int
    wait: str  # the instruction that would make it safe


def early_uses(program: Program) -> Iterator[EarlyUse]:
    joins = {
        target for index in program.reachable for target in program.successors[index] if target != index + 1
    }
    states, pending = {program.entry: _IDLE}, [program.entry]
    uses: dict[int, EarlyUse] = {}
    while pending:
        index = heapq.heappop(pending)
        state = states[index]
        while True:
            state = _step(program, index, state, uses)
            following = program.successors[index]
            if following != (index + 1,) or index + 1 in joins:
                break
            index += 1
        for target in following:
            merged = _merge(states.get(target, state), state)
            if merged != states.get(target):
                states[target] = merged
                if target not in pending:
                    heapq.heappush(pending, target)
    # Whatever follows the first use of a load's registers would only repeat it.
    reported = 0
    for index, previous in zip(sorted(uses), [-1, *sorted(uses)], strict=False):
        if any(each.mnemonic.startswith("s_wait") for each in program.code[previous + 1 : index]):
            reported = 0
        if uses[index].registers & ~reported:
            yield uses[index]
        reported |= uses[index].registers


def _merge(one: _State, other: _State) -> _State:
    return tuple(
        tuple(a | b for a, b in itertools.zip_longest(left, right, fillvalue=0))
        for left, right in zip(one, other, strict=True)
    )


_in_flight = functools.lru_cache(maxsize=64)(lambda state: union([union(queue) for queue in state]))


def _step(program: Program, index: int, state: _State, uses: dict[int, EarlyUse]) -> _State:
    instruction, effect, cdna = program.code[index], program.effects[index], is_cdna(program.arch)
    if instruction.mnemonic.startswith(CALLS):  # a function starts by waiting for everything
        return _IDLE
    if instruction.mnemonic.startswith("s_wait"):
        limits = _limits(instruction, cdna)
        return tuple(
            queue if counter not in limits else queue[: limits[counter] + 1] if limits[counter] else (0,)
            for counter, queue in enumerate(state)
        )
    ordered, unordered = _counters(instruction.mnemonic, cdna)
    if (effect.reads | effect.writes) & _in_flight(state):
        for counter, queue in enumerate(state):
            for place, registers in enumerate(queue):
                # A later load of the same counter may share a register, since it lands later.
                used = effect.reads | (0 if place and counter == ordered else effect.writes)
                if registers & used:
                    uses[index] = EarlyUse(index, registers & used, _wait(counter, max(place - 1, 0), cdna))
                    break
    if ordered is None and not unordered:
        return state
    # GFX12 can use one half of a register while the other is loaded.
    loaded = 0 if not cdna and "_d16" in instruction.mnemonic else effect.writes
    queues = [
        (queue[0] | loaded, *queue[1:]) if counter in unordered else queue
        for counter, queue in enumerate(state)
    ]
    if ordered is not None and (
        cdna or effect.writes or ordered == _LDS or instruction.mnemonic == "global_inv"
    ):
        queue = queues[ordered]
        queues[ordered] = (queue[0], loaded, *queue[1:_MOST_IN_FLIGHT])
    return tuple(queues)


@functools.cache
def _counters(mnemonic: str, cdna: bool) -> tuple[int | None, tuple[int, ...]]:
    """The counter on which an instruction returns in order, and those on which it does not."""
    if mnemonic.startswith("flat_"):
        return None, (_VECTOR, _LDS)
    if mnemonic.startswith(MEMORY):
        return _VECTOR, ()
    if mnemonic.startswith("ds_"):
        return _LDS, ()
    return None, ((_SCALAR,) if _SCALAR_LOAD.match(mnemonic) else ())


def _limits(wait: Instruction, cdna: bool) -> dict[int, int]:
    """How many operations of each counter a wait leaves in flight."""
    value = int.from_bytes(wait.raw[:2], "little")
    if cdna:
        vector, shared = value & 15 | value >> 14 << 4, value >> 8 & 15
        limits = {_VECTOR: vector} if vector < 63 else {}
        return limits | ({_LDS: shared, _SCALAR: shared} if shared < 15 else {})
    name = wait.mnemonic.removeprefix("s_wait_")
    if name in ("idle", "s_waitcnt"):
        return dict.fromkeys((_VECTOR, _LDS, _SCALAR), 0)
    if name.endswith("_dscnt"):
        return {_LDS: value & 63} | ({_VECTOR: value >> 8 & 63} if name.startswith("load") else {})
    return {_GFX12_WAITS[name]: value} if name in _GFX12_WAITS else {}


def _wait(counter: int, later: int, cdna: bool) -> str:
    if cdna:
        return (
            f"s_waitcnt vmcnt({min(later, 62)})"
            if counter == _VECTOR
            else f"s_waitcnt lgkmcnt({min(later, 14)})"
        )
    return f"s_wait_{('loadcnt', 'dscnt', 'kmcnt')[counter]} {later}"
