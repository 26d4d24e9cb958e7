"""The experts' GEMM on Hopper: one block on each SM, with a loading warpgroup and two that multiply.

The weights are the left operand, in slabs of 64 rows, so the pairs lie along the instruction's free N. A
tile has a head and a short tail of pairs: an expert a little over the head's size still takes one pass.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language import debug_barrier

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.common.hopper.loops import along, first_cursor, summed, zeros
from kernelpool.kernels.common.hopper.ring import Ring
from kernelpool.kernels.fused_moe.epilogue import (
    activate,
    finish,
    gate_and_up,
    pair_factors,
    row_terms,
)
from kernelpool.kernels.fused_moe.hopper_mxfp4 import decoded_and_summed
from kernelpool.kernels.fused_moe.hopper_ring import (
    CONSUMERS,
    FIRST_SLAB_SCALE,
    SLAB,
    Job,
    first_column,
    load,
    pairs_axis,
    prefetch_weights,
    scales_address,
    set_up_ring,
    slab_rows,
)
from kernelpool.kernels.fused_moe.routing import locate, rows_at


@gluon.jit
def _store(
    ring: Ring, job: Job, tile: gl.tuple, values: gl.tensor, column: gl.tensor, PART: gl.constexpr
) -> None:
    COLUMNS: gl.constexpr = values.shape[0]
    LAYOUT: gl.constexpr = gl.BlockedLayout([8, 1], [COLUMNS // 8, 256 // COLUMNS], [1, 4], [0, 1])
    values = gl.convert_layout(values.to(job.out.dtype.element_ty), LAYOUT)
    index = pairs_axis(ring, PART, gl.SliceLayout(0, LAYOUT))[None, :]
    columns = column + gl.arange(0, COLUMNS, gl.SliceLayout(1, LAYOUT))[:, None]
    first_row = job.out + tile[1].to(gl.int64) * job.n
    gl.store(first_row + (index * job.n + columns), values, (index < tile[2]) & (columns < job.n))


@gluon.jit
def _look_up(ring: Ring, job: Job, tile: gl.tuple, CONSUMER: gl.constexpr, C: gl.constexpr) -> tuple:
    """For a tile's epilogue: each slab's `row_terms`, and each part's `pair_factors` in one register."""
    expert, first, count, strip = tile
    terms: gl.tuple = ()
    factors: gl.tuple = ()
    for slab in gl.static_range(C.slabs):
        w_rows = slab_rows(job, strip, CONSUMER, slab, zeros(ring, 1)[0], C)
        terms += (row_terms(job.scales, job.bias, expert, w_rows, C.scaling),)
    for part in gl.static_range(len(ring.rights)):
        index = pairs_axis(ring, part, gl.BlockedLayout([1], [32], [4], [0]))
        pairs, rows = rows_at(job.order, job.top, first + index, index < count)
        factors += (pair_factors(job.scales, job.routing, pairs, rows, index < count, C.scaling),)
    return terms, factors


@gluon.jit
def _block_scale(C: gl.constexpr, step: gl.tuple, sums: gl.tuple, PIECE: gl.constexpr) -> gl.tuple:
    """For `summed`. A slab lies within one block."""
    scales = scales_address(step[0], C)
    of_w = ptx.read(scales + 4 * (FIRST_SLAB_SCALE + PIECE), 1, 1)
    factors: gl.tuple = ()
    for part in gl.static_range(len(sums)):
        factors += (along(scales + 4 * C.head * part, sums[part], PIECE, False) * of_w,)
    return factors


@gluon.jit
def _tile(
    ring: Ring,
    job: Job,
    tile: gl.tuple,
    looked_up: gl.tuple,
    cursor: gl.tuple,
    CONSUMER: gl.constexpr,
    C: gl.constexpr,
) -> tuple:
    PARTS: gl.constexpr = len(ring.rights)
    if C.scaling == "mx":
        sums, cursor = decoded_and_summed(ring, cursor, job, tile, CONSUMER, C)
    else:
        SCALE: gl.constexpr = _block_scale if C.scaling == "block" else None
        steps = gl.cdiv(job.k, ring.lefts.shape[2])
        sums, cursor = summed(ring, cursor, steps, CONSUMER, C.slabs, C.pace, C, SCALE)

    terms, factors = looked_up
    for part in gl.static_range(PARTS):
        spread = gl.convert_layout(factors[part], gl.SliceLayout(0, sums[part].type.layout))[None, :]
        halves: gl.tuple = ()
        for slab in gl.static_range(C.slabs):
            values = finish(sums[slab * PARTS + part], spread, _laid_out(terms[slab], sums[part]))
            column = first_column(tile[3], CONSUMER, slab, C)
            if C.gating is None:
                values = values if C.act is None else activate(values, None, C.act)
                _store(ring, job, tile, values, column, part)
            else:
                halves += gate_and_up(values) if C.slabs == 1 else (values,)
        if C.gating is not None:
            _store(ring, job, tile, activate(halves[0], halves[1], C.act), column, part)
    return cursor


