"""The warps of `persistent_kernel.py` that fill the ring and L2."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_launch_dependents

from kernelpool.kernels.common.hopper import ptx, ring, schedule
from kernelpool.kernels.common.hopper.schedule import Sizes
from kernelpool.kernels.gemm_a16w4 import persistent_ring as stages
from kernelpool.kernels.gemm_a16w4.hopper_weights import CHUNK
from kernelpool.kernels.gemm_a16w4.persistent_jobs import Pieces, job_of, jobs, leave, place_of
from kernelpool.kernels.gemm_a16w4.persistent_pieces import count_pieces, load_pieces
from kernelpool.kernels.gemm_a16w4.persistent_ring import W_BYTES, X_BYTES

_X_MAP, _W_MAP, OUT_MAP = map(gl.constexpr, range(3))
_WORDS = gl.constexpr(CHUNK // 8)  # of a row of w in a step
_AHEAD = gl.constexpr(8)  # steps that are asked into L2 before the wait


@gluon.jit
def tensor_map(INDEX: gl.constexpr) -> gl.tensor:
    return ptx.tensor_map("persistent_mxfp4", INDEX)


@gluon.jit
def produce(sizes: Sizes, pieces: Pieces, G: gl.constexpr) -> None:
    """This is a whole warpgroup only because a cluster's barrier would wait for an idle warp too."""
    schedule.enter(G)
    role = ptx.warp().to(gl.uint32) % 4
    if role == 0:
        _load_tiles(sizes, pieces, G)
    elif role == 1:
        _prefetch(sizes, pieces, G)
    elif G.pieces and role == 2:
        count_pieces(sizes, pieces, G)
    schedule.await_partials(G)
    leave(G)


@gluon.jit
def _prefetch(sizes: Sizes, pieces: Pieces, G: gl.constexpr) -> None:
    """Of the blocks that share rows, one asks for those of w, and each for one step of those of x."""
    tile, first_step, last_step, _ = job_of(jobs(sizes, pieces, G)[0], sizes, pieces, G)
    x_row, w_row = place_of(tile, sizes, pieces, G)
    last_step, own_step = gl.minimum(first_step + _AHEAD, last_step), first_step + w_row // (G.bn * G.share_x)
    if own_step < last_step:
        ptx.prefetch_box(tensor_map(_X_MAP), 0, x_row + _own_row(G), own_step * CHUNK)
    if x_row == 0:
        for step in range(first_step, last_step, 2):
            ptx.prefetch_box(tensor_map(_W_MAP), 0, w_row, step * _WORDS)


@gluon.jit
def _own_row(G: gl.constexpr) -> gl.tensor:
    """Where this block's share of a tile of x starts."""
    return schedule.mate(G) * (G.bm // G.share_x)


@gluon.jit
def _load_tiles(sizes: Sizes, pieces: Pieces, G: gl.constexpr) -> None:
    number, stop = jobs(sizes, pieces, G)
    cursor, zero = ring.start(True), gl.to_tensor(0)
    own_row = _own_row(G)
    while number < stop:
        tile, first_step, last_step, following = job_of(number, sizes, pieces, G)
        x_row, w_row = place_of(tile, sizes, pieces, G)
        ptx.wait_for_inputs_after(x_row | w_row)
        gdc_launch_dependents()
        for step in range(first_step, last_step, 2):
            slot, parity = cursor
            for half in gl.static_range(2):
                full = ring.full(ring.await_room((2 * slot + half, parity)))
                if half == 0 or step + 1 < last_step:
                    ptx.expect(full, G.bm * X_BYTES + (0 if half else G.bn * W_BYTES))
                    if half == 0:
                        of_w = step * _WORDS, w_row, zero
                        ptx.load_box(stages.w_tile(slot, G), tensor_map(_W_MAP), of_w, False, full, zero, 1)
                    of_x = (step + half) * CHUNK, x_row + own_row, zero
                    to = stages.x_tile(slot, half, G) + own_row * X_BYTES
                    ptx.load_box(to, tensor_map(_X_MAP), of_x, False, full, zero, G.share_x)
                else:
                    ptx.expect(full, 0)
            cursor = ring.advance(cursor, G.stages // 2)
        if G.pieces and number >= pieces.first and number < sizes.tiles:
            cursor = load_pieces(cursor, tile, pieces, G)
        number = following
    # Consumers look a stage ahead, even after their last.
    ptx.expect(ring.full(ring.await_room((2 * cursor[0], cursor[1]))), 0)
