"""Hopper, for small outputs: a block has one tile, and many warps work on it.

The sums are [rows of w, rows of x], so a few rows of x waste little of the matrix unit. A warp has 16 rows of
w. Within a block, `parts` teams of warps take K's steps in turn; across blocks, `split` divide K and `share`
load one tile of x between them. Scalars here may differ from thread to thread.
"""

from dataclasses import dataclass

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.language import debug_barrier

from kernelpool.kernels.common import mxfp4_ptx
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.hopper import ptx, ring, schedule
from kernelpool.kernels.gemm_a16w4 import hopper_codes as codes
from kernelpool.kernels.gemm_a16w4 import hopper_weights as weights
from kernelpool.kernels.gemm_a16w4 import teams_ring as stages
from kernelpool.kernels.gemm_a16w4.early import prefetch_rows
from kernelpool.kernels.gemm_a16w4.hopper_weights import CHUNK
from kernelpool.kernels.gemm_a16w4.teams_epilogue import finish


@dataclass(frozen=True)
class Geometry:
    bm: int
    bn: int
    bk: int
    stages: int  # of each team
    parts: int
    split: int
    share_x: int
    repair: int
    planes: int  # the rows of the tile for each row of x
    # What `schedule` asks of any geometry.
    share_w: int = 1
    halves: int = 0
    block_scales: int = 0


@gluon.constexpr_function
def _geometry(text: str) -> Geometry:
    return Geometry(*[gl.constexpr(int(word)) for word in text.split()])


