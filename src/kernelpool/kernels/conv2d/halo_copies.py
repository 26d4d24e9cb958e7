"""How a tile of `halo.py` enters and leaves shared memory: by TMA, in chunks, or a value at a time.

`place` is the tile's first (channel, column, row, image), of the input or of the output.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common import warp_ptx as warp
from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.conv2d.pixels import inside, offset


@gluon.constexpr_function
def _by_first_thread(instructions: str, parameter: int) -> str:
    """`BOX` is the box at $1 to $4 of the tensor map that is this parameter of the kernel."""
    box = instructions.replace("BOX", "[map, {$1, $2, $3, $4}]").replace("; ", "; @p ")
    find = f"mov.u64 map, halo_mma_param_{parameter}; cvta.param.u64 map, map;"
    return f"{{ .reg .b64 map; .reg .pred p; {find} mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p {box}; }}"


@gluon.jit
def _on_box(TEXT: gl.constexpr, PARAMETER: gl.constexpr, place: gl.tuple, others: gl.tuple) -> None:
    text: gl.constexpr = _by_first_thread(TEXT, PARAMETER)
    ptx.run(text, "=&r" + ",r" * (4 + len(others)), place + others)


@gluon.jit
def load_box(shared: gl.tensor, place: gl.tuple, tile: gl.tuple) -> None:
    """Start the copy, which ends phase 0 of a new barrier at `tile.barrier`. Padding arrives as zeros."""
    TEXT: gl.constexpr = (
        "mbarrier.init.shared::cta.b64 [$6], 1; fence.proxy.async.shared::cta; "
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$6], $7; "
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [$5], BOX, [$6]"
    )
    size = gl.to_tensor(tile.ih * tile.iw * tile.staged * 16)
    _on_box(TEXT, 0, place, (shared, shared + tile.barrier, size))


@gluon.jit
def store_box(shared: gl.tensor, place: gl.tuple) -> None:
    TEXT: gl.constexpr = (
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group BOX, [$5]; "
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0"
    )
    _on_box(TEXT, 9, place, (shared,))  # Triton follows the first map with its four sizes and four strides


@gluon.jit
def _copy(
    shared: gl.tensor,
    at: gl.tensor,
    pointer: gl.tensor,
    is_read: gl.tensor,
    is_mine: gl.tensor,
    tile: gl.tuple,
) -> None:
    """An idle thread clears spare bytes, to save a branch."""
    at = gl.where(is_mine, at, tile.spare + warp.threads() % 32 * 16)
    warp.copy_async(shared + at, pointer, is_read & is_mine)


@gluon.jit
def copy_filters(shared: gl.tensor, w: gl.tensor, k: gl.tensor, first_k: gl.tensor, tile: gl.tuple) -> None:
    TERMS: gl.constexpr = tile.r * tile.rw * tile.cg
    for step in gl.static_range(0, gl.num_warps() * TERMS, 32 * gl.num_warps()):
        item = step + warp.threads()
        at = first_k * TERMS + item * 8
        _copy(shared, tile.filters + item * 16, w + at, at < k * TERMS, item < gl.num_warps() * TERMS, tile)


@gluon.jit
def load_by_threads(
    shared: gl.tensor,
    x: gl.tensor,
    xs: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    c: gl.tensor,
    place: gl.tuple,
    tile: gl.tuple,
) -> None:
    """Adjacent threads take adjacent chunks, or adjacent pixels of a planar input."""
    first_c, left, top, image = place
    origin = x + image.to(gl.int64) * xs.n + first_c * xs.c
    SHARERS: gl.constexpr = 1 if tile.planar_x else tile.staged
    for step in gl.static_range(0, tile.ih * tile.iw * SHARERS, 32 * gl.num_warps()):
        item = step + warp.threads()
        pixel = gl.minimum(item // SHARERS, tile.ih * tile.iw - 1)
        at_row, at_column = top + pixel // tile.iw, left + pixel % tile.iw
        pointer = origin + offset(xs, 0, at_row, at_column)
        has_pixel = inside(at_row, rows) & inside(at_column, columns)
        for i in gl.static_range(tile.used if tile.planar_x else 1):
            chunk = i + item % SHARERS
            at = warp.swizzled(pixel * tile.staged + chunk, tile.staged)
            is_read = has_pixel & (first_c + chunk * 8 < c)
            if tile.planar_x:
                warp.write_pairs(shared + at, warp.gather(pointer + i * 8 * xs.c, xs.c, is_read))
            else:
                _copy(shared, at, pointer + chunk * 8, is_read, item < tile.ih * tile.iw * SHARERS, tile)


@gluon.jit
def store_by_threads(
    shared: gl.tensor,
    out: gl.tensor,
    ys: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    k: gl.tensor,
    place: gl.tuple,
    tile: gl.tuple,
) -> None:
    first_k, column, row, image = place
    WARPS: gl.constexpr = gl.num_warps()
    thread = warp.threads()
    chunk = thread // 32 if tile.planar_y else thread % WARPS
    pixel = thread % 32 if tile.planar_y else thread // WARPS
    line, across = pixel // tile.ow, pixel % tile.ow
    has_column = (across < gl.minimum(tile.tw, columns.outputs - column)) & (first_k + chunk * 8 < k)
    pointer = out + image.to(gl.int64) * ys.n
    pointer += offset(ys, 0, row + line, column + across) + (first_k + chunk * 8) * ys.c
    for down in gl.static_range(0, tile.th, 32 // tile.ow):
        is_written = has_column & (down + line < gl.minimum(tile.th, rows.outputs - row))
        address = shared + warp.swizzled(
            (line * tile.tw + across) * WARPS + chunk, WARPS, down * tile.tw * WARPS
        )
        if tile.planar_y:
            warp.scatter_out(pointer + down * ys.h, ys.c, address, is_written)
        else:
            warp.copy_out(pointer + down * ys.h, address, is_written)
