"""Matrix-vector products on the vector lanes. Each pair reads its expert's weights; nothing is sorted."""

import triton
import triton.language as tl

from kernelpool.kernels.common import fp8, mxfp4
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.matmul.kernel import tile_offsets
from kernelpool.kernels.fused_moe import epilogue
from kernelpool.kernels.fused_moe.routing import load_ids, local_expert


@triton.jit
def first_projection(
    a: tl.tuple,
    w: tl.tuple,
    out: tl.tensor,
    ids: tl.tuple,
    mask: tl.tuple,
    experts: tl.tensor,
    scales: tl.tuple,
    bias: tl.tuple,
    routing: tl.tuple,
    n: int,
    k: int,
    top: int,
    BN: tl.constexpr,
    BK: tl.constexpr,
    Q: tl.constexpr,
    SHUFFLE: tl.constexpr,
    SCALING: tl.constexpr,
    GATING: tl.constexpr,
    ACT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """BN weight rows of one pair. It also notes the pair's expert for the second projection."""
    wait_for_inputs(DEPENDENT)
    HALVES: tl.constexpr = 1 if GATING is None else 2
    strip, pair = tl.program_id(0), tl.program_id(1)
    expert = local_expert(load_ids(ids, pair, pair >= 0), ids, mask)
    tl.store(experts + pair, expert, strip == 0)
    if expert >= 0:
        lanes, one = strip * BN + tl.arange(0, BN)[None, :], tl.zeros([1, 1], tl.int32)
        w_rows = epilogue.weight_rows(tl.minimum(lanes // HALVES, n - 1), lanes % HALVES, n, GATING)
        factors = epilogue.pair_factors(scales, routing, pair, pair // top, pair >= 0, SCALING)
        terms = epilogue.row_terms(scales, bias, expert, w_rows, SCALING)
        sums = _sums(a, w, scales, k, one + pair // top, one + expert, w_rows, BK, Q, SHUFFLE, SCALING)
        values = epilogue.finish(sums, factors, terms)
        if GATING is None:
            result = epilogue.activate(values.reshape(BN), None, ACT)
        else:
            gate, up = values.reshape(BN // 2, 2).split()
            result = epilogue.activate(gate, up, ACT)
        columns = strip * (BN // HALVES) + tl.arange(0, BN // HALVES)
        tl.store(out + pair * n + columns, result, columns < n)


@triton.jit
def second_projection(
    a: tl.tuple,
    w: tl.tuple,
    out: tl.tuple,
    experts: tl.tensor,
    scales: tl.tuple,
    bias: tl.tuple,
    routing: tl.tuple,
    n: int,
    k: int,
    top: int,
    SLOTS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    Q: tl.constexpr,
    SHUFFLE: tl.constexpr,
    SCALING: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """BN columns of one token's output."""
    token, columns = tl.program_id(1), tl.program_id(0) * BN + tl.arange(0, BN)
    w_rows = tl.minimum(columns, n - 1)[None, :]
    wait_for_inputs(DEPENDENT)
    total = tl.zeros([BN], tl.float32)
    for start in range(0, top, SLOTS):
        slots = start + tl.arange(0, SLOTS)[:, None]
        pairs = token * top + slots
        expert = tl.load(experts + pairs, slots < top, other=-1)
        weights = 1.0 if routing is None else epilogue.load_float(routing, pairs, slots < top)
        factors = epilogue.pair_factors(scales, None, pairs, pairs, expert >= 0, SCALING)
        terms = epilogue.row_terms(scales, bias, tl.maximum(expert, 0), w_rows, SCALING)
        sums = _sums(a, w, scales, k, pairs, expert, w_rows, BK, Q, SHUFFLE, SCALING)
        values = epilogue.finish(sums, factors, terms)
        total += tl.sum(tl.where(expert >= 0, values * weights, 0.0), 0)
    tl.store(out.at + token * out.step0 + columns * out.step1, total, columns < n)


@triton.jit
def _sums(
    a: tl.tuple,
    w: tl.tuple,
    scales: tl.tuple,
    k: tl.tensor,
    rows: tl.tensor,
    expert: tl.tensor,
    w_rows: tl.tensor,
    BK: tl.constexpr,
    Q: tl.constexpr,
    SHUFFLE: tl.constexpr,
    SCALING: tl.constexpr,
) -> tl.tensor:
    """[P, R] for the activations' rows and expert [P, 1] and w_rows [1, R]. An expert of -1 reads nothing."""
    P: tl.constexpr = rows.shape[0]
    R: tl.constexpr = w_rows.shape[1]
    GROUP: tl.constexpr = 32 if SCALING == "mx" else 128
    rows, expert, w_rows = rows[:, :, None], expert[:, :, None], w_rows[:, :, None]
    left, right = a.at + rows * a.row, w.at + expert * w.expert
    sums = tl.zeros([P, R], tl.int32 if Q == "int8" else tl.float32)
    for start in range(0, k, BK):
        depth = start + tl.arange(0, BK)[None, None, :]
        x = tl.load(left + depth * a.column, (expert >= 0) & (depth < k), other=0.0)
        if SCALING == "mx" or SCALING == "block":
            groups = start // GROUP + tl.arange(0, BK // GROUP)[None, None, :]
            live = (expert >= 0) & (groups * GROUP < k)
            factors = tl.load(epilogue.group_scales(scales, expert, w_rows, groups, SCALING), live, other=0)
        if SCALING == "mx":
            stored = start // 2 + tl.arange(0, BK // 2)[None, None, :]
            offsets = tile_offsets(w_rows, stored, w.row, w.column, SHUFFLE)
            data = tl.load(right + offsets, (expert >= 0) & (stored < k // 32 * 16), other=0)
            weights = mxfp4.decode(data.reshape(P * R, BK // 2), factors.reshape(P * R, BK // 32))
            weights = weights.reshape(P, R, BK)
        else:
            offsets = tile_offsets(w_rows, depth, w.row, w.column, SHUFFLE)
            weights = tl.load(right + offsets, (expert >= 0) & (depth < k), other=0.0)
        products = fp8.operand(x, Q).to(sums.dtype) * fp8.operand(weights, Q).to(sums.dtype)
        if SCALING == "block":
            factors *= tl.load(scales.a + rows * tl.cdiv(k, GROUP) + groups, live, other=0)
            products = tl.sum(products.reshape(P, R, BK // GROUP, GROUP), 3) * factors
        sums += tl.sum(products, 2)
    return sums
