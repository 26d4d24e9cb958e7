"""What the families share: a running softmax over one head's splits, for a band of its columns.

This is Gluon so that the map, the lse and the partials have one layout. Triton gives each its own, and then
spends longer moving them through shared memory than loading them.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common.dependent import prefetch
from kernelpool.kernels.common.quantizing import to_eight_bits

NOTHING = gl.constexpr(float("-inf"))


@triton.constexpr_function
def band_layout(width: int, vector: int, lanes: int, warps: int) -> gl.BlockedLayout:
    """Threads spread along the columns first, and those left over along the splits."""
    across = min(width // vector, lanes)
    warps_across = min(width // vector // across, warps)
    return gl.BlockedLayout(
        [1, vector], [lanes // across, across], [warps // warps_across, warps_across], [1, 0]
    )


@gluon.jit
def band_of(SPLITS: gl.constexpr, WIDTH: gl.constexpr, VECTOR: gl.constexpr, LANES: gl.constexpr) -> gl.tuple:
    """The indices of a band's splits and of its columns."""
    LAYOUT: gl.constexpr = band_layout(WIDTH, VECTOR, LANES, gl.num_warps())
    return gl.arange(0, SPLITS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def place_of(block: gl.tensor, sizes: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    """A block's tile, its row within the tile, its head and its first column."""
    q, h, bands = sizes.q, sizes.h, (sizes.d.to(gl.uint32) + WIDTH - 1) // WIDTH
    of_head = block.to(gl.uint32) // bands
    of_row = of_head // h.to(gl.uint32)
    tile = (of_row // q.to(gl.uint32)).to(gl.int32)
    left = (block - (of_head * bands).to(gl.int32)) * WIDTH
    return tile, of_row.to(gl.int32) - tile * q, of_head.to(gl.int32) - of_row.to(gl.int32) * h, left


@gluon.jit
def bounds_of(
    indptr: gl.tensor, tile: gl.tensor, entries: gl.tensor, EARLY: gl.constexpr = False
) -> gl.tuple:
    """The part of partial_map that a tile owns. EARLY loads go past L1, so they leave nothing stale there."""
    begin, end = gl.load(indptr + tile, volatile=EARLY), gl.load(indptr + tile + 1, volatile=EARLY)
    return gl.minimum(gl.maximum(begin, 0), entries), gl.minimum(gl.maximum(end, 0), entries)


@gluon.jit
def firsts_of(
    partial_map: gl.tensor, begin: gl.tensor, end: gl.tensor, split: gl.tensor, EARLY: gl.constexpr = False
) -> gl.tensor:
    """The first row of each split, and -1 past the end."""
    return gl.load(partial_map + begin + split, split < end - begin, -1, volatile=EARLY)


@gluon.jit
def locate(partials: gl.tuple, firsts: gl.tensor, place: gl.tuple) -> gl.tuple:
    """The addresses of row `step` of each split and their mask, and the same for its lse."""
    values, logs, sizes = partials
    step, head, column = place
    row, exists = firsts.to(gl.uint32), (firsts >= 0) & (firsts < sizes.rows - step)
    of_columns = values.at + (step * values.step0 + head * values.step1) + column * values.step2
    of_values = of_columns[None, :] + (row * values.step0)[:, None]
    of_logs = logs.at + (step * logs.step0 + head * logs.step1) + row * logs.step0
    return of_values, exists[:, None] & (column < sizes.d)[None, :], of_logs, exists


@gluon.jit
def prefetch_band(
    partials: gl.tuple,
    firsts: gl.tensor,
    place: gl.tuple,
    WIDTH: gl.constexpr,
    VECTOR: gl.constexpr,
    GRAIN: gl.constexpr,
) -> None:
    """`place` ends with the band's first column. Threads are laid out as for its loads, a vector to each."""
    split, vector = band_of(firsts.shape[0], WIDTH // VECTOR, 1, 32)
    firsts = gl.convert_layout(firsts, split.type.layout)
    values, inside, logs, exists = locate(partials, firsts, (place[0], place[1], place[2] + vector * VECTOR))
    prefetch(values, inside & (vector % GRAIN == 0)[None, :])
    prefetch(logs, exists)


@gluon.jit
def gathered(partials: gl.tuple, firsts: gl.tensor, place: gl.tuple) -> gl.tuple:
    values, inside, logs, exists = locate(partials, firsts, place)
    return gl.load(values, inside), gl.load(logs, exists, NOTHING)


@gluon.jit
def summed(values: gl.tensor, logs: gl.tensor) -> gl.tuple:
    """The greatest lse, and relative to it the sum of the weights and that of the weighted values."""
    peak = gl.max(logs, 0)
    weights = _relative(logs, peak)
    terms = gl.where((logs == NOTHING)[:, None], 0.0, values.to(gl.float32)) * weights[:, None]
    return peak, gl.sum(weights, 0), gl.sum(terms, 0)


@gluon.jit
def with_later_splits(
    sums: gl.tuple,
    partials: gl.tuple,
    partial_map: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    split: gl.tensor,
    place: gl.tuple,
) -> gl.tuple:
    peak, total, merged = sums
    firsts = firsts_of(partial_map, begin, end, split)
    for start in range(begin, end, split.shape[0]):
        values, logs = gathered(partials, firsts, place)
        firsts = firsts_of(partial_map, start + split.shape[0], end, split)
        new_peak, new_total, new_merged = summed(values, logs)
        top = gl.maximum(peak, new_peak)
        old, new = _relative(peak, top), _relative(new_peak, top)
        peak, total, merged = top, total * old + new_total * new, merged * old + new_merged * new
    return peak, total, merged


@gluon.jit
def store_row(
    results: gl.tuple, sums: gl.tuple, row: gl.tensor, place: gl.tuple, is_empty: gl.tensor, OUT: gl.constexpr
) -> None:
    out, lse_out, sizes = results
    _, head, column = place
    peak, total, merged = sums
    merged *= gl.where(total == 0, 0.0, 1 / total)
    if out.at.dtype.element_ty == gl.uint8:
        merged = gl.where(merged == merged, to_eight_bits(merged, OUT, False), 0x7F if OUT == "fp8" else 0x80)
    addresses = out.at + (row * out.step0 + head * out.step1) + column * out.step2
    gl.store(addresses, merged, (column < sizes.d) & ((sizes.keep_out == 0) | ~is_empty))
    addresses = lse_out.at + (row * lse_out.step0 + head * lse_out.step1) + 0 * column
    gl.store(addresses, peak + gl.log(total), (column == 0) & ((sizes.keep_lse == 0) | ~is_empty))


@gluon.jit
def _relative(logs: gl.tensor, peak: gl.tensor) -> gl.tensor:
    return gl.where(logs == NOTHING, 0.0, gl.exp(logs - peak))
