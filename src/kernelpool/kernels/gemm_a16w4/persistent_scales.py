"""What `persistent_loop.py` makes of the scales, with no branch between its products.

Any scale that cannot be applied while decoding gets a factor of zero, and after that slot, the warp adds what
it left out. fp16 has only a small part of the range of the scales, so its weights and sums are held in a unit
that suits scales from 2^-19 to 2^2.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common import warp_ptx
from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.common.mxfp4_ptx import EXPONENT_STEP
from kernelpool.kernels.gemm_a16w4 import hopper_codes as codes
from kernelpool.kernels.gemm_a16w4 import hopper_weights as weights
from kernelpool.kernels.gemm_a16w4 import persistent_ring as stages

_UNIT_BITS = gl.constexpr(6)
FP16_UNIT = gl.constexpr(2.0**-_UNIT_BITS.value)
# As e8m0 bytes. Every code times 2^-13 is a normal fp16, and a look-up's offset times 2^8 is finite.
_FP16_LEAST, _FP16_GREATEST = gl.constexpr(127 - _UNIT_BITS - 13), gl.constexpr(127 - _UNIT_BITS + 8)
_NOTICEABLE = gl.constexpr(127 - 70)  # a million products under a smaller scale sum to less than any fp16
_AT_LEAST_SUBNORMAL = gl.constexpr("{ .reg .b32 least; mov.b32 least, 0x400040; max.u16x2 $0, $1, least; }")
_SPREAD_SIGNS = gl.constexpr("prmt.b32 $0, $1, 0, 0xBB99;")
_ADD_IF = gl.constexpr("@$4 fma.rn.f32 $0, $2, $3, $0;")


class Factors(NamedTuple):
    """The scales of a slot's four groups, in a thread's two rows."""

    pairs: Any  # for each group
    is_unusual: Any  # in any lane of the warp
    exponents: Any  # of the group of this lane of the quad


@gluon.constexpr_function
def defers(G: Any) -> bool:
    """Otherwise scales above 2 are unusual. Those are common enough to be worth a short branch."""
    return bool(G.fp16 or G.repair)


@gluon.jit
def _each_half(TEXT: gl.constexpr, pair: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, "=r,r", [pair], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _applied(exponents: gl.tensor, FP16: gl.constexpr) -> gl.tuple:
    """The pair of factors, and in the signs of a pair, which of the scales they leave out."""
    if FP16:
        zeroed = codes.outside(exponents, _FP16_LEAST, _FP16_GREATEST)
        left_out = zeroed & ~codes.outside(exponents, _NOTICEABLE, 255)
        # To fp16's bias and place. Adding 128 more changes no bit that is kept, and spares a borrow.
        factors = (exponents + (15 + _UNIT_BITS - 127 + 128) * EXPONENT_STEP) * 8 & 0x7C007C00
    else:
        zeroed = codes.outside(exponents, 0, codes.GREATEST_LOOKED_UP)
        left_out = zeroed
        factors = _each_half(_AT_LEAST_SUBNORMAL, exponents)  # the scale byte 0 is 2^-127
    return factors & ~_each_half(_SPREAD_SIGNS, zeroed), left_out


@gluon.jit
def factors_of(scales: gl.tuple, G: gl.constexpr) -> Factors:
    exponents = codes.exponents_of(scales)
    if defers(G):
        pair, left_out = _applied(exponents, G.fp16)
        is_unusual = weights.in_any_lane(left_out)
    else:
        is_unusual = weights.in_any_lane(codes.unusual(exponents, False))
        pair = codes.first_factors(exponents, is_unusual, False)
    pairs: gl.tuple = ()
    for lane in gl.static_range(4):
        pairs += (weights.of_quad(pair, lane),)
    return Factors(pairs, is_unusual, exponents)


@gluon.jit
def with_left_out(
    sums: gl.tuple,
    slot: gl.tensor,
    groups: gl.tensor,
    exponents: gl.tensor,
    reader: gl.tuple,
    G: gl.constexpr,
) -> gl.tuple:
    """Add the products of so many of the slot's groups under the scales that `factors_of` left out.

    wgmma needs all four warps. `mma` needs only this one, and has its sums in the same registers.
    """
    DTYPE: gl.constexpr = gl.float16 if G.fp16 else gl.bfloat16
    ONE: gl.constexpr = (15 + _UNIT_BITS) * 8 * EXPONENT_STEP if G.fp16 else 127 * EXPONENT_STEP
    lane, zeros = (ptx.thread() % 32).to(gl.int32), (gl.to_tensor(0.0),) * 4
    for group in range(groups):
        own = weights.of_quad(exponents, group)
        left_out = _applied(own, G.fp16)[1]
        if weights.in_any_lane(left_out):
            scales, is_due = codes.scales_of(own), ((left_out & 0x8000) != 0, left_out < 0)
            loaded, one = stages.load_group(slot, reader.offset, group, G), gl.to_tensor(ONE)
            pairs = codes.decoded(weights.codes_of(loaded, G.repair), one, reader.tables, G.repair, G.fp16)
            within = warp_ptx.swizzled(lane % 8 * 8 + group % 2 * 4 + lane // 8, 8)
            x = stages.x_tile(slot, group // 2, G) + within
            added: gl.tuple = ()
            for block in gl.static_range(G.bm // 8):
                warp_ptx.converge()  # or ptxas would load them all at once, and spill
                rows = warp_ptx.read_matrix(x + 8 * block * stages.X_BYTES, 4)
                terms = warp_ptx.multiply(pairs[:4], rows[:2], zeros, DTYPE)
                terms = warp_ptx.multiply(pairs[4:], rows[2:], terms, DTYPE)
                for index in gl.static_range(4):
                    scale = (scales[index // 2] << 16).to(gl.float32, bitcast=True)
                    args = sums[4 * block + index], terms[index], scale, is_due[index // 2]
                    added += (gl.inline_asm_elementwise(_ADD_IF, "=f,0,f,f,b", args, gl.float32, False, 1),)
            sums = added
    return sums
