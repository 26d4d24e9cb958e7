"""The kernel of `dense.py`. Blocks are persistent, and each of their three warpgroups has its own job.

Filter rows, inputs and results pass between them through rings of buffers in shared memory. A *turn* counts
the uses of a ring. `tile` has the constants, and `line` describes the line of places.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.conv2d import warp, warpgroup
from kernelpool.kernels.conv2d.pixels import inside, offset

TAP_BYTES = gl.constexpr(64 * 128)
# The barriers of each ring: first those that say a buffer is filled, then those that say it is used up.
FILTERS, INPUTS, RESULTS = gl.constexpr(0), gl.constexpr(128), gl.constexpr(256)
FILLED, EMPTIED = gl.constexpr(0), gl.constexpr(64)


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
    ptx.init_barrier(_shared(tile) + warp.threads() * 8, 128)
    wait_for_inputs(DEPENDENT)
    gl.warp_specialize(
        [
            (_multiplier, (bias, rows, columns, sizes, line, tile, x.dtype.element_ty)),
            (_reader, (x, xs, rows, columns, sizes, line, tile)),
            (_supplier, (w, out, ws, ys, rows, columns, sizes, line, tile)),
        ],
        [4, 4],
        [168, 168],
    )


@gluon.jit
def _multiplier(
    bias: gl.tensor,
    rows: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    line: gl.tuple,
    tile: gl.tuple,
    dtype: gl.constexpr,
) -> None:
    for turn in range(_turns(line)):
        _multiply(_shared(tile), bias, rows, columns, sizes, line, turn, tile, dtype)


@gluon.jit
def _reader(
    x: gl.tensor,
    xs: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    line: gl.tuple,
    tile: gl.tuple,
) -> None:
    for turn in range(_turns(line)):
        _copy_inputs(_shared(tile), x, xs, rows, columns, sizes, line, turn, tile)


@gluon.jit
def _supplier(
    w: gl.tensor,
    out: gl.tensor,
    ws: gl.tuple,
    ys: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    line: gl.tuple,
    tile: gl.tuple,
) -> None:
    """Copies each tile's filters, and then writes out the tile before it."""
    for turn in range(_turns(line) + 1):
        if turn < _turns(line):
            _copy_filters(_shared(tile), w, ws, sizes, turn, tile)
        if turn > 0:
            _write_out(_shared(tile), out, ys, rows, columns, sizes, line, turn - 1, tile)


@gluon.jit
def _shared(tile: gl.tuple) -> gl.tensor:
    return warp.own_shared(tile.end, 1024)


@gluon.jit
def _swizzled(row: gl.tensor, chunk: gl.tensor) -> gl.tensor:
    return warp.swizzled(row * 8 + chunk, 8)


