"""The two warpgroups of `dense.py` that move data: one reads x, and one reads w and writes the output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common import warp_ptx as warp
from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.conv2d import dense_schedule as schedule
from kernelpool.kernels.conv2d.dense_schedule import FILTERS, INPUTS, RESULTS, TAP_BYTES, Shape, swizzled
from kernelpool.kernels.conv2d.pixels import inside, offset


@gluon.jit
def move_inputs(x: gl.tensor, xs: gl.tuple, shape: Shape, tile: gl.tuple) -> None:
    rows, columns, sizes, line = shape
    thread, parts = warp.threads(), gl.cdiv(sizes.cg, tile.depth)
    needed = tile.places + 2 * (rows.dilation * line.pitch + columns.dilation)
    for turn in range(schedule.turns(shape)):
        first, _ = schedule.corner(turn, shape, tile)
        located: gl.tuple = ()
        for start in gl.static_range(0, tile.staged, 128):
            image, row, column, _ = schedule.locate(first + start + thread, line)
            row, column = row - rows.before, column - columns.before
            is_read = (
                (start + thread < needed) & (image < sizes.n) & inside(row, rows) & inside(column, columns)
            )
            located += (gl.where(is_read, offset(xs, image, row, column), -1),)
        chunks = _spread(located)
        for part in range(parts):
            use, first_c = turn * parts + part, part * tile.depth
            buffer = schedule.inputs_at(use, tile)
            schedule.await_emptied(INPUTS, use, tile)
            if tile.planar_x:
                _gather_inputs(buffer, x + first_c * xs.c, xs.c, located, sizes.cg - first_c, tile)
                ptx.arrive(schedule.filled(INPUTS, use, tile))
            else:
                channel, is_channel = _channel(first_c, sizes, tile)
                for i in gl.static_range(len(chunks)):
                    at, staged_at = chunks[i]
                    warp.copy_async(buffer + staged_at, x + channel + at, (at >= 0) & is_channel)
                ptx.arrive_after_copies(schedule.filled(INPUTS, use, tile))


@gluon.jit
def move_filters_and_results(
    w: gl.tensor, out: gl.tensor, ws: gl.tuple, ys: gl.tuple, shape: Shape, tile: gl.tuple
) -> None:
    """Copies each tile's filters, and then writes out the tile before it."""
    for turn in range(schedule.turns(shape) + 1):
        if turn < schedule.turns(shape):
            _copy_filters(w, ws, shape, turn, tile)
        if turn > 0:
            _write_out(out, ys, shape, turn - 1, tile)


@gluon.jit
def _channel(first: gl.tensor, sizes: gl.tuple, tile: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """The first of a thread's 8 channels in a buffer that starts at `first`, and whether it is read."""
    within = warp.threads() % 8 * 8
    return first + within, (first + within < sizes.cg) & (within < tile.depth)


@gluon.jit
def _spread(located: gl.tuple) -> gl.tuple:
    """Each thread has located one of every 128 places. Give each to 8 threads, with their shared offsets."""
    thread = warp.threads()
    chunks: gl.tuple = ()
    for i in gl.static_range(8 * len(located)):
        lane = i % 8 * 4 + thread % 32 // 8
        staged_at = swizzled(thread // 32 * 32 + lane, thread % 8) + i // 8 * 128 * 128
        chunks += ((warp.from_lane(located[i // 8], lane), staged_at),)
    return chunks


@gluon.jit
def _gather_inputs(
    buffer: gl.tensor, x: gl.tensor, step: gl.tensor, located: gl.tuple, channels: gl.tensor, tile: gl.tuple
) -> None:
    for i in gl.static_range(len(located)):
        held: gl.tuple = ()
        for chunk in gl.static_range(tile.depth // 8):
            is_read = (located[i] >= 0) & (chunk * 8 < channels)
            held += (warp.gather(x + located[i] + chunk * 8 * step, step, is_read),)
        for chunk in gl.static_range(tile.depth // 8):
            warp.write_pairs(buffer + swizzled(warp.threads(), chunk) + i * 128 * 128, held[chunk])


@gluon.jit
def _copy_filters(w: gl.tensor, ws: gl.tuple, shape: Shape, turn: gl.tensor, tile: gl.tuple) -> None:
    sizes, thread = shape.sizes, warp.threads()
    steps = 3 * gl.cdiv(sizes.cg, tile.depth)
    _, first_k = schedule.corner(turn, shape, tile)
    # Where all the weights go round the ring evenly, each buffer keeps what it has.
    are_kept = (tile.slots % steps == 0) & (gl.num_programs(0) % gl.cdiv(sizes.k, 64) == 0)
    for step in range(steps):
        use = turn * steps + step
        channel, is_channel = _channel(step // 3 * tile.depth, sizes, tile)
        address = schedule.filters_at(use, tile) + swizzled(thread // 8, thread % 8)
        schedule.await_emptied(FILTERS, use, tile)
        if use < tile.slots or not are_kept:
            for start in gl.static_range(0, 64, 16):
                k = first_k + start + thread // 8
                is_read = (k < sizes.k) & is_channel
                for tap in gl.static_range(3):
                    pointer = w + (offset(ws, k, step % 3, tap) + channel)
                    warp.copy_async(address + tap * TAP_BYTES + start * 128, pointer, is_read)
        ptx.arrive_after_copies(schedule.filled(FILTERS, use, tile))


@gluon.jit
def _write_out(out: gl.tensor, ys: gl.tuple, shape: Shape, turn: gl.tensor, tile: gl.tuple) -> None:
    rows, columns, sizes, line = shape
    thread, results = warp.threads(), schedule.shared(tile) + tile.results
    first, first_k = schedule.corner(turn, shape, tile)
    located: gl.tuple = ()
    for start in gl.static_range(0, tile.places, 128):
        image, row, column, is_own = schedule.locate(first + start + thread, line)
        is_output = (image < sizes.n) & (row < rows.outputs) & (column < columns.outputs)
        is_output &= is_own & (start + thread < tile.places)
        located += (gl.where(is_output, offset(ys, image, row, column), -1),)
    chunks = _spread(located)
    schedule.await_filled(RESULTS, turn, tile)
    if tile.planar_y:
        for chunk in range(gl.minimum(8, (sizes.k - first_k) // 8)):
            planes = out + (first_k + chunk * 8) * ys.c
            for i in gl.static_range(len(located)):
                address = results + swizzled(thread, chunk) + i * 128 * 128
                warp.scatter_out(planes + located[i], ys.c, address, located[i] >= 0)
    else:
        channel = first_k + thread % 8 * 8
        for i in gl.static_range(len(chunks)):
            at, staged_at = chunks[i]
            warp.copy_out(out + channel + at, results + staged_at, (at >= 0) & (channel < sizes.k))
    ptx.arrive(schedule.emptied(RESULTS, turn, tile))
