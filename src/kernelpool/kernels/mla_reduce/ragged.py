"""Any split counts, which the host never sees.

Most blocks take a wide band of one head of a tile. Where an output is kept, there are only enough of them
to fill the GPU, and each steps over its share of the empty tiles many at a time. A tile with far more splits
than the average is left to the first blocks of the grid, which all work on it in narrow bands.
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
    bounds_of,
    columns_of,
    merge_rows,
    place_of,
    prefetch_band,
    rows_of,
    spread,
)
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.mla_reduce import Reduce
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target

_PREFETCHED_BYTES = 32 << 10  # for each SM: enough to keep memory busy from one kernel to the next


@gluon.jit
def reduce_ragged(
    partial_out: gl.tuple,
    partial_lse: gl.tuple,
    indptr: gl.tensor,
    partial_map: gl.tensor,
    final_map: gl.tensor,
    out: gl.tuple,
    lse_out: gl.tuple,
    sizes: gl.tuple,
    shares: gl.tuple,
    SPLITS: gl.constexpr,
    WIDTH: gl.constexpr,
    VECTOR: gl.constexpr,
    LANES: gl.constexpr,
    OUT: gl.constexpr,
    DEPENDENT: gl.constexpr = False,
) -> None:
    call = ((partial_out, partial_lse, sizes), (out, lse_out, sizes), partial_map)
    tile, head = gl.program_id(2) - shares.helping_tiles, gl.program_id(1)
    if tile < 0:
        wait_for_inputs(DEPENDENT)
        _help(call, indptr, final_map, sizes, shares, VECTOR, LANES, OUT)
    else:
        step, left = place_of(gl.program_id(0), sizes.q, WIDTH)
        split, lane = spread(SPLITS, LANES), columns_of(SPLITS, WIDTH, VECTOR, LANES)
        if DEPENDENT and tile < shares.early_tiles:
            prefetch_band(call[0], indptr, partial_map, tile, (step, head, left), SPLITS, WIDTH)
        wait_for_inputs(DEPENDENT)
        while tile < sizes.b:
            begin, end = bounds_of(indptr, tile, sizes.entries)
            if end - begin <= shares.most_splits:
                rows = rows_of(final_map, tile, sizes)
                merge_rows(call, rows, begin, end, split, (step, head, left + lane), OUT)
            tile += shares.stride
            if (tile < sizes.b) & (sizes.keep_out != 0):
                tile = _skip_empty(indptr, lse_out, sizes, tile, shares.stride, (step, head, left), LANES)


@gluon.jit
def _help(
    call: gl.tuple,
    indptr: gl.tensor,
    final_map: gl.tensor,
    sizes: gl.tuple,
    shares: gl.tuple,
    VECTOR: gl.constexpr,
    LANES: gl.constexpr,
    OUT: gl.constexpr,
) -> None:
    NARROW: gl.constexpr = 32 if VECTOR == 1 else 8 * VECTOR
    SPLITS: gl.constexpr = 8 * VECTOR * LANES * gl.num_warps() // NARROW
    split, lane = spread(SPLITS, LANES), columns_of(SPLITS, NARROW, VECTOR, LANES)
    per_head = sizes.q * ((sizes.d + NARROW - 1) // NARROW)
    helpers = shares.helping_tiles * sizes.h * gl.num_programs(0)
    band = (gl.program_id(2) * sizes.h + gl.program_id(1)) * gl.num_programs(0) + gl.program_id(0)
    scan, tile = spread(4 * LANES * gl.num_warps(), LANES), 0
    while tile < sizes.b:
        found = _first_over(indptr, sizes, tile + scan, shares.most_splits)
        if found < sizes.b:
            begin, end = bounds_of(indptr, found, sizes.entries)
            rows = rows_of(final_map, found, sizes)
            while band < per_head * sizes.h:
                step, left = place_of(band % per_head, sizes.q, NARROW)
                merge_rows(call, rows, begin, end, split, (step, band // per_head, left + lane), OUT)
                band += helpers
            band -= per_head * sizes.h
        tile = gl.where(found < sizes.b, found + 1, tile + scan.shape[0])


@gluon.jit
def _skip_empty(
    indptr: gl.tensor,
    lse_out: gl.tuple,
    sizes: gl.tuple,
    tile: gl.tensor,
    stride: gl.tensor,
    place: gl.tuple,
    LANES: gl.constexpr,
) -> gl.tensor:
    """The block's next tile with any splits, or else the first that it has not looked at."""
    step, head, left = place
    tiles = tile + spread(LANES * gl.num_warps(), LANES) * stride
    found = gl.minimum(_first_over(indptr, sizes, tiles, 0), tile + tiles.shape[0] * stride)
    if (sizes.keep_lse == 0) & (left == 0):
        addresses = lse_out.at + head * lse_out.step1 + (tiles * sizes.q + step) * lse_out.step0
        gl.store(addresses, NOTHING, tiles < found)
    return found


@gluon.jit
def _first_over(indptr: gl.tensor, sizes: gl.tuple, tiles: gl.tensor, count: gl.tensor) -> gl.tensor:
    """The first of `tiles` with more than `count` splits, or else the number of tiles."""
    begin, end = bounds_of(indptr, gl.minimum(tiles, sizes.b - 1), sizes.entries)
    return gl.minimum(gl.min(gl.where(end - begin > count, tiles, sizes.b), 0), sizes.b)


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
) -> Manifest:
    per_tile, most_splits = f"(q * h * cdiv(d, {width}))", f"max({8 * splits}, 4 * s)"
    helpers = f"cus * {describe.cdiv(8, warps)}"
    helping = f"(cdiv({helpers}, {per_tile}) if partial_map.size0 > {most_splits} else 0)"
    stride = f"min(b, cdiv(cus * 16, {per_tile}) if keep_out else 1 << 15)"
    ahead = describe.cdiv(_PREFETCHED_BYTES, splits * width * DTYPE_BYTES[dtype])
    shares = describe.ints(
        helping_tiles=helping,
        most_splits=most_splits,
        stride=stride,
        early_tiles=f"cdiv(cus * {ahead}, {per_tile})",
    )
    args = [*bands.arguments(dtype, out, mapped), *describe.members("shares", shares)]
    vector = bands.vector_of(dtype) if packed else 1
    constants: Parameters = {"SPLITS": splits, "WIDTH": width, "VECTOR": vector, "LANES": lanes, "OUT": out}
    grid = [f"q * cdiv(d, {width})", "h", f"{helping} + {stride}"]
    launch = describe.launch(reduce_ragged, grid, args, constants, warps=warps, dependent=bool(dependent))
    requires = (*bands.conditions(dtype, out, mapped, packed), "b < 1 << 30")
    return Manifest(requires=requires, launches=(launch,))


def space(problem: Reduce, target: Target) -> Iterator[Parameters]:
    kind = {"dtype": problem.dtype, "out": problem.out, "mapped": int(problem.mapped)}
    kind["lanes"] = describe.lanes_of(target)
    for shape in bands.shapes(problem, target):
        yield kind | shape | {"dependent": int(describe.has_dependent_launch(target))}
    yield kind | {"splits": 8, "width": 128, "warps": 4, "packed": 0}
