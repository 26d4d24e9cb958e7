"""The matrix products of `halo.py`. A warp has 8 output channels, whose weights it keeps in registers.

Plainly, a product's row is a pixel, its depth is 8 input channels for each of two taps, and its columns are
the 8 output channels. For a depthwise filter only an eighth of those weights are not zero.

*Folded*, a row is two adjacent pixels, and the warp's channels are two *planes* of 4. The depth is then 4
channels of four pixels and the columns are 4 channels of two, so a wide filter needs about half the products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common import warp_ptx as warp


@gluon.jit
def biases(bias: gl.tensor, warp_k: gl.tensor, sizes: gl.tuple, tile: gl.tuple) -> gl.tuple:
    """What each plane's sums start from."""
    starts: gl.tuple = ()
    for plane in gl.static_range(tile.fold):
        channel = warp_k + 4 * plane + warp.threads() % (4 // tile.fold) * 2
        low, high = (channel * 0).to(gl.float32), (channel * 0).to(gl.float32)
        if bias is not None:
            low = gl.load(bias + channel, warp_k < sizes.k, other=0.0).to(gl.float32)
            high = gl.load(bias + channel + 1, warp_k < sizes.k, other=0.0).to(gl.float32)
        starts += ((low, high, low, high),)
    return starts


@gluon.jit
def warp_sums(
    shared: gl.tensor,
    first: gl.tensor,
    member: gl.tensor,
    starts: gl.tuple,
    tile: gl.tuple,
    dtype: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    """The rounded sums, and whether any is not finite.

    `first` is the warp's first chunk of a pixel. `member` is the place of that chunk's first channel in the
    group of the lane's filter, and may be negative.
    """
    lane, filters = warp.threads() % 32, shared + tile.filters
    if tile.fold == 2:
        _fold(shared, first, tile)
    second = lane // 8 % 2
    across = gl.minimum(lane % 8 + second * (tile.beside // tile.fold), tile.tw // tile.fold - 1)
    window = (second * (tile.lower * tile.s * tile.iw) + across * (tile.sw * tile.fold)) * tile.staged + first
    pairs: gl.tuple = ()
    witness = (lane * 0).to(gl.float32)
    for plane in gl.static_range(tile.fold):
        weights = _banded(filters, plane, tile) if tile.fold == 2 else _block_diagonal(filters, member, tile)
        sums = _sweep(shared, window + plane * tile.staged, weights, starts[plane], tile, dtype)
        for i in gl.static_range(2 * len(sums)):
            low, high = sums[i // 2][i % 2 * 2], sums[i // 2][i % 2 * 2 + 1]
            # An input that is not finite spoils every sum in its row of a product, so one of them tells.
            witness = gl.fma(low, 0.0, witness)
            pairs += (warp.rounded_pair(low, high, dtype),)
    return pairs, witness != witness


@gluon.jit
def lay_down(shared: gl.tensor, pairs: gl.tuple, tile: gl.tuple) -> None:
    """Write what `warp_sums` gave to shared memory, as [th, tw, channels].

    Lanes beyond the tile's width have computed its last column again, and write that.
    """
    LINES: gl.constexpr = tile.th - tile.lower
    LANES: gl.constexpr = 4 // tile.fold
    WARPS: gl.constexpr = gl.num_warps()
    thread = warp.threads()
    for second in gl.static_range(2):
        pixel = thread % 32 // LANES + second * tile.beside
        pixel = gl.minimum(pixel, tile.tw - tile.fold + pixel % tile.fold) + second * tile.lower * tile.tw
        for i in gl.static_range(tile.fold * LINES):
            at = warp.swizzled(pixel * WARPS + thread // 32, WARPS, i % LINES * tile.tw * WARPS)
            warp.write_pairs(shared + thread % LANES * 4 + at + i // LINES * 8, (pairs[2 * i + second],))


@gluon.jit
def _block_diagonal(filters: gl.tensor, member: gl.tensor, tile: gl.tuple) -> gl.tuple:
    """A right operand for each tap and chunk."""
    TAPS: gl.constexpr = tile.r * tile.rw
    TAP_STEP: gl.constexpr = 2 if tile.planar_w else 2 * tile.cg
    MEMBER_STEP: gl.constexpr = 2 * TAPS if tile.planar_w else 2
    weights: gl.tuple = ()
    mine = filters + warp.threads() // 4 * (TAPS * tile.cg * 2)
    for i in gl.static_range(TAPS * tile.chunks):
        low, at = member + warp.threads() % 4 * 2 + i % tile.chunks * 8, mine + i // tile.chunks * TAP_STEP
        has_low, has_high = (low >= 0) & (low < tile.cg), (low >= -1) & (low < tile.cg - 1)
        as_low, as_high = has_low.to(gl.int32), has_high.to(gl.int32) << 16
        if tile.cg == 1:
            pair = warp.read_half(at) * (as_low + as_high)
        elif tile.cg % 2 == 0 and not tile.planar_w:
            pair = warp.read_pairs(at + low * as_low * 2, 1)[0] * as_low
        else:
            pair = warp.read_half(at + low * as_low * MEMBER_STEP) * as_low
            pair += warp.read_half(at + gl.where(has_high, low + 1, 0) * MEMBER_STEP) * as_high
        weights += (pair,)
    return weights


@gluon.jit
def _fold(shared: gl.tensor, chunk: gl.tensor, tile: gl.tuple) -> None:
    """Turn the warp's chunks of each two pixels into a chunk of both for each plane.

    The rows become twice as wide, but in either swizzle a pair of pixels has the same two places for a warp.
    """
    WIDTH: gl.constexpr = 2 * tile.staged
    lane = warp.threads() % 32
    pair, pixel, plane = lane // 4 * WIDTH + chunk, lane // 2 % 2, lane % 2
    source = shared + warp.swizzled(pair + pixel * tile.staged, tile.staged) + plane * 8
    target = shared + warp.swizzled(pair + plane * tile.staged, WIDTH) + pixel * 8
    held: gl.tuple = ()
    for first in gl.static_range(0, tile.ih * tile.iw // 2, 8):
        held += (warp.read_pairs(source + first * WIDTH * 16, 2),)
    warp.converge()
    for i in gl.static_range(len(held)):
        warp.write_pairs(target + i * 8 * WIDTH * 16, held[i])
    warp.converge()


@gluon.jit
def _banded(filters: gl.tensor, plane: gl.tensor, tile: gl.tuple) -> gl.tuple:
    """A plane's right operand for each filter row and each two input pixels."""
    thread = warp.threads()
    in_pixel, out_pixel, member = thread // 2 % 2, thread // 16 % 2, thread // 4 % 4
    weights: gl.tuple = ()
    mine = filters + (thread // 32 * 8 + plane * 4 + member) * (tile.r * tile.rw * 2)
    for i in gl.static_range(tile.r * tile.depth):
        tap = i % tile.depth * 2 + in_pixel - out_pixel * tile.sw
        is_weight = (tap >= 0) & (tap < tile.rw) & (thread % 2 == member // 2)
        weight = warp.read_half(mine + gl.where(is_weight, tap, 0) * 2 + i // tile.depth * (tile.rw * 2))
        weights += (weight * gl.where(is_weight, 1 << member % 2 * 16, 0),)
    return weights


@gluon.jit
def _sweep(
    shared: gl.tensor,
    window: gl.tensor,
    weights: gl.tuple,
    start: gl.tuple,
    tile: gl.tuple,
    dtype: gl.constexpr,
) -> gl.tuple:
    """The sums of each output row. Each input row is read once for all that use it."""
    WIDTH: gl.constexpr = tile.fold * tile.staged
    sums = (start,) * (tile.th - tile.lower)
    for down in gl.static_range(tile.ih - tile.lower * tile.s):
        left: gl.tuple = ()
        for first in gl.static_range(0, tile.depth, 2):
            chunk = gl.minimum(first + warp.threads() % 32 // 16, tile.depth - 1)
            near = window + chunk // tile.chunks * WIDTH + chunk % tile.chunks
            address = shared + warp.swizzled(near, WIDTH, down * tile.iw * tile.staged)
            left += warp.read_matrix(address, 4 if first + 1 < tile.depth else 2)
        updated: gl.tuple = ()
        for i in gl.static_range(len(sums)):
            total = sums[i]
            if down >= i * tile.s and down < i * tile.s + tile.r:
                total = _add_line(
                    left, weights[(down - i * tile.s) * tile.depth :][: tile.depth], total, dtype
                )
            updated += (total,)
        sums = updated
    return sums


@gluon.jit
def _add_line(left: gl.tuple, right: gl.tuple, sums: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    for i in gl.static_range(0, len(right), 2):
        sums = warp.multiply(left[2 * i : 2 * i + 4], right[i : i + 2], sums, dtype)
    return sums
