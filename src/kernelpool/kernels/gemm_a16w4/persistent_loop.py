"""A consumer's loop along K. One group of weights is decoded while the one before is multiplied.

A scheduler has only two or three of these warps, and each issues in order. So every load and barrier is asked
for a group before it is needed, and the loop has few branches.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx, ring
from kernelpool.kernels.gemm_a16w4 import hopper_codes as codes
from kernelpool.kernels.gemm_a16w4 import hopper_weights as weights
from kernelpool.kernels.gemm_a16w4 import persistent_fp16 as fp16
from kernelpool.kernels.gemm_a16w4 import persistent_ring as stages
from kernelpool.kernels.gemm_a16w4 import persistent_sums as sums


class Total(NamedTuple):
    sums: Any
    units: Any  # with fp16, what they are in


class Factors(NamedTuple):
    """The scales of a slot's four groups, in a thread's two rows."""

    pairs: Any  # for each group
    is_unusual: Any  # in any lane of the warp
    rest: Any  # for the group of this lane of the quad: its exponents, or with fp16, its units


class Reader(NamedTuple):
    """What a thread works out once."""

    offset: Any  # see `weights.word_offset`
    tables: Any


class Step(NamedTuple):
    """Half of a slot, and its neighbours."""

    slot: Any
    previous_slot: Any
    has_previous: Any
    following: Any  # a cursor
    has_following: Any


@gluon.jit
def summed(
    cursor: gl.tuple, reader: Reader, rows: gl.tuple, scales: gl.tuple, groups: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """A tile's Total and the next cursor, given its `rows` of scales and the first `scales` from them.

    The last products are left running, until `stages.release_last`.
    """
    total, was_unusual = Total(sums.zeros(G.bm), fp16.usual_units()), gl.to_tensor(False)
    factors, scales = _factors(scales, G), weights.load_scales(rows, 4, groups)
    ptx.wait(stages.full(cursor[0], 0), cursor[1])
    group = _load_group(cursor[0], reader, 0, G)
    previous_slot = gl.to_tensor(0)  # were it `cursor[0]`, Triton would not see that the loop changes it
    # There is always a slot. Given a loop that might not run at all, ptxas would serialise each wgmma.
    done, has_slot = gl.to_tensor(0), gl.to_tensor(True)
    while has_slot:
        slot, has_slot, current = cursor[0], done + 4 < groups, factors
        if G.fp16:  # the sums may have to return to the usual units
            current = Factors(factors.pairs, factors.is_unusual | was_unusual, factors.rest)
            was_unusual = factors.is_unusual
        first_half = Step(slot, previous_slot, done > 0, cursor, True)
        total, group = _step(total, group, first_half, reader, current, 0, G)
        cursor, previous_slot = ring.advance(cursor, G.stages // 2), slot
        if done + 2 < groups:
            factors, scales = _factors(scales, G), weights.load_scales(rows, done + 8, groups)
            second_half = Step(slot, slot, True, cursor, has_slot)
            total, group = _step(total, group, second_half, reader, current, 1, G)
        done += 4
    return total, cursor


@gluon.jit
def _step(
    total: Total,
    first: gl.tuple,
    step: Step,
    reader: Reader,
    factors: Factors,
    HALF: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """Multiply its two groups, the first of which is loaded already, and load the one after them."""
    second = _load_group(step.slot, reader, 2 * HALF + 1, G)
    slot, parity = step.following
    is_ready = stages.has_landed(stages.full(slot, 1 - HALF), parity) | (step.has_following == 0)
    total = _multiply(total, first, reader, step.slot, factors, 2 * HALF, G)
    stages.release(step.previous_slot, 1 - HALF, step.has_previous, G)
    stages.await_unless(is_ready, stages.full(slot, 1 - HALF), parity)
    third = _load_group(slot, reader, 2 - 2 * HALF, G)
    return _multiply(total, second, reader, step.slot, factors, 2 * HALF + 1, G), third


@gluon.jit
def _load_group(slot: gl.tensor, reader: Reader, INDEX: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    return weights.load_group(stages.w_tile(slot, G), reader.offset, INDEX, stages.W_BYTES, G.repair)


@gluon.jit
def _factors(scales: gl.tuple, G: gl.constexpr) -> Factors:
    if G.fp16:
        pair, is_unusual, rest = fp16.factors_and_units(scales)
    else:
        rest = codes.exponents_of(scales)
        is_unusual = weights.in_any_lane(codes.unusual(rest, G.repair))
        pair = codes.factors_of(rest, is_unusual, G.repair)
    pairs: gl.tuple = ()
    for lane in gl.static_range(4):
        pairs += (weights.of_quad(pair, lane),)
    return Factors(pairs, is_unusual, rest)


@gluon.jit
def _multiply(
    total: Total,
    group: gl.tuple,
    reader: Reader,
    slot: gl.tensor,
    factors: Factors,
    INDEX: gl.constexpr,
    G: gl.constexpr,
) -> Total:
    running, units = total
    pairs = codes.decoded(
        weights.codes_of(group, G.repair), factors.pairs[INDEX], reader.tables, G.repair, G.fp16
    )
    if factors.is_unusual:
        rest = weights.of_quad(factors.rest, INDEX)
        if G.fp16:
            running, units = fp16.in_units(running, units, rest)
        else:
            pairs = codes.multiplied_again(pairs, rest)
    x = stages.x_operand(slot, INDEX, G)
    return Total(sums.multiply(running, pairs, x, G.fp16), units)
