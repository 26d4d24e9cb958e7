"""A consumer's loop along K. One group of weights is decoded while the one before is multiplied.

A scheduler has only two or three of these warps, and each issues in order. So every load and barrier is asked
for a group before it is needed, and the loop has few branches.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common import mxfp4_ptx
from kernelpool.kernels.common.hopper import ring
from kernelpool.kernels.gemm_a16w4 import hopper_weights as weights
from kernelpool.kernels.gemm_a16w4 import persistent_fp16 as fp16
from kernelpool.kernels.gemm_a16w4 import persistent_ring as stages
from kernelpool.kernels.gemm_a16w4 import persistent_sums as sums


class Total(NamedTuple):
    sums: Any
    units: Any  # with fp16, what they are in


class Factors(NamedTuple):
    """The scales of four groups, in a thread's two rows."""

    pairs: Any  # for each group
    units: Any  # with fp16, what the sums must be in for one group: that of this lane of the quad


class Reader(NamedTuple):
    cursor: Any
    offset: Any  # see `weights.word_offset`
    w_stage: Any  # where the weights of the cursor's stage are
    group: Any  # the first of the cursor's stage, loaded already


@gluon.jit
def summed(
    cursor: gl.tuple, offset: gl.tensor, rows: gl.tuple, scales: gl.tuple, groups: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """A tile's Total and the next cursor, given its `rows` of scales and the first `scales` from them.

    The last products are left running, and their stage is not released.
    """
    total, steps = Total(sums.zeros(G.bm), fp16.usual_units()), (groups + 1) // 2
    factors, scales = _factors(scales, G), weights.load_scales(rows, 4, groups)
    reader = Reader(cursor, offset, cursor[0], _load_group(ring.await_loads(cursor), offset, 0, G))
    # There is always a step. Given a loop that might not run at all, ptxas would serialise each wgmma.
    step, has_step = gl.to_tensor(0), gl.to_tensor(True)
    while has_step:
        has_step, current = step + 1 < steps, factors
        # Units seldom change, so the warp asks only once for the four groups.
        converts = weights.in_any_lane(current.units ^ total.units) if G.fp16 else False
        total, reader = _step(total, reader, current, converts, step > 0, has_step, 0, G)
        if has_step:
            has_step = step + 2 < steps
            factors, scales = _factors(scales, G), weights.load_scales(rows, 2 * step + 8, groups)
            total, reader = _step(total, reader, current, converts, True, has_step, 2, G)
        step += 2
    return total, reader.cursor


@gluon.jit
def _step(
    total: Total,
    reader: Reader,
    factors: Factors,
    converts: gl.tensor,
    has_previous: gl.tensor,
    has_next: gl.tensor,
    INDEX: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """A stage's two groups, which are the INDEX-th of four and the next."""
    x, following = stages.x_tile(reader.cursor[0], G), ring.advance(reader.cursor, G.stages)
    second = _load_group(reader.w_stage, reader.offset, INDEX + 1, G)
    is_ready = stages.has_landed(following) | (has_next == 0)
    total = _multiply(total, reader.group, x, factors, converts, INDEX, G)
    stages.release_previous(reader.cursor, has_previous, G)
    stages.await_unless(is_ready, following)
    w_stage = reader.w_stage if INDEX == 0 else following[0]
    reader = Reader(
        following, reader.offset, w_stage, _load_group(w_stage, reader.offset, (INDEX + 2) % 4, G)
    )
    return _multiply(total, second, x + stages.X_BYTES // 2, factors, converts, INDEX + 1, G), reader


@gluon.jit
def _load_group(stage: gl.tensor, offset: gl.tensor, INDEX: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    return weights.load_group(stages.w_tile(stage, G), offset, INDEX, stages.W_BYTES, G.repair)


@gluon.jit
def _factors(scales: gl.tuple, G: gl.constexpr) -> Factors:
    if G.fp16:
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
    total: Total,
    group: gl.tuple,
    x: gl.tensor,
    factors: Factors,
    converts: gl.tensor,
    INDEX: gl.constexpr,
    G: gl.constexpr,
) -> Total:
    running, units = total
    if G.fp16 and converts:
        running, units = fp16.in_units(running, units, weights.of_quad(factors.units, INDEX))
    words = weights.words_of(group, G.repair)
    upper, lower = weights.halves(factors.pairs[INDEX])
    running = sums.multiply(running, _decode(words[0], upper, G), _decode(words[1], lower, G), x, G.fp16)
    sums.await_all_but_last()
    return Total(running, units)


@gluon.jit
def _decode(word: gl.tensor, factor: gl.tensor, G: gl.constexpr) -> gl.tuple:
    codes = mxfp4_ptx.spread(word, G.fp16)
    pairs: gl.tuple = ()
    for index in gl.static_range(4):
        pairs += (mxfp4_ptx.times(mxfp4_ptx.lift(codes[index], G.fp16), factor, G.fp16),)
    return pairs
