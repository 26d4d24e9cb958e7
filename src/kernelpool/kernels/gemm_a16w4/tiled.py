"""For any GPU, strides and layout. gfx950 multiplies MXFP4 natively; elsewhere tiles are decoded to bf16."""

import dataclasses
from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common import mxfp4, split_k
from kernelpool.kernels.common.describe import (
    Parameters,
    cdiv,
    lanes_of,
    launch,
    next_pow2,
    pointers,
    strided,
    under_2gib,
    vectorisable,
)
from kernelpool.kernels.common.matmul.kernel import banded
from kernelpool.kernels.gemm_a16w4.operands import MXFP4, Operands, size_args
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.target import Target


@triton.jit
def _load_values(
    t: tl.tuple,
    row: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    COUNT: tl.constexpr,
    EACH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """COUNT groups of EACH elements from each row, and zeros beyond K."""
    column = group * EACH + tl.arange(0, COUNT * EACH)[None, :]
    if LAYOUT == "shuffled":
        offset = (
            row // 16 * 16 * t.step0
            + row % 16 * 16
            + tl.max_contiguous(column // 16 * 256 + column % 16, [1, 16])
        )
    else:
        offset = row * t.step0 + column * t.step1
    return tl.load(t.at + offset, column < groups * EACH, 0)


@triton.jit
def _load_scales(
    t: tl.tuple,
    row: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    COUNT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    column = group + tl.arange(0, COUNT)[None, :]
    if LAYOUT == "shuffled":
        of_row = (row // 32).to(t.step0.dtype) * (tl.cdiv(groups, 8) * 256) + row % 16 * 4 + row // 16 % 2
        offset = of_row + (column // 8 * 256 + column % 4 * 64 + column // 4 % 2 * 2)
    else:
        offset = row * t.step0 + column * t.step1
    return tl.load(t.at + offset, column < groups, 0)


@triton.jit
def tiled_mxfp4(
    x: tl.tuple,
    w: tl.tuple,
    x_scale: tl.tuple,
    w_scale: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    groups: tl.tensor,
    bias_stride0: tl.tensor,
    out_stride0: tl.tensor,
    out_stride1: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    GROUPS: tl.constexpr,
    W_LAYOUT: tl.constexpr,
    W_SCALE_LAYOUT: tl.constexpr,
    X_SCALE_LAYOUT: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    tile, part, split = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tile_m, tile_n = banded(tile, tl.cdiv(m, BM), tl.cdiv(n, BN))
    rows, columns = tile_m * BM + tl.arange(0, BM), tile_n * BN + tl.arange(0, BN)
    # Rows beyond the end repeat the last, and are never stored.
    x_row, w_row = tl.minimum(rows, m - 1)[:, None], tl.minimum(columns, n - 1)[:, None]
    steps = tl.cdiv(groups, GROUPS)
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(part * steps // split, (part + 1) * steps // split):
        group = step * GROUPS
        right = _load_values(w, w_row, group, groups, GROUPS, 16, W_LAYOUT)
        right_scales = _load_scales(w_scale, w_row, group, groups, GROUPS, W_SCALE_LAYOUT)
        left = _load_values(x, x_row, group, groups, GROUPS, 32 if x_scale is None else 16, "")
        left_scales = None
        if x_scale is not None:
            left_scales = _load_scales(x_scale, x_row, group, groups, GROUPS, X_SCALE_LAYOUT)
        total = mxfp4.dot(left, left_scales, right, right_scales, total, NATIVE, W_LAYOUT == "paired")

    inside, is_last = (rows < m)[:, None] & (columns < n)[None, :], True
    if partials is not None:
        is_last, total = split_k.sum_by_last(total, inside, partials, counters, tile, part, split, 2)
    if is_last:
        if bias is not None:
            total += tl.load(bias + columns * bias_stride0, columns < n).to(tl.float32)[None, :]
        tl.store(out + rows[:, None] * out_stride0 + columns[None, :] * out_stride1, total, inside)


def kernel(
    bm: int,
    bn: int,
    bk: int,
    warps: int,
    split: int = 1,
    aligned: int = 0,
    native: int = 0,
    x: str = "bf16",
    out: str = "bf16",
    bias: int = 0,
    layout: str = "",
    w_scales: str = "",
    x_scales: str = "",
) -> Manifest:
    """`w_scales` and `x_scales` are the layouts of the scales."""
    operands = Operands(x, out, bias, layout)
    needs = [*operands.conditions, f"w_scale_layout == '{w_scales}'"]
    inputs = {"x": operands.x_element, "w": "uint8", "w_scale": "uint8"}
    if x == MXFP4:
        inputs["x_scale"] = "uint8"
        needs.append(f"x_scale_layout == '{x_scales}'")
    args = [arg for name, dtype in inputs.items() for arg in strided(name, dtype, 2)]
    if aligned:
        needs += [*vectorisable("x", inputs["x"], 2), *vectorisable("w", "uint8", 2), *under_2gib(*inputs)]
        needs += [f"{name}.stride1 == 1" for name in ("out", *inputs) if name not in ("x", "w")]
        args = [dataclasses.replace(arg, type="i32") if arg.type == "i64" else arg for arg in args]
    if native:
        needs += ["arch == 'gfx950'", "w_layout != 'paired'", "x.dtype != 'fp16'"]
    tiles = f"cdiv(m, {bm}) * cdiv(n, {bn})"
    args += [
        *operands.output_args(),
        *size_args(),
        *(pointers(partials="fp32", counters="int32") if split > 1 else []),
    ]
    constants: Parameters = {"BM": bm, "BN": bn, "GROUPS": bk // 32, "NATIVE": bool(native)}
    constants |= {"W_LAYOUT": layout, "W_SCALE_LAYOUT": w_scales, "X_SCALE_LAYOUT": x_scales}
    run = launch(tiled_mxfp4, [tiles, split], args, constants, warps=warps, stages=2)
    workspace = split_k.counter_workspace(tiles, split, bm * bn) if split > 1 else ()
    return Manifest(requires=tuple(needs), launches=(run,), workspace=workspace)


def space(problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    operands = Operands.of(problem)
    common = {**operands.parameters, "w_scales": problem.w_scale_layout}
    common["x_scales"] = problem.values.get("x_scale_layout", "")
    native = int(target.arch == "gfx950" and operands.x != "fp16" and operands.layout != "paired")
    bm = min(max(next_pow2(problem.m), 16), 128)
    if bm <= 32:
        tilings = [(bm, 64, 256 if native else 128), (bm, 32, 256)]
    elif native and operands.x == MXFP4:
        tilings = [(bm, 128, 256), (bm, 64, 256)]
    else:
        tilings = [(bm, 128, 64), (64, 64, 128)]
    if not problem.sliced:
        for bm, bn, bk in tilings[: 1 if target.arch == "sm_90" else None]:
            tiles = cdiv(problem.m, bm) * cdiv(problem.n, bn)
            most = max(min(2 * target.cus // tiles, problem.k // (2 * bk), 8), 1)
            warps = 8 if bm * bn > 128 * lanes_of(target) or (lanes_of(target) == 32 and bm >= 64) else 4
            for split in dict.fromkeys((most, cdiv(most, 2))):
                yield {
                    "bm": bm,
                    "bn": bn,
                    "bk": bk,
                    "warps": warps,
                    "split": split,
                    "aligned": 1,
                    "native": native,
                    **common,
                }
    yield {"bm": 32, "bn": 32, "bk": 64, "warps": 4, **common}
