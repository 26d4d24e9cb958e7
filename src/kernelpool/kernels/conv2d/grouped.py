"""Several small groups in one matrix tile, against block-diagonal weights."""

import math
from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, has_dependent_launch, ints, launch, next_pow2
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.pixels import inside, locate, offset, source, store_one_by_one, store_sums
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.target import Target

WIDEST_GROUP = 32


@triton.jit
def grouped_gemm(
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
    c: tl.tensor,
    tile_c: tl.tensor,
    tile_k: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    packs = tl.cdiv(c, tile_c)
    pack, start = tl.program_id(0) % packs, tl.program_id(0) // packs * BM
    pixel = start + tl.arange(0, BM)
    depth, member = tl.arange(0, BK), tl.arange(0, BN)
    read, channel = pack * tile_c + depth, pack * tile_k + member
    is_pixel = pixel < sizes.pixels
    is_depth, is_channel = (depth < tile_c) & (read < c), (member < tile_k) & (channel < sizes.k)
    on_diagonal = ((depth // sizes.cg)[:, None] == (member // sizes.kg)[None, :]) & is_channel[None, :]
    image, row, column = locate(pixel, rows, columns)
    top, left = source(row, 0, rows), source(column, 0, columns)
    in_x = offset(xs, image, top, left)[:, None] + read[None, :] * xs.c
    in_w = (depth % sizes.cg)[:, None] * ws.c + channel[None, :] * ws.k
    wait_for_inputs(DEPENDENT)

    sums = tl.zeros((BM, BN), tl.float32)
    for down in range(rows.taps):
        has_row = is_pixel & inside(top + down * rows.dilation, rows)
        for across in range(columns.taps):
            is_read = has_row & inside(left + across * columns.dilation, columns)
            tap = offset(xs, 0, down * rows.dilation, across * columns.dilation)
            values = tl.load(x + (tap + in_x), is_read[:, None] & is_depth[None, :], other=0.0)
            sums = tl.dot(
                values, tl.load(w + offset(ws, 0, down, across) + in_w, on_diagonal, other=0.0), sums
            )
    if tl.max((sums != sums).to(tl.int32)) == 0:
        store_sums(sums, bias, out + offset(ys, image, row, column), channel, is_channel, is_pixel, ys)
    else:
        call = (x, w, bias, out, xs, ws, ys, rows, columns, sizes)
        for one in range(pack * tile_k, tl.minimum(pack * tile_k + tile_k, sizes.k)):
            store_one_by_one(call, image, row, column, tl.full((BM,), one, tl.int32), is_pixel)


def kernel(
    dtype: str, bm: int, bn: int, bk: int, xv: int = 8, yv: int = 8, bias: int = 0, dependent: int = 0
) -> Manifest:
    groups = f"min({bk} // cg, {bn} // kg)"
    tile_c, tile_k = f"{groups} * cg", f"{groups} * kg"
    requires = [*describe.operands(dtype, bias), f"cg <= {bk} and kg <= {bn}", *describe.NARROW]
    requires += [f"c % {xv} == 0", f"{tile_c} % {xv} == 0", *describe.vectors("x", xv)]
    requires += [f"k % {yv} == 0", f"{tile_k} % {yv} == 0", *describe.vectors("out", yv)]
    args = describe.arguments(dtype, bias) + ints("c", tile_c=tile_c, tile_k=tile_k)
    grid = [f"cdiv(pixels, {bm}) * cdiv(g, {groups})"]
    only = launch(
        grouped_gemm, grid, args, {"BM": bm, "BN": bn, "BK": bk}, stages=1, dependent=bool(dependent)
    )
    return Manifest(requires=tuple(requires), launches=(only,))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    cg, kg = problem.cg, problem.kg
    if problem.dtype not in HALVES or problem.g == 1 or not 1 < max(cg, kg) <= WIDEST_GROUP:
        return
    for bm, side in ((128, 32), (128, 16)):
        if groups := side // max(cg, kg):
            bk, bn = (max(next_pow2(groups * width), 16) for width in (cg, kg))
            groups = math.gcd(min(bk // cg, bn // kg), problem.g)
            yield describe.operand_class(problem) | {
                "bm": bm,
                "bn": bn,
                "bk": bk,
                "xv": describe.input_lanes(problem, groups * cg),
                "yv": describe.output_lanes(problem, groups * kg),
                "dependent": int(has_dependent_launch(target)),
            }
