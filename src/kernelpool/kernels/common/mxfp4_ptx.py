"""Decoding MXFP4 two values at a time, for Gluon kernels on NVIDIA.

Nibbles j and j + 4 of a word come out in one register, so the matrix unit must meet them as neighbours.
The "paired" layout stores neighbours there. With plain data, a kernel reorders K of both operands alike.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

EXPONENT_STEP = gl.constexpr(0x00800080)  # in a pair of bf16
# Each code's sign goes to bit 15 of a half, and its other three bits straddle the foot of the exponent.
# lop3 with 0xE4 takes its first operand where the third has ones, and its second elsewhere.
_SPREAD_BF16 = gl.constexpr("""{ .reg .b32 a, b, c, d;
shl.b32 a, $4, 2; shl.b32 b, $4, 8; lop3.b32 a, a, b, 0x01DC01DC, 0xE4; shl.b32 b, a, 4;
shr.u32 c, $4, 6; lop3.b32 c, c, $4, 0x01DC01DC, 0xE4; shl.b32 d, c, 4;
and.b32 $0, b, 0x81C081C0; and.b32 $1, a, 0x81C081C0;
and.b32 $2, d, 0x81C081C0; and.b32 $3, c, 0x81C081C0; }""")
_SPREAD_FP16 = gl.constexpr("""{ .reg .b32 a, b, c, d;
shl.b32 a, $4, 1; shl.b32 b, $4, 4; lop3.b32 a, a, b, 0x0E0E0E0E, 0xE4; shl.b32 b, a, 8;
shr.u32 c, $4, 3; lop3.b32 c, c, $4, 0x0E0E0E0E, 0xE4; shl.b32 d, c, 8;
and.b32 $0, b, 0x8E008E00; and.b32 $1, d, 0x8E008E00;
and.b32 $2, a, 0x8E008E00; and.b32 $3, c, 0x8E008E00; }""")


@gluon.jit
def factors_of(scales: gl.tensor) -> gl.tensor:
    """e8m0 bytes as bf16, in both halves of an int32."""
    exponent = scales.to(gl.int32)
    return gl.where(exponent == 255, 0x7FC07FC0, gl.maximum(exponent * EXPONENT_STEP, 0x00400040))


@gluon.jit
def spread(words: gl.tensor, FP16: gl.constexpr = False) -> gl.tuple:
    """Four pairs of bf16 or fp16, which read as the codes' values over the factor that `lift` supplies."""
    text: gl.constexpr = _SPREAD_FP16 if FP16 else _SPREAD_BF16
    return gl.inline_asm_elementwise(text, "=r,=r,=r,=r,r", [words], (gl.int32,) * 4, is_pure=True, pack=1)


@gluon.constexpr_function
def _product_text(factors: str, is_fp16: bool) -> str:
    product = f"fma.rn.{'f16x2' if is_fp16 else 'bf16x2'} $0, $1, by, zero;"
    return f"{{ .reg .b32 by, zero; mov.b32 by, {factors}; mov.b32 zero, 0x80008000; {product} }}"


@gluon.jit
def lift(pairs: gl.tensor, FP16: gl.constexpr = False) -> gl.tensor:
    """Times 2^126, or for fp16 2^14."""
    text: gl.constexpr = _product_text("0x74007400" if FP16 else "0x7E807E80", FP16)
    return gl.inline_asm_elementwise(text, "=r,r", [pairs], gl.int32, is_pure=True, pack=1)


@gluon.jit
def times(pairs: gl.tensor, factors: gl.tensor, FP16: gl.constexpr = False) -> gl.tensor:
    text: gl.constexpr = _product_text("$2", FP16)
    return gl.inline_asm_elementwise(text, "=r,r,r", [pairs, factors], gl.int32, is_pure=True, pack=1)


@gluon.jit
def scaled_pairs(words: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """int32 words to [..., 2, 2] pairs of bf16, given each word's `factors_of`."""
    first, second, third, fourth = spread(words)
    pairs = gl.join(gl.join(first, third), gl.join(second, fourth))
    twice = gl.join(factors, factors)
    return times(lift(pairs), gl.join(twice, twice))


@gluon.jit
def values_of(pairs: gl.tensor, PAIRED: gl.constexpr) -> gl.tensor:
    """The result of `scaled_pairs` as bf16 [groups, 32], in the order of K."""
    halves = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.bfloat16,) * 2, True, 1
    )
    values = gl.join(halves[0], halves[1]).reshape([pairs.numel // 16, 4, 4, 2])
    if PAIRED:
        return values.permute([0, 2, 1, 3]).reshape([pairs.numel // 16, 32])
    else:
        return values.permute([0, 1, 3, 2]).reshape([pairs.numel // 16, 32])
