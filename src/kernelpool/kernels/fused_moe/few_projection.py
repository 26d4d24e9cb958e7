"""Matrix-vector products on the vector lanes. Each pair reads its expert's weights; nothing is sorted."""

import triton
import triton.language as tl

from kernelpool.kernels.common import fp8, mxfp4
from kernelpool.kernels.common.dependent import prefetch, wait_for_inputs
from kernelpool.kernels.fused_moe.epilogue import (
    Terms,
    activate,
    finish,
    load_float,
    pair_factors,
    weight_rows,
)
from kernelpool.kernels.fused_moe.routing import load_ids, local_expert


@triton.jit
def few_projection(
    a: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    mask: tl.tensor,
    experts: tl.tensor,
    late_routing: tl.tensor,
    a_scale: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    routing: tl.tensor,
    n: int,
    k: int,
    top: int,
    e: int,
    listed: int,
    wide: int,
    mask_step: int,
    a_row: int,
    a_column: int,
    w_expert: int,
    w_row: int,
    w_column: int,
    out_row: int,
    out_column: int,
    scale_expert: int,
    scale_row: int,
    scale_group: int,
    bias_expert: int,
    bias_kind: int,
    routing_kind: int,
    SLOTS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    Q: tl.constexpr,
    SCALING: tl.constexpr,
    GATING: tl.constexpr,
    ACT: tl.constexpr,
    AHEAD: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """With ACT it is the first projection, of one pair. Without, the second, summed over a token's pairs."""
    terms = Terms(
        a_scale,
        w_scale,
        scale_expert,
        scale_row,
        scale_group,
        bias,
        bias_expert,
        bias_kind,
        routing,
        routing_kind,
    )
    HALVES: tl.constexpr = 2 if GATING is not None else 1
    lanes = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    w_rows = weight_rows(tl.minimum(lanes // HALVES, n - 1), lanes % HALVES, n, GATING)
    strides = (a_row, a_column, w_expert, w_row, w_column)
    if AHEAD:
        # Ids read this early steer only a hint. The weights arrive while the first projection drains.
        slots = tl.arange(0, SLOTS)[:, None, None]
        guess = load_ids(ids, tl.program_id(1) * top + slots, slots < top, wide, e)
        LINE: tl.constexpr = 1024 // w.dtype.element_ty.primitive_bitwidth
        stored = k // 2 if SCALING == "mx" else k
        for start in range(0, stored, BK):
            lines = start + LINE * tl.arange(0, BK // LINE)[None, None, :]
            prefetch(
                w + guess * w_expert + w_rows[:, :, None] * w_row + lines, (guess < e) & (lines < stored)
            )
    wait_for_inputs(DEPENDENT)

    if ACT is not None:
        pair = tl.program_id(1)
        expert = local_expert(load_ids(ids, pair, pair >= 0, wide, listed), mask, mask_step, listed, e)
        tl.store(experts + pair, expert, tl.program_id(0) == 0)
        if expert >= 0:
            one = tl.zeros([1, 1], tl.int32)
            values = _project(
                a, w, terms, strides, k, one + pair, one + pair // top, one + expert, w_rows, BK, Q, SCALING
            )
            if GATING is not None:
                gate, up = values.reshape(BN // 2, 2).split()
                result = activate(gate, up, ACT)
            else:
                result = activate(values.reshape(BN), None, ACT)
            columns = tl.program_id(0) * (BN // HALVES) + tl.arange(0, BN // HALVES)
            tl.store(out + pair * out_row + columns * out_column, result, columns < n)
    else:
        token, total = tl.program_id(1), tl.zeros([BN], tl.float32)
        for start in range(0, top, SLOTS):
            slot = start + tl.arange(0, SLOTS)[:, None]
            pairs = token * top + slot
            expert = tl.load(experts + pairs, slot < top, other=-1)
            values = _project(a, w, terms, strides, k, pairs, pairs, expert, w_rows, BK, Q, SCALING)
            if late_routing is not None:
                values *= load_float(late_routing, pairs, slot < top, routing_kind)
            total += tl.sum(tl.where(expert >= 0, values, 0.0), 0)
        columns = tl.program_id(0) * BN + tl.arange(0, BN)
        tl.store(out + token * out_row + columns * out_column, total, columns < n)


@triton.jit
def _project(
    a: tl.tensor,
    w: tl.tensor,
    terms: Terms,
    strides: tl.tuple,
    k: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    expert: tl.tensor,
    w_rows: tl.tensor,
    BK: tl.constexpr,
    Q: tl.constexpr,
    SCALING: tl.constexpr,
) -> tl.tensor:
    """[P, R] for pairs, rows and expert [P, 1] and w_rows [1, R]. It is anything where the expert is -1."""
    a_row, a_column, w_expert, w_row, w_column = strides
    P: tl.constexpr = pairs.shape[0]
    R: tl.constexpr = w_rows.shape[1]
    live = (expert >= 0)[:, :, None]
    factors = pair_factors(terms, pairs, rows, expert >= 0, SCALING == "row")
    expert = tl.maximum(expert, 0)
    a += (rows * a_row)[:, :, None]
    w += (expert * w_expert + w_rows * w_row)[:, :, None]
    GROUP: tl.constexpr = 32 if SCALING == "mx" else 128
    sums = tl.zeros([P, R], tl.int32 if Q == "int8" else tl.float32)
    for start in range(0, k, BK):
        depth = start + tl.arange(0, BK)[None, None, :]
        left = _widened(tl.load(a + depth * a_column, live & (depth < k), other=0.0), Q)
        if SCALING == "mx" or SCALING == "block":
            groups = start // GROUP + tl.arange(0, BK // GROUP)[None, None, :]
            scale_rows = (
                expert * terms.scale_expert
                + (w_rows if SCALING == "mx" else w_rows // GROUP) * terms.scale_row
            )
            in_range = live & (groups * GROUP < k)
            scales = tl.load(
                terms.w_scale + scale_rows[:, :, None] + groups * terms.scale_group, in_range, other=0
            )
        if SCALING == "mx":
            stored = start // 2 + tl.arange(0, BK // 2)[None, None, :]
            data = tl.load(w + stored * w_column, live & (stored < k // 32 * 16), other=0)
            right = mxfp4.decode(data.reshape(P * R, BK // 2), scales.reshape(P * R, BK // 32)).reshape(
                P, R, BK
            )
        else:
            right = tl.load(w + depth * w_column, live & (depth < k), other=0.0)
        products = left * _widened(right, Q)
        if SCALING == "block":
            scales *= tl.load(
                terms.a_scale + (rows * tl.cdiv(k, GROUP))[:, :, None] + groups, in_range, other=0
            )
            products = tl.sum(products.reshape(P, R, BK // GROUP, GROUP), 3) * scales
        sums += tl.sum(products, 2)
    return finish(sums, factors, terms, expert, w_rows, SCALING == "row")


@triton.jit
def _widened(values: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    return fp8.operand(values, Q).to(tl.int32 if Q == "int8" else tl.float32)
