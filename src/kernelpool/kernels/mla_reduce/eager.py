"""For a short partial_map, where the time is that of three dependent loads: indptr, the map, the partials.

A block reads the maps while the kernel before it still runs, prefetches what they point to, and works out
every address. Once that kernel is done it loads the partials and the maps side by side, and starts afresh
if the maps have changed. So nothing read early reaches a result unless it proves final.

Each thread weighs its own splits against their own peak. Threads that share columns meet once, at the end.
"""

from collections.abc import Iterator

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import debug_barrier
from triton.language.extra.cuda import gdc_launch_dependents

from kernelpool.kernels.common import describe
from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.mla_reduce import bands
from kernelpool.kernels.mla_reduce import splits as shared
from kernelpool.kernels.mla_reduce.splits import NOTHING, bounds_of, firsts_of, relative
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.mla_reduce import Reduce
from kernelpool.target import Target

_MOST_ROUNDS = 16  # of `splits` splits each, were one tile to own the whole map
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

# The loop never repeats. It is there because ptxas moves a wait to the top of its basic block.
_WAIT = gl.constexpr("""{
    .reg .pred never; setp.lt.s32 never, $1, 0;
    again: griddepcontrol.wait; @never bra again;
    mov.b32 $0, 0;
}""")


@gluon.jit
def reduce_eager(
    partial_out: gl.tuple,
    partial_lse: gl.tuple,
    indptr: gl.tensor,
    partial_map: gl.tensor,
    final_map: gl.tensor,
    out: gl.tuple,
    lse_out: gl.tuple,
    sizes: gl.tuple,
    SPLITS: gl.constexpr,
    WIDTH: gl.constexpr,
    VECTOR: gl.constexpr,
    OUT: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    partials, results = (partial_out, partial_lse, sizes), (out, lse_out, sizes)
    tile, head = gl.program_id(2), gl.program_id(1)
    step, left = shared.place_of(gl.program_id(0), sizes.q, WIDTH)
    bounds = shared.prefetch_band(partials, indptr, partial_map, tile, (step, head, left), SPLITS, WIDTH)
    gdc_launch_dependents()  # the next kernel still waits for this one, and so for all before it
    # Every warp checks the whole map, so that none has to hear from another.
    entry = gl.arange(0, SPLITS, _each_warp_layout(gl.num_warps()))
    early_begin, early_end, early_firsts = _one_guess(partial_map, bounds, entry)
    own_firsts, own_column = _own_share(early_firsts, WIDTH, VECTOR)
    exists, of_logs, of_values = _addresses(partials, own_firsts, (step, head, left + own_column))
    column = left + _merged_columns(own_column, own_firsts.shape[0])
    if final_map is None:
        targets = shared.targets_of(results, tile * sizes.q + step, head, column)
        _compute_now(targets[0])
        _compute_now(targets[1])
    _compute_now(of_logs)
    _compute_now(of_values)
    debug_barrier()  # or the one before shared memory is used again would come after the wait
    gl.inline_asm_elementwise(_WAIT, "=r,r", [sizes.q], gl.int32, False, 1)

    logs = gl.where(exists, gl.load(of_logs), NOTHING)
    firsts = firsts_of(partial_map, early_begin, early_end, entry)
    begin, end = bounds_of(indptr, tile, sizes.entries)
    first_row, rows = shared.rows_of(final_map, tile, sizes)
    peak, total, merged = _merged(gl.load(of_values), logs, column)
    has_changed = (firsts != early_firsts) | (begin != early_begin) | (end != early_end)
    is_stale = gl.max(has_changed.to(gl.int32), 0) != 0
    peak, total = gl.where(is_stale, NOTHING, peak), gl.where(is_stale, 0.0, total)
    merged, start = gl.where(is_stale, 0.0, merged), gl.where(is_stale, begin, begin + SPLITS)

    later, band = shared.spread(SPLITS, 32), left + shared.columns_of(SPLITS, WIDTH, VECTOR, 32)
    if start < end:
        sums = (peak, total, gl.convert_layout(merged, band.type.layout))
        peak, total, in_band = shared.with_later_splits(
            sums, partials, partial_map, start, end, later, (step, head, band)
        )
        merged = gl.convert_layout(in_band, column.type.layout)
    if final_map is None:
        shared.store_row(targets, sizes, (peak, total, merged), column, end <= begin, OUT)
    elif step < rows:
        targets = shared.targets_of(results, first_row + step, head, column)
        shared.store_row(targets, sizes, (peak, total, merged), column, end <= begin, OUT)
        call = (partials, results, partial_map)  # a range may be longer than `q` says
        shared.merge_rows(call, (first_row, rows), begin, end, later, (step + sizes.q, head, band), OUT)


@triton.constexpr_function
def _own_layout(each: int, width: int, vector: int, warps: int) -> gl.BlockedLayout:
    """Of [groups, each, width]: a thread has `each` splits of one group, and vectors of their columns."""
    across = min(width // vector, 32)
    warps_across = min(width // vector // across, warps)
    threads = [32 // across, 1, across]
    return gl.BlockedLayout([1, each, vector], threads, [warps // warps_across, 1, warps_across], [2, 1, 0])


@triton.constexpr_function
def _meeting_layout(groups: int, width: int, warps: int) -> gl.BlockedLayout:
    """Of [groups, width]: a column's groups lie within one warp."""
    down = max(32 * warps // width, 1)
    held = [groups // down, max(width // 32 // warps, 1)]
    return gl.BlockedLayout(held, [down, 32 // down], [1, warps], [1, 0])


@triton.constexpr_function
def _each_warp_layout(warps: int) -> gl.SliceLayout:
    return gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0]))


@gluon.jit
def _one_guess(partial_map: gl.tensor, bounds: gl.tuple, entry: gl.tensor) -> gl.tuple:
    """The bounds and the entries, alike in every thread, although they may be changing as they are read."""
    firsts = firsts_of(partial_map, bounds[0], bounds[1], entry)
    PAIR: gl.constexpr = gl.BlockedLayout([2], [32], [gl.num_warps()], [0])
    pair = gl.where(gl.arange(0, 2, PAIR) == 0, bounds[0], bounds[1])
    of_pair = gl.allocate_shared_memory(gl.int32, pair.shape, _PLAIN, pair)
    of_firsts = gl.allocate_shared_memory(gl.int32, firsts.shape, _PLAIN, firsts)
    pair = of_pair.load(PAIR)
    return gl.min(pair, 0), gl.max(pair, 0), of_firsts.load(entry.type.layout)


@gluon.jit
def _own_share(firsts: gl.tensor, WIDTH: gl.constexpr, VECTOR: gl.constexpr) -> gl.tuple:
    """The splits dealt out as [groups, each], and the columns of a band."""
    GROUPS: gl.constexpr = max(32 * gl.num_warps() * VECTOR // WIDTH, 1)
    EACH: gl.constexpr = firsts.shape[0] // GROUPS
    OWN: gl.constexpr = _own_layout(EACH, WIDTH, VECTOR, gl.num_warps())
    dealt = gl.convert_layout(firsts.reshape(EACH, GROUPS).permute(1, 0), gl.SliceLayout(2, OWN))
    return dealt, gl.arange(0, WIDTH, gl.SliceLayout(0, gl.SliceLayout(1, OWN)))


@gluon.jit
def _merged_columns(own_column: gl.tensor, GROUPS: gl.constexpr) -> gl.tensor:
    """A band's columns as the threads hold them once the groups have met."""
    WIDTH: gl.constexpr = own_column.shape[0]
    MEETING: gl.constexpr = _meeting_layout(GROUPS, WIDTH, gl.num_warps())
    return own_column if GROUPS == 1 else gl.arange(0, WIDTH, gl.SliceLayout(0, MEETING))


@gluon.jit
def _addresses(partials: gl.tuple, firsts: gl.tensor, place: gl.tuple) -> gl.tuple:
    """Which splits exist, and addresses that need no mask: any other repeats a row that is read anyway."""
    values, logs, sizes = partials
    step, head, column = place
    exists = (firsts >= 0) & (firsts < sizes.rows - step)
    rows = gl.where(exists, firsts + step, 0)
    rows = gl.where(exists, rows, gl.max(rows, 1)[:, None]).to(gl.int64)
    columns = values.at + head * values.step1 + (column % sizes.d)[None, :][:, None, :]
    return exists, logs.at + head * logs.step1 + rows * logs.step0, columns + rows[:, :, None] * values.step0


@gluon.jit
def _compute_now(addresses: gl.tensor) -> None:
    """Left alone, the compiler puts off an address until its use, which is after the wait."""
    gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r,l", [addresses], gl.int32, False, 1)


@gluon.jit
def _merged(values: gl.tensor, logs: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The peak, and relative to it the sum of the weights and that of the weighted values."""
    peaks = gl.max(logs, 1)
    weights = relative(logs, peaks[:, None])
    totals, parts = gl.sum(weights, 1), gl.sum(shared.weighted(values, weights[:, :, None]), 1)
    if logs.shape[0] == 1:
        peak, total, merged = gl.max(peaks, 0), gl.sum(totals, 0), gl.sum(parts, 0)
    else:
        MEETING: gl.constexpr = column.type.layout.parent
        SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(
            MEETING.threads_per_warp[1], MEETING.size_per_thread[0], MEETING.threads_per_warp[0], [1, 0]
        )
        # All three are written before any is read, which takes one barrier.
        of_peaks = gl.allocate_shared_memory(gl.float32, peaks.shape, _PLAIN, peaks)
        of_totals = gl.allocate_shared_memory(gl.float32, totals.shape, _PLAIN, totals)
        of_parts = gl.allocate_shared_memory(gl.float32, parts.shape, SWIZZLED, parts)
        peaks, totals = of_peaks.load(gl.SliceLayout(1, MEETING)), of_totals.load(gl.SliceLayout(1, MEETING))
        parts, peak = of_parts.load(MEETING), gl.max(peaks, 0)
        fades = relative(peaks, peak)
        total, merged = gl.sum(totals * fades, 0), gl.sum(parts * fades[:, None], 0)
    return peak, total, merged


def kernel(dtype: str, out: str, splits: int, width: int, warps: int, mapped: int = 0) -> Manifest:
    constants: Parameters = {"SPLITS": splits, "WIDTH": width, "VECTOR": bands.vector_of(dtype), "OUT": out}
    grid, args = [f"q * cdiv(d, {width})", "h", "b"], bands.arguments(dtype, out, mapped)
    launch = describe.launch(reduce_eager, grid, args, constants, warps=warps, dependent=True)
    is_short, has_a_row = f"b * s <= {_MOST_ROUNDS * splits}", "partial_out.size0 > 0"
    requires = (*bands.conditions(dtype, out, mapped, packed=1), is_short, has_a_row)
    return Manifest(requires=requires, launches=(launch,))


def space(problem: Reduce, target: Target) -> Iterator[Parameters]:
    for shape in bands.shapes(problem, target):
        if problem.b * problem.s <= _MOST_ROUNDS * shape["splits"]:
            yield {"dtype": problem.dtype, "out": problem.out, "mapped": int(problem.mapped)} | shape
