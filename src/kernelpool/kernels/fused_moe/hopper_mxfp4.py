"""A Hopper consumer's walk along K for MXFP4 weights, which wgmma cannot read as they are."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from kernelpool.kernels.common import mxfp4_ptx
from kernelpool.kernels.common.hopper.loops import zeros
from kernelpool.kernels.common.hopper.ring import Ring, advance, await_loads
from kernelpool.kernels.fused_moe.epilogue import group_scales
from kernelpool.kernels.fused_moe.hopper_ring import SLAB, Job, slab_rows
from kernelpool.kernels.fused_moe.prepare import in_decoded_order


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
def _decoded(words: gl.tensor, exponents: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Each lane decodes two whole groups of a row, straight into the left operand for sums `like` these."""
    factors = mxfp4_ptx.factors_of(exponents)
    factors = gl.join(factors, factors)
    factors = gl.join(factors, factors).reshape(words.shape)
    pairs = mxfp4_ptx.scaled_pairs(words, gl.convert_layout(factors, words.type.layout, assert_trivial=True))
    values = in_decoded_order(mxfp4_ptx.values_of(pairs, False).reshape([SLAB, 256]))
    return gl.convert_layout(values, gl.DotOperandLayout(0, like.type.layout, 2), assert_trivial=True)


@gluon.jit
def decoded_and_summed(
    ring: Ring, cursor: gl.tuple, job: Job, tile: gl.tuple, CONSUMER: gl.constexpr, C: gl.constexpr
) -> tuple:
    """As `loops.summed`, for a ring with one part."""
    groups = gl.arange(0, 8, gl.SliceLayout(0, _quad_layout(2)))[None, :]
    rows: gl.tuple = ()
    for slab in gl.static_range(C.slabs):
        rows += (
            group_scales(job.scales, tile[0], slab_rows(job, tile[3], CONSUMER, slab, groups, C), 0, "mx"),
        )
    sums, coming = zeros(ring, C.slabs), _exponents(job, rows, groups)
    for step in range(gl.cdiv(job.k, 256)):
        exponents = coming
        updated: gl.tuple = ()
        coming = _exponents(job, rows, groups + 8 * (step + 1))
        stage = await_loads(cursor)
        for slab in gl.static_range(C.slabs):
            words = ring.left(stage, CONSUMER * C.slabs + slab).load(_quad_layout(8))
            weights = _decoded(words, exponents[slab], sums[slab])
            updated += (warpgroup_mma(weights, ring.right(stage, 0), sums[slab]),)
        ring.release(stage)
        sums, cursor = updated, advance(cursor, ring.stages)
    return sums, cursor
