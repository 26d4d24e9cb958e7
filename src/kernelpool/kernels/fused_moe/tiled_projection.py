"""The experts' GEMM on any GPU. The weights are the left operand, so a tile may have few pairs."""

import triton
import triton.language as tl

from kernelpool.kernels.common import fp8, mxfp4
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.matmul.kernel import accumulate, tile_offsets
from kernelpool.kernels.fused_moe.epilogue import (
    activate,
    by_turns,
    finish,
    gate_and_up,
    group_scales,
    pair_factors,
    row_terms,
    weight_rows,
)
from kernelpool.kernels.fused_moe.routing import locate, rows_at


@triton.jit
def tiled_projection(
    a: tl.tuple,
    w: tl.tuple,
    out: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    scales: tl.tuple,
    bias: tl.tuple,
    routing: tl.tuple,
    n: int,
    k: int,
    top: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    Q: tl.constexpr,
    SHUFFLE: tl.constexpr,
    SCALING: tl.constexpr,
    GATING: tl.constexpr,
    ACT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is sized for a likely number of tiles, and its blocks come round again for any more."""
    wait_for_inputs(DEPENDENT)
    COLUMNS: tl.constexpr = BN // 2 if GATING is not None else BN
    STORED: tl.constexpr = BK // 2 if SCALING == "mx" else BK
    total, strips = tl.load(tiles), tl.cdiv(n, COLUMNS)
    for work in tl.range(tl.program_id(0), total * strips, tl.num_programs(0), disable_licm=True):
        expert, first, count, strip = locate(work, tiles, total, strips, None)
        index, lanes = tl.arange(0, BM)[None, :], tl.arange(0, BN)[:, None]
        pairs, rows = rows_at(order, top, first + index, index < count)
        columns, half = (lanes, 0) if GATING is None else by_turns(lanes)
        columns += strip * COLUMNS
        in_range = weight_rows(tl.minimum(columns, n - 1), half, n, GATING)
        factors = pair_factors(scales, routing, pairs, rows, index < count, SCALING)
        terms = row_terms(scales, bias, expert, in_range, SCALING)

        w_rows, stored = weight_rows(columns, half, n, GATING), tl.arange(0, STORED)[None, :]
        left = w.at + expert * w.expert + tile_offsets(w_rows, stored, w.row, w.column, SHUFFLE)
        right, length = a.at + rows * a.row, k // 32 * 16 if SCALING == "mx" else k
        sums = tl.zeros([BN, BM], tl.int32 if Q == "int8" else tl.float32)
        for step in range(tl.cdiv(k, BK)):
            depth = step * BK + tl.arange(0, BK)
            x = tl.load(right + depth[:, None] * a.column, (index < count) & (depth < k)[:, None], other=0.0)
            weights = tl.load(
                left + step * STORED * w.column, (columns < n) & (stored < length - step * STORED), other=0.0
            )
            if SCALING == "mx":
                groups = step * (BK // 32) + tl.arange(0, BK // 32)[None, :]
                exponents = group_scales(scales, expert, in_range, groups, SCALING)
                weights = mxfp4.decode(weights, tl.load(exponents, groups < k // 32, other=0))
                if x.dtype == tl.float16:
                    x, low = mxfp4.split_fp16(x)
                    sums = tl.dot(weights, low, sums)
            else:
                weights, x = fp8.operand(weights, Q), fp8.operand(x, Q)
            if SCALING == "block":
                of_x = tl.load(scales.a + rows * tl.cdiv(k, BK) + step, index < count, other=0.0)
                sums += (
                    tl.dot(weights, x) * tl.load(group_scales(scales, expert, in_range, step, SCALING)) * of_x
                )
            else:
                sums = accumulate(weights, x, sums)

        values = finish(sums, factors, terms)
        if GATING is not None:
            gate, up = gate_and_up(values)
            values = activate(gate, up, ACT)
        elif ACT is not None:
            values = activate(values, None, ACT)
        kept = strip * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        tl.store(out + (first + index).to(tl.int64) * n + kept, values, (index < count) & (kept < n))
