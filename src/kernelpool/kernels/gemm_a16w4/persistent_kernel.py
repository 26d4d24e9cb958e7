"""Hopper, for many rows of x: a block stays for several tiles, and loads the next while it stores the last.

One warp fills a ring by TMA. Two or three warpgroups, the consumers, each decode 64 rows of w into the
registers that wgmma reads. Scalars here may differ from thread to thread.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kernelpool.kernels.common.dependent import prefetch
from kernelpool.kernels.common.hopper import ptx, ring, schedule
from kernelpool.kernels.common.hopper.schedule import Sizes
from kernelpool.kernels.gemm_a16w4 import hopper_weights as weights
from kernelpool.kernels.gemm_a16w4 import persistent_fp16 as fp16
from kernelpool.kernels.gemm_a16w4 import persistent_ring as stages
from kernelpool.kernels.gemm_a16w4 import persistent_sums as sums
from kernelpool.kernels.gemm_a16w4.hopper_codes import look_up_tables
from kernelpool.kernels.gemm_a16w4.hopper_weights import CHUNK
from kernelpool.kernels.gemm_a16w4.persistent_loop import Reader, summed
from kernelpool.kernels.gemm_a16w4.persistent_ring import W_BYTES, X_BYTES, Geometry
from kernelpool.kernels.gemm_a16w4.persistent_split import own_share

_X_MAP, _W_MAP, _OUT_MAP = map(gl.constexpr, range(3))
_WORDS = gl.constexpr(CHUNK // 8)  # of a row of w in a step
_AHEAD = gl.constexpr(8)  # steps that are asked into L2 before the wait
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
    # `_tensor_map` finds these three by their position and this function's name.
    x_map: gl.base_value,  # [1, M, K]
    w_map: gl.base_value,  # int32 [1, N, K/8]
    out_map: gl.base_value,  # [1, M, N]
    w_scale: gl.tensor,
    bias: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    groups: gl.tensor,
    tiles_m: gl.tensor,
    tiles_n: gl.tensor,
    band: gl.tensor,
    has_bias: gl.tensor,
    scale_stride: gl.tensor,
    bias_stride: gl.tensor,
    GEOMETRY: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    G: gl.constexpr = _geometry(GEOMETRY)
    OUT_FP16: gl.constexpr = out_map.dtype == gl.float16
    tiles = tiles_m * tiles_n
    sizes = Sizes(m, n, (groups + 1) // 2, tiles_m, tiles_n, tiles, tiles, band)
    vectors = Vectors(w_scale, scale_stride, groups, bias, bias_stride, has_bias != 0)
    if ptx.warp() == 1:
        for index in gl.static_range(3):
            ptx.prefetch_map(_tensor_map(index))
    if G.split > 1 and ptx.is_first_thread():
        ptx.init_barrier(ring.full(G.stages), 1)  # for `own_share`
    schedule.init_barriers(G)
    gl.warp_specialize(
        [
            (_consume, (sizes, vectors, 0, OUT_FP16, G)),  # two consumers, in the launch's own 8 warps
            (_produce, (sizes, G)),
            (_consume, (sizes, vectors, 2, OUT_FP16, G)),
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
def _tensor_map(INDEX: gl.constexpr) -> gl.tensor:
    return ptx.tensor_map("persistent_mxfp4", INDEX)


@gluon.jit
def _place(tile: gl.tensor, sizes: Sizes, G: gl.constexpr) -> gl.tuple:
    _, x_row, w_row = schedule.corner(tile, sizes, G)[0]
    return x_row, w_row


@gluon.jit
def _leave(G: gl.constexpr) -> None:
    """Were a consumer to return to Triton's loop over partitions, ptxas would serialise each wgmma."""
    if G.share_x > 1:
        schedule.leave(G)
    ptx.run("exit;", "=r", ())


@gluon.jit
def _produce(sizes: Sizes, G: gl.constexpr) -> None:
    """This is a whole warpgroup only because a cluster's barrier would wait for an idle warp too."""
    schedule.enter(G)
    role = ptx.warp().to(gl.uint32) % 4
    if role == 0:
        _load_tiles(sizes, G)
    elif role == 1:
        _prefetch(sizes, G)
    schedule.await_partials(G)
    _leave(G)


@gluon.jit
def _prefetch(sizes: Sizes, G: gl.constexpr) -> None:
    """Of the blocks that share rows, one asks for those of w, and each for one step of those of x."""
    x_row, w_row = _place(schedule.tiles(sizes, G)[0], sizes, G)
    first_step, last_step = schedule.steps(sizes, G)
    last_step, own_step = gl.minimum(first_step + _AHEAD, last_step), first_step + w_row // (G.bn * G.share_x)
    if own_step < last_step:
        ptx.prefetch_box(_tensor_map(_X_MAP), 0, x_row + _own_row(G), own_step * CHUNK)
    if x_row == 0:
        for step in range(first_step, last_step, 2):
            ptx.prefetch_box(_tensor_map(_W_MAP), 0, w_row, step * _WORDS)


