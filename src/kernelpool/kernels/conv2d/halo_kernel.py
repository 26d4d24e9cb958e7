"""The kernel of `halo.py`, which describes the constants in `tile`. This file moves the data."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.conv2d import halo_sums, warp
from kernelpool.kernels.conv2d.ahead import fetch_ahead
from kernelpool.kernels.conv2d.pixels import inside, offset, store_one_by_one


@gluon.jit
def halo_mma(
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
    ahead: gl.tuple,
    c: gl.tensor,
    tile: gl.tuple,
    PLANAR_X: gl.constexpr,
    PLANAR_W: gl.constexpr,
    PLANAR_Y: gl.constexpr,
    DEPENDENT: gl.constexpr = False,
) -> None:
    fetch_ahead(x, ahead, DEPENDENT)
    thread, shared = warp.threads(), warp.own_shared(tile.end, 16)
    image, wide = gl.program_id(2).to(gl.int64), gl.cdiv(columns.outputs, tile.tw)
    row, column = gl.program_id(1) // wide * tile.th, gl.program_id(1) % wide * tile.tw
    top, left = row * tile.s - rows.before, column * tile.sw - columns.before
    first_k = gl.program_id(0) * (8 * gl.num_warps())
    warp_k = first_k + thread // 32 * 8
    first_c, warp_c = first_k // tile.kg * tile.cg // 8 * 8, warp_k // tile.kg * tile.cg // 8 * 8

    inputs = x + image * xs.n + first_c * xs.c
    copies = _filter_copies(shared, w, sizes, first_k, tile)
    if not PLANAR_X:
        copies += _input_copies(shared, inputs, xs, rows, columns, top, left, c - first_c, tile)
    wait_for_inputs(DEPENDENT)
    for i in gl.static_range(len(copies)):
        warp.copy_async(*copies[i])
    if PLANAR_X:
        _gather_inputs(shared, inputs, xs, rows, columns, top, left, c - first_c, tile)
    starts = halo_sums.biases(bias, warp_k, sizes, tile)
    warp.finish_copies()

    window, member = (
        shared + (warp_c - first_c) * 2,
        warp_c - (warp_k + thread % 32 // 4) // tile.kg * tile.cg,
    )
    pairs, spoilt = halo_sums.of_warp(
        window, shared + tile.filters, member, starts, tile, PLANAR_W, x.dtype.element_ty
    )
    if gl.max(spoilt.to(gl.int32), 0) == 0:
        # The outputs pass through the tile's memory, to leave in whole sectors.
        warp.synchronise()
        halo_sums.lay_down(shared, pairs, tile)
        warp.synchronise()
        origin = out + image * ys.n + (offset(ys, 0, row, column) + first_k * ys.c)
        extent = gl.minimum(tile.th, rows.outputs - row), gl.minimum(tile.tw, columns.outputs - column)
        (_scatter_outputs if PLANAR_Y else _copy_outputs)(origin, shared, ys, extent, sizes.k - first_k, tile)
    else:
        call = (x, w, bias, out, xs, ws, ys, rows, columns, sizes)
        for start in range(0, tile.th * tile.tw, 4):
            spot, channel = start + thread % 32 // 8, warp_k + thread % 8
            at_row, at_column = row + spot // tile.tw, column + spot % tile.tw
            is_output = (spot < tile.th * tile.tw) & (at_row < rows.outputs) & (at_column < columns.outputs)
            store_one_by_one(call, image, at_row, at_column, channel, is_output & (channel < sizes.k))


@gluon.jit
def _staged_at(pixel: gl.tensor, chunk: gl.tensor, tile: gl.tuple) -> gl.tensor:
    return pixel // tile.fold * tile.pitch + (pixel % tile.fold * tile.staged + chunk) * 16


@gluon.jit
def _copy(
    shared: gl.tensor,
    address: gl.tensor,
    pointer: gl.tensor,
    is_read: gl.tensor,
    is_mine: gl.tensor,
    tile: gl.tuple,
) -> gl.tuple:
    """The arguments of `warp.copy_async`. An idle thread clears spare bytes, to save a branch."""
    return (
        gl.where(is_mine, address, shared + tile.spare + warp.threads() % 32 * 16),
        pointer,
        is_read & is_mine,
    )


@gluon.jit
def _filter_copies(
    shared: gl.tensor, w: gl.tensor, sizes: gl.tuple, first_k: gl.tensor, tile: gl.tuple
) -> gl.tuple:
    TERMS: gl.constexpr = tile.r * tile.rw * tile.cg
    copies: gl.tuple = ()
    for step in gl.static_range(0, gl.num_warps() * TERMS, 32 * gl.num_warps()):
        item = step + warp.threads()
        at = first_k * TERMS + item * 8
        address, is_mine = shared + tile.filters + item * 16, item < gl.num_warps() * TERMS
        copies += (_copy(shared, address, w + at, at < sizes.k * TERMS, is_mine, tile),)
    return copies


@gluon.jit
def _input_copies(
    shared: gl.tensor,
    inputs: gl.tensor,
    xs: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    top: gl.tensor,
    left: gl.tensor,
    channels: gl.tensor,
    tile: gl.tuple,
) -> gl.tuple:
    """A thread keeps to one column and chunk, so that its addresses are a step apart."""
    ITEMS: gl.constexpr = tile.iw * tile.staged
    TOGETHER: gl.constexpr = max(32 * gl.num_warps() // ITEMS, 1)
    copies: gl.tuple = ()
    for step in gl.static_range(0, ITEMS, 32 * gl.num_warps()):
        item = step + warp.threads()
        line, pixel, chunk = item // ITEMS, item % ITEMS // tile.staged, item % tile.staged
        has_column = inside(left + pixel, columns) & (chunk * 8 < channels)
        address = shared + _staged_at(line * tile.iw + pixel, chunk, tile)
        pointer = inputs + (offset(xs, 0, top + line, left + pixel) + chunk * 8)
        for down in gl.static_range(0, tile.ih, TOGETHER):
            is_read, is_mine = (
                has_column & inside(top + line + down, rows),
                line < min(TOGETHER, tile.ih - down),
            )
            below = address + _staged_at(down * tile.iw, 0, tile)
            copies += (_copy(shared, below, pointer + down * xs.h, is_read, is_mine, tile),)
    return copies


@gluon.jit
def _gather_inputs(
    shared: gl.tensor,
    inputs: gl.tensor,
    xs: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    top: gl.tensor,
    left: gl.tensor,
    channels: gl.tensor,
    tile: gl.tuple,
) -> None:
    """Stage an input of any strides, with adjacent threads on adjacent pixels."""
    for step in gl.static_range(0, tile.ih * tile.iw, 32 * gl.num_warps()):
        pixel = gl.minimum(step + warp.threads(), tile.ih * tile.iw - 1)
        at_row, at_column = top + pixel // tile.iw, left + pixel % tile.iw
        pointer = inputs + offset(xs, 0, at_row, at_column)
        has_pixel = inside(at_row, rows) & inside(at_column, columns)
        for chunk in gl.static_range(tile.staged):
            pairs = warp.gather(pointer + chunk * 8 * xs.c, xs.c, has_pixel & (chunk * 8 < channels))
            warp.write_pairs(shared + _staged_at(pixel, chunk, tile), pairs)


@gluon.jit
def _copy_outputs(
    origin: gl.tensor, shared: gl.tensor, ys: gl.tuple, extent: gl.tuple, channels: gl.tensor, tile: gl.tuple
) -> None:
    chunk, pixel = warp.threads() % gl.num_warps(), warp.threads() // gl.num_warps()
    line, across = pixel // tile.ow, pixel % tile.ow
    pointer, address = (
        origin + (offset(ys, 0, line, across) + chunk * 8),
        shared + pixel * tile.out_pitch + chunk * 16,
    )
    for down in gl.static_range(0, tile.th, 32 // tile.ow):
        is_written = (down + line < extent[0]) & (across < extent[1]) & (chunk * 8 < channels)
        warp.copy_out(pointer + down * ys.h, address + down * tile.ow * tile.out_pitch, is_written)


@gluon.jit
def _scatter_outputs(
    origin: gl.tensor, shared: gl.tensor, ys: gl.tuple, extent: gl.tuple, channels: gl.tensor, tile: gl.tuple
) -> None:
    """Write an output of any strides, with adjacent threads on adjacent pixels."""
    chunk, lane = warp.threads() // 32, warp.threads() % 32
    line, across = lane // tile.ow, lane % tile.ow
    pointer = origin + (offset(ys, 0, line, across) + chunk * 8 * ys.c)
    for down in gl.static_range(0, tile.th, 32 // tile.ow):
        is_written = (down + line < extent[0]) & (across < extent[1]) & (chunk * 8 < channels)
        address = shared + (down * tile.ow + lane) * tile.out_pitch + chunk * 16
        warp.scatter_out(pointer + down * ys.h, ys.c, address, is_written)
