"""The kernel of `halo.py`, which describes the constants in `tile`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kernelpool.kernels.common import warp_ptx as warp
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.conv2d import halo_copies, halo_products
from kernelpool.kernels.conv2d.pixels import store_one_by_one
from kernelpool.kernels.conv2d.prefetch import fetch_ahead


@gluon.jit
def halo_mma(
    x_map: gl.tensor,
    out_map: gl.tensor,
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
    per_row: gl.tensor,
    tile: gl.tuple,
    DEPENDENT: gl.constexpr = False,
) -> None:
    thread, shared = warp.threads(), warp.own_shared(tile.end, 1024)
    # `per_row` is the reciprocal of the tiles in a row, since all else waits for this quotient.
    image, down = gl.program_id(2), (gl.program_id(1) * per_row >> 32).to(gl.int32)
    row, column = down * tile.th, (gl.program_id(1) - down * gl.cdiv(columns.outputs, tile.tw)) * tile.tw
    first_k = gl.program_id(0) * (8 * gl.num_warps())
    warp_k = first_k + thread // 32 * 8
    first_c, warp_c = first_k // tile.kg * tile.cg // 8 * 8, warp_k // tile.kg * tile.cg // 8 * 8
    source = first_c, column * tile.sw - columns.before, row * tile.s - rows.before, image
    if ahead.blocks > 0:
        fetch_ahead(x, ahead, DEPENDENT)
    wait_for_inputs(DEPENDENT)
    if x_map is not None:
        halo_copies.load_box(shared, source, tile)
    halo_copies.copy_filters(shared, w, sizes.k, first_k, tile)
    if x_map is None:
        halo_copies.load_by_threads(shared, x, xs, rows, columns, c, source, tile)
    starts = halo_products.biases(bias, warp_k, sizes, tile)
    warp.finish_copies()
    if x_map is not None:
        ptx.wait(shared + tile.barrier, 0)

    member = warp_c - (warp_k + thread % 32 // 4) // tile.kg * tile.cg
    pairs, spoilt = halo_products.warp_sums(
        shared, (warp_c - first_c) // 8, member, starts, tile, x.dtype.element_ty
    )
    # Once every warp has voted, none reads the inputs any more, and the outputs take their place.
    if gl.max(spoilt.to(gl.int32), 0) == 0:
        halo_products.lay_down(shared, pairs, tile)
        if out_map is None:
            warp.synchronise()
            halo_copies.store_by_threads(
                shared, out, ys, rows, columns, sizes.k, (first_k, column, row, image), tile
            )
        else:
            fence_async_shared()
            warp.synchronise()
            halo_copies.store_box(shared, (first_k, column, row, image))
    else:
        call = (x, w, bias, out, xs, ws, ys, rows, columns, sizes)
        for start in range(0, tile.th * tile.tw, 4):
            spot, channel = start + thread % 32 // 8, warp_k + thread % 8
            at_row, at_column = row + spot // tile.tw, column + spot % tile.tw
            is_output = (spot < tile.th * tile.tw) & (at_row < rows.outputs) & (at_column < columns.outputs)
            store_one_by_one(call, image, at_row, at_column, channel, is_output & (channel < sizes.k))
