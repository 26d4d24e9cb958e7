"""What the families share: a running softmax over one head's splits, for a band of its columns.

In `with_later_splits`, one thread does the work on a split's map entry and lse, and passes only its offset
and its weight to the threads that load it. That takes Gluon: Triton would move the partials themselves.
"""

import math

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common.dependent import prefetch
from kernelpool.kernels.common.quantizing import to_eight_bits

NOTHING = gl.constexpr(float("-inf"))
_LOG2_E = gl.constexpr(math.log2(math.e))


@triton.constexpr_function
def band_layout(splits: int, width: int, vector: int, lanes: int, warps: int) -> gl.BlockedLayout:
    """Threads spread along the columns first, and those left over along the splits."""
    across = min(width // vector, lanes)
    warps_across = min(width // vector // across, warps)
    threads, warps_down = [lanes // across, across], warps // warps_across
    each = max(splits // (threads[0] * warps_down), 1)
    return gl.BlockedLayout([each, vector], threads, [warps_down, warps_across], [1, 0])


@gluon.jit
def spread(COUNT: gl.constexpr, LANES: gl.constexpr) -> gl.tensor:
    """Indices, one to a thread."""
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [LANES], [gl.num_warps()], [0]))


@gluon.jit
def columns_of(
    SPLITS: gl.constexpr, WIDTH: gl.constexpr, VECTOR: gl.constexpr, LANES: gl.constexpr
) -> gl.tensor:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, band_layout(SPLITS, WIDTH, VECTOR, LANES, gl.num_warps())))


