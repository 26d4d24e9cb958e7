"""Quantising inside a kernel, bit for bit as `kernelpool.formats` does it. Values are fp32 throughout.

scale = scale_of(amax(x, 1), Q)
bits = to_eight_bits(divide(x, scale[:, None]), Q, NATIVE)
"""

import triton
import triton.language as tl

from kernelpool.target import Target

# Adding this to a number under 2^22 rounds it to a whole one, ties to even, in the low bits of the sum.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_INFINITY_BITS = tl.constexpr(0x7F800000)


def converts_natively(q: str, target: Target) -> bool:
    """Whether one instruction rounds fp32 to `q`: the constant NATIVE."""
    if target.vendor == "nvidia":
        return q == "fp8" and int(target.arch.removeprefix("sm_")) >= 90
    return q == target.fp8 and target.arch in ("gfx942", "gfx950")


@triton.constexpr_function
def largest(q: str) -> float:
    return {"int8": 127.0, "fp8": 448.0, "fp8fnuz": 240.0}[q]


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers that sort as |x| does, with NaN above infinity: a float maximum would drop the NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def amax(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The largest `magnitude_bits` along an axis, or of all for None. Combine several with `tl.maximum`."""
    return tl.max(magnitude_bits(x), AXIS)


@triton.jit
def scale_of(amax_bits: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    """The fp32 scale of a group: 1 if it is all zero, and NaN if it holds an infinity or a NaN."""
    scale = tl.maximum(
        _quotient(amax_bits.to(tl.float32, bitcast=True), largest(Q), 1 / largest(Q)), 2.0**-126
    )
    return tl.where(amax_bits == 0, 1.0, tl.where(amax_bits < _INFINITY_BITS, scale, float("nan")))


@triton.jit
def divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """x / scale as IEEE division rounds it, for one division a group. Under a NaN scale it is zero.

    The quotient must be finite, as it is under the scale of `scale_of`.
    """
    return tl.where(scale == scale, _quotient(x, scale, 1.0 / scale), 0.0)


@triton.jit
def _quotient(x: tl.tensor, divisor: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """A product, corrected by its exact remainder. In this form the correction keeps the sign of a zero."""
    estimate = x * inverse
    return tl.fma(tl.fma(estimate, divisor, x * -1.0), inverse * -1.0, estimate)


@triton.jit
def to_eight_bits(value: tl.tensor, Q: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The nearest int8, fp8 or fp8fnuz, as uint8 bits. It saturates, and `value` must not be NaN."""
    if NATIVE and Q == "fp8":
        bits = value.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        value = tl.minimum(tl.maximum(value, -largest(Q)), largest(Q))
        if Q == "int8":
            bits = (value + _ROUNDER).to(tl.int32, bitcast=True).to(tl.uint8)
        elif NATIVE:
            bits = value.to(tl.float8e4b8).to(tl.uint8, bitcast=True)
        else:
            bits = _to_e4m3(value, Q == "fp8fnuz")
    return bits


@triton.jit
def _to_e4m3(value: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    LEAST: tl.constexpr = 120 if FNUZ else 121  # the fp32 exponent of the least normal number
    exponent = tl.maximum(magnitude_bits(value) >> 23, LEAST)
    rounder = ((exponent + 20) << 23).to(tl.float32, bitcast=True)  # its last bit is worth one e4m3 step
    steps = (tl.abs(value) + rounder).to(tl.int32, bitcast=True) & 31
    code = ((exponent - LEAST) << 3) + steps
    sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FNUZ:
        sign = tl.where(code == 0, 0, sign)  # the bits of minus zero are its NaN
    return (code | sign).to(tl.uint8)


@triton.jit
def to_mxfp4(x: tl.tensor, ROUND_UP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[R, K] to the uint8 data [R, K/2] and scales [R, K/32]. ROUND_UP is AITER's rule, else OCP's."""
    ROWS: tl.constexpr = x.shape[0]
    K: tl.constexpr = x.shape[1]
    groups = x.reshape(ROWS, K // 32, 32)
    amax_bits = amax(groups, 2)
    is_finite = amax_bits < _INFINITY_BITS
    # 6 is 1.5 * 4, so rounding amax / 6 up carries from any fraction above a half.
    exponent = tl.maximum(((amax_bits + (0x3FFFFF if ROUND_UP else 0)) >> 23) - 2, 0)
    # A code is the sum of three ramps, over 0 to 2, 2 to 4 and 4 to 6, of which at most one is fractional.
    size = tl.abs(groups)
    halving = tl.maximum((253 - exponent) << 23, 1 << 22).to(tl.float32, bitcast=True)[:, :, None]
    code = _ramp(size * halving) * 4.0 + _ROUNDER
    code += _ramp(size * halving - 1.0) * 2.0
    code += _ramp(size * halving - 2.0)
    code = code.to(tl.int32, bitcast=True) | ((groups.to(tl.int32, bitcast=True) >> 28) & 8)
    even, odd = code.reshape(ROWS, K // 32, 16, 2).split()
    data = tl.where(is_finite[:, :, None], even + odd * 16, 0).to(tl.uint8)
    return data.reshape(ROWS, K // 2), tl.where(is_finite, exponent, 255).to(tl.uint8)


@triton.jit
def _ramp(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0.0), 1.0)
