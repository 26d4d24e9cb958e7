"""Any split counts, which the host never sees.

Most blocks take a wide band of one head of a tile. Where an output is kept, there are only enough of them
to fill the GPU, and each steps over its share of the empty tiles many at a time. A tile with far more splits
than the average is left to the first `helpers` blocks, which all work on it in narrow bands.
"""

from collections.abc import Iterator

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common import describe
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.mla_reduce import bands
from kernelpool.kernels.mla_reduce.splits import (
    NOTHING,
    band_of,
    bounds_of,
    firsts_of,
    place_of,
    prefetch_band,
    store_row,
    with_later_splits,
)
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.mla_reduce import Reduce
from kernelpool.target import Target


# fmt: off
@gluon.jit
def reduce_ragged(  # type: ignore[no-untyped-def]
    partial_out, partial_out_step0, partial_out_step1, partial_out_step2,
    partial_lse, partial_lse_step0, partial_lse_step1, indptr, partial_map, final_map,
    out, out_step0, out_step1, out_step2, lse_out, lse_out_step0, lse_out_step1,
    b, q, h, d, rows, entries, out_rows, keep_out, keep_lse, helpers, most_splits, stride, early_blocks,
    SPLITS: gl.constexpr, WIDTH: gl.constexpr, VECTOR: gl.constexpr, LANES: gl.constexpr, OUT: gl.constexpr,
    GRAIN: gl.constexpr, DEPENDENT: gl.constexpr = False,
):
    partials = (
        partial_out, (partial_out_step0, partial_out_step1, partial_out_step2),
        partial_lse, (partial_lse_step0, partial_lse_step1), rows, d,
    )
    results = (
        out, (out_step0, out_step1, out_step2), lse_out, (lse_out_step0, lse_out_step1), d, keep_out, keep_lse,
    )
    # fmt: on
    maps = (indptr, partial_map, final_map, entries, out_rows, q)
    if gl.program_id(0) < helpers:
        wait_for_inputs(DEPENDENT)
        _help(partials, results, maps, b, h, helpers, most_splits, VECTOR, LANES, OUT)
    else:
        tile, step, head, left = place_of(gl.program_id(0) - helpers, q, h, d, WIDTH)
        split, lane = band_of(SPLITS, WIDTH, VECTOR, LANES)
        place = (step, head, left + lane)
        if DEPENDENT and GRAIN > 0 and gl.program_id(0) < early_blocks:
            # The maps may not be final yet. What they hold now only steers the prefetch.
            begin, end = bounds_of(indptr, tile, entries, True)
            prefetch_band(partials, firsts_of(partial_map, begin, end, split, True), (step, head, left), WIDTH, VECTOR, GRAIN)
        wait_for_inputs(DEPENDENT)
        while tile < b:
            begin, end = bounds_of(indptr, tile, entries)
            if end - begin <= most_splits:
                _merge_rows(partials, results, maps, tile, begin, end, split, place, OUT)
            tile += stride
            if tile < b:
                tile = _skip_empty(results, maps, tile, stride, b, (step, head, left), LANES)


