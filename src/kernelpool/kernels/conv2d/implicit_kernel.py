"""The kernel of `implicit.py`. A *term* counts through a filter's taps and, within each, its channels."""

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.matmul import cluster_sum
from kernelpool.kernels.conv2d.pixels import locate, offset, source
from kernelpool.kernels.conv2d.prefetch import fetch_ahead


@triton.jit
def implicit_gemm(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    xs: tl.tuple,
    ws: tl.tuple,
    ys: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    sizes: tl.tuple,
    area: tl.tensor,  # the pixels of one output image
    reciprocals: tl.tuple,
    ahead: tl.tuple,
    w_ahead: tl.tuple,
    tile: tl.tuple,
    DEPENDENT: tl.constexpr = False,
) -> None:
    if tile.split > 1:
        barrier = cluster_sum.join(tile.bm * tile.bn)
    fetch_ahead(w, w_ahead, DEPENDENT)
    fetch_ahead(x, ahead, DEPENDENT)
    # Blocks that read the same pixels are neighbours, so they meet in the cache.
    block, part = (tl.program_id(0) // tile.split).to(sizes.k.dtype), tl.program_id(0) % tile.split
    across_group = tl.cdiv(sizes.kg, tile.bn)
    across_all = sizes.k // sizes.kg * across_group
    group = block % across_all // across_group
    first_pixel, first_filter = block // across_all * tile.bm, block % across_group * tile.bn

    # Pixels take the last axis wherever they are adjacent in memory.
    pixel = _along(first_pixel, tile.bm, tile.planar_x)
    if tile.pointwise:
        corner = _packed_offset(pixel, xs, area, tile.planar_x)
    else:
        image, row, column = locate(pixel, rows, columns)
        top, left = source(row, 0, rows), source(column, 0, columns)
        corner = offset(xs, image, top, left)
    corner += group * sizes.cg * xs.c
    member = _along(first_filter, tile.bn, False)
    filters = (group * sizes.kg + member) * ws.k
    terms = rows.taps * columns.taps * sizes.cg
    share = tl.cdiv(terms, tile.bk * tile.split) * tile.bk
    wait_for_inputs(DEPENDENT)

    written_pixel, written_member = _outputs(first_pixel, first_filter, part, tile)
    channel = group * sizes.kg + written_member
    if bias is not None:
        biases = tl.load(bias + channel, written_member < sizes.kg)
    sums = tl.zeros((tile.bn, tile.bm) if tile.planar_y else (tile.bm, tile.bn), tl.float32)
    for done in range(0, share, tile.bk):
        first = tl.multiple_of(part * share + done, tile.bk)
        term = _along(first, tile.bk, True)
        if tile.one_tap:
            depth = _along(first, tile.bk, not tile.planar_x)
            in_x, in_w, is_read = depth * xs.c, term * ws.c, (pixel < sizes.pixels) & (depth < terms)
        else:
            tap = _quotient(term, sizes.cg, reciprocals.cg, tile)
            down = _quotient(tap, columns.taps, reciprocals.taps, tile)
            across, depth = tap - down * columns.taps, term - tap * sizes.cg
            below, beside = down * rows.dilation, across * columns.dilation
            in_x, in_w = (
                offset(xs, 0, below, beside) + depth * xs.c,
                offset(ws, 0, down, across) + depth * ws.c,
            )
            # One comparison, since the compiler packs and unpacks several. No margin may be negative.
            margins = (sizes.pixels - 1 - pixel) | (rows.taps - 1 - down)
            is_read = (margins | _margins(top, below, rows) | _margins(left, beside, columns)) >= 0
        values = _load(x, corner + in_x, is_read, tile.xv)
        values = values if tile.planar_x == tile.planar_y else values.T
        weights = _load(w, filters + in_w, (member < sizes.kg) & (term < terms), tile.wv)
        sums = tl.dot(weights, values, sums) if tile.planar_y else tl.dot(values, weights.T, sums)

    if tile.split > 1:
        sums = cluster_sum.total(sums, barrier, part, tile.split)
    if bias is not None:
        sums += biases.to(tl.float32)
    if tile.packed_y:
        written = _packed_offset(written_pixel, ys, area, tile.planar_y)
    else:
        image, row, column = locate(written_pixel, rows, columns)
        written = offset(ys, image, row, column)
    is_written = (written_pixel < sizes.pixels) & (written_member < sizes.kg)
    at, rounded = written + channel * ys.c, sums.to(out.dtype.element_ty)
    tl.store(out + _in_order(at, tile.yv), _in_order(rounded, tile.yv), _in_order(is_written, tile.yv))


@triton.jit
def _in_order(values: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """So that adjacent threads take the last axis. Without vectors, Triton 3.6 would give them the first."""
    return values.reshape(values.numel) if LANES == 1 else values


@triton.jit
def _load(tensor: tl.tensor, at: tl.tensor, is_read: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    values = tl.load(tensor + _in_order(at, LANES), _in_order(is_read, LANES), other=0.0)
    return values.reshape(at.shape) if LANES == 1 else values


@triton.jit
def _along(first: tl.tensor, COUNT: tl.constexpr, IS_LAST_AXIS: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(first + tl.arange(0, COUNT), 0 if IS_LAST_AXIS else 1)


@triton.jit
def _packed_offset(pixel: tl.tensor, steps: tl.tuple, area: tl.tensor, IS_PLANAR: tl.constexpr) -> tl.tensor:
    return pixel // area * steps.n + pixel % area if IS_PLANAR else pixel * steps.w


@triton.jit
def _quotient(number: tl.tensor, divisor: tl.tensor, reciprocal: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """It is the same for all the terms of a vector. Dividing would cost a step more than its loads do."""
    if tile.wide:
        return number // divisor
    else:
        # Not the upper half of a 64-bit product, which the ptxas of Triton 3.6 reassociates wrongly.
        return tl.max_constancy(
            tl.umulhi((2 * number).to(tl.uint32), reciprocal), (1, max(tile.xv, tile.wv))
        ).to(tl.int32)


@triton.jit
def _margins(start: tl.tensor, step: tl.tensor, axis: tl.tuple) -> tl.tensor:
    """Negative where `start + step` is outside the image."""
    return (start + step) | (axis.size - 1 - start - step)


@triton.jit
def _outputs(first_pixel: tl.tensor, first_filter: tl.tensor, part: tl.tensor, tile: tl.tuple) -> tl.tuple:
    """The pixels and filters that a block writes. The parts of a split share out the first axis."""
    if tile.planar_y:
        FILTERS: tl.constexpr = tile.bn // tile.split
        return _along(first_pixel, tile.bm, True), _along(first_filter + part * FILTERS, FILTERS, False)
    else:
        PIXELS: tl.constexpr = tile.bm // tile.split
        return _along(first_pixel + part * PIXELS, PIXELS, False), _along(first_filter, tile.bn, True)