@gluon.jit
def _load_scales(rows: gl.tuple, step: gl.tensor, groups: gl.tensor, G: gl.constexpr) -> gl.tuple:
    scales: gl.tuple = ()
    for quad in gl.static_range(G.bk // 128):
        scales += weights.load_scales(rows, step * (G.bk // 32) + 4 * quad, groups)
    return scales


@gluon.jit
def _exponents(scales: gl.tuple, REPAIR: gl.constexpr) -> gl.tuple:
    """Those of each two rows, and whether any of the warp's is unusual."""
    exponents: gl.tuple = ()
    unusual = gl.to_tensor(0)
    for index in gl.static_range(0, len(scales), 2):
        exponents += (codes.exponents_of(scales[index : index + 2]),)
        unusual |= codes.unusual(exponents[index // 2], REPAIR)
    return exponents, weights.in_any_lane(unusual)


@gluon.jit
def _as_tile(own: gl.tuple) -> gl.tensor:
    """Four of each thread's values, for the two rows of each of two groups, as a [rows, 8] tile of words."""
    WARPS: gl.constexpr = gl.num_warps()
    zeros = gl.zeros(
        [WARPS, 8, 4], gl.int32, gl.BlockedLayout([1, 1, 1], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    )
    tile = gl.join(gl.join(zeros + own[0], zeros + own[1]), gl.join(zeros + own[2], zeros + own[3]))
    return tile.permute([0, 3, 1, 4, 2]).reshape([16 * WARPS, 8])


@gluon.jit
def _decode(
    groups: gl.tuple,
    exponents: gl.tensor,
    is_unusual: gl.tensor,
    tables: gl.tuple,
    LANE: gl.constexpr,
    REPAIR: gl.constexpr,
) -> gl.tensor:
    """A chunk as bf16 [rows, CHUNK]. The quad has its groups' exponents in LANE and the next."""
    own = weights.of_quad(exponents, LANE), weights.of_quad(exponents, LANE + 1)
    # Decoding in both arms keeps ptxas from putting it among the products before, which it would delay.
    if is_unusual:
        ones = codes.first_factors(exponents, True, REPAIR)
        first = codes.multiplied_again(codes.decoded(groups[0], ones, tables, REPAIR, False), own[0])
        second = codes.multiplied_again(codes.decoded(groups[1], ones, tables, REPAIR, False), own[1])
    else:
        first = codes.decoded(groups[0], codes.first_factors(own[0], False, REPAIR), tables, REPAIR, False)
        second = codes.decoded(groups[1], codes.first_factors(own[1], False, REPAIR), tables, REPAIR, False)
    tiles: gl.tuple = ()
    for index in gl.static_range(0, 8, 2):
        tiles += (_as_tile(first[index : index + 2] + second[index : index + 2]),)
    pairs = gl.join(gl.join(tiles[0], tiles[2]), gl.join(tiles[1], tiles[3]))
    return mxfp4_ptx.values_of(pairs, True).reshape([16 * gl.num_warps(), CHUNK])


@gluon.jit
def hopper_mxfp4(
    w_map: gl.base_value,  # int32 [1, N, K/8]; `ptx.tensor_map` finds these two by position and this name
    x_map: gl.base_value,  # bf16 [1, planes * M, K]
    w: gl.tensor,
    w_scale: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    partials: gl.tensor,
    counters: gl.tensor,
    sizes: gl.tuple,  # the fields of `schedule.Sizes`
    groups: gl.tensor,
    early_words: gl.tensor,
    w_stride0: gl.tensor,
    w_scale_stride0: gl.tensor,
    bias_stride0: gl.tensor,
    out_stride0: gl.tensor,
    out_stride1: gl.tensor,
    GEOMETRY: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    G: gl.constexpr = _geometry(GEOMETRY)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, G.bm, 16])
    CHUNKS: gl.constexpr = G.bk // CHUNK
    SPAN: gl.constexpr = G.parts * G.bk // 32  # the groups of a round, in which each team takes one step
    ptx.prefetch_maps("hopper_mxfp4", 2)
    if ptx.thread() == 32 * gl.num_warps() - 1:
        ring.init_barriers(0, G.stages * G.parts, 1, G.bn // 64 * G.share_x)
        ptx.publish_barriers()
    _, x_row, w_row = schedule.corner(gl.program_id(0) // G.share_x, sizes, G)[0]
    m, n, tiles_m = sizes.m // G.planes, sizes.n, sizes.tiles_m
    rounds = gl.cdiv(groups, SPAN)
    first = gl.program_id(1) * rounds // G.split
    rounds = (gl.program_id(1) + 1) * rounds // G.split - first

    maps = ptx.tensor_map("hopper_mxfp4", 0), ptx.tensor_map("hopper_mxfp4", 1)
    warp = ptx.warp().to(gl.uint32)
    team = (warp // (G.bn // 16)).to(gl.int32) if G.parts > 1 else gl.to_tensor(0)
    is_loader = warp % (G.bn // 16) == team % 4  # so that each scheduler has its share of them
    count = gl.minimum(rounds * SPAN, groups - first * SPAN)
    if x_row == 0:
        prefetch_rows(
            w_scale + w_row * w_scale_stride0 + first * SPAN, w_scale_stride0, n - w_row, count, G.bn
        )
        w_start = w + w_row * w_stride0 + first * (4 * SPAN)
        prefetch_rows(w_start, w_stride0, n - w_row, gl.minimum(early_words, 4 * count), G.bn)
    x_tiles = gl.allocate_shared_memory(
        gl.bfloat16, [G.stages * G.parts * CHUNKS, G.bm, CHUNK], gl.NVMMASharedLayout(128, 16, 2)
    )
    warp_row = warp % (G.bn // 16) * 16
    scale_rows = weights.scale_rows(w_scale, w_scale_stride0, w_row + warp_row.to(gl.int32), n)
    offset, step = weights.word_offset(warp_row, G.bk // 2, G.repair), first * G.parts + team
    tables = codes.look_up_tables(G.repair, False)
    if G.share_x > 1:
        ptx.sync_cluster()
    else:
        debug_barrier()
    wait_for_inputs(DEPENDENT)

    scales = _load_scales(scale_rows, step, groups, G)
    if is_loader:
        for turn in range(gl.minimum(G.stages, rounds)):
            stages.fill(maps, (w_row, x_row), tiles_m == 1, turn * G.parts + team, step + turn * G.parts, G)
    running = warpgroup_mma_init(gl.full([G.parts * G.bn, G.bm], 0.0, gl.float32, MMA))
    stage, parity = team, gl.to_tensor(0)
    # There is always a round. Given a loop that might not run at all, ptxas would serialise each wgmma.
    done, has_round = gl.to_tensor(0), gl.to_tensor(True)
    while has_round:
        exponents, is_unusual = _exponents(scales, G.repair)
        scales = _load_scales(scale_rows, step + G.parts, groups, G)
        # A stage that no later step needs is not released, so that no block signals one that has ended.
        refills = (done > 0) & (done + (G.stages - 1) < rounds)
        spent = gl.where(stage < G.parts, stage + (G.stages - 1) * G.parts, stage - G.parts)
        ptx.wait(ring.full(stage), parity)
        words = weights.load_codes(stages.w_tile(stage, G), offset, 0, G.bk // 2, G.repair)
        for chunk in gl.static_range(CHUNKS):
            current = words
            if chunk + 1 < CHUNKS:
                words = weights.load_codes(stages.w_tile(stage, G), offset, chunk + 1, G.bk // 2, G.repair)
            left = _decode(current, exponents[chunk // 2], is_unusual, tables, chunk % 2 * 2, G.repair)
            left = gl.convert_layout(left, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
            right = x_tiles.index(stage * CHUNKS + chunk).permute((1, 0))
            running = warpgroup_mma(left, right, running, is_async=True)
            running = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(running,)))
            if chunk == 0 and refills:
                ptx.arrive_as_warp(ring.empty(spent), gl.to_tensor(0), G.share_x)
        if refills & is_loader:
            ptx.wait(ring.empty(spent), parity ^ (stage < G.parts).to(gl.int32))
            stages.fill(maps, (w_row, x_row), tiles_m == 1, spent, step + (G.stages - 1) * G.parts, G)
        wraps = stage >= (G.stages - 1) * G.parts
        stage, parity = gl.where(wraps, team, stage + G.parts), parity ^ wraps.to(gl.int32)
        step += G.parts
        done += 1
        has_round = done < rounds
    total = warpgroup_mma_wait(0, deps=(running,))
    debug_barrier()  # the epilogue reuses the tiles' memory
    corner, output = (w_row, x_row // G.planes), (out, out_stride0, out_stride1)
    finish(total, corner, m, n, output, bias, bias_stride0, partials, counters, G)