@gluon.jit
def place_of(band: gl.tensor, q: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """The row within its tile, and the first column, of one of a head's bands."""
    column_band = band if q == 1 else band // q
    return band - column_band * q, column_band * WIDTH


@gluon.jit
def bounds_of(indptr: gl.tensor, tile: gl.tensor, entries: gl.tensor) -> gl.tuple:
    """The part of partial_map that a tile owns."""
    begin, end = gl.load(indptr + tile), gl.load(indptr + tile + 1)
    return gl.minimum(gl.maximum(begin, 0), entries), gl.minimum(gl.maximum(end, 0), entries)


@gluon.jit
def firsts_of(partial_map: gl.tensor, begin: gl.tensor, end: gl.tensor, split: gl.tensor) -> gl.tensor:
    """The first row of each split, and -1 past the end."""
    return gl.load(partial_map + begin + split, split < end - begin, -1)


@gluon.jit
def _locate(partials: gl.tuple, firsts: gl.tensor, step: gl.tensor, head: gl.tensor) -> gl.tuple:
    """For row `step` of each split: its offset, which is negative if there is no such row, and its lse."""
    values, logs, sizes = partials
    row, exists = firsts.to(gl.int64) + step, (firsts >= 0) & (firsts < sizes.rows - step)
    offsets = gl.where(exists, row * values.step0 + head * values.step1, -16)
    return offsets, logs.at + head * logs.step1 + row * logs.step0


@gluon.jit
def prefetch_band(
    partials: gl.tuple,
    indptr: gl.tensor,
    partial_map: gl.tensor,
    tile: gl.tensor,
    place: gl.tuple,
    SPLITS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tuple:
    """The maps may not be final yet, and only steer this. Returns the bounds that they gave."""
    values, _, sizes = partials
    step, head, left = place
    GRAIN: gl.constexpr = 512 // values.at.dtype.element_ty.primitive_bitwidth  # a miss brings in 64 bytes
    PIECES: gl.constexpr = WIDTH // GRAIN
    index = spread(max(SPLITS * PIECES, 32 * gl.num_warps()), 32)
    split, column = index // PIECES, left + index % PIECES * GRAIN
    # Where tiles are alike their splits start here, and then arrive together with their bounds.
    usual = tile * sizes.s
    firsts = firsts_of(partial_map, usual, gl.minimum(usual + SPLITS, sizes.entries), split)
    begin, end = bounds_of(indptr, tile, sizes.entries)
    inside = split < gl.minimum(end - begin, SPLITS)
    firsts = gl.load(partial_map + begin + split, inside & (begin != usual), gl.where(inside, firsts, -1))
    offsets, of_logs = _locate(partials, firsts, step, head)
    prefetch(values.at + offsets + column, (offsets >= 0) & (column < sizes.d))
    prefetch(of_logs, (offsets >= 0) & (column == left))
    return begin, end


@gluon.jit
def _down_the_band(of_splits: gl.tensor, column: gl.tensor) -> gl.tensor:
    return gl.convert_layout(of_splits, gl.SliceLayout(1, column.type.layout.parent))[:, None]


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
    step, head, column = place
    partial_out, _, sizes = partials
    columns = (partial_out.at + column * partial_out.step2)[None, :]
    for start in range(begin, end, split.shape[0]):
        offsets, of_logs = _locate(partials, firsts, step, head)
        logs = gl.load(of_logs, offsets >= 0, NOTHING)
        offsets = _down_the_band(offsets, column)
        # Read once, the partials should not push the output out of L2.
        inside = (offsets >= 0) & (column < sizes.d)[None, :]
        values = gl.load(columns + offsets, inside, eviction_policy="evict_first")
        firsts = firsts_of(partial_map, start + split.shape[0], end, split)
        top = gl.maximum(peak, gl.max(logs, 0))
        weights, fade = relative(logs, top), relative(peak, top)
        factors = _down_the_band(weights, column)
        peak, total = top, total * fade + gl.sum(weights, 0)
        merged = merged * fade + gl.sum(weighted(values, factors), 0)
    return peak, total, merged


@gluon.jit
def no_sums(column: gl.tensor) -> gl.tuple:
    return gl.to_tensor(NOTHING), gl.to_tensor(0.0), (0 * column).to(gl.float32)


@gluon.jit
def rows_of(final_map: gl.tensor, tile: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    """A tile's first row in the output, and the number of its rows."""
    if final_map is None:
        start, length = tile * sizes.q, sizes.q
    else:
        start = gl.load(final_map + 2 * tile)
        stop = gl.minimum(gl.load(final_map + 2 * tile + 1), sizes.out_rows)
        length = gl.where((start >= 0) & (start < stop), stop - start, 0)
    return start, length


@gluon.jit
def merge_rows(
    call: gl.tuple,
    rows: gl.tuple,
    begin: gl.tensor,
    end: gl.tensor,
    split: gl.tensor,
    place: gl.tuple,
    OUT: gl.constexpr,
) -> None:
    """Every `q`th of a tile's rows, from the one at `place`."""
    partials, results, partial_map = call
    first_step, head, column = place
    sizes = partials[2]
    for step in range(first_step, rows[1], sizes.q):
        sums = with_later_splits(
            no_sums(column), partials, partial_map, begin, end, split, (step, head, column)
        )
        store_row(targets_of(results, rows[0] + step, head, column), sizes, sums, column, end <= begin, OUT)


@gluon.jit
def targets_of(results: gl.tuple, row: gl.tensor, head: gl.tensor, column: gl.tensor) -> gl.tuple:
    """For each column, the address of its value and that of its row's lse."""
    out, lse_out, _ = results
    of_values = out.at + (row * out.step0 + head * out.step1) + column * out.step2
    return of_values, lse_out.at + (row * lse_out.step0 + head * lse_out.step1) + 0 * column


@gluon.jit
def store_row(
    targets: gl.tuple,
    sizes: gl.tuple,
    sums: gl.tuple,
    column: gl.tensor,
    is_empty: gl.tensor,
    OUT: gl.constexpr,
) -> None:
    of_values, of_lse = targets
    peak, total, merged = sums
    merged *= gl.where(total == 0, 0.0, 1 / total)
    if of_values.dtype.element_ty == gl.uint8:
        merged = gl.where(merged == merged, to_eight_bits(merged, OUT, False), 0x7F if OUT == "fp8" else 0x80)
    gl.store(of_values, merged, (column < sizes.d) & ((sizes.keep_out == 0) | ~is_empty))
    lse = peak + gl.log2(total) * (1 / _LOG2_E)
    gl.store(of_lse, lse, (column == 0) & ((sizes.keep_lse == 0) | ~is_empty))


@gluon.jit
def weighted(values: gl.tensor, weights: gl.tensor) -> gl.tensor:
    """A value of no weight gives zero, even if it is NaN."""
    return gl.where(weights == 0, 0.0, values.to(gl.float32)) * weights


@gluon.jit
def relative(logs: gl.tensor, peak: gl.tensor) -> gl.tensor:
    return gl.where(logs == NOTHING, 0.0, gl.exp2((logs - peak) * _LOG2_E))
