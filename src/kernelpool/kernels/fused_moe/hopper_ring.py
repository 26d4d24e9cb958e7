"""The Hopper projection's ring of stages in shared memory, and the warpgroup that fills it."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from kernelpool.kernels.common.dependent import prefetch
from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.common.hopper.kernel import view
from kernelpool.kernels.common.matmul.kernel import banded
from kernelpool.kernels.fused_moe.epilogue import weight_rows
from kernelpool.kernels.fused_moe.routing import locate, rows_at

SLAB = gl.constexpr(64)  # the weight rows of one wgmma
CONSUMERS = gl.constexpr(2)
# Triton 3.6 has the longer name.
_copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Ring(NamedTuple):
    """Views of one arena, which holds every stage's slabs, then the heads, the tails and the barriers."""

    arena: Any
    weights: Any  # by stage, slab and consumer
    parts: Any  # the head and, if there is one, the tail
    firsts: Any  # the index of each part's first stage in its view
    stages: Any


class Job(NamedTuple):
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
    bands: Any  # see `combine`; None if that runs afterwards


@gluon.jit
def new_ring(
    DTYPE: gl.constexpr,
    STAGES: gl.constexpr,
    SLABS: gl.constexpr,
    HEAD: gl.constexpr,
    TAIL: gl.constexpr,
    MXFP4: gl.constexpr,
) -> Ring:
    """A step is 128 bytes of each weight row. MXFP4 is seen as 32-bit words, and meets bf16."""
    W: gl.constexpr = gl.int32 if MXFP4 else DTYPE
    A: gl.constexpr = gl.bfloat16 if MXFP4 else DTYPE
    WIDER: gl.constexpr = 4 if MXFP4 else 1
    BK: gl.constexpr = WIDER * 1024 // A.primitive_bitwidth
    ROWS: gl.constexpr = CONSUMERS * SLABS * SLAB // WIDER  # the weights' room, in rows of activations
    KIB: gl.constexpr = STAGES * (ROWS + HEAD + TAIL) * WIDER // 8 + 1
    gl.static_assert(ROWS % HEAD == 0)
    # As by far the largest allocation it starts at `ptx.shared_start()`, by which TMA addresses it.
    arena = gl.allocate_shared_memory(gl.int8, [KIB, 8, 128], gl.NVMMASharedLayout(128, 8, 2))
    parts: gl.tuple = (view(arena, A, HEAD, BK, 2),)
    firsts: gl.tuple = (STAGES * ROWS // HEAD,)
    if TAIL:
        parts += (view(arena, A, TAIL, BK, 2),)
        firsts += (STAGES * (ROWS + HEAD) // TAIL,)
    ring = Ring(arena, view(arena, W, SLAB, 1024 // W.primitive_bitwidth, 2), parts, firsts, STAGES)
    for stage in gl.static_range(STAGES):  # every thread writes the same, which needs no branch
        ptx.init_barrier(full(ring, stage), 4 + 128)  # each loading warp's box, and each thread's copies
        ptx.init_barrier(empty(ring, stage), 4 * CONSUMERS)
    ptx.publish_barriers()
    return ring


@gluon.jit
def full(ring: Ring, stage: gl.tensor) -> gl.tensor:
    return ptx.shared_start() + ((ring.arena.shape[0] - 1) * 1024 + 16 * stage)


@gluon.jit
def empty(ring: Ring, stage: gl.tensor) -> gl.tensor:
    return full(ring, stage) + 8


@gluon.jit
def advance(ring: Ring, stage: gl.tensor, phase: gl.tensor) -> tuple:
    wraps = stage + 1 == ring.stages
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def pairs_axis(ring: Ring, PART: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The index within the tile of each pair of a part."""
    SIZE: gl.constexpr = ring.parts[PART].shape[1]
    return PART * ring.parts[0].shape[1] + gl.arange(0, SIZE, LAYOUT)


@gluon.jit
def first_column(
    strip: gl.tensor, consumer: int, slab: int, SLABS: gl.constexpr, GATING: gl.constexpr
) -> gl.tensor:
    """A gated consumer has its columns' gate and up rows in a slab each, or by turns of 8 in one."""
    if GATING is None:
        return ((strip * SLABS + slab) * CONSUMERS + consumer) * SLAB
    else:
        return (strip * CONSUMERS + consumer) * (SLABS * SLAB // 2)


@gluon.jit
def _weights_map() -> gl.tensor:
    text: gl.constexpr = "mov.u64 $0, hopper_projection_param_0; cvta.param.u64 $0, $0;"
    return gl.inline_asm_elementwise(text, "=l", [], gl.int64, is_pure=True, pack=1)


@gluon.jit
def _warp() -> gl.tensor:
    """Asked in a loop, or in a worker partition, this would cost the whole kernel its uniform registers."""
    text: gl.constexpr = (
        "{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 5; shfl.sync.idx.b32 $0, t, 0, 31, -1; }"
    )
    return gl.inline_asm_elementwise(text, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _boxes(
    job: Job, strip: gl.tensor, warp: gl.tensor, w_row: gl.tensor, SLABS: gl.constexpr, GATING: gl.constexpr
) -> tuple:
    """The first column and row of each box in the quarter of a stage's weights that a warp loads."""
    boxes: gl.tuple = ()
    for box in gl.static_range(4 if GATING is not None and SLABS == 1 else 1):
        column, row = 0 * warp, (strip * 4 + warp) * (SLABS * SLAB // 2)
        if GATING is not None:
            if SLABS == 2:
                half, row = warp >> 1, first_column(strip, warp & 1, 0, SLABS, GATING)
            else:
                half, row = box % 2, row // 2 + box // 2 * 8
            if GATING == "halves":
                row += half * job.n
            else:  # the map's rows are a gate row and an up row, side by side
                column += half * w_row
        boxes += ((column, row),)
    return boxes


@gluon.jit
def prefetch_weights(
    ring: Ring, job: Job, loads: gl.tuple, SLABS: gl.constexpr, GATING: gl.constexpr
) -> None:
    """Start this block's first `loads.ahead` steps towards L2 while the launch before this one runs.

    The first projection can only guess that each expert has one tile. The second may read the list, which
    was complete before the first let anything start.
    """
    total = gl.load(job.tiles) if job.order is None else loads.experts
    warp, steps = _warp(), gl.cdiv(job.k, ring.parts[0].shape[2])
    for step in range(loads.ahead):
        work = gl.program_id(0) + step // steps * gl.num_programs(0)
        if work < total * job.strips:
            if job.order is None:
                expert, _, _, strip = locate(work, job.tiles, total, job.strips, job.bands)
            else:
                expert, strip = banded(work, total, job.strips)
            boxes = _boxes(job, strip, warp, loads.w_row, SLABS, GATING)
            for box in gl.static_range(len(boxes)):
                column = boxes[box][0] + step % steps * ring.weights.shape[2]
                ptx.prefetch_box(_weights_map(), expert, boxes[box][1], column)


@gluon.jit
def _prefetch_scales(
    job: Job,
    expert: gl.tensor,
    strip: gl.tensor,
    SLABS: gl.constexpr,
    GATING: gl.constexpr,
    SCALING: gl.constexpr,
) -> None:
    """The consumers read these themselves, too late to hide a trip to memory."""
    lanes = gl.arange(0, CONSUMERS * SLAB, gl.BlockedLayout([1], [32], [4], [0]))
    for slab in gl.static_range(SLABS if SCALING == "mx" or (SCALING == "row" and GATING is None) else 0):
        columns, half = first_column(strip, 0, slab, SLABS, GATING) + lanes, slab
        if GATING is not None and SLABS == 1:
            columns, half = columns - lanes // SLAB * SLAB, lanes // SLAB
        rows = (
            job.scales.w
            + expert * job.scales.expert
            + weight_rows(columns, half, job.n, GATING) * job.scales.row
        )
        if SCALING == "mx":
            for group in range(0, job.k // 32, 64):
                prefetch(rows + group * job.scales.group, columns < job.n)
        else:
            prefetch(rows, (lanes % 8 == 0) & (columns < job.n))


@gluon.jit
def load(
    ring: Ring,
    job: Job,
    a: gl.tuple,
    loads: gl.tuple,
    SLABS: gl.constexpr,
    GATING: gl.constexpr,
    SCALING: gl.constexpr,
) -> None:
    """Weights come by TMA. It cannot gather, so the activations come by cp.async."""
    BK: gl.constexpr = ring.parts[0].shape[2]
    QUARTER: gl.constexpr = SLABS * SLAB // 2 * 128
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 128 // ring.parts[0].dtype.primitive_bitwidth], [4, 8], [4, 1], [1, 0]
    )
    depth = gl.arange(0, BK, gl.SliceLayout(0, LAYOUT))[None, :]
    total, warp = gl.load(job.tiles), _warp()
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    for work in range(gl.program_id(0), total * job.strips, gl.num_programs(0)):
        expert, first, count, strip = locate(work, job.tiles, total, job.strips, job.bands)
        boxes = _boxes(job, strip, warp, loads.w_row, SLABS, GATING)
        _prefetch_scales(job, expert, strip, SLABS, GATING, SCALING)
        starts: gl.tuple = ()
        for part in gl.static_range(len(ring.parts)):
            index = pairs_axis(ring, part, gl.SliceLayout(1, LAYOUT))
            rows = rows_at(job.order, job.top, first + index, index < count)[1]
            starts += (gl.where(index < count, rows, -1)[:, None] * a.row.to(gl.int32),)
        for step in range(gl.cdiv(job.k, BK)):
            ptx.wait(empty(ring, stage), phase)
            ptx.expect(full(ring, stage), QUARTER)
            for box in gl.static_range(len(boxes)):
                to = ptx.shared_start() + (4 * stage + warp) * QUARTER + box * (QUARTER // len(boxes))
                place = (boxes[box][0] + step * ring.weights.shape[2], boxes[box][1], expert)
                ptx.load_box(to, _weights_map(), place, loads.once != 0, full(ring, stage), warp, 1)
            for part in gl.static_range(len(ring.parts)):
                target = ring.parts[part].index(ring.firsts[part] + stage)
                _copy_async(target, a.at + (step * BK + depth + starts[part]), starts[part] >= 0)
            ptx.arrive_after_copies(full(ring, stage))
            stage, phase = advance(ring, stage, phase)
    ptx.finish_copies()
