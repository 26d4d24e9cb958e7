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
    stage, parity, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(first_tile, last_tile, stride):
        corner = schedule.place(tile, sizes, G)
        if G.paired:
            pieces, stage, parity = _sum_in_pairs(sizes, rings, stage, parity, turn, FIRST, G)
        elif rings[0].dtype.is_fp8():
            pieces, stage, parity = _sum_promoting(sizes, rings, stage, parity, turn, FIRST, G)
        else:
            pieces, stage, parity = _sum_in_place(sizes, rings, stage, parity, FIRST, G)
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
def _zeros(DTYPE: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    pieces: gl.tuple = ()
    for _ in gl.static_range(G.waves):
        pieces += (gl.zeros([64, G.width], DTYPE, piece_layout(G.width, G.bk)),)
    return pieces


@gluon.jit
def _operands(rings: gl.tuple, stage: gl.tensor, PIECE: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    ring: gl.constexpr = G.w_ring if G.swap else G.x_ring
    left = rings[0].index(ring // 8192 + stage * (G.consumers * G.waves) + PIECE)
    return left, rings[1].index(stage).permute((1, 0))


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
            left, right = _operands(rings, stage, FIRST + wave, G)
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
    sizes: Sizes,
    rings: gl.tuple,
    stage: gl.tensor,
    parity: gl.tensor,
    turn: gl.tensor,
    FIRST: gl.constexpr,
    G: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    """The matrix unit keeps about 14 bits of an fp8 sum, so each step's sum is added to the total in fp32."""
    first_step, last_step = schedule.steps(sizes, G)
    pieces, last = _zeros(gl.float32, G), last_step - first_step - 1
    ptx.wait(schedule.full(stage, G), parity)
    running = _product(rings, stage, FIRST, G)
    # The loop turns while a product is running, which hides its bookkeeping.
    for done in range(last):
        pieces = _finish_step(sizes, pieces, running, rings, stage, (turn, done, False), FIRST, G)
        stage, parity = schedule.advance(stage, parity, G)
        ptx.wait(schedule.full(stage, G), parity)
        running = _product(rings, stage, FIRST, G)
    pieces = _finish_step(sizes, pieces, running, rings, stage, (turn, last, True), FIRST, G)
    stage, parity = schedule.advance(stage, parity, G)
    return pieces, stage, parity


@gluon.jit
def _sum_in_pairs(
    sizes: Sizes,
    rings: gl.tuple,
    stage: gl.tensor,
    parity: gl.tensor,
    turn: gl.tensor,
    FIRST: gl.constexpr,
    G: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    """As `_sum_promoting`, where no other consumer keeps the matrix unit busy while this one adds."""
    first_step, last_step = schedule.steps(sizes, G)
    pieces, count = _zeros(gl.float32, G), last_step - first_step
    for done in range(0, count - 1, 2):
        following, next_parity = schedule.advance(stage, parity, G)
        ptx.wait(schedule.full(stage, G), parity)
        one = _product(rings, stage, FIRST, G)
        ptx.wait(schedule.full(following, G), next_parity)
        two = _product(rings, following, FIRST, G)
        pieces = _finish_step(sizes, pieces, one, rings, stage, (turn, done, False), FIRST, G, 1)
        pieces = _finish_step(
            sizes, pieces, two, rings, following, (turn, done + 1, done + 2 == count), FIRST, G
        )
        stage, parity = schedule.advance(following, next_parity, G)
    if count % 2:
        ptx.wait(schedule.full(stage, G), parity)
        odd = _product(rings, stage, FIRST, G)
        pieces = _finish_step(sizes, pieces, odd, rings, stage, (turn, count - 1, True), FIRST, G)
        stage, parity = schedule.advance(stage, parity, G)
    return pieces, stage, parity


@gluon.jit
def _product(rings: gl.tuple, stage: gl.tensor, PIECE: gl.constexpr, G: gl.constexpr) -> Any:
    left, right = _operands(rings, stage, PIECE, G)
    return warpgroup_mma(left, right, _zeros(gl.float32, G)[0], use_acc=False, is_async=True)


@gluon.jit
def _finish_step(
    sizes: Sizes,
    pieces: gl.tuple,
    running: gl.base_value,
    rings: gl.tuple,
    stage: gl.tensor,
    progress: gl.tuple,
    FIRST: gl.constexpr,
    G: gl.constexpr,
    LATER: gl.constexpr = 0,
) -> gl.tuple:
    """The step whose first product is `running`, with so many LATER ones behind it."""
    sums: gl.tuple = ()
    for wave in gl.static_range(G.waves):
        if wave > 0:
            running = _product(rings, stage, FIRST + wave, G)
        if G.block_scales:
            scale = _block_scale(progress, FIRST + wave, G)
        product = warpgroup_mma_wait(LATER, deps=(running,))
        if wave == G.waves - 1:
            _release(stage, G)
        piece = pieces[wave]
        # Always true. Without a branch ptxas moves these sums behind the next product, and then spills.
        if G.waves == 1 or sizes.m > 0:
            piece = ptx.in_order(piece + (product * scale if G.block_scales else product))
        sums += (piece,)
    return sums


@gluon.jit
def _block_scale(progress: gl.tuple, PIECE: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """`progress` is the tile's first turn of the slots, its steps done, and whether this is its last."""
    first_turn, done, is_last = progress
    turn, offset = first_turn + (done.to(gl.uint32) // G.slot_steps).to(gl.int32), done & (G.slot_steps - 1)
    if PIECE % G.waves == 0 and offset == 0:
        schedule.await_factors(turn, G)
    values = schedule.slot_of(turn, G)[0] + 4 * (G.bm + 4) * offset
    scale = along(values, PIECE, not G.swap, G) * ptx.read(values + 4 * (G.bm + PIECE * G.swap), 1, 1)
    if PIECE % G.waves == G.waves - 1 and (is_last or offset == G.slot_steps - 1):
        schedule.release_factors(turn, G)
    return scale
