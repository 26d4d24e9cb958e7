"""From the teams' sums in `teams_kernel.py` to the output."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.split_k import sum_at

_LOADING_REGISTERS = 96


@gluon.jit
def _indices(tile: gl.tensor) -> gl.tuple:
    of_w = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))[:, None]
    return of_w, gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]


@gluon.constexpr_function
def _parts_in_flight(split: int, own_sums: int) -> int:
    return max(min(_LOADING_REGISTERS // max(own_sums, 1), split), 1)


@gluon.jit
def finish(
    total: gl.tensor,
    corner: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    output: gl.tuple,
    bias: gl.tensor,
    bias_stride0: gl.tensor,
    partials: gl.tensor,
    counters: gl.tensor,
    G: gl.constexpr,
) -> None:
    """The sums are [parts * bn, bm]. They cross shared memory once, so that threads store neighbours."""
    ROWS: gl.constexpr = G.bm // G.planes
    if G.planes == 2:
        high, low = total.reshape([G.parts * G.bn, ROWS, 2]).split()
        total = high + low
    IS_SUMMED: gl.constexpr = G.parts * G.split > 1
    if IS_SUMMED:
        layout: gl.constexpr = gl.BlockedLayout(
            [G.parts, 4, 1], [1, 16, 2], [1, 1, gl.num_warps()], [1, 2, 0]
        )
        total = gl.sum(gl.convert_layout(total.reshape([G.parts, G.bn, ROWS]), layout), 0)
    is_last = True
    if G.split > 1:
        of_w, of_x = _indices(total)
        AT_ONCE: gl.constexpr = _parts_in_flight(G.split, total.numel // (32 * gl.num_warps()))
        places, zeros = of_x * G.bn + of_w, gl.zeros_like(total)
        inside, block, part = corner[1] + of_x < m, gl.program_id(0), gl.program_id(1)
        is_last, total = sum_at(
            places, total, zeros, inside, partials, counters, block, part, G.split, AT_ONCE
        )
    if is_last:
        if bias is not None:
            column = corner[0] + _indices(total)[0]
            total += gl.load(bias + column * bias_stride0, column < n).to(gl.float32)
        tile = total.to(output[0].dtype.element_ty)
        if ROWS > 16 and not IS_SUMMED:
            tile = gl.convert_layout(tile, gl.BlockedLayout([8, 1], [8, 4], [1, gl.num_warps()], [0, 1]))
        of_w, of_x = _indices(tile)
        row, column = corner[1] + of_x, corner[0] + of_w
        gl.store(output[0] + row * output[1] + column * output[2], tile, (row < m) & (column < n))
