"""Hopper: TMA fills a ring with both operands, and weights are decoded into the registers that wgmma reads.

The sums are [rows of w, rows of x], so a few rows of x waste little of the matrix unit. One warp loads. PARTS
teams of warps take the steps in turn, so that one decodes while another waits, and SPLIT blocks divide K.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.language import debug_barrier, swizzle2d

from kernelpool.kernels.common import mxfp4_ptx
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.gemm_a16w4.early import prefetch_rows

_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its name in Triton 3.6
_CHUNK = gl.constexpr(64)  # of K, decoded while the chunk before is multiplied
_BAND = gl.constexpr(16)  # tiles along M that run together, and meet in L2
# Gluon gives no address of a tensor map. They are the first parameters, each followed by four integers.
_PREFETCH_MAPS = gl.constexpr("""{ .reg .b64 a;
mov.u64 a, hopper_mxfp4_param_0; cvta.param.u64 a, a; prefetch.tensormap [a];
mov.u64 a, hopper_mxfp4_param_5; cvta.param.u64 a, a; prefetch.tensormap [a]; }""")


class _Ring(NamedTuple):
    w: Any
    x: Any
    full: Any  # a barrier for each stage, and one more for the teams' sums
    empty: Any


class _Work(NamedTuple):
    w_row: Any
    x_row: Any
    first: Any  # step
    last: Any
    w_scale: Any
    w_scale_stride0: Any
    n: Any
    groups: Any


@gluon.jit
def _named(ring: gl.tuple, work: gl.tuple) -> gl.tuple:
    """Triton 3.6 drops the names of a tuple that it hands to other warps."""
    return _Ring(*ring), _Work(*work)


@gluon.jit
def _load(w_map: gl.base_value, x_map: gl.base_value, ring: _Ring, work: _Work) -> None:
    ring, work = _named(ring, work)
    STAGES: gl.constexpr = ring.w.shape[0]
    gl.inline_asm_elementwise(_PREFETCH_MAPS, "=r", [], gl.int32, is_pure=False, pack=1)
    wait_for_inputs(True)
    for turn in range(work.last - work.first):
        slot, step = turn % STAGES, work.first + turn
        mbarrier.wait(ring.empty.index(slot), (turn // STAGES + 1) % 2)
        full = ring.full.index(slot)
        mbarrier.expect(full, w_map.block_type.nbytes + x_map.block_type.nbytes)
        _tma_load(w_map, [work.w_row, step * w_map.block_shape[1]], full, ring.w.index(slot))
        _tma_load(x_map, [work.x_row, step * x_map.block_shape[1]], full, ring.x.index(slot))


@gluon.jit
def _columns(tile: gl.tensor, INDEX: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """One of the tile's runs of WIDTH columns. No value leaves its register."""
    HALF: gl.constexpr = tile.shape[1] // 2
    if HALF < WIDTH:
        return tile
    else:
        halves = tile.reshape([tile.shape[0], 2, HALF]).permute([0, 2, 1]).split()
        return _columns(halves[INDEX * WIDTH // HALF], INDEX % (HALF // WIDTH), WIDTH)


@gluon.jit
def _release(ring: _Ring, slot: gl.tensor) -> None:
    debug_barrier()  # one thread speaks for the team
    mbarrier.arrive(ring.empty.index(gl.maximum(slot, 0)), pred=slot >= 0)


@gluon.jit
def _multiply(ring: _Ring, work: _Work, PART: gl.constexpr, PARTS: gl.constexpr) -> gl.tensor:
    """One team's sum. PARTS divides the stages, so each stage is always the same team's."""
    STAGES: gl.constexpr = ring.w.shape[0]
    BN: gl.constexpr = ring.w.shape[1]
    BM: gl.constexpr = ring.x.shape[1]
    GROUPS: gl.constexpr = ring.x.shape[2] // 32
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BM, 16])
    WORDS: gl.constexpr = gl.DotOperandLayout(0, MMA, 1)
    # Teams overlap with each other, and lack the registers to decode one chunk beside another in flight.
    IN_FLIGHT: gl.constexpr = 1 if PARTS == 1 else 0
    row = gl.minimum(work.w_row + gl.arange(0, BN, gl.SliceLayout(1, WORDS))[:, None], work.n - 1)
    scale_rows = work.w_scale + row * work.w_scale_stride0
    # Beyond K both operands are zero, so the last scale may as well repeat.
    group = (work.first + PART) * GROUPS + gl.arange(0, GROUPS, gl.SliceLayout(0, WORDS))[None, :]
    wait_for_inputs(True)
    scales = gl.load(scale_rows + gl.minimum(group, work.groups - 1).to(gl.uint32)).to(gl.int32)
    running = warpgroup_mma_init(gl.zeros([BN, BM], gl.float32, MMA))
    slot, spent, parity = gl.to_tensor(PART), gl.to_tensor(-1), gl.to_tensor(0)
    # Every team has a step. Given a loop that might not run at all, ptxas would serialise each wgmma.
    step, has_step = work.first + PART, gl.to_tensor(True)
    while has_step:
        step += PARTS
        has_step = step < work.last
        factors = mxfp4_ptx.factors_of(scales)
        group += PARTS * GROUPS
        scales = gl.load(scale_rows + gl.minimum(group, work.groups - 1).to(gl.uint32)).to(gl.int32)
        mbarrier.wait(ring.full.index(slot), parity)
        words = ring.w.index(slot).load(WORDS)
        factors = mxfp4_ptx.across_quad(factors, words)
        for chunk in gl.static_range(32 * GROUPS // _CHUNK):
            values = mxfp4_ptx.decode(
                _columns(words, chunk, _CHUNK // 8), _columns(factors, chunk, _CHUNK // 8), True
            )
            left = gl.convert_layout(
                values.reshape([BN, _CHUNK]), gl.DotOperandLayout(0, MMA, 2), assert_trivial=True
            )
            right = ring.x.index(slot).slice(chunk * _CHUNK, _CHUNK, 1).permute((1, 0))
            running = warpgroup_mma(left, right, running, is_async=True)
            running = warpgroup_mma_init(warpgroup_mma_wait(IN_FLIGHT, deps=(running,)))
            if IN_FLIGHT and chunk == 0:
                _release(ring, spent)
        if not IN_FLIGHT:
            _release(ring, slot)
        wraps = slot + PARTS >= STAGES
        spent, slot, parity = slot, gl.where(wraps, PART, slot + PARTS), parity ^ wraps.to(gl.int32)
    return warpgroup_mma_wait(0, deps=(running,))


@gluon.jit
def _help(ring: _Ring, work: _Work, sums: gl.base_value, PART: gl.constexpr) -> None:
    ring, work = _named(ring, work)
    sums.index(PART - 1).store(_multiply(ring, work, PART, sums.shape[0] + 1))
    debug_barrier()
    mbarrier.arrive(ring.full.index(ring.w.shape[0]))


@gluon.jit
def _lead(ring: _Ring, work: _Work, sums: gl.base_value, PARTS: gl.constexpr) -> gl.tuple:
    total = _multiply(ring, work, 0, PARTS)
    if PARTS > 1:
        mbarrier.wait(ring.full.index(ring.w.shape[0]), 0)
        for part in gl.static_range(PARTS - 1):
            total += sums.index(part).load(total.type.layout)
    return (total,)


@gluon.jit
def _sum_parts(total: gl.tensor, partials: gl.tensor, counters: gl.tensor, SPLIT: gl.constexpr) -> gl.tuple:
    """`split_k.sum_by_last`, in the layout of the sums."""
    rows = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))[:, None]
    columns = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))[None, :]
    # Eight columns at a time, so that each of a warp's accesses is one run of memory.
    within = (columns // 8 * total.shape[0] + rows) * 8 + columns % 8
    start = partials + gl.program_id(0).to(gl.int64) * (SPLIT * total.numel) + within
    gl.store(start + gl.program_id(1) * total.numel, total)
    debug_barrier()
    is_last = gl.atomic_add(counters + gl.program_id(0), 1, sem="acq_rel") == SPLIT - 1
    if is_last:
        gl.store(counters + gl.program_id(0), 0)
        total = gl.load(start, cache_modifier=".cg")
        for part in gl.static_range(1, SPLIT):
            total += gl.load(start + part * total.numel, cache_modifier=".cg")
    return total, is_last


@gluon.jit
def hopper_mxfp4(
    w_map: gl.base_value,  # int32 [N, K/8]
    x_map: gl.base_value,  # bf16 [PLANES * M, K]
    w: gl.tensor,
    w_scale: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    partials: gl.tensor,
    counters: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    groups: gl.tensor,
    early_words: gl.tensor,
    w_stride0: gl.tensor,
    w_scale_stride0: gl.tensor,
    bias_stride0: gl.tensor,
    out_stride0: gl.tensor,
    out_stride1: gl.tensor,
    STAGES: gl.constexpr,
    SPLIT: gl.constexpr,
    PARTS: gl.constexpr,
    REGISTERS: gl.constexpr,  # of each thread beside the first team, which gets the rest
    PLANES: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    BN: gl.constexpr = w_map.block_shape[0]
    BM: gl.constexpr = x_map.block_shape[0]
    GROUPS: gl.constexpr = x_map.block_shape[1] // 32
    tile_m, tile_n = swizzle2d(0, gl.program_id(0), gl.cdiv(m * PLANES, BM), gl.cdiv(n, BN), _BAND)
    steps = gl.cdiv(groups, GROUPS)
    first, last = gl.program_id(1) * steps // SPLIT, (gl.program_id(1) + 1) * steps // SPLIT
    work = _Work(tile_n * BN, tile_m * BM, first, last, w_scale, w_scale_stride0, n, groups)

    ring = _Ring(
        gl.allocate_shared_memory(gl.int32, [STAGES, BN, 4 * GROUPS], w_map.layout),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, BM, 32 * GROUPS], x_map.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES + 1, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), count=1)
        mbarrier.init(ring.empty.index(stage), count=1)
    mbarrier.init(ring.full.index(STAGES), count=max(PARTS - 1, 1))
    fence_async_shared()
    group, count = first * GROUPS, gl.minimum(last * GROUPS, groups) - first * GROUPS
    width = gl.minimum(early_words, 4 * count)
    prefetch_rows(w + work.w_row * w_stride0 + 4 * group, w_stride0, n - work.w_row, width, BN)
    prefetch_rows(w_scale + work.w_row * w_scale_stride0 + group, w_scale_stride0, n - work.w_row, count, BN)
    sums = 0
    if PARTS > 1:
        sums = gl.allocate_shared_memory(
            gl.float32, [PARTS - 1, BN, BM], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        )
    (total,) = gl.warp_specialize(
        [  # noqa: RUF005 (Triton has no unpacking in a list)
            (_lead, (ring, work, sums, PARTS)),
            (_help, (ring, work, sums, 1)),
            (_help, (ring, work, sums, 2)),
            (_help, (ring, work, sums, 3)),
        ][:PARTS]
        + [(_load, (w_map, x_map, ring, work))],
        _for_workers(gl.num_warps(), 1, PARTS),
        _for_workers(REGISTERS, REGISTERS, PARTS),
    )
    is_last = True
    if SPLIT > 1:
        total, is_last = _sum_parts(total, partials, counters, SPLIT)
    if is_last:
        _store(
            total, bias, out, (work.w_row, work.x_row), m, n, bias_stride0, out_stride0, out_stride1, PLANES
        )
    # Last, so that the epilogue does not reuse their memory.
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(ring.full.index(stage))
        mbarrier.invalidate(ring.empty.index(stage))
    mbarrier.invalidate(ring.full.index(STAGES))


