"""Dense 3x3 convolution of stride 1 on Hopper, reading each input once for all nine taps.

The padded images are laid end to end as one line of *places*, so a tap is a fixed step along the line. A
tile's places and their halo are staged in shared memory, 64 channels at a time, and each tap's product
starts at another row of that one matrix. Wide images are first cut into strips, to keep the halo small.

Blocks are persistent. One warpgroup multiplies; the other copies, in *steps* of a filter row, and writes.
"""

from collections.abc import Iterator

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kernelpool.kernels.common.dependent import prefetch, wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, cdiv, ints, launch
from kernelpool.kernels.conv2d import describe, warp, warpgroup
from kernelpool.kernels.conv2d.pixels import inside, offset
from kernelpool.manifest import Manifest
from kernelpool.manifest.expression import evaluate
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.target import Target

# With no more slots than this, a step that starts new channels finds the older of the two inputs used up.
SLOTS = gl.constexpr(4)
TAP_BYTES = gl.constexpr(64 * 128)
SLOT_BYTES = gl.constexpr(3 * 64 * 128)
# In shared memory: barriers, filter rows, two inputs of STAGED places, and the results.
FILLED, EMPTIED, WRITTEN, FILTERS = gl.constexpr(0), gl.constexpr(32), gl.constexpr(64), gl.constexpr(1024)
INPUTS = gl.constexpr(FILTERS + SLOTS * SLOT_BYTES)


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
    PLACES: gl.constexpr,
    STAGED: gl.constexpr,
    AHEAD: gl.constexpr,
    FENCE: gl.constexpr,
    DEPENDENT: gl.constexpr = False,
) -> None:
    shared = warpgroup.shared_base()
    is_copier = warpgroup.index() == 1
    if is_copier:
        warpgroup.create_barrier(shared + warp.threads() % 128 * 8)
    warp.synchronise()
    if not is_copier and AHEAD:
        first, first_k = _tile(0, sizes, PLACES)
        _copy_inputs(None, x, xs, rows, columns, sizes, line, first, 0, PLACES, STAGED)
        for down in gl.static_range(3):
            _copy_filters(None, w + down * ws.h, ws, sizes, first_k, 0)
    wait_for_inputs(DEPENDENT)
    tiles, steps = gl.cdiv(line.tiles - gl.program_id(0), gl.num_programs(0)), 3 * gl.cdiv(sizes.cg, 64)
    if is_copier:
        for step in range(tiles * steps + SLOTS):
            warpgroup.wait(shared + EMPTIED + step % SLOTS * 8, step // SLOTS - 1)
            if step < tiles * steps:
                first, first_k = _tile(step // steps, sizes, PLACES)
                first_c = step % steps // 3 * 64
                if step % 3 == 0:
                    inputs = shared + INPUTS + step // 3 % 2 * (STAGED * 128)
                    _copy_inputs(inputs, x, xs, rows, columns, sizes, line, first, first_c, PLACES, STAGED)
                _copy_filters(
                    shared + FILTERS + step % SLOTS * SLOT_BYTES,
                    w + step % 3 * ws.h,
                    ws,
                    sizes,
                    first_k,
                    first_c,
                )
                warpgroup.arrive_after_copies(shared + FILLED + step % SLOTS * 8)
            if step >= SLOTS and (step - SLOTS + 1) % steps == 0:
                first, first_k = _tile((step - SLOTS) // steps, sizes, PLACES)
                _write_out(
                    shared + INPUTS + STAGED * 256,
                    out,
                    ys,
                    rows,
                    columns,
                    sizes,
                    line,
                    first,
                    first_k,
                    PLACES,
                )
                warpgroup.arrive(shared + WRITTEN)
    else:
        for tile in range(tiles):
            _, first_k = _tile(tile, sizes, PLACES)
            _multiply_tile(
                shared,
                bias,
                rows,
                columns,
                sizes,
                line,
                tile,
                steps,
                first_k,
                PLACES,
                STAGED,
                FENCE,
                x.dtype.element_ty,
            )


@gluon.jit
def _tile(turn: gl.tensor, sizes: gl.tuple, PLACES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first place and the first filter of one of this block's tiles."""
    tile, slabs = gl.program_id(0) + turn * gl.num_programs(0), gl.cdiv(sizes.k, 64)
    return tile // slabs * PLACES, tile % slabs * 64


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
def _copy(buffer: gl.tensor, place: gl.tensor, pointer: gl.tensor, is_read: gl.tensor) -> None:
    """With no buffer, only as far as the cache, which is safe while the kernel before this one still runs."""
    if buffer is None:
        prefetch(pointer, is_read)
    else:
        warp.copy_async(buffer + place, pointer, is_read)


@gluon.jit
def _copy_inputs(
    inputs: gl.tensor,
    x: gl.tensor,
    xs: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    line: gl.tuple,
    first: gl.tensor,
    first_c: gl.tensor,
    PLACES: gl.constexpr,
    STAGED: gl.constexpr,
) -> None:
    thread = warp.threads() % 128
    channel, needed = first_c + thread % 8 * 8, PLACES + 2 * (rows.dilation * line.pitch + columns.dilation)
    for start in gl.static_range(0, STAGED, 128):
        # Each thread locates one place, and then 8 threads copy each.
        image, row, column, _ = _locate(first + start + thread, line)
        row, column = row - rows.before, column - columns.before
        is_read = (start + thread < needed) & (image < sizes.n) & inside(row, rows) & inside(column, columns)
        located = gl.where(is_read, offset(xs, image, row, column), -1)
        for part in gl.static_range(0, 32, 4):
            lane = part + thread % 32 // 8
            at = warp.from_lane(located, lane)
            place = warpgroup.swizzled(start + thread // 32 * 32 + lane, thread % 8)
            _copy(inputs, place, x + channel + at, (at >= 0) & (channel < sizes.cg))


@gluon.jit
def _copy_filters(
    slot: gl.tensor, w: gl.tensor, ws: gl.tuple, sizes: gl.tuple, first_k: gl.tensor, first_c: gl.tensor
) -> None:
    thread = warp.threads() % 128
    place, channel = warpgroup.swizzled(thread // 8, thread % 8), first_c + thread % 8 * 8
    for start in gl.static_range(0, 64, 16):
        k = first_k + start + thread // 8
        for tap in gl.static_range(3):
            pointer = w + (offset(ws, k, 0, tap) + channel)
            _copy(slot, place + tap * TAP_BYTES + start * 128, pointer, (k < sizes.k) & (channel < sizes.cg))


@gluon.jit
def _write_out(
    results: gl.tensor,
    out: gl.tensor,
    ys: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    line: gl.tuple,
    first: gl.tensor,
    first_k: gl.tensor,
    PLACES: gl.constexpr,
) -> None:
    thread = warp.threads() % 128
    channel = first_k + thread % 8 * 8
    for start in gl.static_range(0, PLACES, 128):
        image, row, column, is_own = _locate(first + start + thread, line)
        is_output = (
            is_own
            & (start + thread < PLACES)
            & (image < sizes.n)
            & (row < rows.outputs)
            & (column < columns.outputs)
        )
        located = gl.where(is_output, offset(ys, image, row, column), -1)
        for part in gl.static_range(0, 32, 4):
            lane = part + thread % 32 // 8
            at = warp.from_lane(located, lane)
            address = results + warpgroup.swizzled(start + thread // 32 * 32 + lane, thread % 8)
            warp.copy_out(out + channel + at, address, (at >= 0) & (channel < sizes.k))


@gluon.jit
def _multiply_tile(
    shared: gl.tensor,
    bias: gl.tensor,
    rows: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    line: gl.tuple,
    tile: gl.tensor,
    steps: gl.tensor,
    first_k: gl.tensor,
    PLACES: gl.constexpr,
    STAGED: gl.constexpr,
    FENCE: gl.constexpr,
    dtype: gl.constexpr,
) -> None:
    """Sum [64 filters, PLACES], and leave them transposed for the other warpgroup."""
    thread = warp.threads() % 128
    upper = (thread * 0).to(gl.float32)
    lower = upper
    if bias is not None:
        k = first_k + thread // 32 * 16 + thread % 32 // 4
        upper = gl.load(bias + k, k < sizes.k).to(gl.float32)
        lower = gl.load(bias + k + 8, k + 8 < sizes.k).to(gl.float32)
    sums = (upper, upper, lower, lower) * (PLACES // 8)
    if FENCE == 2:
        _await_step(shared, tile * steps, FENCE)
    for step in range(tile * steps, tile * steps + steps):
        filters = (shared + FILTERS + step % SLOTS * SLOT_BYTES) >> 4 & 0x3FFF
        inputs = (
            shared + INPUTS + (step // 3 % 2 * STAGED + step % 3 * rows.dilation * line.pitch) * 128
        ) >> 4 & 0x3FFF
        if FENCE < 2:
            _await_step(shared, step, FENCE)
        warpgroup.begin_products()
        for tap in gl.static_range(3):
            if FENCE == 2 and tap == 2:
                if step + 1 < tile * steps + steps:
                    _await_step(shared, step + 1, FENCE)
                warpgroup.begin_products()
            for chunk in gl.static_range(0, 8, 2):
                left, right = filters + tap * (TAP_BYTES // 16), inputs + tap * columns.dilation * 8
                sums = warpgroup.multiply(left + chunk, right + chunk, sums, dtype)
        warpgroup.end_products()
        if step > tile * steps:
            warpgroup.arrive(shared + EMPTIED + (step - 1) % SLOTS * 8)
    warpgroup.wait(shared + WRITTEN, tile - 1)
    sums = warpgroup.finished(sums)
    mine = warpgroup.swizzled(thread % 32 // 16 * 8 + thread % 8, thread // 32 * 2 + thread // 8 % 2)
    for start in gl.static_range(0, PLACES, 16):
        pairs = ()
        for i in gl.static_range(start // 2, start // 2 + 8, 2):
            pairs += (warp.rounded_pair(sums[i], sums[i + 1], dtype),)
        warp.write_transposed(shared + INPUTS + STAGED * 256 + start * 128 + mine, pairs)
    # Giving back the tile's last slot also tells the copier that the results are there.
    warpgroup.arrive(shared + EMPTIED + (tile * steps + steps - 1) % SLOTS * 8)


@gluon.jit
def _await_step(shared: gl.tensor, step: gl.tensor, FENCE: gl.constexpr) -> None:
    warpgroup.wait(shared + FILLED + step % SLOTS * 8, step // SLOTS)
    if FENCE:
        fence_async_shared()


def _line(places: int, staged: int) -> dict[str, str]:
    """Neighbouring rows, and neighbouring images, share the padding between them. Strips cannot."""
    room = f"(({staged - places} // 2 - columns.dilation) // rows.dilation)"
    whole = "max(columns.outputs, columns.size + columns.after)"
    strips = f"(1 if {whole} <= {room} else cdiv(columns.outputs, {room} - 2 * columns.dilation))"
    width = f"cdiv(columns.outputs, {strips})"
    pitch = f"({whole} if {whole} <= {room} else {width} + 2 * columns.dilation)"
    height = "max(rows.outputs, rows.size + rows.after)"
    tiles = f"cdiv(n * {strips} * {height} * {pitch}, {places}) * cdiv(k, 64)"
    return {"strips": strips, "width": width, "pitch": pitch, "height": height, "tiles": tiles}


def kernel(dtype: str, places: int, staged: int, bias: int = 0, ahead: int = 1, fence: int = 1) -> Manifest:
    """A tile has `places`, a multiple of 16. With its halo it fits in `staged`, a multiple of 128."""
    if places % 16 or staged % 128:
        raise ValueError("places or staged is not a multiple of its unit")
    line = _line(places, staged)
    requires = [
        *describe.operands(dtype, bias),
        *describe.geometry(3, 3, 1, 1, undilated=False),
        *describe.NARROW,
    ]
    requires += ["g == 1", "c % 8 == 0", "k % 8 == 0", _has_room(places, staged)]
    requires += [condition for tensor in ("x", "w", "out") for condition in describe.vectors(tensor, 8)]
    requires += [f"{line['tiles']} < 1 << 22"]
    args = describe.arguments(dtype, bias) + ints(**{f"line.{name}": size for name, size in line.items()})
    shared = 1024 + INPUTS.value + 128 * (2 * staged + cdiv(places, 128) * 128)
    grid, constants = (
        [f"min(cus, {line['tiles']})"],
        {"PLACES": places, "STAGED": staged, "AHEAD": ahead, "FENCE": fence},
    )
    only = launch(dense_wgmma, grid, args, constants, warps=8, shared=shared, dependent=True)
    return Manifest(requires=tuple(requires), launches=(only,))


def _has_room(places: int, staged: int) -> str:
    return f"2 * (rows.dilation * (2 * columns.dilation + 4) + columns.dilation) <= {staged - places}"


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    lanes = describe.input_lanes(problem, problem.c), describe.output_lanes(problem, problem.k)
    if problem.dtype not in describe.HALVES or problem.g > 1 or problem.mixed or lanes != (8, 8):
        return
    if tuple(describe.filter_class(problem).values()) != (3, 3, 1, 1):
        return
    facts, costs = problem.values | problem.derived, {}
    for places in range(32, 257, 16):
        for staged in (128, 256, 384):
            if evaluate(_has_room(places, staged), facts):
                # Under 128 places a product waits for its weights, and the copier sets the pace.
                turns = cdiv(evaluate(_line(places, staged)["tiles"], facts), target.cus)
                costs[places, staged] = turns * (max(places, 96 + places // 4) + 24 + staged // 32)
    for places, staged in sorted(costs, key=costs.__getitem__)[:4]:
        yield describe.operand_class(problem) | {"places": places, "staged": staged}
    places, staged = min(costs, key=costs.__getitem__)
    for trial in ({"ahead": 0}, {"fence": 0}, {"fence": 2}):
        yield describe.operand_class(problem) | {"places": places, "staged": staged} | trial
