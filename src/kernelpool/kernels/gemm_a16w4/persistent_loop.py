"""A consumer's loop along K. One group of weights is decoded while the one before is multiplied.

wgmma takes about 70% of its scheduler's issue slots, so each instruction here, of any kind, costs a clock.
A scheduler has only two or three of these warps, so every load is asked for a group before it is needed.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx, ring, wgmma
from kernelpool.kernels.gemm_a16w4 import hopper_codes as codes
from kernelpool.kernels.gemm_a16w4 import hopper_weights as weights
from kernelpool.kernels.gemm_a16w4 import persistent_ring as stages
from kernelpool.kernels.gemm_a16w4 import persistent_sums as sums
from kernelpool.kernels.gemm_a16w4.persistent_scales import Factors, defers, factors_of, with_left_out


class Reader(NamedTuple):
    """What a thread works out once."""

    offset: Any  # see `weights.word_offset`
    tables: Any


class Step(NamedTuple):
    """Half of a slot, and its neighbours."""

    slot: Any
    previous_slot: Any
    frees_previous: Any
    following: Any  # a cursor


@gluon.jit
def summed(
    cursor: gl.tuple, reader: Reader, rows: gl.tuple, scales: gl.tuple, groups: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """A tile's sums and the next cursor, given its `rows` of scales and the first `scales` from them.

    The last products are left running, until `stages.release_last`.
    """
    total = sums.zeros(G.bm)
    factors, scales = factors_of(scales, G), weights.load_scales(rows, 4, groups)
    ptx.wait(stages.full(cursor[0], 0), cursor[1])
    group = stages.load_group(cursor[0], reader.offset, 0, G)
    slot = gl.to_tensor(0)  # were it `cursor[0]`, Triton would not see that the loop changes it
    # There is always a slot. Given a loop that might not run at all, ptxas would serialise each wgmma.
    done, has_slot = gl.to_tensor(0), gl.to_tensor(True)
    while has_slot:
        # What is rare lies outside the inner loop, since ptxas would make the usual case jump over it.
        goes_on, owes = gl.to_tensor(True), gl.to_tensor(False)
        while goes_on:
            first_half, current = Step(cursor[0], slot, done > 0, cursor), factors
            total, group = _step(total, group, first_half, reader, current, 0, G)
            slot, cursor = cursor[0], ring.advance(cursor, G.stages // 2)
            owes = current.is_unusual & defers(G)
            if done + 2 < groups:
                factors, scales = factors_of(scales, G), weights.load_scales(rows, done + 8, groups)
                total, group = _step(total, group, Step(slot, slot, ~owes, cursor), reader, current, 1, G)
            done += 4
            goes_on = (done < groups) & ~owes
        if owes:
            first, held = done - 4, ring.before(cursor, G.stages // 2)
            exponents = codes.exponents_of(weights.load_scales(rows, first, groups))
            total = with_left_out(
                wgmma.settled(total), held, gl.minimum(groups - first, 4), exponents, reader, G
            )
            stages.release(held, 0, first + 2 < groups, G)
        has_slot = done < groups
    return total, cursor


@gluon.jit
def _step(
    total: gl.tuple,
    first: gl.tuple,
    step: Step,
    reader: Reader,
    factors: Factors,
    HALF: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """Multiply its two groups, the first of which is loaded already, and load the one after them."""
    second = stages.load_group(step.slot, reader.offset, 2 * HALF + 1, G)
    pairs = _decoded(first, reader, factors, 2 * HALF, G)
    total = sums.multiply(total, pairs, stages.x_operand(step.slot, 2 * HALF, G), G.fp16)
    stages.release(step.previous_slot, 1 - HALF, step.frees_previous, G)
    pairs = _decoded(second, reader, factors, 2 * HALF + 1, G)
    slot, parity = step.following
    ptx.wait(stages.full(slot, 1 - HALF), parity)
    third = stages.load_group(slot, reader.offset, 2 - 2 * HALF, G)
    return sums.multiply(total, pairs, stages.x_operand(step.slot, 2 * HALF + 1, G), G.fp16), third


@gluon.jit
def _decoded(
    group: gl.tuple, reader: Reader, factors: Factors, INDEX: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    own = weights.codes_of(group, G.repair)
    pairs = codes.decoded(own, factors.pairs[INDEX], reader.tables, G.repair, G.fp16)
    if not defers(G):  # noqa: SIM102
        if factors.is_unusual:
            pairs = codes.multiplied_again(pairs, weights.of_quad(factors.exponents, INDEX))
    return pairs
