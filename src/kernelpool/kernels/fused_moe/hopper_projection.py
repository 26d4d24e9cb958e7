"""The experts' GEMM on Hopper: one block on each SM, with a loading warpgroup and two that multiply.

The weights are the left operand, in slabs of 64 rows, so the pairs lie along the instruction's free N. A
tile has a head and a short tail of pairs: an expert a little over the head's size still takes one pass.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.hopper.epilogue import piece_layout
from kernelpool.kernels.fused_moe.epilogue import (
    activate,
    finish,
    group_scales,
    pair_factors,
    row_terms,
    weight_rows,
)
from kernelpool.kernels.fused_moe.routing import locate, rows_at

SLAB = gl.constexpr(64)
CONSUMERS = gl.constexpr(2)
_WARPGROUP = gl.constexpr(128)


class _Ring(NamedTuple):
    weights: Any  # [stage * consumer * slab, SLAB, BK]
    parts: Any  # the head and, if there is one, the tail: each [stage, pairs, BK]
    full: Any
    empty: Any


class _Job(NamedTuple):
    tiles: Any
    order: Any  # None where the activations are already in sorted order
    top: Any
    n: Any
    k: Any
    strips: Any
    out: Any
    scales: Any
    bias: Any
    routing: Any


@gluon.jit
def _first_column(
    strip: gl.tensor, consumer: int, slab: int, SLABS: gl.constexpr, GATING: gl.constexpr
) -> gl.tensor:
    """A gated consumer's two slabs are the gate and up rows of the same output columns."""
    index = strip * CONSUMERS + consumer
    return (index if GATING is not None else index * SLABS + slab) * SLAB


