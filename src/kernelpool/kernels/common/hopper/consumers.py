"""The warpgroups that multiply. Each holds `waves` of the tile's 64-row pieces, from the FIRST on."""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from kernelpool.kernels.common.hopper import epilogue, ptx, schedule
from kernelpool.kernels.common.hopper.epilogue import Output, along, piece_layout
from kernelpool.kernels.common.hopper.schedule import Sizes


@gluon.jit
def consume(sizes: Sizes, rings: gl.tuple, output: Output, FIRST: gl.constexpr, G: gl.constexpr) -> None:
    schedule.enter(G)
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    stage, parity, tile_parity = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(first_tile, last_tile, stride):
        corner = schedule.place(tile, sizes, G)
        if G.across > 1:
            pieces, stage, parity = _sum_side_by_side(sizes, rings, stage, parity, FIRST, G)
        elif rings[0].dtype.is_fp8():
            pieces, stage, parity = _sum_promoting(sizes, rings, stage, parity, FIRST, G)
        else:
            pieces, stage, parity = _sum_in_place(sizes, rings, stage, parity, FIRST, G)
        finished = epilogue.apply_factors(pieces, tile_parity, FIRST, G)
        if G.buffers:
            epilogue.store_by_tma(finished, corner, output, FIRST, G)
        else:
            epilogue.sum_and_store(finished, corner, sizes, output, FIRST, G)
        tile_parity ^= 1
    if G.buffers:
        tma.store_wait(0)
    schedule.leave(G)


