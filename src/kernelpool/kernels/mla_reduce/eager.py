"""For a short partial_map, where the time is that of three dependent loads: indptr, the map, the partials.

A block reads both maps while the kernel before it still runs, and prefetches what they point to. Once that
kernel is done it loads the partials and the maps side by side, and starts afresh if the maps have
changed. So nothing read early reaches a result unless it proves final.
"""

from collections.abc import Iterator

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common import describe
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.mla_reduce import bands
from kernelpool.kernels.mla_reduce import splits as shared
from kernelpool.kernels.mla_reduce.splits import bounds_of, firsts_of
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.mla_reduce import Reduce
from kernelpool.target import Target

MOST_ROUNDS = 16  # of `splits` splits each, were one tile to own the whole map


@gluon.jit
def reduce_eager(
    partial_out: gl.tuple,
    partial_lse: gl.tuple,
    indptr: gl.tensor,
    partial_map: gl.tensor,
    out: gl.tuple,
    lse_out: gl.tuple,
    sizes: gl.tuple,
    SPLITS: gl.constexpr,
    WIDTH: gl.constexpr,
    VECTOR: gl.constexpr,
    OUT: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    partials, entries = (partial_out, partial_lse, sizes), sizes.entries
    tile, head = gl.program_id(2), gl.program_id(1)
    step, left = shared.place_of(gl.program_id(0), sizes.q, WIDTH)
    split, column = shared.spread(SPLITS, 32), left + shared.columns_of(SPLITS, WIDTH, VECTOR, 32)
    early_begin, early_end = shared.prefetch_band(
        partials, indptr, partial_map, tile, (step, head, left), SPLITS, WIDTH
    )
    guess = firsts_of(partial_map, early_begin, early_end, split)
    offsets, of_logs = shared.locate(partials, guess, step, head)
    band_offsets = shared.down_the_band(offsets, column)
    wait_for_inputs(DEPENDENT)
    logs = gl.load(of_logs, offsets >= 0, shared.NOTHING)
    firsts = firsts_of(partial_map, early_begin, early_end, split)
    begin, end = bounds_of(indptr, tile, entries)
    values = shared.band_at(partials, band_offsets, column)
    # A wrong guess shows as an infinite peak, which saves a reduction of its own.
    peak = gl.max(gl.where(firsts == guess, logs, -shared.NOTHING), 0)
    total, merged = shared.summed(values, logs, peak, column)
    start = begin + SPLITS
    if (begin != early_begin) | (end != early_end) | (peak == -shared.NOTHING):
        peak, total, merged = shared.no_sums(column)
        start = begin
    place = (step, head, column)
    if start < end:
        peak, total, merged = shared.with_later_splits(
            (peak, total, merged), partials, partial_map, start, end, split, place
        )
    shared.store_row(
        (out, lse_out, sizes), (peak, total, merged), tile * sizes.q + step, place, end <= begin, OUT
    )


def kernel(dtype: str, out: str, splits: int, width: int, warps: int) -> Manifest:
    constants: Parameters = {"SPLITS": splits, "WIDTH": width, "VECTOR": bands.vector_of(dtype), "OUT": out}
    grid, args = [f"q * cdiv(d, {width})", "h", "b"], bands.arguments(dtype, out)
    launch = describe.launch(reduce_eager, grid, args, constants, warps=warps, dependent=True)
    requires = (*bands.conditions(dtype, out, True), "not mapped", f"b * s <= {MOST_ROUNDS * splits}")
    return Manifest(requires=requires, launches=(launch,))


def space(problem: Reduce, target: Target) -> Iterator[Parameters]:
    if describe.has_dependent_launch(target) and not problem.mapped:
        for shape in bands.shapes(problem, target):
            if problem.b * problem.s <= MOST_ROUNDS * shape["splits"]:
                yield {"dtype": problem.dtype, "out": problem.out} | shape
