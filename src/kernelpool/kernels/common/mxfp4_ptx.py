"""Decoding MXFP4 two values at a time, for Gluon kernels on NVIDIA: 19 instructions for each 32-bit word.

Nibbles j and j + 4 of a word come out in one register, so the matrix unit must meet them as neighbours.
The "paired" layout stores neighbours there. With plain data, a kernel reorders K of both operands alike.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

# Each code's sign goes to bit 15 of a bf16 and its other three bits to bits 8 to 6, which reads as the value
# over 2^126. That factor cannot be folded into the scale's: the product would overflow for a scale above 2.
_DECODE = gl.constexpr("""{
.reg .b32 a, b, lift, zero, p<4>;
mov.b32 lift, 0x7E807E80; mov.b32 zero, 0x80008000;
shl.b32 a, $8, 2; shl.b32 b, $8, 8; lop3.b32 a, a, b, 0x01DC01DC, 0xE4;
and.b32 p1, a, 0x81C081C0; shl.b32 a, a, 4; and.b32 p0, a, 0x81C081C0;
shr.u32 b, $8, 6; lop3.b32 b, b, $8, 0x01DC01DC, 0xE4;
and.b32 p3, b, 0x81C081C0; shl.b32 b, b, 4; and.b32 p2, b, 0x81C081C0;
fma.rn.bf16x2 p0, p0, lift, zero; fma.rn.bf16x2 p0, p0, $9, zero;
fma.rn.bf16x2 p1, p1, lift, zero; fma.rn.bf16x2 p1, p1, $9, zero;
fma.rn.bf16x2 p2, p2, lift, zero; fma.rn.bf16x2 p2, p2, $9, zero;
fma.rn.bf16x2 p3, p3, lift, zero; fma.rn.bf16x2 p3, p3, $9, zero;
mov.b32 {$0, $4}, p0; mov.b32 {$1, $5}, p1; mov.b32 {$2, $6}, p2; mov.b32 {$3, $7}, p3;
}""")
_CONSTRAINTS = gl.constexpr("=h," * 8 + "r,r")


@gluon.jit
def factors_of(scales: gl.tensor) -> gl.tensor:
    """e8m0 bytes as bf16, in both halves of an int32."""
    exponent = scales.to(gl.int32)
    return gl.where(exponent == 255, 0x7FC07FC0, gl.maximum(exponent * 0x00800080, 0x00400040))


@gluon.jit
def decode(words: gl.tensor, factors: gl.tensor, PAIRED: gl.constexpr) -> gl.tensor:
    """int32 words, each with its `factors_of`, to bf16 [groups, 32] in the order of K."""
    v = gl.inline_asm_elementwise(
        _DECODE, _CONSTRAINTS, [words, factors], (gl.bfloat16,) * 8, is_pure=True, pack=1
    )
    even = gl.join(gl.join(v[0], v[4]), gl.join(v[2], v[6]))
    odd = gl.join(gl.join(v[1], v[5]), gl.join(v[3], v[7]))
    values = gl.join(even, odd).reshape([words.numel // 4, 4, 2, 4])
    if PAIRED:
        values = values.permute([0, 3, 1, 2])
    return values.reshape([words.numel // 4, 32])


@gluon.jit
def for_each_word(factors: gl.tensor, words: gl.tensor) -> gl.tensor:
    """The factors in the shape and layout of the words, where a thread holds whole groups."""
    twice = gl.join(factors, factors)
    return gl.convert_layout(
        gl.join(twice, twice).reshape(words.shape), words.type.layout, assert_trivial=True
    )


@gluon.jit
def across_quad(factors: gl.tensor, words: gl.tensor) -> gl.tensor:
    """The same for [R, G] factors and [R, 4G] words, where four neighbouring lanes take columns in turn."""
    text: gl.constexpr = """
        shfl.sync.idx.b32 $0, $4, 0, 0x1C1F, -1; shfl.sync.idx.b32 $1, $4, 1, 0x1C1F, -1;
        shfl.sync.idx.b32 $2, $4, 2, 0x1C1F, -1; shfl.sync.idx.b32 $3, $4, 3, 0x1C1F, -1;"""
    f = gl.inline_asm_elementwise(
        text, "=&r,=&r,=&r,=&r,r", [factors], (gl.int32,) * 4, is_pure=False, pack=1
    )
    by_lane = gl.join(gl.join(f[0], f[2]), gl.join(f[1], f[3])).reshape([factors.numel // 4, 4, 4])
    return gl.convert_layout(
        by_lane.permute([0, 2, 1]).reshape(words.shape), words.type.layout, assert_trivial=True
    )
