"""The hardware's counters of accesses in flight: what raises each, and what a wait asks of it.

`isa check` follows them along every path, and the emulator along the paths that waves take.
"""

import functools
import re
from enum import IntEnum
from typing import NamedTuple

from kernelpool.isa.decode import Instruction
from kernelpool.isa.effects import MEMORY


class Counter(IntEnum):
    MEMORY = 0
    LDS = 1
    SCALAR = 2  # CDNA waits for this one and for LDS with one field


class Counted(NamedTuple):
    """A wait for N finishes all but the last N ordered accesses. Only a wait for zero finishes the others."""

    ordered: tuple[Counter, ...] = ()
    unordered: tuple[Counter, ...] = ()


_SCALAR_LOAD = re.compile(r"s_((buffer_|scratch_)?(load|atomic)|mem(real)?time|sendmsg_rtn)")
_GFX12_NAMES = {Counter.MEMORY: "loadcnt", Counter.LDS: "dscnt", Counter.SCALAR: "kmcnt"}
_GFX12_WAITS = {f"s_wait_{name}": counter for counter, name in _GFX12_NAMES.items()}
_SAMPLER = re.compile(r"image_(sample|gather|msaa|bvh|get)")
# The largest value of each of CDNA's fields, which waits for nothing.
_ANY_VMCNT, _ANY_LGKMCNT = 63, 15


@functools.cache
def counted(mnemonic: str, has_result: bool, cdna: bool) -> Counted:
    if mnemonic.startswith("ds_"):
        return Counted((Counter.LDS,))
    if not mnemonic.startswith(MEMORY):
        return Counted(unordered=(Counter.SCALAR,)) if _SCALAR_LOAD.match(mnemonic) else Counted()
    may_reach_lds = mnemonic.startswith("flat_") and "prefetch" not in mnemonic
    if cdna:
        return (
            Counted(unordered=(Counter.MEMORY, Counter.LDS)) if may_reach_lds else Counted((Counter.MEMORY,))
        )
    # GFX12 gives stores and samplers counters of their own, which are not followed here.
    is_load = (has_result or mnemonic == "global_inv") and not _SAMPLER.match(mnemonic)
    return Counted((Counter.MEMORY,) * is_load + (Counter.LDS,) * may_reach_lds)


def limits(wait: Instruction, cdna: bool) -> dict[Counter, int]:
    """How many accesses a wait leaves in flight, for each counter that it waits on."""
    value = int.from_bytes(wait.raw[:2], "little")
    if cdna:
        vmcnt, lgkmcnt = (value & 15) | (value >> 14 << 4), value >> 8 & 15
        memory = {Counter.MEMORY: vmcnt} if vmcnt < _ANY_VMCNT else {}
        return memory | ({Counter.LDS: lgkmcnt, Counter.SCALAR: lgkmcnt} if lgkmcnt < _ANY_LGKMCNT else {})
    match wait.mnemonic:
        case "s_wait_idle" | "s_waitcnt":
            return dict.fromkeys(Counter, 0)
        case "s_wait_loadcnt_dscnt":
            return {Counter.MEMORY: value >> 8 & 63, Counter.LDS: value & 63}
        case "s_wait_storecnt_dscnt":
            return {Counter.LDS: value & 63}
    return {_GFX12_WAITS[wait.mnemonic]: value} if wait.mnemonic in _GFX12_WAITS else {}


def wait_for(counter: Counter, later: int, cdna: bool) -> str:
    """The wait that finishes an access which `later` others have followed."""
    if not cdna:
        return f"s_wait_{_GFX12_NAMES[counter]} {later}"
    if counter == Counter.MEMORY:
        return f"s_waitcnt vmcnt({min(later, _ANY_VMCNT - 1)})"
    return f"s_waitcnt lgkmcnt({min(later, _ANY_LGKMCNT - 1)})"
