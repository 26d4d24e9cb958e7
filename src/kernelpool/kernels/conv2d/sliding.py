"""Very few input channels on Hopper, as in a network's stem.

A block takes 64 output columns, of however many images, and slides down them. The left operand is each
column's window on an input row, taps by channels. It is read straight into registers and stays there for all
the filter rows that use it; the weights stay in shared memory.
"""

from collections.abc import Iterator

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, cdiv, ints, launch, next_pow2
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.pixels import inside, offset, source
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.target import Target

COLUMNS = gl.constexpr(64)
MOST_HELD = 352  # values in the windows that a column holds at once, which take a quarter as many registers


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
    WINDOW: gl.constexpr,
    BK: gl.constexpr,
    BN: gl.constexpr,
    VECTOR: gl.constexpr,
    DEPENDENT: gl.constexpr = False,
) -> None:
    dtype: gl.constexpr = x.dtype.element_ty
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BN, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [256 // BN, BN // 8], [4, 1], [1, 0]) if VECTOR else SUMS
    first_k, first_row = gl.program_id(2) * BN, gl.program_id(1) * band

    image, column = _columns(columns, LEFT)
    tap, member, is_term = _terms(columns, sizes, WINDOW, BK, LEFT)
    at_column = source(column, tap, columns)
    window = image * xs.n + at_column * xs.w + member * xs.c
    is_read = is_term & (image < sizes.n) & inside(at_column, columns)
    wait_for_inputs(DEPENDENT)

    top, lines = source(first_row, 0, rows), ()
    for down in gl.static_range(R):
        lines += (gl.load(x + (top + down) * xs.h + window, is_read & inside(top + down, rows), other=0.0),)
    filters = _stage_filters(w, ws, columns, sizes, first_k, R, WINDOW, BK, BN)
    start = gl.zeros([COLUMNS, BN], gl.float32, SUMS)
    if bias is not None:
        biased = first_k + gl.arange(0, BN, gl.SliceLayout(0, SUMS))
        start += gl.load(bias + biased, biased < sizes.k).to(gl.float32)[None, :]
    image, column = _columns(columns, STORED)
    channel = first_k + gl.arange(0, BN, gl.SliceLayout(0, STORED))[None, :]
    written, is_written = (
        offset(ys, image, 0, column) + channel * ys.c,
        (image < sizes.n) & (channel < sizes.k),
    )

    for row in range(first_row, gl.minimum(first_row + band, rows.outputs)):
        sums = start
        for down in gl.static_range(R):
            sums = hopper.warpgroup_mma(lines[down], filters.index(down).permute((1, 0)), sums, is_async=True)
        top += SH
        following = lines[min(SH, R) :]
        for down in gl.static_range(R - min(SH, R), R):
            following += (
                gl.load(x + (top + down) * xs.h + window, is_read & inside(top + down, rows), other=0.0),
            )
        sums = hopper.warpgroup_mma_wait(0, (sums,) + lines)[0]
        gl.store(out + row * ys.h + written, gl.convert_layout(sums.to(dtype), STORED), is_written)
        lines = following


@gluon.jit
def _columns(columns: gl.tuple, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    index = gl.program_id(0) * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(1, LAYOUT))[:, None]
    return index // columns.outputs, index % columns.outputs


@gluon.jit
def _terms(
    columns: gl.tuple, sizes: gl.tuple, WINDOW: gl.constexpr, BK: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The tap and the channel at each place in a window. The constant bound spares the loads past it."""
    term = gl.arange(0, BK, gl.SliceLayout(0, LAYOUT))[None, :]
    return term // sizes.cg, term % sizes.cg, (term < WINDOW) & (term < columns.taps * sizes.cg)


@gluon.jit
def _stage_filters(
    w: gl.tensor,
    ws: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    first_k: gl.tensor,
    R: gl.constexpr,
    WINDOW: gl.constexpr,
    BK: gl.constexpr,
    BN: gl.constexpr,
) -> gl.shared_memory_descriptor:
    LOADED: gl.constexpr = gl.BlockedLayout([1, 2], [64 // BK, BK // 2], [4, 1], [1, 0])
    filters = gl.allocate_shared_memory(w.dtype.element_ty, [R, BN, BK], gl.NVMMASharedLayout(2 * BK, 16, 2))
    tap, member, is_term = _terms(columns, sizes, WINDOW, BK, LOADED)
    channel = first_k + gl.arange(0, BN, gl.SliceLayout(1, LOADED))[:, None]
    at, loaded = offset(ws, channel, 0, tap) + member * ws.c, ()
    for down in gl.static_range(R):
        loaded += (gl.load(w + down * ws.h + at, is_term & (channel < sizes.k), other=0.0),)
    for down in gl.static_range(R):
        filters.index(down).store(loaded[down])
    hopper.fence_async_shared()
    return filters


def kernel(
    dtype: str, r: int, s: int, window: int, bn: int, blocks: int, vector: int = 1, bias: int = 0
) -> Manifest:
    """`window` bounds the filter's width times the channels. Rows are shared out so each SM has `blocks`."""
    requires = [*describe.operands(dtype, bias), "g == 1", f"columns.taps * c <= {window}", *describe.NARROW]
    requires += [f"rows.taps == {r} and rows.stride == {s} and rows.dilation == 1"]
    requires += ["k % 8 == 0", *describe.vectors("out", 8)] if vector else []
    strips, slabs = f"cdiv(n * columns.outputs, {COLUMNS.value})", f"cdiv(k, {bn})"
    band = f"cdiv(rows.outputs, max(1, {blocks} * cus // ({strips} * {slabs})))"
    constants = {"R": r, "SH": s, "WINDOW": window, "BK": _depth(window), "BN": bn, "VECTOR": vector}
    args, grid = (
        describe.arguments(dtype, bias) + ints(band=band),
        [strips, f"cdiv(rows.outputs, {band})", slabs],
    )
    only = launch(
        sliding_wgmma, grid, args, constants, dependent=True, maxnreg=min(255, 512 // blocks // 8 * 8)
    )
    return Manifest(requires=tuple(requires), launches=(only,))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    window = cdiv(problem.columns.taps * problem.c, 8) * 8
    held = _depth(window) * (problem.r + min(problem.r, problem.s))
    if (
        problem.dtype in describe.HALVES
        and problem.g == problem.d == 1
        and window <= 64
        and held <= MOST_HELD
    ):
        for blocks in (3, 2, 4):
            yield describe.operand_class(problem) | {
                "r": problem.r,
                "s": problem.s,
                "window": window,
                "bn": min(max(next_pow2(problem.k), 16), 64),
                "blocks": blocks,
                "vector": int(describe.output_lanes(problem, problem.k) == 8),
            }


def _depth(window: int) -> int:
    return max(next_pow2(window), 16)
