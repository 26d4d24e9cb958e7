"""Operands as functions of the waves' state, built once for each instruction."""

from collections.abc import Callable

import numpy as np

from kernelpool.emulator.errors import Stop, Unsupported
from kernelpool.emulator.formats import DTYPES, FLOATS, flushed
from kernelpool.emulator.statement import PRIVATE_APERTURE, SHARED_APERTURE, Operand, Statement
from kernelpool.emulator.waves import EXEC, M0, SATURATE, Waves, to_lanes, to_words

Reader = Callable[[Waves], np.ndarray]
Writer = Callable[[Waves, np.ndarray], None]
Field = tuple[int, int]  # the first bit and the width of a part of a register

FIELDS: dict[str, Field] = {
    **{f"BYTE_{i}": (8 * i, 8) for i in range(4)},
    **{f"WORD_{i}": (16 * i, 16) for i in range(2)},
    "DWORD": (0, 32),
}
_NAMED = {"null": 0, "off": 0, "src_shared_base": SHARED_APERTURE, "src_private_base": PRIVATE_APERTURE}
_FP16_MAX = 65504


def constant(operand: Operand, kind: str) -> int:
    """The bits that a constant has as an operand of type `kind`; 32 of them unless that is wider."""
    text, is_wide = operand.text, DTYPES[kind].itemsize == 8
    if text in _NAMED and (is_wide or not _NAMED[text]):
        return _NAMED[text]
    if not text.lstrip("-")[:1].isdigit():
        raise Unsupported(f"the operand {text}")
    if "." in text:
        dtype = DTYPES[kind if kind in FLOATS else "f64" if is_wide else "f32"]
        return int.from_bytes(np.array(float(text)).astype(dtype).tobytes(), "little")
    value = int(text, 0)
    if text.startswith("0x") and value < 1 << 32:  # a 32-bit literal, which 64-bit types widen differently
        value = value << 32 if kind == "f64" else value - (value >> 31 << 32) if kind == "i64" else value
    return value % (1 << (64 if is_wide else 32))


def raw_reader(statement: Statement, operand: Operand, kind: str = "b32") -> Reader:
    """The operand's 32 or 64 bits, before any modifier."""
    is_wide, row = DTYPES[kind].itemsize == 8, statement.use(operand).index
    if not operand.file:
        value = np.full((1, 1), constant(operand, kind), np.uint64 if is_wide else np.uint32)
        return lambda w: value
    if is_wide:
        words = words_reader(statement, operand)
        return lambda w: _joined(words(w))
    if operand.indexed:
        return lambda w: w.v[_indexed(w, row), w.ids]
    if operand.file == "v":
        return lambda w: w.v[row, w.at]
    return lambda w: w.s[row, w.at]


def words_reader(statement: Statement, operand: Operand) -> Reader:
    """A range of registers, as [registers, waves, lanes]."""
    rows = statement.use(operand).rows
    if not operand.file or operand.indexed:
        raise Unsupported(f"{operand.text} in place of a range of registers")
    return (lambda w: w.v[rows, w.at]) if operand.file == "v" else (lambda w: w.s[rows, w.at])


def reader(statement: Statement, operand: Operand, kind: str, raw: Reader | None = None) -> Reader:
    """`kind` is a key of `DTYPES`, or "mask" for one bit of a scalar operand for each lane."""
    if kind == "mask":
        return _mask_reader(statement, operand)
    dtype = DTYPES[kind]
    read = raw or raw_reader(statement, operand, kind)
    if dtype.itemsize == 2:
        read = then(read, lambda bits: (bits >> 16 if operand.half == "h" else bits).astype(np.uint16))
    if operand.abs or operand.neg:
        sign = np.array(1 << 8 * dtype.itemsize - 1, f"u{dtype.itemsize}")
        keep, flip = ~(sign * operand.abs), sign * operand.neg
        read = then(read, lambda bits: bits & keep ^ flip)
    if dtype.kind != "u":
        read = then(read, lambda bits: bits.view(dtype))
    return then(read, flushed) if kind == "f32" and statement.machine.flushes else read


