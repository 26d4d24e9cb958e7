"""For a few rows of x, on NVIDIA: weights go straight from memory to registers, and are mma's left operand.

A thread loads whole groups, so it needs one scale for each load. The warps of a block split K between them:
tiles are [parts, rows, K] for both operands.
"""

from collections.abc import Iterator
from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from kernelpool.kernels.common import mxfp4_ptx
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import (
    Parameters,
    has_dependent_launch,
    ints,
    launch,
    pointers,
    vectorisable,
)
from kernelpool.kernels.common.mxfp4 import split_fp16
from kernelpool.kernels.gemm_a16w4.early import prefetch_rows
from kernelpool.kernels.gemm_a16w4.operands import (
    MXFP4,
    Operands,
    size_args,
    streamable,
    strides,
    word_args,
)
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.target import Target

_STEP = gl.constexpr(4)  # groups for each warp at a time: one for each lane of a quad


@gluon.constexpr_function
def _layout(mma: Any, rows: int, each: int, is_w: bool) -> Any:
    """As mma spreads rows over lanes and warps, with a group of `each` elements in each thread."""

    def doublings(start: int, stop: int) -> list[int]:
        return [start << bit for bit in range((stop // start).bit_length() - 1)]

    parts, across, _ = mma.warps_per_cta
    own_rows = [8, *doublings(16 * across, rows)] if is_w else doublings(8, rows)
    registers = [[0, 0, column] for column in doublings(1, each)] + [[0, row, 0] for row in own_rows]
    lanes = [[0, 0, each], [0, 0, 2 * each], [0, 1, 0], [0, 2, 0], [0, 4, 0]]
    warps = [[0, row * is_w, 0] for row in doublings(16, 16 * across)]
    warps += [[part, 0, 0] for part in doublings(1, parts)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [parts, rows, 4 * each])


@gluon.jit
def _along(AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    OUTER: gl.constexpr = 1 if AXIS == 0 else 0
    INNER: gl.constexpr = 1 if AXIS == 2 else 2
    index = gl.arange(0, LAYOUT.shape[AXIS], gl.SliceLayout(OUTER, gl.SliceLayout(INNER, LAYOUT)))
    return index.expand_dims(OUTER).expand_dims(INNER)


@gluon.jit
def _tile(
    start: gl.tensor, stride: gl.tensor, first: gl.tensor, rows: gl.tensor, LAYOUT: gl.constexpr
) -> gl.tuple:
    """The addresses and columns of a first step. Rows beyond the end repeat the last."""
    column = _along(0, LAYOUT) * LAYOUT.shape[2] + _along(2, LAYOUT)
    return start + gl.minimum(first + _along(1, LAYOUT), rows - 1) * stride + column, column


@gluon.jit
def _load(tile: gl.tuple, group: gl.tensor, groups: gl.tensor, ONCE: gl.constexpr = False) -> gl.tensor:
    """Without `groups`, the step is known to be whole. What is read ONCE leaves L1 to the rest."""
    EACH: gl.constexpr = tile[0].shape[2] // _STEP
    if groups is None:
        return gl.load(tile[0] + group * EACH)
    else:
        return gl.load(
            tile[0] + group * EACH, tile[1] < (groups - group) * EACH, 0, cache_modifier=".cg" if ONCE else ""
        )


@gluon.jit
def _load_operand(
    tiles: gl.tuple, group: gl.tensor, groups: gl.tensor, ONCE: gl.constexpr = False
) -> gl.tuple:
    if len(tiles) == 1:
        return (_load(tiles[0], group, groups, ONCE),)
    else:
        return _load(tiles[0], group, groups, ONCE), _load(tiles[1], group, groups).to(gl.int32)


@gluon.jit
def _decode(words: gl.tensor, scales: gl.tensor, PAIRED: gl.constexpr) -> gl.tensor:
    twice = gl.join(mxfp4_ptx.factors_of(scales), mxfp4_ptx.factors_of(scales))
    factors = gl.convert_layout(
        gl.join(twice, twice).reshape(words.shape), words.type.layout, assert_trivial=True
    )
    return mxfp4_ptx.values_of(mxfp4_ptx.scaled_pairs(words, factors), PAIRED)


@gluon.jit
def _as_operand(values: gl.tensor, INDEX: gl.constexpr, PAIRED: gl.constexpr, MMA: gl.constexpr) -> gl.tensor:
    """Reorder K, for both operands alike, so that the values that mma wants of a thread are its own."""
    PARTS: gl.constexpr = MMA.warps_per_cta[0]
    if PAIRED:
        ordered = values.reshape([values.numel // 128, 4, 4, 4, 2]).permute([0, 3, 2, 1, 4])
    else:
        ordered = values.reshape([values.numel // 128, 4, 4, 2, 4]).permute([0, 2, 4, 1, 3])
    tile = ordered.reshape([PARTS, values.numel // (PARTS * _STEP * 32), _STEP * 32])
    if INDEX == 1:
        tile = tile.permute([0, 2, 1])
    return gl.convert_layout(tile, gl.DotOperandLayout(INDEX, MMA, 2), assert_trivial=True)


@gluon.jit
def _multiply(x: gl.tuple, w: gl.tuple, total: gl.tensor, PAIRED: gl.constexpr) -> gl.tensor:
    MMA: gl.constexpr = total.type.layout
    left = _as_operand(_decode(w[0], w[1], PAIRED), 0, PAIRED, MMA)
    right = _as_operand(x[0] if len(x) == 1 else _decode(x[0], x[1], False), 1, PAIRED, MMA)
    if right.dtype == gl.float16:
        right, low = split_fp16(right)
        total = mma_v2(left, low, total)
    return mma_v2(left, right, total)


@gluon.jit
def skinny_mxfp4(
    x: gl.tensor,
    w: gl.tensor,
    x_scale: gl.tensor,
    w_scale: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    groups: gl.tensor,
    early_words: gl.tensor,
    x_stride0: gl.tensor,
    w_stride0: gl.tensor,
    x_scale_stride0: gl.tensor,
    w_scale_stride0: gl.tensor,
    bias_stride0: gl.tensor,
    out_stride0: gl.tensor,
    out_stride1: gl.tensor,
    BM: gl.constexpr,
    BN: gl.constexpr,
    PARTS: gl.constexpr,
    PAIRED: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [PARTS, gl.num_warps() // PARTS, 1], [1, 16, 8])
    first_n, first_m = gl.program_id(0) * BN, gl.program_id(1) * BM
    if DEPENDENT:
        prefetch_rows(w_scale + first_n * w_scale_stride0, w_scale_stride0, n - first_n, groups, BN)
        prefetch_rows(
            w + first_n * w_stride0, w_stride0, n - first_n, gl.minimum(early_words, 4 * groups), BN
        )
    w_tiles = (
        _tile(w, w_stride0, first_n, n, _layout(MMA, BN, 4, True)),
        _tile(w_scale, w_scale_stride0, first_n, n, _layout(MMA, BN, 1, True)),
    )
    x_tiles: gl.tuple = (
        _tile(x, x_stride0, first_m, m, _layout(MMA, BM, 32 if x_scale is None else 4, False)),
    )
    if x_scale is not None:
        x_tiles += (_tile(x_scale, x_scale_stride0, first_m, m, _layout(MMA, BM, 1, False)),)
    SPAN: gl.constexpr = PARTS * _STEP
    wait_for_inputs(DEPENDENT)

    total = gl.zeros([PARTS, BN, BM], gl.float32, MMA)
    w_step = _load_operand(w_tiles, 0, groups)
    last = (groups - 1) // SPAN * SPAN
    for group in range(0, last, SPAN):
        x_step = _load_operand(x_tiles, group, None)
        ahead = _load_operand(w_tiles, group + SPAN, groups, True)
        total = _multiply(x_step, w_step, total, PAIRED)
        w_step = ahead
    total = gl.sum(_multiply(_load_operand(x_tiles, last, groups), w_step, total, PAIRED), 0)

    column = first_n + gl.arange(0, BN, gl.SliceLayout(1, gl.SliceLayout(0, MMA)))[:, None]
    row = first_m + gl.arange(0, BM, gl.SliceLayout(0, gl.SliceLayout(0, MMA)))[None, :]
    if bias is not None:
        total += gl.load(bias + column * bias_stride0, column < n).to(gl.float32)
    gl.store(out + row * out_stride0 + column * out_stride1, total, (row < m) & (column < n))


def kernel(
    bm: int,
    bn: int,
    parts: int,
    warps: int,
    early: int = 0,
    dependent: int = 0,
    x: str = "bf16",
    out: str = "bf16",
    bias: int = 0,
    layout: str = "",
) -> Manifest:
    """`early` bytes of each row are asked into L2 before the wait."""
    operands = Operands(x, out, bias, layout)
    if x == MXFP4:
        x_args = [*word_args("x"), *pointers(x_scale="uint8"), *strides("x_scale", 0)]
        x_needs = streamable("x")
    else:
        x_args, x_needs = [*pointers(x=x), *strides("x", 0)], vectorisable("x", x, 2)
    args = [*x_args, *word_args("w"), *pointers(w_scale="uint8"), *strides("w_scale", 0)]
    args += [*operands.output_args(), *size_args(), *ints(early_words=f"{early // 4} | 0")]
    constants = {"BM": bm, "BN": bn, "PARTS": parts, "PAIRED": layout == "paired"}
    grid = [f"cdiv(n, {bn})", f"cdiv(m, {bm})"]
    return Manifest(
        requires=(*operands.conditions, *x_needs, *streamable("w"), "w_layout != 'shuffled'"),
        launches=(launch(skinny_mxfp4, grid, args, constants, warps=warps, dependent=bool(dependent)),),
    )


def space(problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    if problem.m > (8 if target.arch == "sm_90" else 32) or not problem.is_streamable:
        return
    common = {"dependent": int(has_dependent_launch(target)), **Operands.of(problem).parameters}
    # Each warp loads x for itself, so more rows of x want more rows of w for each warp.
    tilings = [(8, 16, 8), (8, 32, 8), (8, 16, 4)] if problem.m <= 8 else [(16, 32, 8), (16, 32, 4)]
    for bm, bn, warps in tilings[: 1 if target.arch == "sm_90" else None]:
        yield {"bm": bm, "bn": bn, "parts": warps, "warps": warps, "early": 512, **common}
