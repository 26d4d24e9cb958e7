"""The Hopper projection's ring, and the warpgroup that fills it.

Its pieces are slabs of weights, by consumer and then by slab. Its parts are the head and the tail of a tile's
activations. With block scales each stage also has a word for each loader, below the ring's barriers.

`C` holds the constants that `hopper._launch` gives the kernel.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from kernelpool.kernels.common.dependent import prefetch
from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.common.hopper.ring import (
    PIECE_BYTES,
    PIECE_ROWS,
    ROW_BYTES,
    Ring,
    advance,
    await_room,
    full,
    init_barriers,
    matrices,
    new_ring,
    start,
)
from kernelpool.kernels.common.matmul.kernel import banded
from kernelpool.kernels.fused_moe.epilogue import by_turns, group_scales, weight_rows
from kernelpool.kernels.fused_moe.routing import locate, rows_at

SLAB = PIECE_ROWS
CONSUMERS = gl.constexpr(2)
LOADERS = gl.constexpr(128)  # threads
# A stage's block scales, one from each loader: those of the pairs, and from this one on those of the slabs.
FIRST_SLAB_SCALE = gl.constexpr(LOADERS - 4)
# Triton 3.6 has the longer name.
_copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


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
def set_up_ring(DTYPE: gl.constexpr, C: gl.constexpr) -> Ring:
    """A step is 128 bytes of each weight row. MXFP4 is seen as 32-bit words, and meets bf16."""
    A: gl.constexpr = gl.bfloat16 if C.scaling == "mx" else DTYPE
    BK: gl.constexpr = 8 * ROW_BYTES // (4 if C.scaling == "mx" else DTYPE.primitive_bitwidth)
    ring = new_ring(DTYPE, A, C.head, BK, C.stages, CONSUMERS, C.slabs)
    # Each loading warp's box, and each thread's copies. Every thread writes the same, which needs no branch.
    init_barriers(0, C.stages, LOADERS // 32 + LOADERS, CONSUMERS)
    ptx.publish_barriers()
    return ring.with_parts((ring.rights[0], matrices(A, C.stages, C.tail, BK))) if C.tail else ring


@gluon.jit
def scales_address(stage: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return full(0) - 4 * LOADERS * C.stages + 4 * LOADERS * stage


@gluon.jit
def pairs_axis(ring: Ring, PART: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The index within the tile of each pair of a part."""
    SIZE: gl.constexpr = ring.rights[PART].shape[1]
    return PART * ring.rights[0].shape[1] + gl.arange(0, SIZE, LAYOUT)


