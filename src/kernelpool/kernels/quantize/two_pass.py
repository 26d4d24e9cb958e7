"""For a group too large for one block's registers: a whole tensor, or a long row.

The first pass leaves each block's largest magnitude, and the second converts. It goes backwards, to begin
with what is still in L2. Where one block takes a whole group, both passes are one launch.
"""

import functools
from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import (
    Parameters,
    cdiv,
    ints,
    lanes_of,
    launch,
    members,
    pointers,
    strided,
)
from kernelpool.kernels.common.quantizing import magnitude_bits, scale_of
from kernelpool.kernels.quantize import describe
from kernelpool.kernels.quantize.tiles import LONGEST_ROW, load_tile, store_converted
from kernelpool.manifest import Manifest, Workspace
from kernelpool.ops.schemas.quantize import Quantize
from kernelpool.target import Target

_MOST_PARTS = tl.constexpr(1024)


@triton.jit
def measure(
    x: tl.tuple,
    maxima: tl.tensor,
    sizes: tl.tuple,
    BM: tl.constexpr,
    BK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    group, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    wait_for_inputs(DEPENDENT)
    tl.store(maxima + group * parts + part, _largest(x, sizes, group, part, parts, BM, BK))


@triton.jit
def convert(
    x: tl.tuple,
    values: tl.tensor,
    scale: tl.tensor,
    maxima: tl.tensor,
    sizes: tl.tuple,
    BM: tl.constexpr,
    BK: tl.constexpr,
    Q: tl.constexpr,
    NATIVE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One tile, read before the wait and so past L1: this launch starts once `measure` has waited for x."""
    place = tl.num_programs(0) - 1 - tl.program_id(0)
    group, tile = place // sizes.tiles, place % sizes.tiles
    found, row, first = _load(x, sizes, group, tile, BM, BK, ".cg")
    wait_for_inputs(DEPENDENT)
    part = tl.arange(0, _MOST_PARTS)
    common = scale_of(tl.max(tl.load(maxima + group * sizes.parts + part, part < sizes.parts, 0)), Q)
    tl.store(scale + group, common, tile == 0)
    store_converted(values, found, common, row, first, sizes.m, sizes.k, Q, NATIVE)


@triton.jit
def measure_and_convert(
    x: tl.tuple,
    values: tl.tensor,
    scale: tl.tensor,
    sizes: tl.tuple,
    BM: tl.constexpr,
    BK: tl.constexpr,
    Q: tl.constexpr,
    NATIVE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    group = tl.program_id(0)
    wait_for_inputs(DEPENDENT)
    common = scale_of(_largest(x, sizes, group, 0, 1, BM, BK), Q)
    tl.store(scale + group, common)
    for turn in range(sizes.tiles):
        found, row, first = _load(x, sizes, group, sizes.tiles - 1 - turn, BM, BK)
        store_converted(values, found, common, row, first, sizes.m, sizes.k, Q, NATIVE)


@triton.jit
def _largest(
    x: tl.tuple, sizes: tl.tuple, group: tl.tensor, start: int, step: int, BM: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """The largest `magnitude_bits` in every `step`th tile of a group."""
    largest = tl.zeros((BM, BK), tl.int32)
    for tile in range(start, sizes.tiles, step):
        largest = tl.maximum(largest, magnitude_bits(_load(x, sizes, group, tile, BM, BK)[0]))
    return tl.max(largest)


@triton.jit
def _load(
    x: tl.tuple,
    sizes: tl.tuple,
    group: tl.tensor,
    tile: tl.tensor,
    BM: tl.constexpr,
    BK: tl.constexpr,
    CACHE: tl.constexpr = None,
) -> tl.tuple:
    """A tile, its rows and its first column. A group is every row, or with BM of 1 just one."""
    across = tl.cdiv(sizes.k, BK)
    row, first = group + tile // across * BM + tl.arange(0, BM)[:, None], tile % across * BK
    return load_tile(x, 0, row, first + tl.arange(0, BK)[None, :], sizes.m, sizes.k, CACHE), row, first


def kernel(
    scheme: str,
    bm: int,
    bk: int,
    warps: int,
    blocks: int = 0,
    dtype: str = "bf16",
    q: str = "fp8",
    aligned: int = 1,
    native: int = 0,
    dependent: int = 0,
) -> Manifest:
    """`blocks` is for each SM. With none, a group has one block."""
    groups, tiles = ("m", f"cdiv(k, {bk})") if scheme == "row" else ("1", f"cdiv(m, {bm}) * cdiv(k, {bk})")
    parts = f"min(cdiv({blocks} * cus, {groups}), {tiles}, {_MOST_PARTS.value})"
    source = [*strided("x", dtype, 3), *members("sizes", ints("m", "k", tiles=tiles, parts=parts))]
    outputs, maxima = pointers(values="uint8", scale="fp32"), pointers(maxima="int32")
    tile: Parameters = {"BM": bm, "BK": bk}
    conversion: Parameters = tile | {"Q": q, "NATIVE": bool(native)}
    run = functools.partial(launch, warps=warps, dependent=bool(dependent))
    is_grouped = f"scheme == 'tensor' or scheme == 'row' and {bm} == 1"
    needs = (*describe.conditions(scheme, dtype, q, aligned), is_grouped)
    if not blocks:
        # A winner also serves other numbers of rows, and one block must not be left with a large tensor.
        both = run(measure_and_convert, [groups], source + outputs, conversion)
        return Manifest(requires=(*needs, f"scheme == 'row' or {tiles} <= 16"), launches=(both,))
    launches = (
        run(measure, [groups, parts], source + maxima, tile),
        run(convert, [f"{groups} * {tiles}"], source + outputs + maxima, conversion),
    )
    return Manifest(
        requires=needs, launches=launches, workspace=(Workspace("maxima", f"4 * {groups} * {parts}"),)
    )


def space(problem: Quantize, target: Target) -> Iterator[Parameters]:
    common = describe.parameters(problem, target)
    size = 8192 if common["aligned"] else 2048
    if problem.scheme == "tensor":
        bk = min((size, 1024, 128, 16), key=lambda width: cdiv(problem.k, width) * (width + 32))
        tiles = cdiv(problem.m, size // bk) * cdiv(problem.k, bk)
        choices = (0, 4) if tiles == 1 else (4, 0) if tiles <= 4 else (4, 8)
    elif problem.scheme == "row" and problem.k > LONGEST_ROW // 4:
        bk, choices = size, (0, 4) if problem.m >= 4 * target.cus else (4, 0)
        if common["aligned"] and problem.m >= target.cus:
            # With the largest blocks, so few rows are in flight that the second pass finds them in L2.
            yield {"bm": 1, "bk": 2 * size, "warps": 1024 // lanes_of(target), **common}
    else:
        return
    for blocks in choices:
        yield {"bm": size // bk, "bk": bk, "warps": 256 // lanes_of(target), "blocks": blocks, **common}
