"""The warpgroups that multiply. Each holds `waves` neighbouring pieces of a tile."""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma

from kernelpool.kernels.common.hopper import epilogue, ptx, schedule
from kernelpool.kernels.common.hopper.epilogue import Output
from kernelpool.kernels.common.hopper.loops import along, first_cursor, summed
from kernelpool.kernels.common.hopper.ring import Ring
from kernelpool.kernels.common.hopper.schedule import Sizes


@gluon.jit
def consume(sizes: Sizes, ring: Ring, output: Output, CONSUMER: gl.constexpr, G: gl.constexpr) -> None:
    schedule.enter(G)
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    cursor, turn = first_cursor(ring, CONSUMER, _pace(G)), gl.to_tensor(0)
    for tile in range(first_tile, sizes.whole if G.halves else last_tile, stride):
        cursor = _tile(sizes, ring, output, tile, cursor, turn, CONSUMER, G.waves, G)
        # Only a block that has the whole of K has another tile.
        turn += gl.cdiv(sizes.steps, G.slot_steps) if G.block_scales else 1
    if G.halves and sizes.whole + first_tile < last_tile:
        _tile(sizes, ring, output, sizes.whole + first_tile, cursor, turn, CONSUMER, G.waves // 2, G)
    if G.buffers:
        tma.store_wait(0)
    schedule.leave(G)


@gluon.constexpr_function
def _pace(G: Any) -> str:
    return "tight" if G.tight else "overlapped" if G.overlaps else "plain"


@gluon.jit
def _tile(
    sizes: Sizes,
    ring: Ring,
    output: Output,
    tile: gl.tensor,
    cursor: gl.tuple,
    turn: gl.tensor,
    CONSUMER: gl.constexpr,
    WAVES: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """`turn` is the tile's first turn of the slots."""
    SCALE: gl.constexpr = _block_scale if G.block_scales else None
    first_step, last_step = schedule.steps(sizes, G)
    corner, repeated = schedule.corner(tile, sizes, G)
    steps = last_step - first_step
    pieces, cursor = summed(ring, cursor, steps, CONSUMER, WAVES, _pace(G), (turn, WAVES, G), SCALE)
    finished = epilogue.apply_factors(pieces, turn, CONSUMER, G)
    if G.buffers:
        epilogue.store_by_tma(finished, corner, output, CONSUMER, G)
    else:
        epilogue.sum_and_store(finished, corner, repeated, sizes, output, CONSUMER, G)
    return cursor


@gluon.jit
def _block_scale(scales: gl.tuple, step: gl.tuple, like: gl.tuple, PIECE: gl.constexpr) -> gl.tuple:
    """For `summed`."""
    WAVES: gl.constexpr = scales[1]
    G: gl.constexpr = scales[2]
    _, done, is_last = step
    turn, offset = scales[0] + (done.to(gl.uint32) // G.slot_steps).to(gl.int32), done & (G.slot_steps - 1)
    if PIECE % WAVES == 0 and offset == 0:
        schedule.await_factors(turn, G)
    values = schedule.slot_of(turn, G)[0] + 4 * (G.bm + 4) * offset
    scale = along(values, like[0], PIECE, not G.swap) * ptx.read(values + 4 * (G.bm + PIECE * G.swap), 1, 1)
    if PIECE % WAVES == WAVES - 1 and (is_last or offset == G.slot_steps - 1):
        schedule.release_factors(turn, G)
    return (scale,)
