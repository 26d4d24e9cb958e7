"""Implicit GEMM for very few input channels: a filter row's taps and channels share one tile."""

from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, has_dependent_launch, launch, next_pow2
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.pixels import inside, locate, offset, source, store_sums
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.target import Target

MOST_CHANNELS = 15


@triton.jit
def stem_gemm(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    xs: tl.tuple,
    ws: tl.tuple,
    ys: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    sizes: tl.tuple,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    pixel = tl.program_id(0) * BM + tl.arange(0, BM)
    channel = tl.program_id(1) * BN + tl.arange(0, BN)
    is_pixel, is_channel = pixel < sizes.pixels, channel < sizes.k
    image, row, column = locate(pixel, rows, columns)
    top, left = source(row, 0, rows), source(column, 0, columns)
    corner = offset(xs, image, top, left)
    wait_for_inputs(DEPENDENT)

    sums = tl.zeros((BM, BN), tl.float32)
    window = columns.taps * sizes.cg
    for first in range(0, window, BK):
        term = first + tl.arange(0, BK)
        across, member, is_term = term // sizes.cg, term % sizes.cg, term < window
        has_column = inside(left[:, None] + (across * columns.dilation)[None, :], columns) & is_term[None, :]
        in_x = corner[:, None] + (across * columns.dilation * xs.w + member * xs.c)[None, :]
        in_w = (across * ws.w + member * ws.c)[:, None] + channel[None, :] * ws.k
        for down in range(rows.taps):
            has_row = is_pixel & inside(top + down * rows.dilation, rows)
            values = tl.load(x + down * rows.dilation * xs.h + in_x, has_column & has_row[:, None], other=0.0)
            weights = tl.load(w + down * ws.h + in_w, is_term[:, None] & is_channel[None, :], other=0.0)
            sums = tl.dot(values, weights, sums)
    store_sums(sums, bias, out + offset(ys, image, row, column), channel, is_channel, is_pixel, ys)


def kernel(dtype: str, bm: int, bn: int, bk: int, yv: int = 8, bias: int = 0, dependent: int = 0) -> Manifest:
    requires = [*describe.operands(dtype, bias), "g == 1", f"k % {yv} == 0", *describe.vectors("out", yv)]
    grid = [f"cdiv(pixels, {bm})", f"cdiv(k, {bn})"]
    constants = {"BM": bm, "BN": bn, "BK": bk}
    only = launch(stem_gemm, grid, describe.arguments(dtype, bias), constants, dependent=bool(dependent))
    return Manifest(requires=(*requires, *describe.NARROW), launches=(only,))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    if problem.dtype in HALVES and problem.g == 1 and problem.c <= MOST_CHANNELS:
        for bm in (128, 64):
            yield describe.operand_class(problem) | {
                "bm": bm,
                "bn": min(max(next_pow2(problem.k), 16), 64),
                "bk": 16 if problem.columns.taps * problem.c <= 16 else 32,
                "yv": describe.output_lanes(problem, problem.k),
                "dependent": int(has_dependent_launch(target)),
            }
