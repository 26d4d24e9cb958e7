"""Branches, barriers, waits, and the instructions that have no effect without timing or caches."""

import re

import numpy as np

from kernelpool.emulator import operands as io
from kernelpool.emulator.errors import Stop, Unsupported
from kernelpool.emulator.instructions.registry import Step, instruction
from kernelpool.emulator.statement import Statement
from kernelpool.emulator.waves import ENDED, M0, SATURATE, Waves
from kernelpool.isa import counters

# After one of these the waves may be at different addresses, or held.
ENDS_A_RUN = re.compile(r"s_(branch|cbranch_\w+|endpgm|barrier|barrier_wait|(setpc|swappc|call)_b64)")
_FP16_OVFL = 23


@instruction(
    r"[sv]_nop|s_(sleep|setprio|clause|delay_alu|wait_alu|waitcnt_depctr|set_gpr_idx_off|wakeup)"
    r"|s_(dcache|icache|prefetch)_\w+|s_set_inst_prefetch_distance"
    r"|buffer_(inv|invl2|wbl2|wbinvl1|wbinvl1_vol)|global_(inv|wb|wbinv)"
)
def _no_effect(statement: Statement, *_: str | None) -> None:
    return None


@instruction(r"s_sendmsg")
def _message(statement: Statement) -> None:
    if "MSG_DEALLOC_VGPRS" not in statement.operands[0].text:
        raise Unsupported("this message")


@instruction(r"s_trap")
def _trap(statement: Statement) -> None:
    raise Stop("the kernel trapped")


@instruction(r"s_waitcnt|s_wait_(?:\w+cnt|idle)")
def _wait(statement: Statement) -> Step:
    waits = counters.limits(statement.instruction, statement.machine.is_cdna).items()

    def step(w: Waves) -> None:
        for counter, outstanding in waits:
            w.waits.wait(counter, w.at, outstanding)

    return step


@instruction(r"s_barrier(_signal|_wait)?")
def _barrier(statement: Statement, part: str | None) -> Step:
    if part and io.constant(statement.operands[0], "u32") & 0xFFFF != 0xFFFF:
        raise Unsupported("barriers other than the workgroup's")

    def step(w: Waves) -> None:
        if part != "_wait":
            w.arrivals[w.at] += 1
        if part != "_signal":
            w.awaited[w.at] = w.arrivals[w.at]

    return step


@instruction(r"s_endpgm")
def _end(statement: Statement) -> Step:
    def step(w: Waves) -> None:
        w.pc[w.at] = w.arrivals[w.at] = ENDED

    return step


@instruction(r"s_branch|s_cbranch_(scc|vcc|exec)(0|1|z|nz)")
def _branch(statement: Statement, register: str | None, when: str | None) -> Step:
    target, following = statement.instruction.branch_target or 0, statement.instruction.end
    read = io.words_reader(statement, statement.special(register)) if register else None
    if_zero, if_set = (target, following) if when in ("0", "z") else (following, target)

    def step(w: Waves) -> None:
        w.pc[w.at] = np.where(read(w).any(axis=(0, 2)), if_set, if_zero) if read else target

    return step


@instruction(r"s_(getpc|setpc|swappc|call)_b64")
def _jump(statement: Statement, how: str) -> Step:
    link = io.writer(statement, statement.operands[0], "i64") if how != "setpc" else None
    read = io.reader(statement, statement.operands[-1], "i64") if how in ("setpc", "swappc") else None
    target, following = statement.instruction.branch_target or 0, statement.instruction.end

    def step(w: Waves) -> None:
        if how != "getpc":
            w.pc[w.at] = read(w)[:, 0] - w.image if read else target
        if link:
            link(w, np.full((1, 1), w.image + following))

    return step


@instruction(r"s_setreg(?:_imm32)?_b32")
def _set_mode(statement: Statement) -> Step:
    if not re.fullmatch(rf"hwreg\(HW_REG_(WAVE_)?MODE, {_FP16_OVFL}, 1\)", statement.operands[0].text):
        raise Unsupported("hardware registers other than MODE.FP16_OVFL")
    read = io.raw_reader(statement, statement.operands[1])

    def step(w: Waves) -> None:
        w.s[SATURATE, w.at] = read(w) & 1

    return step


@instruction(r"s_set_gpr_idx_on")
def _start_indexing(statement: Statement) -> Step:
    read = io.raw_reader(statement, statement.operands[0])
    modes = sum(1 << (place - 1) % 4 for place in indexed_operands(statement.operands[1].text))

    def step(w: Waves) -> None:
        w.s[M0, w.at] = w.s[M0, w.at] & 0xFFFF0F00 | read(w) & 255 | modes << 12

    return step


def indexed_operands(text: str) -> tuple[int, ...]:
    return tuple(place for place, name in enumerate(("DST", "SRC0", "SRC1", "SRC2")) if name in text)
