"""Hopper, for many rows of x: a block stays for several tiles, and loads the next while it stores the last.

One warp fills a ring by TMA. Two or three warpgroups, the consumers, each decode 64 rows of w into the
registers that wgmma reads. Scalars here may differ from thread to thread.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_wait

from kernelpool.kernels.common.dependent import prefetch
from kernelpool.kernels.common.hopper import ptx, ring, schedule, wgmma
from kernelpool.kernels.common.hopper.schedule import Sizes
from kernelpool.kernels.gemm_a16w4 import hopper_weights as weights
from kernelpool.kernels.gemm_a16w4 import persistent_ring as stages
from kernelpool.kernels.gemm_a16w4 import persistent_sums as sums
from kernelpool.kernels.gemm_a16w4.hopper_codes import look_up_tables
from kernelpool.kernels.gemm_a16w4.persistent_jobs import Job, Pieces, job_of, jobs, leave, place_of
from kernelpool.kernels.gemm_a16w4.persistent_loading import OUT_MAP, produce, tensor_map
from kernelpool.kernels.gemm_a16w4.persistent_loop import Reader, summed
from kernelpool.kernels.gemm_a16w4.persistent_pieces import leave_piece, with_pieces
from kernelpool.kernels.gemm_a16w4.persistent_ring import W_BYTES, Geometry
from kernelpool.kernels.gemm_a16w4.persistent_scales import FP16_UNIT
from kernelpool.kernels.gemm_a16w4.persistent_split import own_share

_FIRST_BARRIER = gl.constexpr(8)  # Triton numbers its own from 0 up


class Vectors(NamedTuple):
    """What consumers read straight from memory."""

    scales: Any
    scale_stride: Any
    groups: Any
    bias: Any
    bias_stride: Any
    has_bias: Any


@gluon.jit
def persistent_mxfp4(
    # `tensor_map` finds these three by their position and this function's name.
    x_map: gl.base_value,  # [1, M, K]
    w_map: gl.base_value,  # int32 [1, N, K/8]
    out_map: gl.base_value,  # [1, M, N]
    w_scale: gl.tensor,
    bias: gl.tensor,
    sizes: gl.tuple,  # the fields of `Sizes`
    groups: gl.tensor,
    has_bias: gl.tensor,
    scale_stride: gl.tensor,
    bias_stride: gl.tensor,
    GEOMETRY: gl.constexpr,
    DEPENDENT: gl.constexpr,
    partials: gl.tensor = 0,
    counters: gl.tensor = 0,
    first_helped: gl.tensor = 0,
    piece_steps: gl.tensor = 0,
) -> None:
    G: gl.constexpr = _geometry(GEOMETRY)
    OUT_FP16: gl.constexpr = out_map.dtype == gl.float16
    vectors = Vectors(w_scale, scale_stride, groups, bias, bias_stride, has_bias != 0)
    pieces = Pieces(partials, counters, first_helped, piece_steps)
    ptx.prefetch_maps("persistent_mxfp4", 3)
    if G.split > 1 and ptx.thread() == 0:
        ptx.init_barrier(ring.full(G.stages), 1)  # for `own_share`
    schedule.init_barriers(G)
    gl.warp_specialize(
        [
            (_consume, (sizes, pieces, vectors, 0, OUT_FP16, G)),  # two, in the launch's own 8 warps
            (produce, (sizes, pieces, G)),
            (_consume, (sizes, pieces, vectors, 2, OUT_FP16, G)),
        ][: G.consumers],
        _warps(G),
        _registers(G),
    )


@gluon.constexpr_function
def _geometry(text: str) -> Geometry:
    return Geometry(*[gl.constexpr(int(word)) for word in text.split()])


@gluon.constexpr_function
def _warps(G: Geometry) -> list[int]:
    return [4] * int(G.consumers - 1)


@gluon.constexpr_function
def _registers(G: Geometry) -> list[int]:
    return [G.producer_registers] + [G.consumer_registers] * int(G.consumers - 2)


@gluon.jit
def _consume(
    sizes: Sizes,
    pieces: Pieces,
    vectors: Vectors,
    FIRST: gl.constexpr,
    OUT_FP16: gl.constexpr,
    G: gl.constexpr,
) -> None:
    schedule.enter(G)
    number, stop = jobs(sizes, pieces, G)
    cursor = ring.start(False)
    warp = 4 * FIRST + (ptx.warp() & (gl.num_warps() - 1))
    consumer, warp_row = warp >> 2, 16 * warp
    reader = Reader(
        weights.word_offset(warp_row.to(gl.uint32), W_BYTES, G.repair), look_up_tables(G.repair, G.fp16)
    )
    buffer = stages.buffer(consumer, G)
    x_row, w_row, rows, groups = _start(job_of(number, sizes, pieces, G), warp_row, sizes, pieces, vectors, G)
    prefetch(rows[0], x_row == 0)
    prefetch(rows[1], x_row == 0)
    gdc_wait()
    scales = weights.load_scales(rows, 0, groups)
    while number < stop:
        job = job_of(number, sizes, pieces, G)
        corner = w_row + ring.PIECE_ROWS * consumer, x_row + schedule.part(G) * (G.bm // G.split)
        bias = _load_bias(vectors, w_row + warp_row, sizes.n)
        total, cursor = summed(cursor, reader, rows, scales, groups, G)
        # The last products hide finding the next tile, and the epilogue hides loading its first scales.
        if job.following < stop:
            following = job_of(job.following, sizes, pieces, G)
            x_row, w_row, rows, groups = _start(following, warp_row, sizes, pieces, vectors, G)
            scales = weights.load_scales(rows, 0, groups)
        values = wgmma.settled(total)
        stages.release_last(cursor, job.last_step - job.first_step, G)
        if G.pieces and number >= sizes.tiles:
            leave_piece(values, number - sizes.tiles, consumer, pieces, G)
        else:
            if G.pieces and number >= pieces.first:
                values = with_pieces(values, cursor, consumer, G)
            if G.fp16:
                values = sums.scaled(values, FP16_UNIT)
            if G.split > 1:
                share = own_share(values, 32 * warp + (ptx.thread() % 32).to(gl.int32), G)
            else:
                share = values
            if vectors.has_bias:
                share = sums.shifted(share, (bias[0].to(gl.float32), bias[1].to(gl.float32)))
            sums.store(
                share, buffer, tensor_map(OUT_MAP), corner, _FIRST_BARRIER + consumer, OUT_FP16, G.swap
            )
        number = job.following
    sums.await_stores()
    leave(G)


@gluon.jit
def _start(
    job: Job, warp_row: gl.tensor, sizes: Sizes, pieces: Pieces, vectors: Vectors, G: gl.constexpr
) -> gl.tuple:
    """The tile's place, the thread's rows of scales, and the groups to take from them."""
    x_row, w_row = place_of(job.tile, sizes, pieces, G)
    rows = weights.scale_rows(
        vectors.scales + 2 * job.first_step, vectors.scale_stride, w_row + warp_row, sizes.n
    )
    return x_row, w_row, rows, gl.minimum(vectors.groups, 2 * job.last_step) - 2 * job.first_step


@gluon.jit
def _load_bias(vectors: Vectors, warp_row: gl.tensor, n: gl.tensor) -> gl.tuple:
    upper, lower = weights.own_rows(warp_row, n)
    return (
        gl.load(vectors.bias + upper * vectors.bias_stride, vectors.has_bias),
        gl.load(vectors.bias + lower * vectors.bias_stride, vectors.has_bias),
    )
