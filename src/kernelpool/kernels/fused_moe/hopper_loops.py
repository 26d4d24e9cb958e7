"""A Hopper consumer's walk along K, for weights that wgmma reads as they are and for MXFP4."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from kernelpool.kernels.common import mxfp4_ptx
from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.common.hopper.consumers import settled
from kernelpool.kernels.common.hopper.epilogue import piece_layout
from kernelpool.kernels.fused_moe.epilogue import by_turns, group_scales, weight_rows
from kernelpool.kernels.fused_moe.hopper_ring import (
    CONSUMERS,
    SLAB,
    Job,
    Ring,
    advance,
    empty,
    full,
    pairs_axis,
)
from kernelpool.kernels.fused_moe.prepare import in_decoded_order
from kernelpool.kernels.fused_moe.routing import rows_at


@gluon.jit
def slab_rows(
    job: Job, column: gl.tensor, slab: int, like: gl.tensor, SLABS: gl.constexpr, GATING: gl.constexpr
) -> gl.tensor:
    """A slab's weight rows, as a column in the layout of `like`. The last stands in for any beyond it."""
    lanes, half = gl.arange(0, SLAB, gl.SliceLayout(1, like.type.layout)), slab
    if GATING is not None and SLABS == 1:
        lanes, half = by_turns(lanes)
    return weight_rows(gl.minimum(column + lanes, job.n - 1), half, job.n, GATING)[:, None]


@gluon.jit
def zeros(part: gl.shared_memory_descriptor) -> gl.tensor:
    SIZE: gl.constexpr = part.shape[1]
    DTYPE: gl.constexpr = gl.int32 if part.dtype.is_int() else gl.float32
    return gl.full([SLAB, SIZE], 0, DTYPE, piece_layout(SIZE, 1024 // part.dtype.primitive_bitwidth))


@gluon.jit
def summed(
    ring: Ring,
    job: Job,
    tile: gl.tuple,
    sums: gl.tuple,
    block_rows: gl.tuple,
    cursor: gl.tuple,
    CONSUMER: gl.constexpr,
    SLABS: gl.constexpr,
) -> tuple:
    """Add a tile's products to `sums`, which go by slab and then part. `block_rows` is for block scales."""
    expert, first, count, _ = tile
    stage, phase = cursor
    BK: gl.constexpr = ring.weights.shape[2]
    PARTS: gl.constexpr = len(sums) // SLABS
    # fp8 instructions keep about 14 bits of a sum, so each stage starts afresh and is added in fp32.
    PROMOTED: gl.constexpr = ring.weights.dtype.is_fp8()
    scale_rows: gl.tuple = ()
    for part in gl.static_range(PARTS if len(block_rows) else 0):
        index = gl.minimum(pairs_axis(ring, part, gl.SliceLayout(0, sums[part].type.layout)), count - 1)
        scale_rows += (rows_at(job.order, job.top, first + index, index >= 0)[1][None, :] * (job.k // BK),)
    for step in range(job.k // BK):
        of_a: gl.tuple = ()
        of_w: gl.tuple = ()
        updated: gl.tuple = ()
        for part in gl.static_range(len(scale_rows)):
            of_a += (gl.load(job.scales.a + step + scale_rows[part]),)
        for slab in gl.static_range(len(block_rows)):
            of_w += (gl.load(group_scales(job.scales, expert, block_rows[slab], step, "block")),)
        ptx.wait(full(ring, stage), phase)
        for slab in gl.static_range(SLABS):
            weights = ring.weights.index((stage * SLABS + slab) * CONSUMERS + CONSUMER)
            pending: gl.tuple = ()
            for part in gl.static_range(PARTS):
                right = ring.parts[part].index(ring.firsts[part] + stage).permute((1, 0))
                start = zeros(ring.parts[part]) if PROMOTED else sums[slab * PARTS + part]
                pending += (warpgroup_mma(weights, right, start, use_acc=not PROMOTED, is_async=True),)
            if PROMOTED:
                pending = settled(pending, 0)
                if slab == SLABS - 1:
                    ptx.arrive_as_warp(empty(ring, stage), stage, 1)
                for part in gl.static_range(PARTS):
                    product = pending[part] * (of_a[part] * of_w[slab]) if len(of_w) else pending[part]
                    updated += (sums[slab * PARTS + part] + product,)
            else:
                updated += pending
        if not PROMOTED:
            updated = settled(updated, 0)
            ptx.arrive_as_warp(empty(ring, stage), stage, 1)
        sums = updated
        stage, phase = advance(ring, stage, phase)
    return sums, (stage, phase)


@gluon.constexpr_function
def _quad_layout(each: int) -> gl.DistributedLinearLayout:
    """wgmma's rows, with a run of `each` columns for every lane of a quad."""
    registers = [[0, 1 << bit] for bit in range(each.bit_length() - 1)] + [[8, 0]]
    lanes = [[0, each], [0, 2 * each], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 4 * each])


@gluon.jit
def _exponents(job: Job, rows: gl.tuple, groups: gl.tensor) -> tuple:
    """Beyond K the activations are zero, and the weights must only be finite."""
    loaded: gl.tuple = ()
    for slab in gl.static_range(len(rows)):
        loaded += (gl.load(rows[slab] + groups * job.scales.group, groups < job.k // 32, other=0),)
    return loaded


@gluon.jit
def decoded_and_summed(
    ring: Ring,
    job: Job,
    expert: gl.tensor,
    sums: gl.tuple,
    columns: gl.tuple,
    cursor: gl.tuple,
    CONSUMER: gl.constexpr,
    GATING: gl.constexpr,
) -> tuple:
    """Each lane decodes two whole groups of a row in each step, straight into wgmma's left operand."""
    stage, phase = cursor
    SLABS: gl.constexpr = len(sums)
    groups = gl.arange(0, 8, gl.SliceLayout(0, _quad_layout(2)))[None, :]
    rows: gl.tuple = ()
    for slab in gl.static_range(SLABS):
        rows += (
            group_scales(
                job.scales, expert, slab_rows(job, columns[slab], slab, groups, SLABS, GATING), 0, "mx"
            ),
        )
    coming = _exponents(job, rows, groups)
    for step in range(gl.cdiv(job.k, 256)):
        exponents = coming
        updated: gl.tuple = ()
        coming = _exponents(job, rows, groups + 8 * (step + 1))
        ptx.wait(full(ring, stage), phase)
        right = ring.parts[0].index(ring.firsts[0] + stage).permute((1, 0))
        for slab in gl.static_range(SLABS):
            words = ring.weights.index((stage * SLABS + slab) * CONSUMERS + CONSUMER).load(_quad_layout(8))
            factors = mxfp4_ptx.factors_of(exponents[slab])
            factors = gl.join(factors, factors)
            factors = gl.join(factors, factors).reshape(words.shape)
            pairs = mxfp4_ptx.scaled_pairs(
                words, gl.convert_layout(factors, _quad_layout(8), assert_trivial=True)
            )
            left = in_decoded_order(mxfp4_ptx.values_of(pairs, False).reshape([SLAB, 256]))
            left = gl.convert_layout(
                left, gl.DotOperandLayout(0, sums[slab].type.layout, 2), assert_trivial=True
            )
            updated += (warpgroup_mma(left, right, sums[slab]),)
        ptx.arrive_as_warp(empty(ring, stage), stage, 1)
        sums = updated
        stage, phase = advance(ring, stage, phase)
    return sums, (stage, phase)
