"""The kernel of `dense.py`, and its warpgroup that multiplies. Blocks are persistent."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common import warp_ptx as warp
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.hopper import ptx, wgmma
from kernelpool.kernels.conv2d import dense_schedule as schedule
from kernelpool.kernels.conv2d.dense_copies import move_filters_and_results, move_inputs
from kernelpool.kernels.conv2d.dense_schedule import FILTERS, INPUTS, RESULTS, TAP_BYTES, Shape


@gluon.jit
def dense_wgmma(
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
    line: gl.tuple,
    tile: gl.tuple,
    DEPENDENT: gl.constexpr = False,
) -> None:
    shape = Shape(rows, columns, sizes, line)
    if ptx.thread() == 0:
        schedule.init_barriers(FILTERS, tile)
        schedule.init_barriers(INPUTS, tile)
        schedule.init_barriers(RESULTS, tile)
    wait_for_inputs(DEPENDENT)
    gl.warp_specialize(
        [
            (_multiply, (bias, shape, tile, x.dtype.element_ty)),
            (move_inputs, (x, xs, shape, tile)),
            (move_filters_and_results, (w, out, ws, ys, shape, tile)),
        ],
        [4, 4],
        [168, 168],
    )


@gluon.jit
def _multiply(bias: gl.tensor, shape: Shape, tile: gl.tuple, dtype: gl.constexpr) -> None:
    """Each tile's sums are [64 filters, places]."""
    parts = gl.cdiv(shape.sizes.cg, tile.depth)
    for turn in range(schedule.turns(shape)):
        sums = _biases(bias, shape, turn, tile) * (tile.places // 8)
        for use in range(turn * parts, turn * parts + parts):
            schedule.await_filled(INPUTS, use, tile)
            for down in gl.static_range(3):
                sums = _add_filter_row(sums, use, down, shape, tile, dtype)
                # Only the row before this one has surely been read.
                if down > 0:
                    ptx.arrive(schedule.emptied(FILTERS, 3 * use + down - 1, tile))
                elif use > turn * parts:
                    _give_back(use - 1, tile)
        schedule.await_emptied(RESULTS, turn, tile)
        sums = wgmma.settled(sums)
        _give_back(turn * parts + parts - 1, tile)
        _leave_transposed(sums, tile, dtype)
        ptx.arrive(schedule.filled(RESULTS, turn, tile))


@gluon.jit
def _biases(bias: gl.tensor, shape: Shape, turn: gl.tensor, tile: gl.tuple) -> gl.tuple:
    """What a thread's four sums for each 8 places start from."""
    thread = warp.threads()
    upper = (thread * 0).to(gl.float32)
    lower = upper
    if bias is not None:
        k = schedule.corner(turn, shape, tile)[1] + thread // 32 * 16 + thread % 32 // 4
        upper = gl.load(bias + k, k < shape.sizes.k).to(gl.float32)
        lower = gl.load(bias + k + 8, k + 8 < shape.sizes.k).to(gl.float32)
    return upper, upper, lower, lower


@gluon.jit
def _add_filter_row(
    sums: gl.tuple, use: gl.tensor, DOWN: gl.constexpr, shape: Shape, tile: gl.tuple, dtype: gl.constexpr
) -> gl.tuple:
    filters = wgmma.operand(schedule.filters_at(3 * use + DOWN, tile))
    inputs = wgmma.operand(
        schedule.inputs_at(use, tile) + DOWN * shape.rows.dilation * shape.line.pitch * 128
    )
    schedule.await_filled(FILTERS, 3 * use + DOWN, tile)
    wgmma.begin_products()
    for tap in gl.static_range(3):
        left, right = filters + tap * TAP_BYTES // 16, inputs + tap * shape.columns.dilation * 8
        for chunk in gl.static_range(0, tile.depth // 8, 2):
            sums = wgmma.multiply(left + chunk, right + chunk, sums, dtype)
    wgmma.end_products()
    return sums


@gluon.jit
def _give_back(use: gl.tensor, tile: gl.tuple) -> None:
    """An input, and the last filter row that was used with it."""
    ptx.arrive(schedule.emptied(FILTERS, 3 * use + 2, tile))
    ptx.arrive(schedule.emptied(INPUTS, use, tile))


@gluon.jit
def _leave_transposed(sums: gl.tuple, tile: gl.tuple, dtype: gl.constexpr) -> None:
    thread = warp.threads()
    mine = schedule.swizzled(thread % 32 // 16 * 8 + thread % 8, thread // 32 * 2 + thread // 8 % 2)
    for start in gl.static_range(0, tile.places, 16):
        pairs: gl.tuple = ()
        for i in gl.static_range(start // 2, start // 2 + 8, 2):
            pairs += (warp.rounded_pair(sums[i], sums[i + 1], dtype),)
        warp.write_transposed(schedule.shared(tile) + tile.results + start * 128 + mine, pairs)
