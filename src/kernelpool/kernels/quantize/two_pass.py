"""For a group too large for one block's registers: a whole tensor, or a long row.

The first pass leaves each block's largest magnitude, and the second converts. It goes backwards, to begin
with what is still in L2. Where one block takes a whole group, both passes are one launch.
"""

from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, cdiv, ints, lanes_of, launch, pointers
from kernelpool.kernels.common.quantizing import divide, magnitude_bits, scale_of, to_eight_bits
from kernelpool.kernels.quantize import describe
from kernelpool.kernels.quantize.tiles import LONGEST_ROW, load_tile, store_tile
from kernelpool.manifest import Launch, Manifest, Workspace
from kernelpool.ops.schemas.quantize import Quantize
from kernelpool.target import Target

_MOST_PARTS = tl.constexpr(1024)


@triton.jit
def quantize_in_passes(
    x: tl.tuple,
    values: tl.tensor,
    scale: tl.tensor,
    maxima: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    tiles: tl.tensor,  # of each group
    BM: tl.constexpr,
    BK: tl.constexpr,
    Q: tl.constexpr,
    NATIVE: tl.constexpr,
    MEASURES: tl.constexpr,
    CONVERTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A group is a run of rows: all of them, or with BM of 1 just one."""
    group, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    across = tl.cdiv(k, BK)
    rows, columns = group + tl.arange(0, BM)[:, None], tl.arange(0, BK)[None, :]
    wait_for_inputs(DEPENDENT)
    if MEASURES:
        largest = tl.zeros((BM, BK), tl.int32)
        for tile in range(part, tiles, parts):
            found = load_tile(x, 0, rows + tile // across * BM, tile % across * BK + columns, m, k)
            largest = tl.maximum(largest, magnitude_bits(found))
    else:
        others = tl.arange(0, _MOST_PARTS)
        largest = tl.load(maxima + group * parts + others, others < parts, 0)
    if CONVERTS:
        common = scale_of(tl.max(largest), Q)
        tl.store(scale + group, common, part == 0)
        for turn in range(part, tiles, parts):
            tile = tiles - 1 - turn
            row, first = rows + tile // across * BM, tile % across * BK
            bits = to_eight_bits(divide(load_tile(x, 0, row, first + columns, m, k), common), Q, NATIVE)
            store_tile(values, bits, tl.zeros_like(group), row, first, m, k, 8)
    else:
        tl.store(maxima + group * parts + part, tl.max(largest))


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
    parts = f"min(cdiv({blocks} * cus, {groups}), {tiles}, {_MOST_PARTS.value})" if blocks else "1"
    args = [
        *describe.arguments(dtype, "fp32"),
        *ints(tiles=tiles),
        *pointers(maxima="int32" if blocks else None),
    ]

    def run(measures: bool, converts: bool) -> Launch:
        constants: Parameters = {"BM": bm, "BK": bk, "Q": q, "NATIVE": bool(native)}
        constants |= {"MEASURES": measures, "CONVERTS": converts}
        return launch(
            quantize_in_passes, [groups, parts], args, constants, warps=warps, dependent=bool(dependent)
        )

    needs = [
        *describe.conditions(scheme, dtype, q, aligned),
        f"scheme == 'tensor' or scheme == 'row' and {bm} == 1",
    ]
    if blocks:
        launches = run(True, False), run(False, True)
        return Manifest(
            requires=tuple(needs),
            launches=launches,
            workspace=(Workspace("maxima", f"4 * {groups} * {parts}"),),
        )
    # A winner also serves other numbers of rows, and one block must not be left with a large tensor.
    return Manifest(requires=(*needs, f"scheme == 'row' or {tiles} <= 16"), launches=(run(True, True),))


def space(problem: Quantize, target: Target) -> Iterator[Parameters]:
    common = describe.parameters(problem, target)
    size = 8192 if common["aligned"] else 2048
    if problem.scheme == "tensor":
        bk = min((size, 1024, 128, 16), key=lambda width: cdiv(problem.k, width) * (width + 32))
        choices = (0, 4) if cdiv(problem.m, size // bk) * cdiv(problem.k, bk) <= 4 else (7, 4)
    elif problem.scheme == "row" and problem.k > LONGEST_ROW // 4:
        bk, choices = size, (0, 4) if problem.m >= target.cus else (4, 0)
        if common["aligned"] and problem.m >= target.cus:
            # With the largest blocks, so few rows are in flight that the second pass finds them in L2.
            yield {"bm": 1, "bk": 2 * size, "warps": 1024 // lanes_of(target), **common}
    else:
        return
    for blocks in choices:
        yield {"bm": size // bk, "bk": bk, "warps": 256 // lanes_of(target), "blocks": blocks, **common}
