"""Decoding MXFP4 in registers, on any GPU. The result is bf16, which has the range of an e8m0 scale."""

import triton
import triton.language as tl


@triton.jit
def decode(data: tl.tensor, scales: tl.tensor, PAIRED: tl.constexpr = False) -> tl.tensor:
    """uint8 data [R, K/2] and scales [R, K/32] to bf16 [R, K], exactly.

    Give a masked-out group any scale but 255, which is NaN.
    """
    ROWS: tl.constexpr = data.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    pairs = data.to(tl.int32).reshape(ROWS, GROUPS, 16)
    factors = scale_factors(scales)[:, :, None]
    values = tl.join(_scaled(pairs & 15, factors), _scaled(pairs >> 4, factors))
    if PAIRED:
        values = values.reshape(ROWS, GROUPS, 4, 2, 4).permute(0, 1, 4, 2, 3)
    return values.reshape(ROWS, GROUPS * 32)


@triton.jit
def scale_factors(scales: tl.tensor) -> tl.tensor:
    """e8m0 bytes as fp32. Byte 0 is the subnormal 2^-127."""
    exponent = scales.to(tl.int32)
    bits = tl.where(exponent == 255, 0x7FC00000, tl.maximum(exponent << 23, 1 << 22))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _scaled(code: tl.tensor, factors: tl.tensor) -> tl.tensor:
    # One product puts a copy of the code at the sign and another at the foot of the exponent. Read as a
    # float, that is the value over 2^126, with 0.5 falling on a subnormal as it does in e2m1.
    tiny = ((code.to(tl.uint32) * 0x10400000) & 0x81C00000).to(tl.float32, bitcast=True)
    bits = (tiny * 2.0**126 * factors).to(tl.uint32, bitcast=True)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def split_fp16(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two bf16 tensors that sum to the fp16 one exactly. Weights decoded to fp16 could overflow or vanish."""
    wide = x.to(tl.float32)
    high = (wide.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), tl.where(wide == high, 0.0, wide - high).to(tl.bfloat16)


@triton.jit
def dot(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    total: tl.tensor,
    NATIVE: tl.constexpr = False,
    PAIRED: tl.constexpr = False,
) -> tl.tensor:
    """total [M, N] + x [M, K] @ w.T, for MXFP4 w [N, K/2]. x is MXFP4 too, or 16-bit with None for scales.

    NATIVE uses the scaled instructions of gfx950, which take neither fp16 x nor PAIRED weights.
    """
    if NATIVE:
        return tl.dot_scaled(
            x, x_scales, "bf16" if x_scales is None else "e2m1", w.T, w_scales, "e2m1", total
        )
    else:
        if x_scales is not None:
            x = decode(x, x_scales)
        weights = decode(w, w_scales, PAIRED).T
        if x.dtype == tl.float16:
            x, low = split_fp16(x)
            total = tl.dot(low, weights, total)
        return tl.dot(x, weights, total)