@gluon.jit
def _own_row(G: gl.constexpr) -> gl.tensor:
    """Where this block's share of a tile of x starts."""
    return schedule.mate(G) * (G.bm // G.share_x)


@gluon.jit
def _load_tiles(sizes: Sizes, G: gl.constexpr) -> None:
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    first_step, last_step = schedule.steps(sizes, G)
    cursor, zero = ring.start(True), gl.to_tensor(0)
    own_row = _own_row(G)
    for tile in range(first_tile, last_tile, stride):
        x_row, w_row = _place(tile, sizes, G)
        gdc_wait()
        gdc_launch_dependents()
        for step in range(first_step, last_step, 2):
            slot, parity = cursor
            for half in gl.static_range(2):
                full = ring.full(ring.await_room((2 * slot + half, parity)))
                if half == 0 or step + 1 < last_step:
                    ptx.expect(full, G.bm * X_BYTES + (0 if half else G.bn * W_BYTES))
                    if half == 0:
                        of_w = step * _WORDS, w_row, zero
                        ptx.load_box(stages.w_tile(slot, G), _tensor_map(_W_MAP), of_w, False, full, zero, 1)
                    of_x = (step + half) * CHUNK, x_row + own_row, zero
                    to = stages.x_tile(slot, half, G) + own_row * X_BYTES
                    ptx.load_box(to, _tensor_map(_X_MAP), of_x, False, full, zero, G.share_x)
                else:
                    ptx.expect(full, 0)
            cursor = ring.advance(cursor, G.stages // 2)


@gluon.jit
def _consume(
    sizes: Sizes, vectors: Vectors, FIRST: gl.constexpr, OUT_FP16: gl.constexpr, G: gl.constexpr
) -> None:
    schedule.enter(G)
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    first_step, last_step = schedule.steps(sizes, G)
    first_scales = vectors.scales + 2 * first_step
    groups = gl.minimum(vectors.groups, 2 * last_step) - 2 * first_step
    cursor = ring.start(False)
    warp = 4 * FIRST + (ptx.warp() & (gl.num_warps() - 1))
    consumer, warp_row = warp >> 2, 16 * warp
    reader = Reader(weights.word_offset(warp_row.to(gl.uint32), W_BYTES, G.repair), look_up_tables(G.fp16))
    buffer = stages.buffer(consumer, G)
    x_row, w_row = _place(first_tile, sizes, G)
    rows = weights.scale_rows(first_scales, vectors.scale_stride, w_row + warp_row, sizes.n)
    prefetch(rows[0], x_row == 0)
    prefetch(rows[1], x_row == 0)
    gdc_wait()
    scales = weights.load_scales(rows, 0, groups)
    for tile in range(first_tile, last_tile, stride):
        corner = w_row + ring.PIECE_ROWS * consumer, x_row + schedule.part(G) * (G.bm // G.split)
        bias = _load_bias(vectors, w_row + warp_row, sizes.n)
        total, cursor = summed(cursor, reader, rows, scales, groups, G)
        # The last products hide finding the next tile, and the epilogue hides loading its first scales.
        x_row, w_row = _place(gl.minimum(tile + stride, last_tile - 1), sizes, G)
        rows = weights.scale_rows(first_scales, vectors.scale_stride, w_row + warp_row, sizes.n)
        scales = weights.load_scales(rows, 0, groups)
        values = sums.settled(total.sums)
        stages.release_last(cursor, last_step - first_step, G)
        if G.fp16:
            values = sums.scaled(values, fp16.values_of(total.units))
        if G.split > 1:
            values = own_share(values, 32 * warp + (weights.thread() % 32).to(gl.int32), G)
        if vectors.has_bias:
            values = sums.shifted(values, (bias[0].to(gl.float32), bias[1].to(gl.float32)))
        sums.store(values, buffer, _tensor_map(_OUT_MAP), corner, _FIRST_BARRIER + consumer, OUT_FP16, G.swap)
    sums.await_stores()
    _leave(G)


@gluon.jit
def _load_bias(vectors: Vectors, warp_row: gl.tensor, n: gl.tensor) -> gl.tuple:
    upper, lower = weights.own_rows(warp_row, n)
    return (
        gl.load(vectors.bias + upper * vectors.bias_stride, vectors.has_bias),
        gl.load(vectors.bias + lower * vectors.bias_stride, vectors.has_bias),
    )
