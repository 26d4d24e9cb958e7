"""The matrix products of `halo.py`. A warp has 8 output channels, whose weights it keeps in registers.

Plainly, a product's row is a pixel, its depth is 8 input channels for each of two taps, and its columns are
the 8 output channels. For a depthwise filter only an eighth of those weights are not zero.

*Folded*, a row is two adjacent pixels, and the warp's channels are two *planes* of 4. The depth is then 4
channels of four pixels and the columns are 4 channels of two, so a wide filter needs about half the products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.conv2d import warp


@gluon.jit
def block_diagonal(
    filters: gl.tensor,
    member: gl.tensor,
    TAPS: gl.constexpr,
    CG: gl.constexpr,
    CHUNKS: gl.constexpr,
    PLANAR_W: gl.constexpr,
) -> gl.tuple:
    """A right operand for each tap and chunk.

    `member` is the place of the lane's first input channel in its filter's group, and may lie outside it.
    """
    TAP_STEP: gl.constexpr = 2 if PLANAR_W else 2 * CG
    MEMBER_STEP: gl.constexpr = 2 * TAPS if PLANAR_W else 2
    weights, mine = (), filters + warp.threads() // 4 * (TAPS * CG * 2)
    for i in gl.static_range(TAPS * CHUNKS):
        low, at = member + i % CHUNKS * 8, mine + i // CHUNKS * TAP_STEP
        has_low, has_high = (low >= 0) & (low < CG), (low >= -1) & (low < CG - 1)
        as_low, as_high = has_low.to(gl.int32), has_high.to(gl.int32) << 16
        if CG == 1:
            pair = warp.read_half(at) * (as_low + as_high)
        elif CG % 2 == 0 and not PLANAR_W:
            pair = warp.read_pair(at + low * as_low * 2) * as_low
        else:
            pair = warp.read_half(at + low * as_low * MEMBER_STEP) * as_low
            pair += warp.read_half(at + gl.where(has_high, low + 1, 0) * MEMBER_STEP) * as_high
        weights += (pair,)
    return weights


@gluon.jit
def fold(column: gl.tensor, PAIRS: gl.constexpr, PITCH: gl.constexpr, APART: gl.constexpr) -> None:
    """Turn the warp's chunks of each two pixels, which lie APART, into a chunk of both for each plane."""
    lane = warp.threads() % 32
    pair, pixel, plane = column + lane // 4 * PITCH, lane // 2 % 2, lane % 2
    held = ()
    for first in gl.static_range(0, PAIRS, 8):
        held += (warp.read_pairs(pair + pixel * APART + plane * 8 + first * PITCH),)
    warp.converge()
    for first in gl.static_range(0, PAIRS, 8):
        warp.write_pairs(pair + plane * APART + pixel * 8 + first * PITCH, held[first // 8])
    warp.converge()


@gluon.jit
def banded(
    filters: gl.tensor, plane: gl.tensor, R: gl.constexpr, S: gl.constexpr, SW: gl.constexpr
) -> gl.tuple:
    """A plane's right operand for each filter row and each two input pixels."""
    DEPTH: gl.constexpr = (S + SW + 1) // 2
    thread = warp.threads()
    in_pixel, out_pixel, member = thread // 2 % 2, thread // 16 % 2, thread // 4 % 4
    weights, mine = (), filters + (thread // 32 * 8 + plane * 4 + member) * (R * S * 2)
    for i in gl.static_range(R * DEPTH):
        tap = i % DEPTH * 2 + in_pixel - out_pixel * SW
        is_weight = (tap >= 0) & (tap < S) & (thread % 2 == member // 2)
        weight = warp.read_half(mine + gl.where(is_weight, tap, 0) * 2 + i // DEPTH * (S * 2))
        weights += (weight * gl.where(is_weight, 1 << member % 2 * 16, 0),)
    return weights


@gluon.jit
def sweep(
    window: gl.tensor,
    weights: gl.tuple,
    start: gl.tuple,
    R: gl.constexpr,
    SH: gl.constexpr,
    LINES: gl.constexpr,
    LINE_BYTES: gl.constexpr,
    PITCH: gl.constexpr,
    CHUNKS: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tuple:
    """The sums of LINES output rows. Each input row is read once for all that use it."""
    DEPTH: gl.constexpr = len(weights) // R
    sums = (start,) * LINES
    for down in gl.static_range((LINES - 1) * SH + R):
        left = ()
        for first in gl.static_range(0, DEPTH, 2):
            chunk = gl.minimum(first + warp.threads() % 32 // 16, DEPTH - 1)
            address = window + chunk // CHUNKS * PITCH + chunk % CHUNKS * 16 + down * LINE_BYTES
            left += warp.read_matrix(address, 16 if first + 1 < DEPTH else 8)
        updated = ()
        for i in gl.static_range(LINES):
            total = sums[i]
            if down >= i * SH and down < i * SH + R:
                total = _add_line(left, weights[(down - i * SH) * DEPTH :][:DEPTH], total, dtype)
            updated += (total,)
        sums = updated
    return sums


@gluon.jit
def _add_line(left: gl.tuple, right: gl.tuple, sums: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    for i in gl.static_range(0, len(right), 2):
        sums = warp.multiply(left[2 * i : 2 * i + 4], right[i : i + 2], sums, dtype)
    return sums
