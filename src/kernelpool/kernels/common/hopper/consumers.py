"""The warpgroups that multiply. Each holds `waves` pieces of 64 rows of one operand by all of the other."""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from kernelpool.kernels.common.hopper import epilogue, ptx, schedule
from kernelpool.kernels.common.hopper.epilogue import Output, along, piece_layout
from kernelpool.kernels.common.hopper.schedule import Sizes


@gluon.jit
def consume(sizes: Sizes, rings: gl.tuple, output: Output, CONSUMER: gl.constexpr, G: gl.constexpr) -> None:
    schedule.enter(G)
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    stage, parity, tile_parity = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(first_tile, last_tile, stride):
        corner = schedule.place(tile, sizes, G)
        if rings[0].dtype.is_fp8():
            pieces, stage, parity = _sum_promoting(sizes, rings, stage, parity, CONSUMER, G)
        else:
            pieces, stage, parity = _sum_in_place(sizes, rings, stage, parity, CONSUMER, G)
        finished = epilogue.apply_factors(pieces, tile_parity, CONSUMER, G)
        if G.buffers:
            epilogue.store_by_tma(finished, corner, output, CONSUMER, G)
        else:
            epilogue.sum_and_store(finished, corner, sizes, output, CONSUMER, G)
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
def _multiply(
    rings: gl.tuple,
    stage: gl.tensor,
    PIECE: gl.constexpr,
    onto: gl.tensor,
    ADD: gl.constexpr,
    G: gl.constexpr,
) -> Any:
    left = rings[0].index(
        (G.w_ring if G.swap else G.x_ring) // 8192 + stage * (G.consumers * G.waves) + PIECE
    )
    return warpgroup_mma(left, rings[1].index(stage).permute((1, 0)), onto, use_acc=ADD, is_async=True)


@gluon.jit
def _release(stage: gl.tensor, G: gl.constexpr) -> None:
    mates: gl.constexpr = schedule.mates(G)
    ptx.arrive_as_warp(schedule.empty(stage, G), schedule.part(G) * mates, mates)


@gluon.jit
def _sum_in_place(
    sizes: Sizes,
    rings: gl.tuple,
    stage: gl.tensor,
    parity: gl.tensor,
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    """One step stays in flight while the next is issued, so each stage is released a step late."""
    first_step, last_step = schedule.steps(sizes, G)
    pieces, previous = _zeros(gl.int32 if rings[0].dtype.is_int() else gl.float32, G), stage
    for step in range(first_step, last_step):
        ptx.wait(schedule.full(stage, G), parity)
        running: gl.tuple = ()
        for wave in gl.static_range(G.waves):
            running += (_multiply(rings, stage, CONSUMER * G.waves + wave, pieces[wave], True, G),)
        pieces = _await(running, G.waves)
        if step > first_step:
            _release(previous, G)
        previous = stage
        stage, parity = schedule.advance(stage, parity, G)
    pieces = _await(pieces, 0)
    _release(previous, G)
    return pieces, stage, parity


@gluon.jit
def _await(pieces: gl.tuple, OUTSTANDING: gl.constexpr) -> gl.tuple:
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
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    """The matrix unit keeps about 14 bits of an fp8 sum, so each step's sum is added to the total in fp32."""
    first_step, last_step = schedule.steps(sizes, G)
    pieces = _zeros(gl.float32, G)
    running = _start(rings, stage, parity, CONSUMER * G.waves, G)
    # The loop turns while a product is running, which hides its bookkeeping.
    for _ in range(first_step + 1, last_step):
        pieces = _promote_step(sizes, pieces, running, rings, stage, parity, CONSUMER, G)
        stage, parity = schedule.advance(stage, parity, G)
        running = _start(rings, stage, parity, CONSUMER * G.waves, G)
    pieces = _promote_step(sizes, pieces, running, rings, stage, parity, CONSUMER, G)
    stage, parity = schedule.advance(stage, parity, G)
    return pieces, stage, parity


@gluon.jit
def _start(rings: gl.tuple, stage: gl.tensor, parity: gl.tensor, PIECE: gl.constexpr, G: gl.constexpr) -> Any:
    ptx.wait(schedule.full(stage, G), parity)
    return _multiply(rings, stage, PIECE, _zeros(gl.float32, G)[0], False, G)


@gluon.jit
def _promote_step(
    sizes: Sizes,
    pieces: gl.tuple,
    running: gl.base_value,
    rings: gl.tuple,
    stage: gl.tensor,
    parity: gl.tensor,
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """Finish the step whose first product is `running`."""
    sums: gl.tuple = ()
    for wave in gl.static_range(G.waves):
        if wave > 0:
            running = _multiply(rings, stage, CONSUMER * G.waves + wave, _zeros(gl.float32, G)[0], False, G)
        if G.block_scales:
            scale = _block_scale(stage, CONSUMER * G.waves + wave, G)
        product = warpgroup_mma_wait(0, deps=(running,))
        if wave == G.waves - 1:
            _release(stage, G)
        piece = pieces[wave]
        # Always true. Without a branch ptxas moves these sums behind the next product, and then spills.
        if G.waves == 1 or sizes.m > 0:
            piece = ptx.in_order(piece + (product * scale if G.block_scales else product))
        sums += (piece,)
    return sums


@gluon.jit
def _block_scale(stage: gl.tensor, PIECE: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    slot = schedule.factors(stage, G)
    return along(slot, PIECE, not G.swap, G) * ptx.read(slot + 4 * (G.bm + PIECE * G.swap), 1, 1)
