"""MFMA and WMMA. A lane holds a run of K for one row of A or one column of B, and part of a column of D."""

import numpy as np

from kernelpool.emulator import operands as io
from kernelpool.emulator.errors import Unsupported
from kernelpool.emulator.formats import SCALES, bits_of, nibbles, values_of
from kernelpool.emulator.instructions.registry import Step, instruction
from kernelpool.emulator.statement import Operand, Statement
from kernelpool.emulator.waves import Waves

_FORMATS = {0: "fp8", 1: "bf8", 4: "fp4"}  # by `cbsz` for A and `blgp` for B
_SCALE_BLOCK = 32
_XF32_BITS = np.uint32(0xFFFFE000)


def _factor(statement: Statement, operand: Operand, kind: str, size: int) -> io.Reader:
    """A or B as fp32 [waves, size, K]."""
    read = io.words_reader(statement, operand)
    is_word = kind.endswith("f32")
    values = None if is_word else values_of(kind, statement.machine.arch)

    def factor(w: Waves) -> np.ndarray:
        words = read(w)
        registers, waves, _ = words.shape
        # K runs through four registers, then across the groups of lanes, then through the next four.
        runs = words.reshape(-1, min(registers, 4), waves, w.width // size, size).transpose(2, 4, 0, 3, 1)
        rows = np.ascontiguousarray(runs).reshape(waves, size, -1)
        if values is None:
            return (rows & _XF32_BITS if kind == "xf32" else rows).view(np.float32)
        codes: np.ndarray = rows.view(np.uint16 if bits_of(kind) == 16 else np.uint8)
        return values.take(nibbles(codes) if kind == "fp4" else codes)

    return factor


def _scaled(statement: Statement, factor: io.Reader, operand: Operand, byte: int, size: int) -> io.Reader:
    if not operand.file:
        raise Unsupported("a constant as a matrix scale")
    read = io.raw_reader(statement, operand)

    def scaled(w: Waves) -> np.ndarray:
        codes = np.broadcast_to(read(w) >> 8 * byte & 255, w.lanes.shape).reshape(len(w.ids), -1, size)
        return factor(w) * SCALES[codes.transpose(0, 2, 1)].repeat(_SCALE_BLOCK, axis=2)

    return scaled


def _accumulate(statement: Statement, kind: str, size: int, a: io.Reader, b: io.Reader) -> Step:
    """Matrix instructions ignore EXEC."""
    result, addend = statement.use(statement.operands[0]), statement.operands[3]
    read = io.words_reader(statement, addend) if addend.file else io.raw_reader(statement, addend, kind)
    dtype = np.float32 if kind == "f32" else np.int32
    run = 4 if statement.machine.is_cdna else result.count  # consecutive rows in one lane

    def step(w: Waves) -> None:
        # Sums of at most 64 products of bytes are exact in fp32.
        product = np.matmul(a(w), b(w).transpose(0, 2, 1)).astype(dtype, copy=False)
        spread = product.reshape(len(product), -1, w.width // size, run, size).transpose(1, 3, 0, 2, 4)
        total = spread.reshape(result.count, -1, w.width) + read(w).view(dtype)
        w.v[result.rows, w.at] = total.view(np.uint32)

    return step


@instruction(r"v_mfma_(f32|i32)_(16|32)x\2x\d+_?(f32|xf32|f16|bf16|i8|fp8|bf8)(?:_1k|_(fp8|bf8))?")
def _mfma(statement: Statement, kind: str, side: str, first: str, second: str | None) -> Step:
    size, (result, left, right, _) = int(side), statement.operands
    if result.count * 64 != size * size:
        raise Unsupported("matrix instructions of several blocks")
    a, b = _factor(statement, left, first, size), _factor(statement, right, second or first, size)
    return _accumulate(statement, kind, size, a, b)


@instruction(r"v_mfma_(scale_)?f32_(16|32)x\2x\d+_f8f6f4")
def _mfma_of_any_format(statement: Statement, is_scaled: str | None, side: str) -> Step:
    size, factors = int(side), []
    low, high = statement.bits("op_sel"), statement.bits("op_sel_hi")
    for i, modifier in enumerate(("cbsz", "blgp")):
        if (code := statement.number(modifier)) not in _FORMATS:
            raise Unsupported("6-bit matrix formats")
        factor = _factor(statement, statement.operands[1 + i], _FORMATS[code], size)
        if is_scaled:
            factor = _scaled(statement, factor, statement.operands[4 + i], low[i] + 2 * high[i], size)
        factors.append(factor)
    return _accumulate(statement, "f32", size, *factors)


@instruction(r"v_wmma_(f32|i32)_16x16x16_(f16|bf16|iu8|fp8|bf8)(?:_(fp8|bf8))?")
def _wmma(statement: Statement, kind: str, first: str, second: str | None) -> Step:
    if statement.machine.width != 32:
        raise Unsupported("WMMA in 64-wide waves")
    kinds = [first, second or first]
    if first == "iu8":
        kinds = ["i8" if signed else "u8" for signed in statement.bits("neg_lo")[:2]]
    a, b = (_factor(statement, statement.operands[1 + i], kinds[i], 16) for i in range(2))
    return _accumulate(statement, kind, 16, a, b)
