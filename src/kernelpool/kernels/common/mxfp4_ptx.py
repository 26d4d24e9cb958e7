"""Decoding MXFP4 two values at a time, for Gluon kernels on NVIDIA.

Nibbles j and j + 4 of a word come out in one register, so the matrix unit must meet them as neighbours.
The "paired" layout stores neighbours there. With plain data, a kernel reorders K of both operands alike.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

# Each code's sign goes to bit 15 of a bf16, and its other three bits to bits 8 to 6.
_SPREAD = gl.constexpr("""{ .reg .b32 a, b, c, d;
shl.b32 a, $4, 2; shl.b32 b, $4, 8; lop3.b32 a, a, b, 0x01DC01DC, 0xE4; shl.b32 b, a, 4;
shr.u32 c, $4, 6; lop3.b32 c, c, $4, 0x01DC01DC, 0xE4; shl.b32 d, c, 4;
and.b32 $0, b, 0x81C081C0; and.b32 $1, a, 0x81C081C0;
and.b32 $2, d, 0x81C081C0; and.b32 $3, c, 0x81C081C0; }""")
_TIMES = gl.constexpr("{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }")
_LIFT = gl.constexpr(0x7E807E80)  # 2^126


@gluon.jit
def factors_of(scales: gl.tensor) -> gl.tensor:
    """e8m0 bytes as bf16, in both halves of an int32."""
    exponent = scales.to(gl.int32)
    return gl.where(exponent == 255, 0x7FC07FC0, gl.maximum(exponent * 0x00800080, 0x00400040))


@gluon.jit
def _times(pairs: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(_TIMES, "=r,r,r", [pairs, factors], gl.int32, is_pure=True, pack=1)


@gluon.jit
def scaled_pairs(words: gl.tensor, factors: gl.tensor, LIFTED: gl.constexpr = False) -> gl.tensor:
    """int32 words to [..., 2, 2] pairs of bf16, given each word's `factors_of`.

    The spread bits read as the value over 2^126. LIFTED factors include that 2^126, which saves a product
    and fits bf16 only for scales up to 2.
    """
    spread = gl.inline_asm_elementwise(
        _SPREAD, "=r,=r,=r,=r,r", [words], (gl.int32,) * 4, is_pure=True, pack=1
    )
    pairs = gl.join(gl.join(spread[0], spread[2]), gl.join(spread[1], spread[3]))
    if not LIFTED:
        pairs = _times(pairs, gl.full_like(pairs, _LIFT))
    twice = gl.join(factors, factors)
    return _times(pairs, gl.join(twice, twice))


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
