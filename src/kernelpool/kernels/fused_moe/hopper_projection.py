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
from kernelpool.kernels.fused_moe.epilogue import Terms, activate, finish, pair_factors, weight_rows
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
    a: gl.tensor,
    a_row: gl.tensor,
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
            starts += (gl.where(index < count, rows, -1)[:, None] * a_row,)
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
                    target, a + at + depth + starts[part], starts[part] >= 0
                )
            async_copy.mbarrier_arrive(full, increment_count=False)
            stage, phase = _advance(ring, stage, phase)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.constexpr_function
def _sum_layout(pairs: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, pairs, 256 // dtype.primitive_bitwidth])


@gluon.jit
def _zeros(part: gl.shared_memory_descriptor) -> gl.tensor:
    SIZE: gl.constexpr = part.shape[1]
    DTYPE: gl.constexpr = gl.int32 if part.dtype.is_int() else gl.float32
    return gl.full([SLAB, SIZE], 0, DTYPE, _sum_layout(SIZE, part.dtype))


@gluon.jit
def _pairs_axis(ring: _Ring, PART: gl.constexpr, like: gl.tensor) -> gl.tensor:
    size: gl.constexpr = like.shape[1]
    LAYOUT: gl.constexpr = like.type.layout
    return (PART * ring.parts[0].shape[1] + gl.arange(0, size, gl.SliceLayout(0, LAYOUT)))[None, :]


@gluon.jit
def _slab_rows(job: _Job, column: gl.tensor, slab: int, like: gl.tensor, GATING: gl.constexpr) -> gl.tensor:
    columns = gl.minimum(column + gl.arange(0, SLAB, gl.SliceLayout(1, like.type.layout)), job.n - 1)
    return weight_rows(columns, slab, job.n, GATING)[:, None]


@gluon.jit
def _store(
    ring: _Ring, job: _Job, out: gl.tensor, values: gl.tensor, first: gl.tensor, count: gl.tensor, column: gl.tensor, PART: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    values = gl.convert_layout(values.to(out.dtype.element_ty), LAYOUT)
    index = _pairs_axis(ring, PART, values)
    columns = column + gl.arange(0, SLAB, gl.SliceLayout(1, LAYOUT))[:, None]
    gl.store(
        out + first.to(gl.int64) * job.n + (index * job.n + columns),
        values,
        (index < count) & (columns < job.n),
    )


@gluon.jit
def _tile(
    ring: _Ring,
    job: _Job,
    terms: Terms,
    out: gl.tensor,
    located: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    CONSUMER: gl.constexpr,
    PARTS: gl.constexpr,
    SLABS: gl.constexpr,
    GATING: gl.constexpr,
    ACT: gl.constexpr,
    SCALING: gl.constexpr,
) -> tuple:
    expert, first, count, strip = located
    BK: gl.constexpr = ring.weights.shape[2]
    # fp8 instructions keep about 14 bits of a sum, so each stage starts afresh and is added in fp32.
    PROMOTED: gl.constexpr = ring.weights.dtype.is_fp8()
    sums, scale_rows = (), ()  # sums are by slab, then part
    for each in gl.static_range(SLABS * PARTS):
        sums += (_zeros(ring.parts[each % PARTS]),)
    if SCALING == "block":
        for part in gl.static_range(PARTS):
            index = gl.minimum(_pairs_axis(ring, part, sums[part]), count - 1)
            scale_rows += (rows_at(job.order, job.top, first + index, index >= 0)[1] * (job.k // BK),)

    for step in range(job.k // BK):
        a_scales, updated = (), ()
        for part in gl.static_range(len(scale_rows)):
            a_scales += (gl.load(terms.a_scale + step + scale_rows[part]),)
        mbarrier.wait(ring.full.index(stage), phase)
        for slab in gl.static_range(SLABS):
            weights = ring.weights.index((stage * CONSUMERS + CONSUMER) * SLABS + slab)
            pending = ()
            for part in gl.static_range(PARTS):
                right = ring.parts[part].index(stage).permute((1, 0))
                start = _zeros(ring.parts[part]) if PROMOTED else sums[slab * PARTS + part]
                pending += (warpgroup_mma(weights, right, start, use_acc=not PROMOTED, is_async=True),)
            if PROMOTED:
                if SCALING == "block":
                    row = weight_rows(
                        gl.minimum(_first_column(strip, CONSUMER, slab, SLABS, GATING), job.n - 1),
                        slab,
                        job.n,
                        GATING,
                    )
                    w_scale = gl.load(
                        terms.w_scale
                        + expert * terms.scale_expert
                        + row // BK * terms.scale_row
                        + step * terms.scale_group
                    )
                pending = _settled(pending)
                if slab == SLABS - 1:
                    mbarrier.arrive(ring.empty.index(stage))
                for part in gl.static_range(PARTS):
                    product = (
                        pending[part] * (a_scales[part] * w_scale) if SCALING == "block" else pending[part]
                    )
                    updated += (sums[slab * PARTS + part] + product,)
            else:
                updated += pending
        if not PROMOTED:
            updated = _settled(updated)
            mbarrier.arrive(ring.empty.index(stage))
        sums = updated
        stage, phase = _advance(ring, stage, phase)

    for part in gl.static_range(PARTS):
        index = _pairs_axis(ring, part, sums[part])
        pairs, rows = rows_at(job.order, job.top, first + index, index < count)
        factors = pair_factors(terms, pairs, rows, index < count, SCALING == "row")
        finished = ()
        for slab in gl.static_range(SLABS):
            column = _first_column(strip, CONSUMER, slab, SLABS, GATING)
            w_rows = _slab_rows(job, column, slab, sums[part], GATING)
            finished += (finish(sums[slab * PARTS + part], factors, terms, expert, w_rows, SCALING == "row"),)
            if GATING is None:
                values = activate(finished[slab], None, ACT) if ACT is not None else finished[slab]
                _store(ring, job, out, values, first, count, column, part)
        if GATING is not None:
            _store(ring, job, out, activate(finished[0], finished[1], ACT), first, count, column, part)
    return stage, phase


@gluon.jit
def _settled(pending: gl.tuple) -> tuple:
    done = warpgroup_mma_wait(0, deps=pending)
    return (done,) if len(pending) == 1 else done


@gluon.jit
def _multiply(
    ring: _Ring,
    job: _Job,
    terms: Terms,
    out: gl.tensor,
    CONSUMER: gl.constexpr,
    SLABS: gl.constexpr,
    GATING: gl.constexpr,
    ACT: gl.constexpr,
    SCALING: gl.constexpr,
) -> None:
    total = gl.load(job.tiles)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for work in range(gl.program_id(0), total * job.strips, gl.num_programs(0)):
        tile = locate(work, job.tiles, total, job.strips)
        if len(ring.parts) == 2 and tile[2] > ring.parts[0].shape[1]:
            stage, phase = _tile(
                ring, job, terms, out, tile, stage, phase, CONSUMER, 2, SLABS, GATING, ACT, SCALING
            )
        else:
            stage, phase = _tile(
                ring, job, terms, out, tile, stage, phase, CONSUMER, 1, SLABS, GATING, ACT, SCALING
            )


@gluon.jit
def hopper_projection(
    w: tma.tensor_descriptor,
    a: gl.tensor,
    out: gl.tensor,
    tiles: gl.tensor,
    order: gl.tensor,
    a_scale: gl.tensor,
    w_scale: gl.tensor,
    bias: gl.tensor,
    routing: gl.tensor,
    n: int,
    k: int,
    top: int,
    a_row: int,
    w_row: int,
    scale_expert: int,
    scale_row: int,
    scale_group: int,
    bias_expert: int,
    bias_kind: int,
    routing_kind: int,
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
        mbarrier.init(
            ring.full.index(stage), 1 + _WARPGROUP
        )  # the TMA's byte count, and each thread's copies
        mbarrier.init(ring.empty.index(stage), CONSUMERS)
    strips = gl.cdiv(n, CONSUMERS * SLAB * (1 if GATING is not None else SLABS))
    job = _Job(tiles, order, top, n, k, strips)
    terms = Terms(
        a_scale,
        w_scale,
        scale_expert,
        scale_row,
        scale_group,
        bias,
        bias_expert,
        bias_kind,
        routing,
        routing_kind,
    )
    wait_for_inputs(DEPENDENT)
    gl.warp_specialize(
        [
            (_multiply, (ring, job, terms, out, 0, SLABS, GATING, ACT, SCALING)),
            (_multiply, (ring, job, terms, out, 1, SLABS, GATING, ACT, SCALING)),
            (_load, (ring, job, a, a_row, w, w_row, SLABS, GATING)),
        ],
        [4, 4],
        [REGISTERS, 504 - 2 * REGISTERS],
    )
