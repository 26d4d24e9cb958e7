"""The warps that fill shared memory and L2."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kernelpool.kernels.common.dependent import prefetch
from kernelpool.kernels.common.hopper import ptx, schedule
from kernelpool.kernels.common.hopper.ring import ROW_BYTES, Ring, advance, await_room, empty, full, start
from kernelpool.kernels.common.hopper.schedule import Sizes


class Scales(NamedTuple):
    """fp32 [batches, rows or blocks of rows, steps or 1], with any strides."""

    pointer: Any
    batch_stride: Any
    row_stride: Any
    step_stride: Any


@gluon.jit
def _map(INDEX: gl.constexpr) -> gl.tensor:
    """Of x, w or the output."""
    return ptx.tensor_map("hopper_gemm", INDEX)


@gluon.jit
def load_tiles(sizes: Sizes, ring: Ring, early: gl.tensor, once: gl.tensor, G: gl.constexpr) -> None:
    schedule.enter(G)
    first_step, last_step = schedule.steps(sizes, G)
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    cursor = start(True)
    for tile in range(first_tile, last_tile, stride):
        batch, x_row, w_row = schedule.corner(tile, sizes, G)[0]
        x_rows = _boxed(gl.minimum(schedule.height(tile, sizes, G), sizes.m - x_row), G.x_box)
        w_rows = _boxed(gl.minimum(G.bn, sizes.n - w_row), G.w_box)
        ptx.wait_for_inputs_after(batch | x_row | w_row | x_rows | w_rows)
        if early != 0:
            gdc_launch_dependents()
        for step in range(first_step, last_step):
            stage = await_room(cursor)
            ptx.expect(full(stage), (x_rows + w_rows) * ROW_BYTES)
            _load(1, (batch, w_row, step), w_rows, once != 0, ring, stage, G)
            _load(0, (batch, x_row, step), x_rows, False, ring, stage, G)
            cursor = advance(cursor, ring.stages)
    gdc_launch_dependents()
    _finish(G)


@gluon.jit
def _boxed(rows: gl.tensor, BOX: gl.constexpr) -> gl.tensor:
    """In whole boxes. What lies beyond them is left as it was, and no result of it is kept."""
    return (gl.maximum(rows, 0) + (BOX - 1)) & -BOX


@gluon.jit
def _load(
    IS_W: gl.constexpr,
    corner: gl.tuple,
    rows: gl.tensor,
    once: gl.tensor,
    ring: Ring,
    stage: gl.tensor,
    G: gl.constexpr,
) -> None:
    """This block's share of so many `rows` of one operand, into every block that uses them."""
    BOX: gl.constexpr = G.w_box if IS_W else G.x_box
    SHARERS: gl.constexpr = G.share_w if IS_W else G.share_x
    batch, first_row, step = corner
    tile = ring.left_address(stage) if G.swap == IS_W else ring.right_address(stage)
    for box in gl.static_range((G.bn if IS_W else G.bm) // SHARERS // BOX):
        offset = (box * SHARERS + schedule.mate(G) % SHARERS) * BOX
        if offset < rows:
            place = step * G.bk, first_row + offset, batch
            to = tile + offset * ROW_BYTES
            ptx.load_box(to, _map(IS_W), place, once, full(stage), schedule.part(G) * SHARERS, SHARERS)


@gluon.jit
def prefetch_tiles(sizes: Sizes, ahead: gl.tensor, G: gl.constexpr) -> None:
    """Start `ahead` steps of the first tile towards L2 while the launch before this one is still running."""
    schedule.enter(G)
    first_step, last_step = schedule.steps(sizes, G)
    batch, x_row, w_row = schedule.corner(schedule.tiles(sizes, G)[0], sizes, G)[0]
    for step in range(first_step, gl.minimum(last_step, first_step + ahead)):
        if x_row == 0:
            for box in gl.static_range(G.bn // G.w_box):
                ptx.prefetch_box(_map(1), batch, w_row + box * G.w_box, step * G.bk)
        if w_row == 0:
            for box in gl.static_range(G.bm // G.x_box):
                if box == 0 or box * G.x_box < sizes.m:
                    ptx.prefetch_box(_map(0), batch, x_row + box * G.x_box, step * G.bk)
    _finish(G)


@gluon.jit
def load_factors(sizes: Sizes, x_scale: Scales, w_scale: Scales, bias: Scales, G: gl.constexpr) -> None:
    schedule.enter(G)
    if G.block_scales:
        _load_block_scales(sizes, x_scale, w_scale, G)
    elif G.slot_bytes:
        _load_row_factors(sizes, x_scale, w_scale, bias, G)
    _finish(G)


@gluon.jit
def _threads() -> gl.tensor:
    return gl.arange(0, 64, gl.BlockedLayout([1], [32], [2], [0]))


@gluon.jit
def _pointers(scales: Scales, batch: gl.tensor, rows: gl.tensor) -> gl.tensor:
    return scales.pointer + batch.to(gl.int64) * scales.batch_stride + rows.to(gl.int64) * scales.row_stride


@gluon.jit
def _load_block_scales(sizes: Sizes, x_scale: Scales, w_scale: Scales, G: gl.constexpr) -> None:
    """For each step of a slot: a scale for each row of x, and then one for each 64 rows of w.

    Neighbouring threads take a row's steps. A load for each step would read a sector for each row, through
    the path that wgmma needs for its operands. What lies beyond the matrix is left as it was, and unused.
    """
    first_step, last_step = schedule.steps(sizes, G)
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    rows: gl.constexpr = 64 // G.slot_steps
    row, offset, turn = _threads() // G.slot_steps, _threads() % G.slot_steps, gl.to_tensor(0)
    for tile in range(first_tile, last_tile, stride):
        batch, x_row, w_row = schedule.corner(tile, sizes, G)[0]
        height = gl.minimum(G.bm, sizes.m - x_row)
        of_w = _pointers(w_scale, batch, gl.minimum(w_row + 64 * row, sizes.n - 1) // 128)
        for first in range(first_step, last_step, G.slot_steps):
            values, index, parity = schedule.slot_of(turn, G)
            step, to = first + offset, values + 4 * (offset * (G.bm + 4) + row)
            of_x = _pointers(x_scale, batch, x_row + row) + step * x_scale.step_stride
            if turn == 0:
                prefetch(of_w + step * w_scale.step_stride, (step < last_step) & (row < 4))
                prefetch(of_x, (step < last_step) & (row < height))
                gdc_wait()
            ptx.wait(empty(index), parity ^ 1)
            ptx.copy_word(to + 4 * G.bm, of_w + step * w_scale.step_stride, (step < last_step) & (row < 4))
            for done in range(0, height, rows):
                ptx.copy_word(to + 4 * done, of_x, (step < last_step) & (done + row < height))
                of_x += rows * x_scale.row_stride
            ptx.arrive_after_copies(full(index))
            turn += 1
    ptx.finish_copies()


@gluon.jit
def _load_row_factors(sizes: Sizes, x_scale: Scales, w_scale: Scales, bias: Scales, G: gl.constexpr) -> None:
    """For each tile, while its products are being summed: x's scales, w's and the bias, if any."""
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    turn = gl.to_tensor(0)
    for tile in range(first_tile, last_tile, stride):
        batch, x_row, w_row = schedule.corner(tile, sizes, G)[0]
        gdc_wait()
        if G.row_scales:
            of_x = _load_rows(x_scale, batch, x_row, sizes.m, G.bm)
            of_w = _load_rows(w_scale, batch, w_row, sizes.n, G.bn)
        if G.has_bias:
            of_bias = _load_rows(bias, batch, w_row, sizes.n, G.bn)
        values, index, parity = schedule.slot_of(turn, G)
        ptx.wait(empty(index), parity ^ 1)
        if G.row_scales:
            _write_rows(values, of_x, G.bm)
            _write_rows(values + 4 * G.bm, of_w, G.bn)
        if G.has_bias:
            _write_rows(values + G.slot_bytes - 4 * G.bn, of_bias, G.bn)
        ptx.arrive(full(index))
        turn += 1


@gluon.jit
def _load_rows(
    scales: Scales, batch: gl.tensor, first: gl.tensor, size: gl.tensor, ROWS: gl.constexpr
) -> gl.tuple:
    """ROWS values, 64 at a time. The last row of the matrix stands in for those beyond it."""
    values: gl.tuple = ()
    for group in gl.static_range((ROWS + 63) // 64):
        values += (gl.load(_pointers(scales, batch, gl.minimum(first + 64 * group + _threads(), size - 1))),)
    return values


@gluon.jit
def _write_rows(to: gl.tensor, values: gl.tuple, ROWS: gl.constexpr) -> None:
    for group in gl.static_range(len(values)):
        row = 64 * group + _threads()
        ptx.write(to + 4 * row, values[group].to(gl.float32), row < ROWS)


@gluon.jit
def _finish(G: gl.constexpr) -> None:
    schedule.await_partials(G)
    schedule.leave(G)
