"""The warpgroups that multiply. Each holds `waves` of the tile's pieces, from the FIRST on."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma

from kernelpool.kernels.common.hopper import epilogue, ptx, schedule
from kernelpool.kernels.common.hopper.epilogue import Output
from kernelpool.kernels.common.hopper.loops import along, summed
from kernelpool.kernels.common.hopper.ring import Ring, start
from kernelpool.kernels.common.hopper.schedule import Sizes


@gluon.jit
def consume(sizes: Sizes, ring: Ring, output: Output, FIRST: gl.constexpr, G: gl.constexpr) -> None:
    SCALE: gl.constexpr = _block_scale if G.block_scales else None
    schedule.enter(G)
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    first_step, last_step = schedule.steps(sizes, G)
    cursor, turn = start(False), gl.to_tensor(0)
    if G.x & 2 and FIRST > 0:
        ptx.turn_give(0)
    for tile in range(first_tile, last_tile, stride):
        corner = schedule.place(tile, sizes, G)
        pieces, cursor = summed(
            ring, cursor, last_step - first_step, FIRST, G.waves, (turn, G), SCALE, G.paired
        )
        finished = epilogue.apply_factors(pieces, turn, FIRST, G)
        if G.buffers:
            epilogue.store_by_tma(finished, corner, output, FIRST, G)
        else:
            epilogue.sum_and_store(finished, corner, sizes, output, FIRST, G)
        # Only a block that has the whole of K has another tile.
        turn += gl.cdiv(sizes.steps, G.slot_steps) if G.block_scales else 1
    if G.buffers:
        tma.store_wait(0)
    schedule.leave(G)


@gluon.jit
def _block_scale(scales: gl.tuple, step: gl.tuple, sums: gl.tuple, PIECE: gl.constexpr) -> gl.tuple:
    """For `summed`. `scales` is the tile's first turn of the slots, and the geometry."""
    first_turn = scales[0]
    G: gl.constexpr = scales[1]
    _, done, is_last = step
    turn, offset = first_turn + (done.to(gl.uint32) // G.slot_steps).to(gl.int32), done & (G.slot_steps - 1)
    if PIECE % G.waves == 0 and offset == 0:
        schedule.await_factors(turn, G)
    values = schedule.slot_of(turn, G)[0] + 4 * (G.bm + 4) * offset
    of_x = along(values, sums[0], PIECE, not G.swap)
    scale = (of_x * ptx.read(values + 4 * (G.bm + PIECE * G.swap), 1, 1),)
    if G.x & 8:
        scale += (of_x * ptx.read(values + 4 * (G.bm + 2), 1, 1),)
    if PIECE % G.waves == G.waves - 1 and (is_last or offset == G.slot_steps - 1):
        schedule.release_factors(turn, G)
    return scale