@gluon.jit
def _laid_out(terms: gl.tuple, like: gl.tensor) -> tuple:
    """The head and the tail hold a slab's rows in the same lanes, under layouts of different names."""
    same: gl.tuple = ()
    for each in gl.static_range(len(terms)):
        term = terms[each]
        same += (gl.convert_layout(term, like.type.layout, assert_trivial=True) if len(term.shape) else term,)
    return same


@gluon.jit
def _report(job: Job, work: gl.tensor, total: gl.tensor, COLUMNS: gl.constexpr) -> None:
    """After a consumer's last work of a band, count all its columns there as done."""
    in_band = total * job.bands.strips
    band = work // in_band
    if work + gl.num_programs(0) >= gl.minimum((band + 1) * in_band, total * job.strips):
        debug_barrier()
        gl.atomic_add(
            job.bands.done + band, (work % in_band // gl.num_programs(0) + 1) * COLUMNS, sem="release"
        )


@gluon.jit
def _locate(job: Job, work: gl.tensor, total: gl.tensor) -> tuple:
    return locate(gl.minimum(work, total * job.strips - 1), job.tiles, total, job.strips, job.bands)


@gluon.jit
def _multiply(ring: Ring, job: Job, CONSUMER: gl.constexpr, C: gl.constexpr) -> None:
    """The second projection's tiles can be shorter than a trip to L2, so it looks them up a tile early."""
    total, cursor = gl.load(job.tiles), first_cursor(ring, CONSUMER, C.pace)
    stride = gl.num_programs(0)
    if total > 0:
        if job.order is None:
            next_tile, after_next = (
                _locate(job, gl.program_id(0), total),
                _locate(job, gl.program_id(0) + stride, total),
            )
            early = _look_up(ring, job, next_tile, CONSUMER, C)
        for work in range(gl.program_id(0), total * job.strips, stride):
            if job.order is None:
                tile, looked_up, next_tile = next_tile, early, after_next
                early, after_next = (
                    _look_up(ring, job, next_tile, CONSUMER, C),
                    _locate(job, work + 2 * stride, total),
                )
            else:
                tile = _locate(job, work, total)
                looked_up = _look_up(ring, job, tile, CONSUMER, C)
            if len(ring.rights) == 2 and tile[2] > ring.rights[0].shape[1]:
                cursor = _tile(ring, job, tile, looked_up, cursor, CONSUMER, C)
            else:
                cursor = _tile(ring.with_parts(ring.rights[:1]), job, tile, looked_up, cursor, CONSUMER, C)
            if job.bands is not None:
                _report(job, work, total, C.slabs * SLAB)


@gluon.jit
def hopper_projection(
    w: tma.tensor_descriptor,
    a: gl.tuple,
    out: gl.tensor,
    tiles: gl.tensor,
    order: gl.tensor,
    scales: gl.tuple,
    bias: gl.tuple,
    routing: gl.tuple,
    n: int,
    k: int,
    top: int,
    loads: gl.tuple,
    bands: gl.tuple,
    C: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """`hopper_ring` finds the tensor map by this function's name and as its first parameter."""
    ring = set_up_ring(w.dtype, C)
    strips = gl.cdiv(n, CONSUMERS * C.slabs * SLAB // (1 if C.gating is None else 2))
    job = Job(tiles, order, top, n, k, strips, out, scales, bias, routing, bands)
    prefetch_weights(ring, job, loads, C)
    wait_for_inputs(DEPENDENT)
    gl.warp_specialize(
        [
            (load, (ring, job, a, loads, C)),
            (_multiply, (ring, job, 0, C)),
            (_multiply, (ring, job, 1, C)),
        ],
        [4, 4],
        [C.registers, C.registers],
    )