@gluon.jit
def _advance(ring: _Ring, stage: gl.tensor, phase: gl.tensor) -> tuple:
    wraps = stage + 1 == ring.full.shape[0]
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _load(
    ring: _Ring,
    job: _Job,
    a: gl.tuple,
    w: tma.tensor_descriptor,
    w_row: gl.tensor,
    SLABS: gl.constexpr,
    GATING: gl.constexpr,
) -> None:
    """Weights come by TMA. It cannot gather, so the activations come by cp.async."""
    BK: gl.constexpr = w.block_type.shape[1]
    LANES: gl.constexpr = 128 // w.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, LANES], [4, 8], [4, 1], [1, 0])
    depth = gl.arange(0, BK, gl.SliceLayout(0, LAYOUT))[None, :]
    total = gl.load(job.tiles)
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    for work in range(gl.program_id(0), total * job.strips, gl.num_programs(0)):
        expert, first, count, strip = locate(work, job.tiles, total, job.strips)
        starts = ()
        for part in gl.static_range(len(ring.parts)):
            index = part * ring.parts[0].shape[1] + gl.arange(
                0, ring.parts[part].shape[1], gl.SliceLayout(1, LAYOUT)
            )
            rows = rows_at(job.order, job.top, first + index, index < count)[1]
            starts += (gl.where(index < count, rows, -1)[:, None] * a.row.to(gl.int32),)
        for at in range(0, job.k, BK):
            mbarrier.wait(ring.empty.index(stage), phase)
            full = ring.full.index(stage)
            mbarrier.expect(full, CONSUMERS * SLABS * w.block_type.nbytes)
            for box in gl.static_range(CONSUMERS * SLABS):
                row = _first_column(strip, box // SLABS, box % SLABS, SLABS, GATING)
                if GATING == "halves":
                    corner = [(2 * expert + box % SLABS) * job.n + row, at]
                elif GATING == "interleaved":  # the map's rows are a gate row and an up row, side by side
                    corner = [expert * job.n + row, box % SLABS * w_row + at]
                else:
                    corner = [expert * job.n + row, at]
                tma.async_copy_global_to_shared(
                    w, corner, full, ring.weights.index(stage * CONSUMERS * SLABS + box)
                )
            for part in gl.static_range(len(ring.parts)):
                target = ring.parts[part].index(stage)
                async_copy.async_copy_global_to_shared(
                    target, a.at + at + depth + starts[part], starts[part] >= 0
                )
            async_copy.mbarrier_arrive(full, increment_count=False)
            stage, phase = _advance(ring, stage, phase)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _zeros(part: gl.shared_memory_descriptor) -> gl.tensor:
    SIZE: gl.constexpr = part.shape[1]
    DTYPE: gl.constexpr = gl.int32 if part.dtype.is_int() else gl.float32
    return gl.full([SLAB, SIZE], 0, DTYPE, piece_layout(SIZE, 1024 // part.dtype.primitive_bitwidth))


@gluon.jit
def _pairs_axis(ring: _Ring, PART: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The index within the tile of each pair of a part."""
    SIZE: gl.constexpr = ring.parts[PART].shape[1]
    return PART * ring.parts[0].shape[1] + gl.arange(0, SIZE, LAYOUT)


@gluon.jit
def _settled(pending: gl.tuple) -> tuple:
    done = warpgroup_mma_wait(0, deps=pending)
    return (done,) if len(pending) == 1 else done


@gluon.jit
def _sum(
    ring: _Ring,
    job: _Job,
    tile: gl.tuple,
    sums: gl.tuple,
    block_rows: gl.tuple,
    cursor: gl.tuple,
    CONSUMER: gl.constexpr,
) -> tuple:
    """Add a tile's products to `sums`, which go by slab and then part. `block_rows` is for block scales."""
    expert, first, count, _ = tile
    stage, phase = cursor
    BK: gl.constexpr = ring.weights.shape[2]
    SLABS: gl.constexpr = ring.weights.shape[0] // ring.full.shape[0] // CONSUMERS
    PARTS: gl.constexpr = len(sums) // SLABS
    # fp8 instructions keep about 14 bits of a sum, so each stage starts afresh and is added in fp32.
    PROMOTED: gl.constexpr = ring.weights.dtype.is_fp8()
    scale_rows = ()
    for part in gl.static_range(PARTS if len(block_rows) else 0):
        index = gl.minimum(_pairs_axis(ring, part, gl.SliceLayout(0, sums[part].type.layout)), count - 1)
        scale_rows += (rows_at(job.order, job.top, first + index, index >= 0)[1][None, :] * (job.k // BK),)
    for step in range(job.k // BK):
        of_a, of_w, updated = (), (), ()
        for part in gl.static_range(len(scale_rows)):
            of_a += (gl.load(job.scales.a + step + scale_rows[part]),)
        for slab in gl.static_range(len(block_rows)):
            of_w += (gl.load(group_scales(job.scales, expert, block_rows[slab], step, "block")),)
        mbarrier.wait(ring.full.index(stage), phase)
        for slab in gl.static_range(SLABS):
            weights, pending = ring.weights.index((stage * CONSUMERS + CONSUMER) * SLABS + slab), ()
            for part in gl.static_range(PARTS):
                right = ring.parts[part].index(stage).permute((1, 0))
                start = _zeros(ring.parts[part]) if PROMOTED else sums[slab * PARTS + part]
                pending += (warpgroup_mma(weights, right, start, use_acc=not PROMOTED, is_async=True),)
            if PROMOTED:
                pending = _settled(pending)
                if slab == SLABS - 1:
                    mbarrier.arrive(ring.empty.index(stage))
                for part in gl.static_range(PARTS):
                    product = pending[part] * (of_a[part] * of_w[slab]) if len(of_w) else pending[part]
                    updated += (sums[slab * PARTS + part] + product,)
            else:
                updated += pending
        if not PROMOTED:
            updated = _settled(updated)
            mbarrier.arrive(ring.empty.index(stage))
        sums = updated
        stage, phase = _advance(ring, stage, phase)
    return sums, (stage, phase)


@gluon.jit
def _store(
    ring: _Ring, job: _Job, tile: gl.tuple, values: gl.tensor, column: gl.tensor, PART: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    values = gl.convert_layout(values.to(job.out.dtype.element_ty), LAYOUT)
    index = _pairs_axis(ring, PART, gl.SliceLayout(0, LAYOUT))[None, :]
    columns = column + gl.arange(0, SLAB, gl.SliceLayout(1, LAYOUT))[:, None]
    start = job.out + tile[1].to(gl.int64) * job.n
    gl.store(start + (index * job.n + columns), values, (index < tile[2]) & (columns < job.n))


@gluon.jit
def _tile(
    ring: _Ring,
    job: _Job,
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
        columns += (_first_column(strip, CONSUMER, slab, SLABS, GATING),)
        for part in gl.static_range(PARTS):
            sums += (_zeros(ring.parts[part]),)
        if SCALING == "block":  # a slab lies within one block
            block_rows += (weight_rows(gl.minimum(columns[slab], job.n - 1), slab, job.n, GATING),)
        lanes = gl.minimum(
            columns[slab] + gl.arange(0, SLAB, gl.SliceLayout(1, sums[0].type.layout)), job.n - 1
        )
        terms += (
            row_terms(
                job.scales, job.bias, expert, weight_rows(lanes, slab, job.n, GATING)[:, None], SCALING
            ),
        )
    for part in gl.static_range(PARTS):  # one register each, until the sums are done
        index = _pairs_axis(ring, part, gl.BlockedLayout([1], [32], [4], [0]))
        pairs, rows = rows_at(job.order, job.top, first + index, index < count)
        factors += (pair_factors(job.scales, job.routing, pairs, rows, index < count, SCALING),)

    sums, cursor = _sum(ring, job, tile, sums, block_rows, cursor, CONSUMER)

    for part in gl.static_range(PARTS):
        spread, finished = (
            gl.convert_layout(factors[part], gl.SliceLayout(0, sums[part].type.layout))[None, :],
            (),
        )
        for slab in gl.static_range(SLABS):
            values = finish(sums[slab * PARTS + part], spread, _laid_out(terms[slab], sums[part]))
            if GATING is None:
                _store(
                    ring,
                    job,
                    tile,
                    values if ACT is None else activate(values, None, ACT),
                    columns[slab],
                    part,
                )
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
def _multiply(
    ring: _Ring,
    job: _Job,
    CONSUMER: gl.constexpr,
    SLABS: gl.constexpr,
    GATING: gl.constexpr,
    ACT: gl.constexpr,
    SCALING: gl.constexpr,
) -> None:
    total, cursor = gl.load(job.tiles), (gl.to_tensor(0), gl.to_tensor(0))
    for work in range(gl.program_id(0), total * job.strips, gl.num_programs(0)):
        tile = locate(work, job.tiles, total, job.strips)
        if len(ring.parts) == 2 and tile[2] > ring.parts[0].shape[1]:
            cursor = _tile(ring, job, tile, cursor, CONSUMER, 2, SLABS, GATING, ACT, SCALING)
        else:
            cursor = _tile(ring, job, tile, cursor, CONSUMER, 1, SLABS, GATING, ACT, SCALING)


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
    w_row: int,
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
    BK: gl.constexpr = w.block_type.shape[1]
    parts = (gl.allocate_shared_memory(w.dtype, [STAGES, HEAD, BK], w.layout),)
    if TAIL:
        parts += (gl.allocate_shared_memory(w.dtype, [STAGES, TAIL, BK], w.layout),)
    ring = _Ring(
        gl.allocate_shared_memory(w.dtype, [STAGES * CONSUMERS * SLABS, SLAB, BK], w.layout),
        parts,
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), 1 + _WARPGROUP)  # the TMA, and each thread's copies
        mbarrier.init(ring.empty.index(stage), CONSUMERS)
    strips = gl.cdiv(n, CONSUMERS * SLAB * (1 if GATING is not None else SLABS))
    job = _Job(tiles, order, top, n, k, strips, out, scales, bias, routing)
    wait_for_inputs(DEPENDENT)
    gl.warp_specialize(
        [
            (_multiply, (ring, job, 0, SLABS, GATING, ACT, SCALING)),
            (_multiply, (ring, job, 1, SLABS, GATING, ACT, SCALING)),
            (_load, (ring, job, a, w, w_row, SLABS, GATING)),
        ],
        [4, 4],
        [REGISTERS, 504 - 2 * REGISTERS],
    )
