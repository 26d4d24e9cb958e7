"""Hopper, for many rows of x: a block stays for several tiles, and loads the next while it stores the last.

One warp fills a ring by TMA, a chunk of K to a stage. Each of the other warpgroups decodes 64 rows of w into
the registers that wgmma reads. Scalars here may differ from thread to thread.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kernelpool.kernels.common import mxfp4_ptx
from kernelpool.kernels.common.hopper import ptx, ring, schedule
from kernelpool.kernels.common.hopper.schedule import Sizes
from kernelpool.kernels.gemm_a16w4 import hopper_weights as weights
from kernelpool.kernels.gemm_a16w4 import persistent_fp16 as fp16
from kernelpool.kernels.gemm_a16w4 import persistent_sums as sums_of
from kernelpool.kernels.gemm_a16w4.hopper_weights import CHUNK

_W_BYTES = gl.constexpr(32)  # of a row in a stage
_AHEAD = gl.constexpr(8)  # steps of w that are asked into L2 before the wait
_FIRST_BARRIER = gl.constexpr(8)  # Triton numbers its own from 0 up


@dataclass(frozen=True)
class Geometry:
    bm: int
    bn: int
    consumers: int
    stages: int
    share_x: int
    repair: int
    swap: int  # the output is [rows of w, rows of x]
    stage_bytes: int
    arena_bytes: int  # the stages, and then each consumer's buffer for the output
    consumer_registers: int
    producer_registers: int
    # For `schedule`.
    share_w: int = 1
    split: int = 1
    buffers: int = 1
    slots: int = 0


class Factors(NamedTuple):
    """The scales of four groups, in a thread's two rows."""

    pairs: Any  # for each group
    units: Any  # with fp16, what the sums must be in for the group of this lane of the quad


class Vectors(NamedTuple):
    """What consumers read straight from memory."""

    scales: Any
    scale_stride: Any
    groups: Any
    bias: Any
    bias_stride: Any
    has_bias: Any


@gluon.constexpr_function
def _geometry(text: str) -> Geometry:
    return Geometry(*[gl.constexpr(int(word)) for word in text.split()])


@gluon.jit
def _tensor_map(INDEX: gl.constexpr) -> gl.tensor:
    return ptx.tensor_map("persistent_mxfp4", INDEX)


