"""Weights as fp16, for fp16 x, although fp16 has only a small part of the range of the scales.

Each row's weights and sums are held in a unit, a power of two. The usual one suits scales from 2^-19 to 2^2.
A group with any other has its scale for a unit, and the sums are converted before it and after it. A thread
holds the factors of its two rows as a pair of fp16, and their units as a pair of bf16.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.gemm_a16w4 import hopper_codes as codes
from kernelpool.kernels.gemm_a16w4 import hopper_weights as weights
from kernelpool.kernels.gemm_a16w4 import persistent_sums as sums_of

# As e8m0 bytes.
_USUAL = gl.constexpr(127 - 6)
_LEAST = gl.constexpr(127 - 70)  # a million products under such a scale sum to far less than the least fp16
_GREATEST = gl.constexpr(127 + 96)  # sums that matter to fp16 are still normal fp32 in this unit
# Every code times 2^-13 is a normal fp16, and a look-up's offset times 2^8 is finite.
_BELOW, _ABOVE = gl.constexpr(13), gl.constexpr(8)


@gluon.jit
def usual_units() -> gl.tensor:
    return gl.to_tensor(_USUAL * codes.EXPONENT_STEP)


@gluon.jit
def _factor_and_unit(scale: gl.tensor) -> gl.tuple:
    is_nan, is_negligible = scale == 255, scale < _LEAST
    is_usual = (scale >= _USUAL - _BELOW) & (scale <= _USUAL + _ABOVE)
    unit = gl.where(is_usual | is_nan | is_negligible, _USUAL, gl.minimum(scale, _GREATEST))
    factor = (gl.minimum(scale - unit, _ABOVE) + 15) << 10
    return gl.where(is_nan, 0x7E00, gl.where(is_negligible, 0, factor)), unit << 7


@gluon.jit
def factors_and_units(scales: gl.tuple) -> gl.tuple:
    """The factors, whether any unit in the warp is unusual, and the units."""
    exponents = codes.exponents_of(scales)
    factors, units = (exponents - (_USUAL - 15) * codes.EXPONENT_STEP) * 8, usual_units()
    is_unusual = weights.in_any_lane(codes.outside(exponents, _USUAL - _BELOW, _USUAL + _ABOVE))
    if is_unusual:
        upper, lower = _factor_and_unit(scales[0]), _factor_and_unit(scales[1])
        factors, units = upper[0] | lower[0] << 16, upper[1] | lower[1] << 16
        is_unusual = weights.in_any_lane(units ^ usual_units())
    return factors, is_unusual, units


@gluon.jit
def values_of(units: gl.tensor) -> gl.tuple:
    return (units << 16).to(gl.float32, bitcast=True), (units & -65536).to(gl.float32, bitcast=True)


@gluon.jit
def in_units(sums: gl.tuple, units: gl.tensor, wanted: gl.tensor) -> gl.tuple:
    sums = sums_of.scaled(sums_of.settled(sums), values_of(units))
    return sums_of.scaled(sums, values_of(0x7F007F00 - wanted)), wanted
