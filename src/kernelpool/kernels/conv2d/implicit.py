"""Implicit GEMM, for any convolution: output pixels by a group's filters, summed over taps and channels."""

from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, cdiv, launch, next_pow2
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.ahead import fetch_ahead
from kernelpool.kernels.conv2d.pixels import inside, locate, offset, source, store_sums
from kernelpool.kernels.conv2d.relay import after_relaying
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.target import Target

_PACKED_PIXELS = "{0}.stride1 == {0}.size2 * {0}.stride2 and {0}.stride0 == {0}.size1 * {0}.stride1"


@triton.jit
def implicit_gemm(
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
    ahead: tl.tuple,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    POINTWISE: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    # Blocks that read the same pixels are neighbours, so they meet in the cache.
    block = tl.program_id(0).to(sizes.k.dtype)
    across_group = tl.cdiv(sizes.kg, BN)
    across_all = sizes.k // sizes.kg * across_group
    group = block % across_all // across_group
    pixel = block // across_all * BM + tl.arange(0, BM)
    member = block % across_group * BN + tl.arange(0, BN)
    is_pixel, is_channel = pixel < sizes.pixels, member < sizes.kg
    channel = group * sizes.kg + member
    if POINTWISE:
        corner, written = pixel * xs.w, pixel * ys.w
    else:
        image, row, column = locate(pixel, rows, columns)
        top, left = source(row, 0, rows), source(column, 0, columns)
        corner, written = offset(xs, image, top, left), offset(ys, image, row, column)
    corner += group * sizes.cg * xs.c
    fetch_ahead(x, ahead, DEPENDENT)
    wait_for_inputs(DEPENDENT)

    sums = tl.zeros((BM, BN), tl.float32)
    first, down, across = block * 0, block * 0, block * 0
    for _ in range(rows.taps * columns.taps * tl.cdiv(sizes.cg, BK)):
        depth = tl.multiple_of(first, BK) + tl.arange(0, BK)
        is_depth, is_read = depth < sizes.cg, is_pixel
        if not POINTWISE:
            is_read &= inside(top + down * rows.dilation, rows) & inside(
                left + across * columns.dilation, columns
            )
        tap = offset(xs, 0, down * rows.dilation, across * columns.dilation)
        at = corner[:, None] + (tap + depth * xs.c)[None, :]
        values = tl.load(x + at, is_read[:, None] & is_depth[None, :], other=0.0)
        at = offset(ws, channel, down, across)[None, :] + depth[:, None] * ws.c
        weights = tl.load(w + at, is_depth[:, None] & is_channel[None, :], other=0.0)
        sums = tl.dot(values, weights, sums)
        # Counters, since dividing the step would cost more than its loads.
        first += BK
        if not POINTWISE:
            ends_tap = first >= sizes.cg
            ends_line = ends_tap & (across + 1 == columns.taps)
            first = tl.where(ends_tap, 0, first)
            across = tl.where(ends_line, 0, across + ends_tap)
            down += ends_line
    store_sums(sums, bias, out + written, channel, is_channel, is_pixel, ys)


def kernel(
    dtype: str,
    bm: int,
    bn: int,
    bk: int,
    warps: int,
    stages: int,
    xv: int = 8,
    yv: int = 8,
    pointwise: int = 0,
    relay: int = 0,
    bias: int = 0,
    wide: int = 0,
    ahead: int = 0,
    dependent: int = 0,
) -> Manifest:
    """`xv` and `yv` are the vector widths over input and output channels."""
    requires = [*describe.operands(dtype, bias), f"cg % {xv} == 0", f"kg % {yv} == 0"]
    requires += (
        describe.vectors("x", xv) + describe.vectors("w", 1 if relay else xv) + describe.vectors("out", yv)
    )
    requires += [] if wide else describe.NARROW
    if pointwise:
        requires += [*describe.geometry(1, 1, 1, 1), "rows.before + columns.before == 0"]
        requires += map(_PACKED_PIXELS.format, ("x", "out"))
    grid = [f"cdiv(pixels, {bm}) * g * cdiv(kg, {bn})"]
    constants = {"BM": bm, "BN": bn, "BK": bk, "POINTWISE": bool(pointwise)}
    args = describe.arguments(dtype, bias, wide) + describe.ahead_arguments(grid, ahead)
    only = launch(implicit_gemm, grid, args, constants, warps=warps, stages=stages, dependent=bool(dependent))
    manifest = Manifest(requires=tuple(requires), launches=(only,))
    return after_relaying(manifest, dtype) if relay else manifest


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    if problem.dtype not in describe.HALVES:
        return
    xv = describe.input_lanes(problem, problem.cg)
    is_pointwise = problem.rows[1:] == problem.columns[1:] == (1, 1, 1, 0, 0) and xv > 1
    common = describe.operand_class(problem) | {
        "xv": xv,
        "relay": int(problem.mixed and xv > 1),
        "yv": describe.output_lanes(problem, problem.kg),
        "pointwise": int(is_pointwise),
        "wide": describe.is_wide(problem),
    }
    aheads = ((3, 64) if problem.kg > problem.cg else (64, 0)) if is_pointwise else (0,)
    tiles = sorted(_tiles(problem, target, xv), key=lambda tile: _cost(problem, target, *tile[:2]))
    # Where another family is made for the problem, this one is only its safety net.
    for bm, bn, bk, stages in tiles[: None if problem.cg >= 16 else 1]:
        warps = 8 if bm * bn > 128 * 64 else 4
        tile = {
            "bm": bm,
            "bn": bn,
            "bk": bk,
            "warps": warps,
            "stages": min(stages + (bk < 64 and target.arch == "sm_90"), cdiv(problem.terms, bk) + 1),
        }
        for start in describe.launch_classes(problem, target, *aheads):
            yield common | tile | start


def _tiles(problem: Conv, target: Target, lanes: int) -> list[tuple[int, int, int, int]]:
    widest = max(next_pow2(problem.kg), 16)
    depth = next(
        bk for bk in (64, 32, 16) if cdiv(problem.cg, bk) * bk <= max(problem.cg * 1.25, 16) or bk == 16
    )
    if lanes < 4:  # each element has an address of its own, in registers
        return [(64, min(widest, 64), min(depth, 32), 2)]
    if target.arch != "sm_90":
        shapes = [(128, 128, 2), (128, 64, 2), (64, 64, 2), (64, 32, 2)]
        depth = min(depth, 32) if target.shared_bytes < 128 << 10 else depth
    else:
        shapes = [(128, 64, 3), (64, 128, 4), (128, 128, 3), (128, 128, 5), (64, 64, 4)]
    return list(dict.fromkeys((bm, min(bn, widest), depth, stages) for bm, bn, stages in shapes))


def _cost(problem: Conv, target: Target, bm: int, bn: int) -> int:
    """What the busiest CU loads."""
    blocks = cdiv(problem.pixels, bm) * cdiv(problem.kg, bn) * problem.g
    return cdiv(blocks, target.cus) * (bm + bn)