def field_reader(read: Reader, field: Field, signed: bool = False) -> Reader:
    first, width = field
    dtype = np.int32 if signed else np.uint32
    return then(read, lambda bits: ((bits << 32 - first - width).view(dtype) >> 32 - width).view(np.uint32))


def then(read: Reader, change: Callable[[np.ndarray], np.ndarray]) -> Reader:
    return lambda w: change(read(w))


def words_writer(operand: Operand) -> Writer:
    """Takes [registers, waves, lanes], or one register's [waves, lanes]."""
    rows = operand.rows
    if operand.text == "null":
        return lambda w, words: None
    if not operand.file:
        raise Unsupported(f"the destination {operand.text}")
    if operand.file == "v" and not operand.indexed:
        return lambda w, words: w.set_vector(rows, words)

    def write_indexed(w: Waves, words: np.ndarray) -> None:
        row = _indexed(w, operand.index)
        w.v[row, w.ids] = np.where(w.lanes, words, w.v[row, w.ids])

    def write_scalar(w: Waves, words: np.ndarray) -> None:
        w.s[rows, w.at] = words
        if operand.index in (EXEC, EXEC + 1):
            w.exec_changed()

    return write_indexed if operand.indexed else write_scalar


def field_writer(statement: Statement, operand: Operand, field: Field) -> Writer:
    """Replaces some bits of a register and keeps the others."""
    old, write = raw_reader(statement, operand), words_writer(operand)
    first, width = field
    mask = np.uint32((1 << width) - 1 << first)
    return lambda w, bits: write(w, old(w) & ~mask | bits << first & mask)


def writer(statement: Statement, operand: Operand, kind: str, raw: Writer | None = None) -> Writer:
    """Rounds or wraps any value to `kind`. A 16-bit one clears the upper half unless it names its half."""
    write = raw or words_writer(statement.use(operand))
    if kind == "mask":
        return lambda w, lanes: write(w, to_words(lanes & w.lanes))
    dtype = DTYPES[kind]
    if dtype.itemsize == 8:
        return lambda w, value: write(w, _halves(value.astype(dtype, copy=False).view(np.uint64)))
    if dtype.itemsize == 4:
        if kind == "f32" and statement.machine.flushes:
            return lambda w, value: write(w, flushed(value.astype(dtype, copy=False)).view(np.uint32))
        return lambda w, value: write(w, value.astype(dtype, copy=False).view(np.uint32))
    if operand.half and not raw:
        write = field_writer(statement, operand, (16 * (operand.half == "h"), 16))
    saturates = kind == "f16" and statement.machine.may_saturate

    def write_half(w: Waves, value: np.ndarray) -> None:
        if saturates:
            value = saturated(w, value, _FP16_MAX, np.isfinite(value))
        write(w, value.astype(dtype, copy=False).view(np.uint16).astype(np.uint32))

    return write_half


def saturated(w: Waves, values: np.ndarray, most: float, where: np.ndarray | bool = True) -> np.ndarray:
    """Clamped in the waves whose MODE.FP16_OVFL is set."""
    return np.where((w.s[SATURATE, w.at] != 0) & where, np.clip(values, -most, most), values)


def _mask_reader(statement: Statement, operand: Operand) -> Reader:
    if operand.file:
        return then(words_reader(statement, operand), to_lanes)
    value = constant(operand, "b64")
    lanes = np.array([[value >> lane & 1 for lane in range(statement.machine.width)]], bool)
    return lambda w: lanes


def _indexed(w: Waves, row: int) -> np.ndarray:
    rows = row + (w.s[M0, w.at, 0] & 255)
    if rows.max() >= len(w.v):
        raise Stop(f"M0 selects register {rows.max()}, and the descriptor allocates {len(w.v)}")
    return rows


def _joined(words: np.ndarray) -> np.ndarray:
    low = words[0].astype(np.uint64)
    return low | words[1].astype(np.uint64) << 32 if len(words) > 1 else low


def _halves(bits: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(bits)[..., None].view(np.uint32).transpose(2, 0, 1)