@gluon.jit
def first_column(strip: gl.tensor, consumer: int, slab: int, C: gl.constexpr) -> gl.tensor:
    """A gated consumer has its columns' gate and up rows in a slab each, or by turns of 8 in one."""
    if C.gating is None:
        return ((strip * CONSUMERS + consumer) * C.slabs + slab) * SLAB
    else:
        return (strip * CONSUMERS + consumer) * (C.slabs * SLAB // 2)


@gluon.jit
def slab_rows(
    job: Job, strip: gl.tensor, consumer: int, slab: int, like: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """A slab's weight rows, as a column in the layout of `like`. The last stands in for any beyond it."""
    lanes, half = gl.arange(0, SLAB, gl.SliceLayout(1, like.type.layout)), slab
    if C.gating is not None and C.slabs == 1:
        lanes, half = by_turns(lanes)
    columns = first_column(strip, consumer, slab, C) + lanes
    return weight_rows(gl.minimum(columns, job.n - 1), half, job.n, C.gating)[:, None]


@gluon.jit
def _weights_map() -> gl.tensor:
    return ptx.tensor_map("hopper_projection", 0)


@gluon.jit
def _boxes(job: Job, strip: gl.tensor, warp: gl.tensor, w_row: gl.tensor, C: gl.constexpr) -> tuple:
    """The first column and row of each box in the quarter of a stage's weights that a warp loads."""
    boxes: gl.tuple = ()
    for box in gl.static_range(4 if C.gating is not None and C.slabs == 1 else 1):
        column, row = 0 * warp, (strip * 4 + warp) * (C.slabs * SLAB // 2)
        if C.gating is not None:
            if C.slabs == 2:
                half, row = warp & 1, first_column(strip, warp >> 1, 0, C)
            else:
                half, row = box % 2, row // 2 + box // 2 * 8
            if C.gating == "halves":
                row += half * job.n
            else:  # the map's rows are a gate row and an up row, side by side
                column += half * w_row
        boxes += ((column, row),)
    return boxes


@gluon.jit
def prefetch_weights(ring: Ring, job: Job, loads: gl.tuple, C: gl.constexpr) -> None:
    """Start this block's first `loads.ahead` steps towards L2 while the launch before this one runs.

    The first projection can only guess that each expert has one tile. The second may read the list, which
    was complete before the first let anything start.
    """
    total = gl.load(job.tiles) if job.order is None else loads.experts
    warp, steps = ptx.warp(), gl.cdiv(job.k, ring.rights[0].shape[2])
    for step in range(loads.ahead):
        work = gl.program_id(0) + step // steps * gl.num_programs(0)
        if work < total * job.strips:
            if job.order is None:
                expert, _, _, strip = locate(work, job.tiles, total, job.strips, job.bands)
            else:
                expert, strip = banded(work, total, job.strips)
            boxes = _boxes(job, strip, warp, loads.w_row, C)
            for box in gl.static_range(len(boxes)):
                column = boxes[box][0] + step % steps * ring.lefts.shape[2]
                ptx.prefetch_box(_weights_map(), expert, boxes[box][1], column)


@gluon.jit
def _prefetch_scales(job: Job, expert: gl.tensor, strip: gl.tensor, C: gl.constexpr) -> None:
    """The consumers read these themselves, too late to hide a trip to memory."""
    lanes = gl.arange(0, CONSUMERS * SLAB, gl.BlockedLayout([1], [32], [4], [0]))
    for slab in gl.static_range(
        C.slabs if C.scaling == "mx" or (C.scaling == "row" and C.gating is None) else 0
    ):
        columns, half = first_column(strip, lanes // SLAB, slab, C) + lanes % SLAB, slab
        if C.gating is not None and C.slabs == 1:
            columns, half = first_column(strip, 0, 0, C) + lanes % SLAB, lanes // SLAB
        w_rows = weight_rows(columns, half, job.n, C.gating)
        rows = job.scales.w + expert * job.scales.expert + w_rows * job.scales.row
        if C.scaling == "mx":
            for group in range(0, job.k // 32, 64):
                prefetch(rows + group * job.scales.group, columns < job.n)
        else:
            prefetch(rows, (lanes % 8 == 0) & (columns < job.n))


@gluon.jit
def _block_scales(job: Job, tile: gl.tuple, BK: gl.constexpr, C: gl.constexpr) -> tuple:
    """Each loader's pointer to its first block scale, the stride along K, and whether it has any."""
    expert, first, count, strip = tile
    loader = gl.arange(0, LOADERS, gl.BlockedLayout([1], [32], [4], [0]))
    rows = rows_at(job.order, job.top, first + loader, loader < count)[1]
    piece = (loader - FIRST_SLAB_SCALE) & (CONSUMERS * C.slabs - 1)
    column = first_column(strip, piece // C.slabs, piece % C.slabs, C)
    w_rows = weight_rows(gl.minimum(column, job.n - 1), piece % C.slabs, job.n, C.gating)
    of_w, is_of_w = group_scales(job.scales, expert, w_rows, 0, "block"), loader >= FIRST_SLAB_SCALE
    pointers = gl.where(is_of_w, of_w, job.scales.a + rows * (job.k // BK))
    return loader, pointers, gl.where(is_of_w, job.scales.group, 1), is_of_w | (loader < count)


@gluon.jit
def load(ring: Ring, job: Job, a: gl.tuple, loads: gl.tuple, C: gl.constexpr) -> None:
    """Weights come by TMA. It cannot gather, so the activations come by cp.async."""
    BK: gl.constexpr = ring.rights[0].shape[2]
    QUARTER: gl.constexpr = ring.pieces * PIECE_BYTES // 4
    VECTOR: gl.constexpr = 128 // ring.rights[0].dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [4, 8], [4, 1], [1, 0])
    depth = gl.arange(0, BK, gl.SliceLayout(0, LAYOUT))[None, :]
    total, warp, cursor = gl.load(job.tiles), ptx.warp(), start(True)
    for work in range(gl.program_id(0), total * job.strips, gl.num_programs(0)):
        tile = locate(work, job.tiles, total, job.strips, job.bands)
        expert, first, count, strip = tile
        boxes = _boxes(job, strip, warp, loads.w_row, C)
        _prefetch_scales(job, expert, strip, C)
        if C.scaling == "block":
            loader, scales, scale_step, has_scale = _block_scales(job, tile, BK, C)
        starts: gl.tuple = ()
        for part in gl.static_range(len(ring.rights)):
            index = pairs_axis(ring, part, gl.SliceLayout(1, LAYOUT))
            rows = rows_at(job.order, job.top, first + index, index < count)[1]
            starts += (gl.where(index < count, rows, -1)[:, None] * a.row.to(gl.int32),)
        for step in range(gl.cdiv(job.k, BK)):
            stage = await_room(cursor)
            ptx.expect(full(stage), QUARTER)
            for box in gl.static_range(len(boxes)):
                to = ring.left_address(stage) + warp * QUARTER + box * (QUARTER // len(boxes))
                place = (boxes[box][0] + step * ring.lefts.shape[2], boxes[box][1], expert)
                ptx.load_box(to, _weights_map(), place, loads.once != 0, full(stage), warp, 1)
            # MXFP4's activations are padded with zeros to whole steps.
            in_k = True if C.scaling == "mx" else depth < job.k - step * BK
            for part in gl.static_range(len(ring.rights)):
                source = a.at + (step * BK + depth + starts[part])
                _copy_async(ring.rights[part].index(stage), source, (starts[part] >= 0) & in_k)
            if C.scaling == "block":
                ptx.copy_word(scales_address(stage, C) + 4 * loader, scales + step * scale_step, has_scale)
            ptx.arrive_after_copies(full(stage))
            cursor = advance(cursor, ring.stages)
    ptx.finish_copies()
