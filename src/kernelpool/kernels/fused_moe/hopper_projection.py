"""The experts' GEMM on Hopper: one block on each SM, with a loading warpgroup and two that multiply.

The weights are the left operand, in slabs of 64 rows, so the pairs lie along the instruction's free N. A
tile has a head and a short tail of pairs: an expert a little over the head's size still takes one pass.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language import debug_barrier

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.fused_moe.epilogue import (
    activate,
    finish,
    pair_factors,
    row_terms,
    weight_rows,
)
from kernelpool.kernels.fused_moe.hopper_loops import decoded_and_summed, slab_rows, summed, zeros
from kernelpool.kernels.fused_moe.hopper_ring import (
    CONSUMERS,
    SLAB,
    Job,
    Ring,
    first_column,
    load,
    new_ring,
    pairs_axis,
    prefetch_weights,
)
from kernelpool.kernels.fused_moe.routing import locate, rows_at


@gluon.jit
def _store(
    ring: Ring, job: Job, tile: gl.tuple, values: gl.tensor, column: gl.tensor, PART: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    values = gl.convert_layout(values.to(job.out.dtype.element_ty), LAYOUT)
    index = pairs_axis(ring, PART, gl.SliceLayout(0, LAYOUT))[None, :]
    columns = column + gl.arange(0, SLAB, gl.SliceLayout(1, LAYOUT))[:, None]
    start = job.out + tile[1].to(gl.int64) * job.n
    gl.store(start + (index * job.n + columns), values, (index < tile[2]) & (columns < job.n))


@gluon.jit
def _tile(
    ring: Ring,
    job: Job,
    tile: gl.tuple,
    cursor: gl.tuple,
    CONSUMER: gl.constexpr,
    PARTS: gl.constexpr,
    SLABS: gl.constexpr,
    GATING: gl.constexpr,
    ACT: gl.constexpr,
    SCALING: gl.constexpr,
) -> tuple:
    expert, first, count, strip = tile
    sums, columns, block_rows, terms, factors = (), (), (), (), ()
    for slab in gl.static_range(SLABS):
        columns += (first_column(strip, CONSUMER, slab, SLABS, GATING),)
        for part in gl.static_range(PARTS):
            sums += (zeros(ring.parts[part]),)
        if SCALING == "block":  # a slab lies within one block
            block_rows += (weight_rows(gl.minimum(columns[slab], job.n - 1), slab, job.n, GATING),)
        w_rows = slab_rows(job, columns[slab], slab, sums[0], GATING)
        terms += (row_terms(job.scales, job.bias, expert, w_rows, SCALING),)
    for part in gl.static_range(PARTS):  # one register each, until the sums are done
        index = pairs_axis(ring, part, gl.BlockedLayout([1], [32], [4], [0]))
        pairs, rows = rows_at(job.order, job.top, first + index, index < count)
        factors += (pair_factors(job.scales, job.routing, pairs, rows, index < count, SCALING),)

    if SCALING == "mx":
        sums, cursor = decoded_and_summed(ring, job, expert, sums, columns, cursor, CONSUMER, GATING)
    else:
        sums, cursor = summed(ring, job, tile, sums, block_rows, cursor, CONSUMER, SLABS)

    for part in gl.static_range(PARTS):
        spread = gl.convert_layout(factors[part], gl.SliceLayout(0, sums[part].type.layout))[None, :]
        finished = ()
        for slab in gl.static_range(SLABS):
            values = finish(sums[slab * PARTS + part], spread, _laid_out(terms[slab], sums[part]))
            if GATING is None:
                values = values if ACT is None else activate(values, None, ACT)
                _store(ring, job, tile, values, columns[slab], part)
            else:
                finished += (values,)
        if GATING is not None:
            _store(ring, job, tile, activate(finished[0], finished[1], ACT), columns[0], part)
    return cursor


@gluon.jit
def _laid_out(terms: gl.tuple, like: gl.tensor) -> tuple:
    """The head and the tail hold a slab's rows in the same lanes, under layouts of different names."""
    same = ()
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
def _multiply(
    ring: Ring,
    job: Job,
    CONSUMER: gl.constexpr,
    SLABS: gl.constexpr,
    GATING: gl.constexpr,
    ACT: gl.constexpr,
    SCALING: gl.constexpr,
) -> None:
    total, cursor = gl.load(job.tiles), (gl.to_tensor(0), gl.to_tensor(0))
    for work in range(gl.program_id(0), total * job.strips, gl.num_programs(0)):
        tile = locate(work, job.tiles, total, job.strips, job.bands)
        if len(ring.parts) == 2 and tile[2] > ring.parts[0].shape[1]:
            cursor = _tile(ring, job, tile, cursor, CONSUMER, 2, SLABS, GATING, ACT, SCALING)
        else:
            cursor = _tile(ring, job, tile, cursor, CONSUMER, 1, SLABS, GATING, ACT, SCALING)
        if job.bands is not None:
            _report(job, work, total, SLABS * SLAB)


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
    HEAD: gl.constexpr,
    TAIL: gl.constexpr,
    SLABS: gl.constexpr,
    STAGES: gl.constexpr,
    GATING: gl.constexpr,
    ACT: gl.constexpr,
    SCALING: gl.constexpr,
    REGISTERS: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """`hopper_ring` finds the tensor map by this function's name and as its first parameter."""
    ring = new_ring(w.dtype, STAGES, SLABS, HEAD, TAIL, SCALING == "mx")
    strips = gl.cdiv(n, CONSUMERS * SLAB * (1 if GATING is not None else SLABS))
    job = Job(tiles, order, top, n, k, strips, out, scales, bias, routing, bands)
    prefetch_weights(ring, job, loads, SLABS, GATING)
    wait_for_inputs(DEPENDENT)
    gl.warp_specialize(
        [
            (load, (ring, job, a, loads, SLABS, GATING, SCALING)),
            (_multiply, (ring, job, 0, SLABS, GATING, ACT, SCALING)),
            (_multiply, (ring, job, 1, SLABS, GATING, ACT, SCALING)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
