"""Very few input channels on Hopper, as in a network's stem.

A block takes 64 output columns, of however many images, and slides down them. The left operand is each
column's window on an input row, taps by channels. It is read straight into registers and stays there for all
the filter rows that use it; the weights stay in shared memory.
"""

from collections.abc import Iterator

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, ints, launch, next_pow2
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.pixels import inside, offset, source
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.target import Target

COLUMNS = gl.constexpr(64)
MOST_HELD = 352  # values in the windows that a column holds at once, which take a quarter as many registers


@gluon.constexpr_function
def _runs(width: int) -> gl.DistributedLinearLayout:
    """The sums' own rows, with each thread's columns in runs of 8: see `_filter_of`."""
    registers = [[0, 1], [0, 2], [0, 4], [8, 0]] + [[0, 32]] * (width // 64)
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def _filter_of(column: gl.tensor, VECTOR: gl.constexpr) -> gl.tensor:
    """The filter that a column of the product is given, so that a thread's sums are adjacent channels."""
    return column & 33 | (column & 6) << 2 | (column & 24) >> 2 if VECTOR else column


@gluon.jit
def sliding_wgmma(
    x: gl.tensor,
    w: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    xs: gl.tuple,
    ws: gl.tuple,
    ys: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    band: gl.tensor,
    R: gl.constexpr,
    SH: gl.constexpr,
    S: gl.constexpr,
    C: gl.constexpr,
    BK: gl.constexpr,
    BN: gl.constexpr,
    PAIRED: gl.constexpr,
    VECTOR: gl.constexpr,
    DEPENDENT: gl.constexpr = False,
) -> None:
    dtype: gl.constexpr = x.dtype.element_ty
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BN, 16])
    # Windows are held as two values in each int32, since a loop would carry 16-bit values a register each.
    PAIRS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 1)
    STORED: gl.constexpr = _runs(BN) if VECTOR else SUMS
    first_k, first_row = gl.program_id(2) * BN, gl.program_id(1) * band
    # To be read in aligned pairs, a window may start one value early.
    early = columns.before * C % 2 if PAIRED else 0

    image, column = _columns(columns, PAIRS)
    halves: gl.tuple = ()
    for half in gl.static_range(2):
        place = 2 * gl.arange(0, BK // 2, gl.SliceLayout(0, PAIRS))[None, :] + half
        # The bound on the place is a constant, which spares the loads beyond it.
        term = place - early
        is_read = (place < S * C + PAIRED) & (term >= 0) & (term < S * C) & (image < sizes.n)
        if PAIRED:
            at = source(column, 0, columns) * C + term
            is_read &= (at >= 0) & (at < columns.size * C)
        else:
            at_column = source(column, term // C, columns)
            at = at_column * xs.w + term % C * xs.c
            is_read &= inside(at_column, columns)
        halves += ((image * xs.n + at, is_read),)
    wait_for_inputs(DEPENDENT)

    top = source(first_row, 0, rows)
    lines: gl.tuple = ()
    for down in gl.static_range(R):
        lines += (_read_line(x + (top + down) * xs.h, halves, inside(top + down, rows), PAIRED),)
    filters = _stage_filters(w, ws, sizes, first_k, early, R, S, C, BK, BN, VECTOR)
    start = gl.zeros([COLUMNS, BN], gl.float32, SUMS)
    if bias is not None:
        biased = first_k + _filter_of(gl.arange(0, BN, gl.SliceLayout(0, SUMS)), VECTOR)
        start += gl.load(bias + biased, biased < sizes.k).to(gl.float32)[None, :]
    image, column = _columns(columns, STORED)
    channel = first_k + gl.arange(0, BN, gl.SliceLayout(0, STORED))[None, :]
    written = offset(ys, image, 0, column) + channel * ys.c
    is_written = (image < sizes.n) & (channel < sizes.k)

    for row in range(first_row, gl.minimum(first_row + band, rows.outputs)):
        top += SH
        following = lines[min(SH, R) :]
        for down in gl.static_range(R - min(SH, R), R):
            following += (_read_line(x + (top + down) * xs.h, halves, inside(top + down, rows), PAIRED),)
        sums = start
        for down in gl.static_range(R):
            low, high = lines[down].to(gl.int16), (lines[down] >> 16).to(gl.int16)
            left = gl.join(low, high).reshape(COLUMNS, BK).to(dtype, bitcast=True)
            left = gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
            sums = hopper.warpgroup_mma(left, filters.index(down).permute((1, 0)), sums, is_async=True)
        sums = hopper.warpgroup_mma_wait(0, (sums,))
        rounded = sums.to(dtype)
        if VECTOR:
            rounded = rounded.reshape(COLUMNS, BN // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(COLUMNS, BN)
        gl.store(out + row * ys.h + written, gl.convert_layout(rounded, STORED), is_written)
        lines = following


@gluon.jit
def _columns(columns: gl.tuple, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    index = gl.program_id(0) * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(1, LAYOUT))[:, None]
    return index // columns.outputs, index % columns.outputs


@gluon.jit
def _read_line(line: gl.tensor, halves: gl.tuple, is_line: gl.tensor, PAIRED: gl.constexpr) -> gl.tensor:
    at_low, has_low = halves[0]
    at_high, has_high = halves[1]
    if PAIRED:
        kept = gl.where(has_low, 0xFFFF, 0) | gl.where(has_high, -0x10000, 0)
        pointer = (line + at_low).to(gl.pointer_type(gl.int32))
        pair = gl.load(pointer, (kept != 0) & is_line, other=0) & kept
    else:
        low = gl.load(line + at_low, has_low & is_line, other=0.0).to(gl.uint16, bitcast=True)
        high = gl.load(line + at_high, has_high & is_line, other=0.0).to(gl.uint16, bitcast=True)
        pair = low.to(gl.int32) | high.to(gl.int32) << 16
    return pair


@gluon.jit
def _stage_filters(
    w: gl.tensor,
    ws: gl.tuple,
    sizes: gl.tuple,
    first_k: gl.tensor,
    early: gl.tensor,
    R: gl.constexpr,
    S: gl.constexpr,
    C: gl.constexpr,
    BK: gl.constexpr,
    BN: gl.constexpr,
    VECTOR: gl.constexpr,
) -> gl.shared_memory_descriptor:
    LOADED: gl.constexpr = gl.BlockedLayout([1, 2], [64 // BK, BK // 2], [4, 1], [1, 0])
    filters = gl.allocate_shared_memory(w.dtype.element_ty, [R, BN, BK], gl.NVMMASharedLayout(2 * BK, 16, 2))
    # Clamped, not masked: a spare weight meets a zero, and a spare filter's sums are dropped.
    term = gl.minimum(gl.maximum(gl.arange(0, BK, gl.SliceLayout(0, LOADED))[None, :] - early, 0), S * C - 1)
    member = _filter_of(gl.arange(0, BN, gl.SliceLayout(1, LOADED)), VECTOR)[:, None]
    channel = gl.minimum(first_k + member, sizes.k - 1)
    pointer = w + (offset(ws, channel, 0, term // C) + term % C * ws.c)
    loaded: gl.tuple = ()
    for down in gl.static_range(R):
        loaded += (gl.load(pointer + down * ws.h),)
    for down in gl.static_range(R):
        filters.index(down).store(loaded[down])
    hopper.fence_async_shared()
    tl.debug_barrier()  # or the compiler puts one inside the loop
    return filters


def kernel(
    dtype: str,
    r: int,
    rw: int,
    s: int,
    c: int,
    bn: int,
    blocks: int,
    paired: int = 1,
    vector: int = 1,
    bias: int = 0,
) -> Manifest:
    """A block has `bn` filters, and rows are shared out so that each SM has `blocks`.

    `paired` reads x two values at a time, and `vector` writes eight channels at a time.
    """
    requires = [
        *describe.operands(dtype, bias),
        "g == 1",
        f"c == {c} and columns.taps == {rw}",
        *describe.NARROW,
    ]
    requires += [f"rows.taps == {r} and rows.stride == {s} and rows.dilation == 1"]
    if paired:
        requires += ["x.stride3 == 1 and x.stride2 == c and columns.dilation == 1", "x.align % 4 == 0"]
        requires += [
            f"{size} % 2 == 0"
            for size in ("x.stride0", "x.stride1", "columns.size * c", "columns.stride * c")
        ]
    requires += ["k % 8 == 0", *describe.vectors("out", 8)] if vector else []
    strips, slabs = f"cdiv(n * columns.outputs, {COLUMNS.value})", f"cdiv(k, {bn})"
    band = f"cdiv(rows.outputs, max(1, {blocks} * cus // ({strips} * {slabs})))"
    constants = {
        "R": r,
        "SH": s,
        "S": rw,
        "C": c,
        "BK": _depth(rw, c),
        "BN": bn,
        "PAIRED": paired,
        "VECTOR": vector,
    }
    grid = [strips, f"cdiv(rows.outputs, {band})", slabs]
    args = describe.arguments(dtype, bias) + ints(band=band)
    only = launch(
        sliding_wgmma, grid, args, constants, dependent=True, maxnreg=min(255, 512 // blocks // 8 * 8)
    )
    return Manifest(requires=tuple(requires), launches=(only,))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    c, columns = problem.c, problem.columns
    is_packed = (problem.layout == "nhwc" or c == 1) and not problem.sliced and columns.dilation == 1
    paired = int(is_packed and columns.size * c % 2 == columns.stride * c % 2 == 0)
    depth = _depth(columns.taps, c)
    held = depth * (problem.r + min(problem.r, problem.s))
    if (
        problem.dtype in HALVES
        and problem.g == problem.d == 1
        and c < 16
        and depth <= 64
        and held <= MOST_HELD
    ):
        for blocks in (3, 4) if held <= 256 else (3, 2):
            yield describe.operand_class(problem) | {
                "r": problem.r,
                "rw": columns.taps,
                "s": problem.s,
                "c": c,
                "bn": min(max(next_pow2(problem.k), 32), 64),
                "blocks": blocks,
                "paired": paired,
                "vector": int(describe.output_lanes(problem, problem.k) == 8),
            }


def _depth(rw: int, c: int) -> int:
    return max(next_pow2(rw * c + c % 2), 16)