@gluon.constexpr_function
def _for_workers(team: int, loader: int, parts: int) -> list[int]:
    return [team] * (parts - 1) + [loader]


@gluon.jit
def _store(
    total: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    corner: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    bias_stride0: gl.tensor,
    out_stride0: gl.tensor,
    out_stride1: gl.tensor,
    PLANES: gl.constexpr,
) -> None:
    BN: gl.constexpr = total.shape[0]
    ROWS: gl.constexpr = total.shape[1] // PLANES
    if PLANES == 2:
        high, low = total.reshape([BN, ROWS, 2]).split()
        total = high + low
    if bias is not None:
        column = corner[0] + gl.arange(0, BN, gl.SliceLayout(1, total.type.layout))[:, None]
        total += gl.load(bias + column * bias_stride0, column < n).to(gl.float32)
    tile = total.to(out.dtype.element_ty)
    if ROWS > 16:  # through shared memory, so that each thread stores neighbours
        tile = gl.convert_layout(tile, gl.BlockedLayout([8, 1], [8, 4], [1, gl.num_warps()], [0, 1]))
    column = corner[0] + gl.arange(0, BN, gl.SliceLayout(1, tile.type.layout))[:, None]
    row = corner[1] // PLANES + gl.arange(0, ROWS, gl.SliceLayout(0, tile.type.layout))[None, :]
    gl.store(out + row * out_stride0 + column * out_stride1, tile, (row < m) & (column < n))
