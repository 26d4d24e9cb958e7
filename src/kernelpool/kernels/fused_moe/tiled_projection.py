"""The experts' GEMM on any GPU. The weights are the left operand, so a tile may have few pairs."""

import triton
import triton.language as tl

from kernelpool.kernels.common import mxfp4
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.matmul.kernel import tile_offsets
from kernelpool.kernels.common.matmul.loop import SCALE_BLOCK, Side, sum_along_k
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
    NATIVE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is sized for a likely number of tiles, and its blocks come round again for any more."""
    wait_for_inputs(DEPENDENT)
    COLUMNS: tl.constexpr = BN // 2 if GATING is not None else BN
    STORED: tl.constexpr = BK // 2 if SCALING == "mx" else BK
    total, strips = tl.load(tiles), tl.cdiv(n, COLUMNS)
    for work in tl.range(tl.program_id(0), total * strips, tl.num_programs(0), disable_licm=True):
        expert, first, count, strip = locate(work, tiles, total, strips, None)
        index, lanes = tl.arange(0, BM), tl.arange(0, BN)
        pairs, rows = rows_at(order, top, first + index, index < count)
        columns, half = (lanes, 0) if GATING is None else by_turns(lanes)
        columns += strip * COLUMNS
        in_range = weight_rows(tl.minimum(columns, n - 1), half, n, GATING)
        factors = pair_factors(scales, routing, pairs, rows, index < count, SCALING)[None, :]
        terms = row_terms(scales, bias, expert, in_range[:, None], SCALING)

        w_rows, stored = weight_rows(columns, half, n, GATING)[:, None], tl.arange(0, STORED)[None, :]
        w_offsets = tile_offsets(w_rows, stored, w.row, w.column, SHUFFLE)
        a_offsets = tile_offsets(rows[:, None], tl.arange(0, BK)[None, :], a.row, a.column, 0)
        w_scales, a_scales, scale_stride = None, None, None
        if SCALING == "mx" or SCALING == "block":
            w_scales, scale_stride = group_scales(scales, expert, in_range, 0, SCALING), scales.group
        if SCALING == "block":
            a_scales = scales.a + rows * tl.cdiv(k, SCALE_BLOCK)
        weights = Side(w.at + expert * w.expert, w_offsets, w.column, columns < n, w_scales, scale_stride)
        activations = Side(a.at, a_offsets, a.column, index < count, a_scales, 1)
        if SCALING == "mx":
            sums = _sum_mxfp4(weights, activations, k, NATIVE)
        else:
            sums = sum_along_k(weights, activations, 0, k, Q, Q)

        values = finish(sums, factors, terms)
        if GATING is not None:
            gate, up = gate_and_up(values)
            values = activate(gate, up, ACT)
        elif ACT is not None:
            values = activate(values, None, ACT)
        kept = strip * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        places = (first + index).to(tl.int64)[None, :]
        tl.store(out + places * n + kept, values, (index < count)[None, :] & (kept < n))


@triton.jit
def _sum_mxfp4(w: Side, x: Side, k: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """As `sum_along_k`, for weights of two values to a byte and a scale for each 32."""
    BK: tl.constexpr = x.offsets.shape[1]
    sums = tl.zeros([x.offsets.shape[0], w.offsets.shape[0]], tl.float32)
    for step in range(tl.cdiv(k, BK)):
        rest = k - step * BK
        x_mask = x.live[:, None] & (tl.arange(0, BK) < rest)[None, :]
        values = tl.load(x.at + step * BK * x.k_stride + x.offsets, x_mask, 0.0)
        w_mask = w.live[:, None] & (tl.arange(0, BK // 2) < rest // 32 * 16)[None, :]
        data = tl.load(w.at + step * (BK // 2) * w.k_stride + w.offsets, w_mask, 0)
        groups = step * (BK // 32) + tl.arange(0, BK // 32)[None, :]
        exponents = tl.load(w.scales[:, None] + groups * w.scale_stride, groups < k // 32, 0)
        sums = mxfp4.dot(values, None, data, exponents, sums, NATIVE)
    return sums.T