@gluon.jit
def _x_tile(stage: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return ((ring.full(0) - G.arena_bytes) & -1024) + stage * G.stage_bytes


@gluon.jit
def _w_tile(stage: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return _x_tile(stage, G) + G.bm * 2 * CHUNK


@gluon.jit
def _place(tile: gl.tensor, sizes: Sizes, G: gl.constexpr) -> gl.tuple:
    _, x_row, w_row = schedule.place(tile, sizes, G)
    return weights.pulled_back(x_row, sizes.m, G.bm), weights.pulled_back(w_row, sizes.n, G.bn)


@gluon.jit
def _leave(G: gl.constexpr) -> None:
    """Were a consumer to return to Triton's loop over partitions, ptxas would serialise each wgmma."""
    schedule.leave(G)
    ptx.run("exit;", "=r", ())


@gluon.jit
def _produce(sizes: Sizes, G: gl.constexpr) -> None:
    """This is a whole warpgroup only because a cluster's barrier would wait for an idle warp too."""
    schedule.enter(G)
    role = ptx.warp().to(gl.uint32) % 4
    if role == 0:
        _load_tiles(sizes, G)
    elif role == 1:
        ptx.prefetch_map(_tensor_map(2))
        x_row, w_row = _place(schedule.tiles(sizes, G)[0], sizes, G)
        if x_row == 0:
            for step in range(gl.minimum(_AHEAD, sizes.steps)):
                ptx.prefetch_box(_tensor_map(1), 0, w_row, step * (_W_BYTES // 4))
    _leave(G)


@gluon.jit
def _load_tiles(sizes: Sizes, G: gl.constexpr) -> None:
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    cursor, zero = ring.start(True), gl.to_tensor(0)
    own_row = schedule.mate(G) * (G.bm // G.share_x)
    ptx.prefetch_map(_tensor_map(0))
    ptx.prefetch_map(_tensor_map(1))
    for tile in range(first_tile, last_tile, stride):
        x_row, w_row = _place(tile, sizes, G)
        gdc_wait()
        gdc_launch_dependents()
        for step in range(sizes.steps):
            stage = ring.await_room(cursor)
            full = ring.full(stage)
            ptx.expect(full, G.stage_bytes)
            of_w, of_x = (step * (_W_BYTES // 4), w_row, zero), (step * CHUNK, x_row + own_row, zero)
            ptx.load_box(_w_tile(stage, G), _tensor_map(1), of_w, False, full, zero, 1)
            to = _x_tile(stage, G) + own_row * (2 * CHUNK)
            ptx.load_box(to, _tensor_map(0), of_x, False, full, zero, G.share_x)
            cursor = ring.advance(cursor, G.stages)


@gluon.jit
def _consume(
    sizes: Sizes,
    vectors: Vectors,
    FIRST: gl.constexpr,
    X_FP16: gl.constexpr,
    OUT_FP16: gl.constexpr,
    G: gl.constexpr,
) -> None:
    schedule.enter(G)
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    cursor = ring.start(False)
    warp = 4 * FIRST + (ptx.warp() & (gl.num_warps() - 1))
    consumer, warp_row = warp >> 2, 16 * warp
    offset = weights.word_offset(warp_row.to(gl.uint32), _W_BYTES, G.repair)
    buffer = _x_tile(G.stages, G) + consumer * G.bm * 128
    x_row, w_row = _place(first_tile, sizes, G)
    rows = weights.scale_rows(vectors.scales, vectors.scale_stride, w_row + warp_row, sizes.n)
    gdc_wait()
    scales = weights.load_scales(rows, 0, vectors.groups)
    for tile in range(first_tile, last_tile, stride):
        corner, bias = (w_row + 64 * consumer, x_row), _load_bias(vectors, w_row + warp_row, sizes.n)
        sums, units, cursor = _sum(sizes, vectors.groups, rows, scales, offset, cursor, X_FP16, G)
        # The last products hide finding the next tile, and the epilogue hides loading its first scales.
        x_row, w_row = _place(gl.minimum(tile + stride, last_tile - 1), sizes, G)
        rows = weights.scale_rows(vectors.scales, vectors.scale_stride, w_row + warp_row, sizes.n)
        scales = weights.load_scales(rows, 0, vectors.groups)
        sums = sums_of.settled(sums)
        _release(ring.before(cursor, G.stages), True, G)
        if X_FP16:
            sums = sums_of.scaled(sums, fp16.values_of(units))
        if vectors.has_bias:
            sums = sums_of.shifted(sums, (bias[0].to(gl.float32), bias[1].to(gl.float32)))
        sums_of.store(sums, buffer, _tensor_map(2), corner, _FIRST_BARRIER + consumer, OUT_FP16, G.swap)
    sums_of.await_stores()
    _leave(G)


@gluon.jit
def _load_bias(vectors: Vectors, warp_row: gl.tensor, n: gl.tensor) -> gl.tuple:
    upper, lower = weights.own_rows(warp_row, n)
    return (
        gl.load(vectors.bias + upper * vectors.bias_stride, vectors.has_bias),
        gl.load(vectors.bias + lower * vectors.bias_stride, vectors.has_bias),
    )


@gluon.jit
def _release(stage: gl.tensor, is_due: gl.tensor, G: gl.constexpr) -> None:
    lane = (weights.thread() % 32).to(gl.int32)
    if G.share_x == 1:
        ptx.run(
            "@$2 mbarrier.arrive.shared::cta.b64 _, [$1];",
            "=r,r,b",
            (ring.empty(stage), (lane == 0) & is_due),
        )
    else:
        remote = ptx.in_block(ring.empty(stage), lane & 1)
        ptx.run("@$2 mbarrier.arrive.shared::cluster.b64 _, [$1];", "=r,r,b", (remote, (lane < 2) & is_due))


@gluon.jit
def _sum(
    sizes: Sizes,
    groups: gl.tensor,
    rows: gl.tuple,
    scales: gl.tuple,
    offset: gl.tensor,
    cursor: gl.tuple,
    FP16: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """One group is decoded while the one before is multiplied. The last two are left running."""
    state = sums_of.zeros(G.bm), fp16.usual_units()
    factors = _factors(scales, FP16)
    scales = weights.load_scales(rows, 4, groups)
    group = weights.load_group(_w_tile(ring.await_loads(cursor), G), offset, 0, _W_BYTES, G.repair)
    # There is always a step. Given a loop that might not run at all, ptxas would serialise each wgmma.
    step, has_step = gl.to_tensor(0), gl.to_tensor(True)
    while has_step:
        has_step, current = step + 1 < sizes.steps, factors
        # Units seldom change, so the warp asks only once for the four groups.
        converts = weights.in_any_lane(current.units ^ state[1]) if FP16 else False
        state, group, cursor = _step(
            state, group, cursor, offset, current, converts, (step > 0, has_step), 0, FP16, G
        )
        if has_step:
            has_step, factors = step + 2 < sizes.steps, _factors(scales, FP16)
            scales = weights.load_scales(rows, 2 * step + 8, groups)
            state, group, cursor = _step(
                state, group, cursor, offset, current, converts, (True, has_step), 2, FP16, G
            )
        step += 2
    return state[0], state[1], cursor


@gluon.jit
def _step(
    state: gl.tuple,
    first: gl.tuple,
    cursor: gl.tuple,
    offset: gl.tensor,
    factors: Factors,
    converts: gl.tensor,
    neighbours: gl.tuple,
    INDEX: gl.constexpr,
    FP16: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """A stage's two groups, given the first. A warp issues in order, so all is asked for a group early."""
    has_previous, has_next = neighbours
    x, following = _x_tile(cursor[0], G), ring.advance(cursor, G.stages)
    second = weights.load_group(_w_tile(cursor[0], G), offset, 1, _W_BYTES, G.repair)
    is_ready = _has_landed(following) | (has_next == 0)
    state = _multiply(state, first, x, factors, converts, INDEX, FP16, G)
    _release(ring.before(cursor, G.stages), has_previous, G)
    _await_unless(is_ready, following)
    first = weights.load_group(_w_tile(following[0], G), offset, 0, _W_BYTES, G.repair)
    return _multiply(state, second, x + CHUNK, factors, converts, INDEX + 1, FP16, G), first, following


@gluon.jit
def _has_landed(cursor: gl.tuple) -> gl.tensor:
    text: gl.constexpr = "mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], $2;"
    return gl.inline_asm_elementwise(text, "=b,r,r", (ring.full(cursor[0]), cursor[1]), gl.int1, False, 1)


@gluon.jit
def _await_unless(is_ready: gl.tensor, cursor: gl.tuple) -> None:
    text: gl.constexpr = """{ .reg .pred p; @$3 bra.uni done;
        again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;
        @!p bra.uni again; done: }"""
    ptx.run(text, "=r,r,r,b", (ring.full(cursor[0]), cursor[1], is_ready))


@gluon.jit
def _factors(scales: gl.tuple, FP16: gl.constexpr) -> Factors:
    if FP16:
        pair, units = fp16.factors_and_units(scales)
    else:
        pair = mxfp4_ptx.factors_of(scales[0]) & 0xFFFF | mxfp4_ptx.factors_of(scales[1]) << 16
        units = gl.to_tensor(0)
    pairs: gl.tuple = ()
    for lane in gl.static_range(4):
        pairs += (weights.of_quad(pair, lane),)
    return Factors(pairs, units)


@gluon.jit
def _multiply(
    state: gl.tuple,
    group: gl.tuple,
    x: gl.tensor,
    factors: Factors,
    converts: gl.tensor,
    INDEX: gl.constexpr,
    FP16: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    sums, units = state
    if FP16 and converts:
        sums, units = fp16.in_units(sums, units, weights.of_quad(factors.units, INDEX))
    words = weights.words_of(group, G.repair)
    upper, lower = weights.halves(factors.pairs[INDEX])
    sums = sums_of.multiply(sums, _decode(words[0], upper, FP16), _decode(words[1], lower, FP16), x, FP16)
    sums_of.await_all_but_last()
    return sums, units


@gluon.jit
def _decode(word: gl.tensor, factor: gl.tensor, FP16: gl.constexpr) -> gl.tuple:
    codes = mxfp4_ptx.spread(word, FP16)
    pairs: gl.tuple = ()
    for index in gl.static_range(4):
        pairs += (mxfp4_ptx.times(mxfp4_ptx.lift(codes[index], FP16), factor, FP16),)
    return pairs


@gluon.jit
def persistent_mxfp4(
    # `_tensor_map` finds these three by their position and this function's name.
    x_map: gl.base_value,  # [1, M, K]
    w_map: gl.base_value,  # int32 [1, N, K/8]
    out_map: gl.base_value,  # [1, M, N]
    w_scale: gl.tensor,
    bias: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    groups: gl.tensor,
    tiles_m: gl.tensor,
    tiles_n: gl.tensor,
    band: gl.tensor,
    has_bias: gl.tensor,
    scale_stride: gl.tensor,
    bias_stride: gl.tensor,
    GEOMETRY: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    G: gl.constexpr = _geometry(GEOMETRY)
    X_FP16: gl.constexpr = x_map.dtype == gl.float16
    OUT_FP16: gl.constexpr = out_map.dtype == gl.float16
    sizes = Sizes(m, n, (groups + 1) // 2, tiles_m, tiles_n, tiles_m * tiles_n, band)
    vectors = Vectors(w_scale, scale_stride, groups, bias, bias_stride, has_bias != 0)
    schedule.init_barriers(G)
    gl.warp_specialize(
        [
            (_consume, (sizes, vectors, 0, X_FP16, OUT_FP16, G)),
            (_produce, (sizes, G)),
            (_consume, (sizes, vectors, 2, X_FP16, OUT_FP16, G)),
        ][: G.consumers],
        _warps(G),
        _registers(G),
    )


@gluon.constexpr_function
def _warps(G: Geometry) -> list[int]:
    return [4] * int(G.consumers - 1)


@gluon.constexpr_function
def _registers(G: Geometry) -> list[int]:
    return [G.producer_registers] + [G.consumer_registers] * int(G.consumers - 2)
