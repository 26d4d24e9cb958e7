"""One pass: a block holds whole groups in registers, finds their scales and converts them."""

from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, cdiv, lanes_of, launch, next_pow2
from kernelpool.kernels.common.quantizing import amax, divide, scale_of, to_eight_bits, to_mxfp4
from kernelpool.kernels.quantize import describe
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.quantize import Quantize
from kernelpool.target import Target

LONGEST_ROW = 32768


@triton.jit
def load_tile(
    x: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    CACHE: tl.constexpr = None,
) -> tl.tensor:
    offset = batch * x.step0 + row * x.step1 + column * x.step2
    return tl.load(x.at + offset, (row < m) & (column < k), 0, cache_modifier=CACHE).to(tl.float32)


@triton.jit
def store_tile(
    start: tl.tensor,
    tile: tl.tensor,
    batch: tl.tensor,
    row: tl.tensor,
    first_column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    """Into a packed [B, rows, columns]. A thread stores RUN elements; more would need shared memory."""
    column = first_column + tl.arange(0, tile.shape[1])[None, :]
    offset = (batch.to(tl.int64) * rows + row) * columns + tl.max_contiguous(column, [1, RUN])
    tl.store(start + offset, tile, (row < rows) & (column < columns))


@triton.jit
def store_converted(
    values: tl.tensor,
    tile: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    first_column: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    Q: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """A tile under one scale, into a single matrix."""
    bits = to_eight_bits(divide(tile, scale), Q, NATIVE)
    store_tile(values, bits, tl.zeros_like(m), row, first_column, m, k, 8)


@triton.jit
def quantize_tiles(
    x: tl.tuple,
    values: tl.tensor,
    scale: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    BM: tl.constexpr,
    BK: tl.constexpr,
    SCHEME: tl.constexpr,
    Q: tl.constexpr,
    NATIVE: tl.constexpr,
    ROUND_UP: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    across = 1 if SCHEME == "row" else tl.cdiv(k, BK)
    batch, down, first = tl.program_id(1), tl.program_id(0) // across, tl.program_id(0) % across * BK
    row = down * BM + tl.arange(0, BM)[:, None]
    wait_for_inputs(DEPENDENT)
    tile = load_tile(x, batch, row, first + tl.arange(0, BK)[None, :], m, k)
    if SCHEME == "mxfp4":
        data, exponents = to_mxfp4(tile, ROUND_UP)
        store_tile(values, data, batch, row, first // 32 * 16, m, k // 32 * 16, 4)
        store_tile(scale, exponents, batch, row, first // 32, m, k // 32, 1)
    else:
        if SCHEME == "128x128":
            scales = scale_of(amax(tile, None), Q)
            tl.store(scale + (batch * tl.num_programs(0) + tl.program_id(0)), scales)
            scaled = divide(tile, scales)
        else:
            WIDTH: tl.constexpr = BK if SCHEME == "row" else 128
            groups = tile.reshape(BM, BK // WIDTH, WIDTH)
            scales = scale_of(amax(groups, 2), Q)
            store_tile(scale, scales, batch, row, first // WIDTH, m, tl.cdiv(k, WIDTH), 1)
            scaled = divide(groups, scales[:, :, None]).reshape(BM, BK)
        store_tile(values, to_eight_bits(scaled, Q, NATIVE), batch, row, first, m, k, 8)


def kernel(
    scheme: str,
    bm: int,
    bk: int,
    warps: int,
    dtype: str = "bf16",
    q: str = "fp8",
    rounding: str = "ocp",
    aligned: int = 1,
    native: int = 0,
    dependent: int = 0,
) -> Manifest:
    fits = {"row": f"k <= {bk}", "128x128": f"{bm} == {bk} == 128", "tensor": "False"}.get(scheme, "True")
    needs = [*describe.conditions(scheme, dtype, q, aligned), f"rounding == '{rounding}'", fits]
    constants: Parameters = {"BM": bm, "BK": bk, "SCHEME": scheme, "Q": q, "NATIVE": bool(native)}
    constants["ROUND_UP"] = rounding == "up"
    args = describe.arguments(dtype, "uint8" if scheme == "mxfp4" else "fp32")
    grid = [f"cdiv(m, {bm}) * cdiv(k, {bk})", "b"]
    run = launch(quantize_tiles, grid, args, constants, warps=warps, dependent=bool(dependent))
    return Manifest(requires=tuple(needs), launches=(run,))


def space(problem: Quantize, target: Target) -> Iterator[Parameters]:
    common, lanes = {**describe.parameters(problem, target), "rounding": problem.rounding}, lanes_of(target)
    # The values for each thread: enough to keep memory busy, unless that would leave the chip idle.
    is_small = problem.m * problem.k < 4096 * target.cus
    shares = (8, 16, 32) if is_small else (32, 16, 64) if common["aligned"] else (16, 8)
    tilings = []
    if problem.scheme == "128x128":
        tilings = [(128, 128, threads // lanes) for threads in ((512, 256) if common["aligned"] else (1024,))]
    elif problem.scheme == "row" and problem.k <= (LONGEST_ROW if common["aligned"] else LONGEST_ROW // 4):
        bk = max(next_pow2(problem.k), 64)
        for share in shares:
            threads = min(max(bk // share, 128), 1024)
            tilings.append((max(share * threads // bk, 1), bk, threads // lanes))
    elif problem.scheme in ("1x128", "mxfp4"):
        shares = (16, 32) if problem.scheme == "1x128" and not is_small else shares
        bk = min((1024, 512, 256, 128), key=lambda width: cdiv(problem.k, width) * (width + 8))
        tilings = [(share * 128 // bk, bk, 128 // lanes) for share in shares]
    for bm, bk, warps in dict.fromkeys(tilings):
        yield {"bm": bm, "bk": bk, "warps": warps, **common}
