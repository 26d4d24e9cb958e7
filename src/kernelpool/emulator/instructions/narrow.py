"""Conversions to and from fp8 and fp4, plain or with gfx950's scale."""

import ml_dtypes
import numpy as np

from kernelpool.emulator import operands as io
from kernelpool.emulator.formats import DTYPES, SCALES, bits_of, narrow_dtype, values_of
from kernelpool.emulator.instructions.arithmetic import pair
from kernelpool.emulator.instructions.registry import Step, instruction
from kernelpool.emulator.statement import Operand, Statement
from kernelpool.emulator.waves import Waves


def _scale(statement: Statement, is_scaled: str | None) -> io.Reader:
    """Only the exponent of the last operand counts."""
    source = statement.operands[-1] if is_scaled else Operand("1.0")
    return io.then(io.raw_reader(statement, source, "f32"), lambda bits: SCALES[bits >> 23 & 255])


@instruction(r"v_cvt_(scalef32_)?(pk_)?(f32|f16|bf16)_(fp8|bf8|fp4)")
def _widen(statement: Statement, is_scaled: str | None, is_pair: str | None, kind: str, narrow: str) -> Step:
    result, source = statement.operands[:2]
    bits, selects = bits_of(narrow), statement.bits("op_sel")
    width = bits * (2 if is_pair else 1)
    place = selects[0] + 2 * selects[1] if width == 8 else selects[0] or source.half == "h"
    first = width * statement.number("byte_sel", int(place))
    if field := statement.modifiers.pop("src0_sel", None):
        first = io.FIELDS[field][0]
    read, scale = io.raw_reader(statement, source), _scale(statement, is_scaled)
    values, dtype = values_of(narrow, statement.machine.arch), DTYPES[kind]
    if is_pair or kind == "f32":
        write = io.words_writer(statement.use(result))
    else:
        write = io.field_writer(statement, result, (16 * selects[2], 16))

    def step(w: Waves) -> None:
        codes = (read(w) >> shift & (1 << bits) - 1 for shift in range(first, first + width, bits))
        parts = [(values[code] * scale(w)).astype(np.float32).astype(dtype) for code in codes]
        write(w, np.stack(parts).view(np.uint32) if kind == "f32" else pair(parts[0], parts[-1]))

    return step


@instruction(r"v_cvt_(scalef32_)?pk_(fp8|bf8|fp4)_(f32|f16|bf16)")
def _narrow(statement: Statement, is_scaled: str | None, narrow: str, kind: str) -> Step:
    result, *sources = statement.operands
    if kind == "f32":
        readers = [io.reader(statement, source, kind) for source in sources[:2]]
    else:
        word = io.raw_reader(statement, sources[0], kind)
        readers = [io.reader(statement, Operand("", half=half), kind, word) for half in "lh"]
    bits, selects = bits_of(narrow), statement.bits("op_sel")
    # The last of the selects that the text gives is the destination's; a byte needs two.
    place = selects[2] + 2 * selects[3] if bits == 4 else selects[len(sources)] or result.half == "h"
    write = io.field_writer(statement, result, (2 * bits * place, 2 * bits))
    dtype, scale = narrow_dtype(narrow, statement.machine.arch), _scale(statement, is_scaled)
    most = float(ml_dtypes.finfo(dtype).max)

    def step(w: Waves) -> None:
        values = (io.saturated(w, read(w).astype(np.float64) / scale(w), most) for read in readers)
        low, high = (
            value.astype(np.float32).astype(dtype).view(np.uint8).astype(np.uint32) for value in values
        )
        write(w, low | high << bits)

    return step
