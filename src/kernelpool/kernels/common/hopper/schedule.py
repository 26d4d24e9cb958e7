"""What every partition must agree on: its block's tiles and steps, and the slots that hold factors.

Factors are the scales and the bias. Their slots lie below the ring's barriers, and each has a pair of those.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx, ring


class Sizes(NamedTuple):
    """A tile here is a cluster's: the tiles of all the blocks that share loads."""

    m: Any
    n: Any
    steps: Any
    tiles_m: Any
    tiles_n: Any
    tiles: Any  # in all batches
    whole: Any  # the tiles after these are halves, two for each that the last round would have had
    band: Any  # tiles are taken in bands of this many along M, so that those in flight meet in L2
    near: Any  # the tiles before this are in the first band, and `per_band` divides them exactly
    per_band: Any  # 2^30 over `band`


@gluon.constexpr_function
def mates(G: Any) -> int:
    """The blocks that share loads. They are neighbours in the cluster."""
    return int(G.share_x * G.share_w)


@gluon.jit
def mate(G: gl.constexpr) -> gl.tensor:
    return (gl.program_id(0).to(gl.uint32) % mates(G)).to(gl.int32)


@gluon.jit
def part(G: gl.constexpr) -> gl.tensor:
    """Which part of K is this block's."""
    return (gl.program_id(0).to(gl.uint32) // mates(G) % G.split).to(gl.int32)


@gluon.jit
def steps(sizes: Sizes, G: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    return part(G) * sizes.steps // G.split, (part(G) + 1) * sizes.steps // G.split


@gluon.jit
def tiles(sizes: Sizes, G: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The start, the stop and the stride of this block's tiles."""
    first = gl.program_id(0) // (mates(G) * G.split)
    if G.buffers:
        return first, sizes.tiles, gl.num_programs(0) // mates(G)
    else:
        return first, first + 1, gl.to_tensor(1)


@gluon.jit
def place(tile: gl.tensor, sizes: Sizes, G: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The batch, the first row of x and the first row of w. A mate's may lie beyond the matrix."""
    across = (tile.to(gl.uint32).to(gl.uint64) * sizes.per_band.to(gl.uint32) >> 30).to(gl.int32)
    batch, down = gl.to_tensor(0), tile - across * sizes.band
    if tile >= sizes.near:  # a block's first load would wait for these divisions
        batch, within = _divmod(tile, sizes.tiles_m * sizes.tiles_n)
        band, within = _divmod(within, sizes.band * sizes.tiles_n)
        across, down = _divmod(within, gl.minimum(sizes.band, sizes.tiles_m - band * sizes.band))
        down += band * sizes.band
    down = down * G.share_w + mate(G) % G.share_w
    across = across * G.share_x + mate(G) % G.share_x
    return batch, down * G.bm, across * G.bn


@gluon.jit
def corner(tile: gl.tensor, sizes: Sizes, G: gl.constexpr) -> tuple[gl.tuple, gl.tuple]:
    """Where a tile or a half is computed, as in `place`; and how many rows of x and w it repeats there.

    TMA is slow on rows beyond the matrix, so a tile is moved back to end with it. It then repeats some of its
    neighbour's results, bit for bit. Block scales keep w where it is.
    """
    half = gl.maximum(tile - sizes.whole, 0) if G.halves else 0
    batch, x_row, w_row = place(tile - (half + 1) // 2, sizes, G)
    x_row += half % 2 * (G.bm // 2)
    x_moved = _pulled_back(x_row, height(tile, sizes, G), sizes.m)
    w_moved = w_row if G.block_scales else _pulled_back(w_row, G.bn, sizes.n)
    return (batch, x_moved, w_moved), (x_row - x_moved, w_row - w_moved)


@gluon.jit
def height(tile: gl.tensor, sizes: Sizes, G: gl.constexpr) -> gl.tensor:
    return gl.where(tile < sizes.whole, G.bm, G.bm // 2) if G.halves else G.bm


@gluon.jit
def _pulled_back(first: gl.tensor, rows: gl.tensor, size: gl.tensor) -> gl.tensor:
    return gl.minimum(first, gl.maximum(size - rows, 0))


@gluon.jit
def _divmod(a: gl.tensor, b: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    quotient = (a.to(gl.uint32) // b.to(gl.uint32)).to(gl.int32)
    return quotient, a - quotient * b


@gluon.jit
def slot_of(turn: gl.tensor, G: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """For the turn-th filling of a slot of factors: its fp32 values, its barriers' index and their parity."""
    slot = turn & (G.slots - 1)
    values = ring.full(0) - G.slot_bytes * G.slots + G.slot_bytes * slot
    return values, G.stages + slot, ((turn & G.slots) != 0).to(gl.int32)


@gluon.jit
def await_factors(turn: gl.tensor, G: gl.constexpr) -> None:
    _, index, parity = slot_of(turn, G)
    ptx.wait(ring.full(index), parity)


@gluon.jit
def release_factors(turn: gl.tensor, G: gl.constexpr) -> None:
    ptx.arrive_as_warp(ring.empty(slot_of(turn, G)[1]), 0, 1)


@gluon.jit
def init_barriers(G: gl.constexpr) -> None:
    if ptx.thread() == 0:
        ring.init_barriers(0, G.stages, 1, G.consumers * mates(G))
        ring.init_barriers(G.stages, G.slots, 64, G.consumers)
        ptx.publish_barriers()


@gluon.jit
def enter(G: gl.constexpr) -> None:
    """Every thread starts here: no block may signal a mate whose barriers do not exist yet."""
    if mates(G) > 1:
        ptx.sync_cluster()


@gluon.jit
def await_partials(G: gl.constexpr, PUBLISH: gl.constexpr = False) -> None:
    if G.split > 1:
        ptx.sync_cluster(PUBLISH)


@gluon.jit
def leave(G: gl.constexpr) -> None:
    """Every thread ends here: a block must outlive all that others do to its shared memory."""
    if mates(G) * G.split > 1:
        ptx.sync_cluster()
    ptx.end()
