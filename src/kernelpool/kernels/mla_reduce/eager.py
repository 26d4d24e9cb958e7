"""For a short partial_map, where the time is that of three dependent loads: indptr, the map, the partials.

A block reads both maps while the kernel before it still runs, and prefetches what they point to. Once that
kernel is done it loads the partials and the maps side by side, and loads again only what the maps now
contradict. So nothing read early reaches a result unless it proves final.
"""

from collections.abc import Iterator

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kernelpool.kernels.common import describe
from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.mla_reduce import bands
from kernelpool.kernels.mla_reduce import splits as shared
from kernelpool.kernels.mla_reduce.splits import bounds_of, firsts_of
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.mla_reduce import Reduce
from kernelpool.target import Target

MOST_ROUNDS = 8  # of `splits` splits each, were one tile to own the whole map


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
    GRAIN: gl.constexpr,
    AHEAD: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    partials, entries = (partial_out, partial_lse, sizes), sizes.entries
    if AHEAD:
        gdc_launch_dependents()
    tile, step, head, left = shared.place_of(gl.program_id(0), sizes, WIDTH)
    split, lane = shared.band_of(SPLITS, WIDTH, VECTOR, 32)
    place = (step, head, left + lane)
    early_begin, early_end = bounds_of(indptr, tile, entries, True)
    guess = firsts_of(partial_map, early_begin, early_end, split, True)
    if GRAIN:
        shared.prefetch_band(partials, guess, (step, head, left), WIDTH, VECTOR, GRAIN)
    gdc_wait()
    if not AHEAD:
        gdc_launch_dependents()
    begin, end = bounds_of(indptr, tile, entries)
    firsts = firsts_of(partial_map, early_begin, early_end, split)
    values, logs = shared.gathered(partials, guess, place)
    if (begin != early_begin) | (end != early_end):
        firsts = firsts_of(partial_map, begin, end, split)
    of_values, inside, of_logs, exists = shared.locate(partials, firsts, place)
    values = gl.load(of_values, inside & (firsts != guess)[:, None], values)
    logs = gl.load(of_logs, exists & (firsts != guess), gl.where(exists, logs, shared.NOTHING))
    sums = shared.summed(values, logs)
    if end - begin > SPLITS:
        sums = shared.with_later_splits(sums, partials, partial_map, begin + SPLITS, end, split, place)
    shared.store_row((out, lse_out, sizes), sums, tile * sizes.q + step, place, end <= begin, OUT)


def kernel(
    dtype: str, out: str, splits: int, width: int, warps: int, ahead: int = 0, grain: int = 2
) -> Manifest:
    constants = {"SPLITS": splits, "WIDTH": width, "VECTOR": bands.vector_of(dtype), "OUT": out}
    constants |= {"AHEAD": ahead, "GRAIN": grain}
    grid, args = [f"b * q * h * cdiv(d, {width})"], bands.arguments(dtype, out)
    launch = describe.launch(reduce_eager, grid, args, constants, warps=warps, dependent=True)
    requires = (*bands.conditions(dtype, out, True), "not mapped", f"b * s <= {MOST_ROUNDS * splits}")
    return Manifest(requires=requires, launches=(launch,))


def space(problem: Reduce, target: Target) -> Iterator[Parameters]:
    if describe.has_dependent_launch(target) and not problem.mapped:
        for shape in bands.shapes(problem, target):
            if problem.b * problem.s <= MOST_ROUNDS * shape["splits"]:
                yield {"dtype": problem.dtype, "out": problem.out} | shape