@gluon.jit
def _help(
    partials: gl.tuple,
    results: gl.tuple,
    maps: gl.tuple,
    b: gl.tensor,
    h: gl.tensor,
    helpers: gl.tensor,
    most_splits: gl.tensor,
    VECTOR: gl.constexpr,
    LANES: gl.constexpr,
    OUT: gl.constexpr,
) -> None:
    indptr, entries, q, d = maps[0], maps[3], maps[5], partials[5]
    NARROW: gl.constexpr = 32 if VECTOR == 1 else 8 * VECTOR
    split, lane = band_of(8 * VECTOR * LANES * gl.num_warps() // NARROW, NARROW, VECTOR, LANES)
    scan = _scan(4, LANES)
    bands, band, tile = q * h * ((d + NARROW - 1) // NARROW), gl.program_id(0), 0
    while tile < b:
        found = _first_over(indptr, entries, tile + scan, b, most_splits)
        if found < b:
            begin, end = bounds_of(indptr, found, entries)
            while band < bands:
                _, step, head, left = place_of(band, q, h, d, NARROW)
                _merge_rows(partials, results, maps, found, begin, end, split, (step, head, left + lane), OUT)
                band += helpers
            band -= bands
        tile = gl.where(found < b, found + 1, tile + scan.shape[0])


@gluon.jit
def _skip_empty(
    results: gl.tuple, maps: gl.tuple, tile: gl.tensor, stride: gl.tensor, b: gl.tensor, place: gl.tuple, LANES: gl.constexpr
) -> gl.tensor:
    """The block's next tile with any splits, or else the first that it has not looked at."""
    indptr, entries, q = maps[0], maps[3], maps[5]
    lse_out, lse_steps, keep_lse = results[2], results[3], results[6]
    tiles = tile + _scan(1, LANES) * stride
    found = gl.minimum(_first_over(indptr, entries, tiles, b, 0), tile + tiles.shape[0] * stride)
    if (keep_lse == 0) & (place[2] == 0):
        addresses = lse_out + (tiles * q + place[0]) * lse_steps[0] + place[1] * lse_steps[1]
        gl.store(addresses, NOTHING, tiles < found)
    return found


@gluon.jit
def _scan(EACH: gl.constexpr, LANES: gl.constexpr) -> gl.tensor:
    return gl.arange(0, EACH * LANES * gl.num_warps(), gl.BlockedLayout([1], [LANES], [gl.num_warps()], [0]))


@gluon.jit
def _first_over(indptr: gl.tensor, entries: gl.tensor, tiles: gl.tensor, b: gl.tensor, count: gl.tensor) -> gl.tensor:
    """The first of `tiles` with more than `count` splits, or else `b`."""
    begin, end = bounds_of(indptr, gl.minimum(tiles, b - 1), entries)
    return gl.minimum(gl.min(gl.where(end - begin > count, tiles, b), 0), b)


@gluon.jit
def _merge_rows(
    partials: gl.tuple,
    results: gl.tuple,
    maps: gl.tuple,
    tile: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    split: gl.tensor,
    place: gl.tuple,
    OUT: gl.constexpr,
) -> None:
    partial_map, final_map, out_rows, q = maps[1], maps[2], maps[4], maps[5]
    first_step, head, column = place
    if final_map is None:
        start, length = tile * q, q
    else:
        start, stop = gl.load(final_map + 2 * tile), gl.minimum(gl.load(final_map + 2 * tile + 1), out_rows)
        length = gl.where((start >= 0) & (start < stop), stop - start, 0)
    for step in range(first_step, length, q):
        sums = (gl.to_tensor(NOTHING), gl.to_tensor(0.0), (0 * column).to(gl.float32))
        sums = with_later_splits(sums, partials, partial_map, begin, end, split, (step, head, column))
        store_row(results, sums, start + step, (step, head, column), end <= begin, OUT)


def kernel(
    dtype: str,
    out: str,
    splits: int,
    width: int,
    warps: int,
    lanes: int = 32,
    mapped: int = 0,
    packed: int = 1,
    dependent: int = 0,
    grain: int = 2,
) -> Manifest:
    per_tile, most_splits = f"(q * h * cdiv(d, {width}))", f"max({8 * splits}, 4 * s)"
    helpers = f"(cus * {8 // warps} if partial_map.size0 > {most_splits} else 0)"
    stride = f"(min(b, cdiv(cus * 32, {per_tile})) if keep_out else b)"
    args = [
        *bands.arguments(dtype, out),
        *describe.pointers(final_map="int32" if mapped else None),
        *describe.ints("b", out_rows="out.size0", helpers=helpers, most_splits=most_splits, stride=stride),
        *describe.ints(early_blocks=f"cus * {min(32 // warps, 24)}"),
    ]
    vector = bands.vector_of(dtype) if packed else 1
    constants = {"SPLITS": splits, "WIDTH": width, "VECTOR": vector, "LANES": lanes, "OUT": out, "GRAIN": grain}
    grid = [f"{helpers} + {stride} * {per_tile}"]
    launch = describe.launch(reduce_ragged, grid, args, constants, warps=warps, dependent=bool(dependent))
    requires = (*bands.conditions(dtype, out, bool(packed)), f"mapped == {bool(mapped)}", "b < 1 << 30")
    return Manifest(requires=requires, launches=(launch,))


def space(problem: Reduce, target: Target) -> Iterator[Parameters]:
    kind = {"dtype": problem.dtype, "out": problem.out, "mapped": int(problem.mapped)}
    kind["lanes"] = describe.lanes_of(target)
    for shape in bands.shapes(problem, target):
        yield kind | shape | {"dependent": int(describe.has_dependent_launch(target))}
    yield kind | {"splits": 8, "width": 128, "warps": 4, "packed": 0}