@gluon.jit
def _turns(line: gl.tuple) -> gl.tensor:
    return gl.cdiv(line.tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _barrier(barriers: gl.tensor, turn: gl.tensor, BUFFERS: gl.constexpr) -> gl.tensor:
    return barriers + turn.to(gl.uint32) % BUFFERS * 8


@gluon.jit
def _wait_filled(ring: gl.tensor, turn: gl.tensor, BUFFERS: gl.constexpr) -> None:
    ptx.wait(_barrier(ring + FILLED, turn, BUFFERS), turn.to(gl.uint32) // BUFFERS & 1)


@gluon.jit
def _wait_emptied(ring: gl.tensor, turn: gl.tensor, BUFFERS: gl.constexpr) -> None:
    ptx.wait(_barrier(ring + EMPTIED, turn, BUFFERS), turn.to(gl.uint32) // BUFFERS & 1 ^ 1)


@gluon.jit
def _corner(turn: gl.tensor, sizes: gl.tuple, tile: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """The first place and the first filter of one of this block's tiles."""
    index, slabs = gl.program_id(0) + turn * gl.num_programs(0), gl.cdiv(sizes.k, 64)
    return index // slabs * tile.places, index % slabs * 64


@gluon.jit
def _locate(place: gl.tensor, line: gl.tuple) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """A place's image, its row and column in the padded image, and whether that column is its strip's own."""
    row, across = place // line.pitch, place % line.pitch
    strip = row // line.height
    return (
        strip // line.strips,
        row % line.height,
        strip % line.strips * line.width + across,
        across < line.width,
    )


@gluon.jit
def _spread(located: gl.tuple) -> gl.tuple:
    """Each thread has located one of every 128 places. Give each to 8 threads, with their shared offsets."""
    thread = warp.threads()
    chunks: gl.tuple = ()
    for i in gl.static_range(8 * len(located)):
        lane = i % 8 * 4 + thread % 32 // 8
        staged_at = _swizzled(thread // 32 * 32 + lane, thread % 8) + i // 8 * 128 * 128
        chunks += ((warp.from_lane(located[i // 8], lane), staged_at),)
    return chunks


@gluon.jit
def _copy_inputs(
    shared: gl.tensor,
    x: gl.tensor,
    xs: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    line: gl.tuple,
    turn: gl.tensor,
    tile: gl.tuple,
) -> None:
    thread, depth = warp.threads(), gl.cdiv(sizes.cg, 64)
    first, _ = _corner(turn, sizes, tile)
    needed = tile.places + 2 * (rows.dilation * line.pitch + columns.dilation)
    located: gl.tuple = ()
    for start in gl.static_range(0, tile.staged, 128):
        image, row, column, _ = _locate(first + start + thread, line)
        row, column = row - rows.before, column - columns.before
        is_read = (start + thread < needed) & (image < sizes.n) & inside(row, rows) & inside(column, columns)
        located += (gl.where(is_read, offset(xs, image, row, column), -1),)
    chunks = _spread(located)
    for part in range(depth):
        use, channel = turn * depth + part, part * 64 + thread % 8 * 8
        buffer = shared + tile.inputs + use % 2 * (tile.staged * 128)
        _wait_emptied(shared + INPUTS, use, 2)
        if tile.planar_x:
            _gather_inputs(buffer, x + part * 64 * xs.c, xs.c, located, sizes.cg - part * 64)
            ptx.arrive(_barrier(shared + INPUTS + FILLED, use, 2))
        else:
            for i in gl.static_range(len(chunks)):
                at, staged_at = chunks[i]
                warp.copy_async(buffer + staged_at, x + channel + at, (at >= 0) & (channel < sizes.cg))
            ptx.arrive_after_copies(_barrier(shared + INPUTS + FILLED, use, 2))


@gluon.jit
def _gather_inputs(
    buffer: gl.tensor, x: gl.tensor, step: gl.tensor, located: gl.tuple, channels: gl.tensor
) -> None:
    for i in gl.static_range(len(located)):
        held: gl.tuple = ()
        for chunk in gl.static_range(8):
            held += (
                warp.gather(
                    x + located[i] + chunk * 8 * step, step, (located[i] >= 0) & (chunk * 8 < channels)
                ),
            )
        for chunk in gl.static_range(8):
            warp.write_pairs(buffer + _swizzled(warp.threads(), chunk) + i * 128 * 128, held[chunk])


@gluon.jit
def _copy_filters(
    shared: gl.tensor, w: gl.tensor, ws: gl.tuple, sizes: gl.tuple, turn: gl.tensor, tile: gl.tuple
) -> None:
    thread, steps = warp.threads(), 3 * gl.cdiv(sizes.cg, 64)
    _, first_k = _corner(turn, sizes, tile)
    # Where all the weights go round the ring evenly, each buffer keeps what it has.
    are_kept = (tile.slots % steps == 0) & (gl.num_programs(0) % gl.cdiv(sizes.k, 64) == 0)
    for step in range(steps):
        use, channel = turn * steps + step, step // 3 * 64 + thread % 8 * 8
        address = (
            shared + tile.filters + use % tile.slots * (3 * TAP_BYTES) + _swizzled(thread // 8, thread % 8)
        )
        _wait_emptied(shared + FILTERS, use, tile.slots)
        if use < tile.slots or not are_kept:
            for start in gl.static_range(0, 64, 16):
                k = first_k + start + thread // 8
                for tap in gl.static_range(3):
                    pointer = w + (offset(ws, k, step % 3, tap) + channel)
                    warp.copy_async(
                        address + tap * TAP_BYTES + start * 128, pointer, (k < sizes.k) & (channel < sizes.cg)
                    )
        ptx.arrive_after_copies(_barrier(shared + FILTERS + FILLED, use, tile.slots))


@gluon.jit
def _write_out(
    shared: gl.tensor,
    out: gl.tensor,
    ys: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    line: gl.tuple,
    turn: gl.tensor,
    tile: gl.tuple,
) -> None:
    thread = warp.threads()
    first, first_k = _corner(turn, sizes, tile)
    located: gl.tuple = ()
    for start in gl.static_range(0, tile.places, 128):
        image, row, column, is_own = _locate(first + start + thread, line)
        is_output = (image < sizes.n) & (row < rows.outputs) & (column < columns.outputs)
        is_output &= is_own & (start + thread < tile.places)
        located += (gl.where(is_output, offset(ys, image, row, column), -1),)
    chunks = _spread(located)
    _wait_filled(shared + RESULTS, turn, 1)
    if tile.planar_y:
        for chunk in range(gl.minimum(8, (sizes.k - first_k) // 8)):
            for i in gl.static_range(len(located)):
                address = shared + tile.results + _swizzled(thread, chunk) + i * 128 * 128
                warp.scatter_out(
                    out + (first_k + chunk * 8) * ys.c + located[i], ys.c, address, located[i] >= 0
                )
    else:
        channel = first_k + thread % 8 * 8
        for i in gl.static_range(len(chunks)):
            at, staged_at = chunks[i]
            warp.copy_out(
                out + channel + at, shared + tile.results + staged_at, (at >= 0) & (channel < sizes.k)
            )
    ptx.arrive(shared + RESULTS + EMPTIED)


@gluon.jit
def _multiply(
    shared: gl.tensor,
    bias: gl.tensor,
    rows: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    line: gl.tuple,
    turn: gl.tensor,
    tile: gl.tuple,
    dtype: gl.constexpr,
) -> None:
    """Sum [64 filters, places], and leave the results transposed."""
    thread, depth = warp.threads(), gl.cdiv(sizes.cg, 64)
    upper = (thread * 0).to(gl.float32)
    lower = upper
    if bias is not None:
        k = _corner(turn, sizes, tile)[1] + thread // 32 * 16 + thread % 32 // 4
        upper = gl.load(bias + k, k < sizes.k).to(gl.float32)
        lower = gl.load(bias + k + 8, k + 8 < sizes.k).to(gl.float32)
    sums = (upper, upper, lower, lower) * (tile.places // 8)
    for use in range(turn * depth, turn * depth + depth):
        _wait_filled(shared + INPUTS, use, 2)
        for down in gl.static_range(3):
            filters = shared + tile.filters + (3 * use + down).to(gl.uint32) % tile.slots * (3 * TAP_BYTES)
            inputs = (
                shared + tile.inputs + ((use & 1) * tile.staged + down * rows.dilation * line.pitch) * 128
            )
            _wait_filled(shared + FILTERS, 3 * use + down, tile.slots)
            warpgroup.begin_products()
            for tap in gl.static_range(3):
                left, right = (
                    warpgroup.operand(filters) + tap * TAP_BYTES // 16,
                    warpgroup.operand(inputs) + tap * columns.dilation * 8,
                )
                for chunk in gl.static_range(0, 8, 2):
                    sums = warpgroup.multiply(left + chunk, right + chunk, sums, dtype)
            warpgroup.end_products()
            if down > 0:
                ptx.arrive(_barrier(shared + FILTERS + EMPTIED, 3 * use + down - 1, tile.slots))
            elif use > turn * depth:
                _give_back(shared, use - 1, tile)
    _wait_emptied(shared + RESULTS, turn, 1)
    sums = warpgroup.finished(sums)
    _give_back(shared, turn * depth + depth - 1, tile)
    mine = _swizzled(thread % 32 // 16 * 8 + thread % 8, thread // 32 * 2 + thread // 8 % 2)
    for start in gl.static_range(0, tile.places, 16):
        pairs: gl.tuple = ()
        for i in gl.static_range(start // 2, start // 2 + 8, 2):
            pairs += (warp.rounded_pair(sums[i], sums[i + 1], dtype),)
        warp.write_transposed(shared + tile.results + start * 128 + mine, pairs)
    ptx.arrive(shared + RESULTS + FILLED)


@gluon.jit
def _give_back(shared: gl.tensor, use: gl.tensor, tile: gl.tuple) -> None:
    """An input, and the last filter row that was used with it."""
    ptx.arrive(_barrier(shared + FILTERS + EMPTIED, 3 * use + 2, tile.slots))
    ptx.arrive(_barrier(shared + INPUTS + EMPTIED, use, 2))