@gluon.jit
def _zeros(DTYPE: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    pieces: gl.tuple = ()
    for _ in gl.static_range(G.waves):
        pieces += (gl.zeros([64, G.width], DTYPE, piece_layout(G.width, G.bk)),)
    return pieces


@gluon.jit
def _left(rings: gl.tuple, stage: gl.tensor, PIECE: gl.constexpr, G: gl.constexpr) -> Any:
    ring: gl.constexpr = G.w_ring if G.swap else G.x_ring
    return rings[0].index(ring // 8192 + stage * (G.consumers * G.waves // G.across) + PIECE // G.across)


@gluon.jit
def _right(rings: gl.tuple, stage: gl.tensor, PIECE: gl.constexpr, G: gl.constexpr) -> Any:
    return rings[1].index(stage * G.across + PIECE % G.across).permute((1, 0))


@gluon.jit
def _release(stage: gl.tensor, G: gl.constexpr) -> None:
    mates: gl.constexpr = schedule.mates(G)
    ptx.arrive_as_warp(schedule.empty(stage, G), schedule.part(G) * mates, mates)


@gluon.jit
def _sum_in_place(
    sizes: Sizes, rings: gl.tuple, stage: gl.tensor, parity: gl.tensor, FIRST: gl.constexpr, G: gl.constexpr
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    """One step stays in flight while the next is issued, so each stage is released a step late."""
    first_step, last_step = schedule.steps(sizes, G)
    pieces = _zeros(gl.int32 if rings[0].dtype.is_int() else gl.float32, G)
    for step in range(first_step, last_step):
        ptx.wait(schedule.full(stage, G), parity)
        running: gl.tuple = ()
        for wave in gl.static_range(G.waves):
            left, right = _left(rings, stage, FIRST + wave, G), _right(rings, stage, FIRST + wave, G)
            running += (warpgroup_mma(left, right, pieces[wave], is_async=True),)
        pieces = settled(running, G.waves)
        if step > first_step:
            _release(schedule.before(stage, G), G)
        stage, parity = schedule.advance(stage, parity, G)
    pieces = settled(pieces, 0)
    _release(schedule.before(stage, G), G)
    return pieces, stage, parity


@gluon.jit
def settled(pieces: gl.tuple, OUTSTANDING: gl.constexpr) -> gl.tuple:
    if len(pieces) == 1:
        return (warpgroup_mma_wait(OUTSTANDING, deps=pieces),)
    else:
        return warpgroup_mma_wait(OUTSTANDING, deps=pieces)


@gluon.jit
def _sum_promoting(
    sizes: Sizes, rings: gl.tuple, stage: gl.tensor, parity: gl.tensor, FIRST: gl.constexpr, G: gl.constexpr
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    """The matrix unit keeps about 14 bits of an fp8 sum, so each step's sum is added to the total in fp32."""
    first_step, last_step = schedule.steps(sizes, G)
    pieces = _zeros(gl.float32, G)
    ptx.wait(schedule.full(stage, G), parity)
    running = _product(_left(rings, stage, FIRST, G), rings, stage, FIRST, G)
    # The loop turns while a product is running, which hides its bookkeeping.
    for _ in range(first_step + 1, last_step):
        pieces = _finish_step(sizes, pieces, running, rings, stage, FIRST, G)
        stage, parity = schedule.advance(stage, parity, G)
        ptx.wait(schedule.full(stage, G), parity)
        running = _product(_left(rings, stage, FIRST, G), rings, stage, FIRST, G)
    pieces = _finish_step(sizes, pieces, running, rings, stage, FIRST, G)
    stage, parity = schedule.advance(stage, parity, G)
    return pieces, stage, parity


@gluon.jit
def _finish_step(
    sizes: Sizes,
    pieces: gl.tuple,
    running: gl.base_value,
    rings: gl.tuple,
    stage: gl.tensor,
    FIRST: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    sums = (_promote(sizes, pieces[0], running, stage, FIRST, G),)
    for wave in gl.static_range(1, G.waves):
        running = _product(_left(rings, stage, FIRST + wave, G), rings, stage, FIRST + wave, G)
        sums += (_promote(sizes, pieces[wave], running, stage, FIRST + wave, G),)
    return sums


@gluon.jit
def _sum_side_by_side(
    sizes: Sizes, rings: gl.tuple, stage: gl.tensor, parity: gl.tensor, FIRST: gl.constexpr, G: gl.constexpr
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    """As `_sum_promoting`, for two pieces that read their rows from shared memory once between them."""
    first_step, last_step = schedule.steps(sizes, G)
    first, second = _zeros(gl.float32, G)
    ptx.wait(schedule.full(stage, G), parity)
    for step in range(first_step, last_step):
        held = _left(rings, stage, FIRST, G).load(gl.DotOperandLayout(0, piece_layout(G.width, G.bk), 4))
        first = _promote(sizes, first, _product(held, rings, stage, FIRST, G), stage, FIRST, G)
        running = _product(held, rings, stage, FIRST + 1, G)
        following, parity = schedule.advance(stage, parity, G)
        if step + 1 < last_step:
            ptx.wait(schedule.full(following, G), parity)
        second = _promote(sizes, second, running, stage, FIRST + 1, G)
        stage = following
    return (first, second), stage, parity


@gluon.jit
def _product(
    left: gl.base_value, rings: gl.tuple, stage: gl.tensor, PIECE: gl.constexpr, G: gl.constexpr
) -> Any:
    right = _right(rings, stage, PIECE, G)
    return warpgroup_mma(left, right, _zeros(gl.float32, G)[0], use_acc=False, is_async=True)


@gluon.jit
def _promote(
    sizes: Sizes,
    piece: gl.tensor,
    running: gl.base_value,
    stage: gl.tensor,
    PIECE: gl.constexpr,
    G: gl.constexpr,
) -> gl.tensor:
    """Add a running product to its piece. A consumer's last piece releases the stage."""
    if G.block_scales:
        scale = _block_scale(stage, PIECE, G)
    product = warpgroup_mma_wait(0, deps=(running,))
    if PIECE % G.waves == G.waves - 1:
        _release(stage, G)
    # Always true. Without a branch ptxas moves these sums behind the next product, and then spills.
    if G.waves == 1 or sizes.m > 0:
        piece = ptx.in_order(piece + (product * scale if G.block_scales else product))
    return piece


@gluon.jit
def _block_scale(stage: gl.tensor, PIECE: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    slot = schedule.factors(stage, G)
    w_row: gl.constexpr = epilogue.top(PIECE, G) if G.swap else epilogue.edge(PIECE, G)
    return along(slot, PIECE, not G.swap, G) * ptx.read(slot + 4 * (G.bm + w_row // 64), 1, 1)
