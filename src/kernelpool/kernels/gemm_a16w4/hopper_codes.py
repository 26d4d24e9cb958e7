"""How both Hopper kernels turn a group's codes, in a thread's two rows, into the pairs that wgmma reads.

Each instruction here takes time from the matrix unit, so the usual scales cost one product for each pair.
A warp that meets any other decodes under a scale of one, and multiplies again.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common import mxfp4_ptx
from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.common.mxfp4_ptx import EXPONENT_STEP
from kernelpool.kernels.gemm_a16w4 import hopper_weights as weights

GREATEST_LOOKED_UP = gl.constexpr(249)  # under a greater scale byte, a bf16 look-up's offset is infinite
_SIGNS = gl.constexpr(-0x7FFF8000)
_ONE, _LIFT = gl.constexpr(127), gl.constexpr(126)
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class _Base(NamedTuple):
    """A look-up makes `power + 6 + value`, which differs from that power of two only in its low byte."""

    high_byte: int
    places: int  # how many of the last place make 1
    offset: int  # the bits of -(power + 6)


_BF16_32, _FP16_128 = _Base(0x42, 4, 0xC218), _Base(0x58, 8, 0xD830)


@gluon.constexpr_function
def _base(is_fp16: bool, field: str) -> int:
    return int(getattr(_FP16_128 if is_fp16 else _BF16_32, field))


@gluon.constexpr_function
def _table_word(is_fp16: bool, sign: int, first: int) -> int:
    """The low bytes for four magnitudes. None has its top bit set."""
    low_bytes = [int(_base(is_fp16, "places") * (6 + sign * size)) for size in _MAGNITUDES[first : first + 4]]
    return int.from_bytes(bytes(low_bytes), "little")


@gluon.constexpr_function
def _look_up_text(is_fp16: bool) -> str:
    """`prmt` takes codes as they are for indices, and answers 0 to those whose sign bit is set."""
    fma = f"fma.rn.{'f16x2' if is_fp16 else 'bf16x2'}"
    return f"""{{ .reg .b32 flipped, plus, minus, low, first, second;
        xor.b32 flipped, $2, 0x8888;
        prmt.b32 plus, $5, {_table_word(is_fp16, 1, 4)}, $2;
        prmt.b32 minus, $6, {_table_word(is_fp16, -1, 4)}, flipped;
        add.s32 low, plus, minus; prmt.b32 first, low, $7, 0x4140; prmt.b32 second, low, $7, 0x4342;
        {fma} $0, first, $3, $4; {fma} $1, second, $3, $4; }}"""


@gluon.jit
def look_up_tables(REPAIR: gl.constexpr, FP16: gl.constexpr) -> gl.tuple:
    """Constants that a shuffle hides from ptxas, which would set up known ones again for each use."""
    zero = (ptx.thread() % 2).to(gl.int32)
    if REPAIR:
        zero = ptx.run("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=r,r", (zero,))
    zero >>= 1
    return zero + _table_word(FP16, 1, 0), zero + _table_word(FP16, -1, 0), zero + _base(FP16, "high_byte")


@gluon.jit
def _looked_up(codes: gl.tuple, factors: gl.tensor, tables: gl.tuple, FP16: gl.constexpr) -> gl.tuple:
    TEXT: gl.constexpr = _look_up_text(FP16)
    offset = gl.to_tensor(_base(FP16, "offset") * 0x10001)
    halves, offsets = weights.halves(factors), weights.halves(mxfp4_ptx.times(factors, offset, FP16))
    pairs: gl.tuple = ()
    for row in gl.static_range(2):
        for index in gl.static_range(2):
            args = (codes[row][index], halves[row], offsets[row]) + tables  # noqa: RUF005
            pairs += gl.inline_asm_elementwise(TEXT, "=r,=r,r,r,r,r,r,r", args, (gl.int32,) * 2, True, 1)
    return pairs


@gluon.jit
def _spread(codes: gl.tuple, factors: gl.tensor, FP16: gl.constexpr) -> gl.tuple:
    """An fp16 factor has no room for the lift."""
    halves = weights.halves(factors)
    pairs: gl.tuple = ()
    for row in gl.static_range(2):
        spread = mxfp4_ptx.spread(codes[row], FP16)
        for index in gl.static_range(4):
            lifted = mxfp4_ptx.lift(spread[index], True) if FP16 else spread[index]
            pairs += (mxfp4_ptx.times(lifted, halves[row], FP16),)
    return pairs


@gluon.jit
def decoded(
    codes: gl.tuple, factors: gl.tensor, tables: gl.tuple, REPAIR: gl.constexpr, FP16: gl.constexpr
) -> gl.tuple:
    """Four pairs of each row, in turn, from `weights.codes_of` a group and the pair of the rows' factors."""
    rows = _looked_up(codes, factors, tables, FP16) if REPAIR else _spread(codes, factors, FP16)
    return rows[0], rows[4], rows[1], rows[5], rows[2], rows[6], rows[3], rows[7]


@gluon.jit
def exponents_of(scales: gl.tuple) -> gl.tensor:
    """The scale bytes of the two rows, where a pair of bf16 has its exponents."""
    return scales[0] * 0x80 + scales[1] * 0x800000


@gluon.jit
def outside(exponents: gl.tensor, LEAST: gl.constexpr, GREATEST: gl.constexpr) -> gl.tensor:
    """Other than zero, unless both lie in that range."""
    carries = exponents + (255 - GREATEST) * EXPONENT_STEP
    if LEAST:
        carries |= ~(exponents + (256 - LEAST) * EXPONENT_STEP)
    return carries & _SIGNS


@gluon.jit
def unusual(exponents: gl.tensor, REPAIR: gl.constexpr) -> gl.tensor:
    """For bf16. A look-up's factor must be normal and its offset finite; the other includes the lift."""
    return outside(exponents, 1, GREATEST_LOOKED_UP) if REPAIR else outside(exponents, 0, 254 - _LIFT)


@gluon.jit
def first_factors(exponents: gl.tensor, is_unusual: gl.tensor, REPAIR: gl.constexpr) -> gl.tensor:
    """For bf16."""
    return gl.where(is_unusual, _ONE * EXPONENT_STEP, exponents) + (0 if REPAIR else _LIFT * EXPONENT_STEP)


@gluon.jit
def scales_of(exponents: gl.tensor) -> gl.tuple:
    """Of each of the two rows, as a pair of bf16."""
    return mxfp4_ptx.factors_of(exponents >> 7 & 255), mxfp4_ptx.factors_of(exponents >> 23)


@gluon.jit
def multiplied_again(pairs: gl.tuple, exponents: gl.tensor) -> gl.tuple:
    factors = scales_of(exponents)
    result: gl.tuple = ()
    for index in gl.static_range(len(pairs)):
        result += (mxfp4_ptx.times(pairs[index], factors[index % 2]),)
    return result
