"""Data that moves between the lanes of a wave."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelpool.emulator import operands as io
from kernelpool.emulator.errors import Unsupported
from kernelpool.emulator.instructions.registry import Step, instruction
from kernelpool.emulator.statement import Statement
from kernelpool.emulator.waves import Waves

# Control -> the lane that `lane` reads, or -1 for none. A row is 16 lanes.
_CONTROLS: dict[str, Callable[[np.ndarray, list[int]], np.ndarray]] = {
    "quad_perm": lambda lane, n: lane & ~3 | np.array(n)[lane & 3],
    "dpp8": lambda lane, n: lane & ~7 | np.array(n)[lane & 7],
    "row_shl": lambda lane, n: np.where(lane % 16 + n[0] < 16, lane + n[0], -1),
    "row_shr": lambda lane, n: np.where(lane % 16 >= n[0], lane - n[0], -1),
    "row_ror": lambda lane, n: lane & ~15 | (lane - n[0]) % 16,
    "wave_shl": lambda lane, n: np.where(lane < 63, lane + 1, -1),
    "wave_shr": lambda lane, n: lane - 1,
    "wave_rol": lambda lane, n: (lane + 1) % 64,
    "wave_ror": lambda lane, n: (lane - 1) % 64,
    "row_mirror": lambda lane, n: lane ^ 15,
    "row_half_mirror": lambda lane, n: lane ^ 7,
    "row_bcast": lambda lane, n: (lane & ~15) - 1 if n[0] == 15 else np.where(lane >= 32, 31, -1),
    "row_newbcast": lambda lane, n: lane & ~15 | n[0],
    "row_share": lambda lane, n: lane & ~15 | n[0],
    "row_xmask": lambda lane, n: lane ^ n[0],
}


@dataclass(frozen=True)
class Dpp:
    sources: np.ndarray
    enabled: np.ndarray  # by the row and bank masks
    zeroes: bool  # a lane with no source reads zero; otherwise it is not written
    reads_inactive: bool

    def _has_source(self, w: Waves) -> np.ndarray:
        return (self.sources >= 0) & (self.reads_inactive or w.all_lanes or w.lanes[:, self.sources])

    def reader(self, read: io.Reader) -> io.Reader:
        return lambda w: read(w)[:, self.sources] * self._has_source(w)

    def writer(self, write: io.Writer) -> io.Writer:
        if self.zeroes and self.enabled.all():
            return write

        def write_some(w: Waves, value: np.ndarray) -> None:
            w.lanes, w.all_lanes = w.lanes & self.enabled & (self.zeroes or self._has_source(w)), False
            write(w, value)
            w.exec_changed()

        return write_some


def take_dpp(statement: Statement) -> Dpp | None:
    control = next((name for name in statement.modifiers if name in _CONTROLS), None)
    if control is None:
        return None
    lane = np.arange(statement.machine.width)
    sources = _CONTROLS[control](lane, statement.bits(control))
    rows, banks = statement.number("row_mask", 15), statement.number("bank_mask", 15)
    enabled = (rows >> lane // 16) & (banks >> lane // 4 % 4) & 1 != 0
    return Dpp(sources, enabled, statement.flag("bound_ctrl") or control == "dpp8", statement.flag("fi"))


def gather(values: np.ndarray, sources: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, sources.astype(np.intp), axis=1)


@instruction(r"v_read(first)?lane_b32")
def _read_lane(statement: Statement, first: str | None) -> Step:
    result, source, *index = statement.operands
    read, write = io.raw_reader(statement, source), io.writer(statement, result, "b32")
    if first:
        return lambda w: write(w, gather(read(w), w.lanes.argmax(axis=1)[:, None]))
    lane = io.raw_reader(statement, index[0])
    return lambda w: write(w, gather(read(w), lane(w) % w.width))


@instruction(r"v_writelane_b32")
def _write_lane(statement: Statement) -> Step:
    old, value, lane = (io.raw_reader(statement, operand) for operand in statement.operands)
    row = statement.operands[0].index

    def step(w: Waves) -> None:
        w.v[row, w.at] = np.where(w.lane == lane(w) % w.width, value(w), old(w))

    return step


@instruction(r"v_permlane(x?)16(_var)?_b32")
def _permute_rows(statement: Statement, across: str, per_lane: str | None) -> Step:
    old, value, *selectors = (io.raw_reader(statement, operand) for operand in statement.operands)
    reads_inactive, zeroes = statement.bits("op_sel")[:2]
    write = io.words_writer(statement.operands[0])

    def step(w: Waves) -> None:
        chosen = selectors[0](w)
        if not per_lane:
            chosen = np.right_shift(np.where(w.lane % 16 < 8, chosen, selectors[1](w)), 4 * (w.lane % 8))
        sources = (w.lane & ~15 ^ 16 * bool(across)) | chosen & 15
        is_valid = bool(reads_inactive) or gather(w.lanes, sources)
        write(w, np.where(is_valid, gather(value(w), sources), old(w) * (not zeroes)))

    return step


@instruction(r"v_permlane(16|32)_swap_b32")
def _swap_rows(statement: Statement, size: str) -> Step:
    first, second = (io.raw_reader(statement, operand) for operand in statement.operands)
    write_first, write_second = map(io.words_writer, statement.operands)
    lane = np.arange(64)
    is_upper, partner = lane & int(size) != 0, lane ^ int(size)
    for modifier in ("bound_ctrl", "fi"):  # they matter only to inactive lanes
        statement.flag(modifier)

    def step(w: Waves) -> None:
        if (w.lanes != w.lanes[:, partner]).any():
            raise Unsupported("what a swap with an inactive lane gives")
        a, b = first(w), second(w)
        a, b = np.where(is_upper, b[:, partner], a), np.where(is_upper, b, a[:, partner])
        write_first(w, a)
        write_second(w, b)

    return step
