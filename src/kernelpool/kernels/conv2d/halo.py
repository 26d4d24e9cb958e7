"""Depthwise and grouped convolution on NVIDIA's matrix units, from a tile of the image in shared memory.

A block copies a tile and its halo once, and each warp computes 8 of its output channels: see `halo_sums.py`.
Channels move in *chunks* of 8, which are 16 bytes.
"""

from collections.abc import Iterator
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common.dependent import prefetch, wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, cdiv, has_dependent_launch, ints, launch
from kernelpool.kernels.conv2d import describe, halo_sums, warp
from kernelpool.kernels.conv2d.pixels import inside, offset, store_one_by_one
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.target import Target

MOST_WEIGHT_REGISTERS = 128
MOST_GROUP_FILTERS = 256


@gluon.jit
def halo_mma(
    x: gl.tensor,
    w: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    xs: gl.tuple,
    ws: gl.tuple,
    ys: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    sizes: gl.tuple,
    c: gl.tensor,
    R: gl.constexpr,
    S: gl.constexpr,
    SH: gl.constexpr,
    SW: gl.constexpr,
    CG: gl.constexpr,
    KG: gl.constexpr,
    TH: gl.constexpr,
    TW: gl.constexpr,
    IW: gl.constexpr,
    STAGED: gl.constexpr,
    CHUNKS: gl.constexpr,
    FOLD: gl.constexpr,
    PLANAR_W: gl.constexpr,
    AHEAD: gl.constexpr,
    DEPENDENT: gl.constexpr = False,
) -> None:
    dtype: gl.constexpr = x.dtype.element_ty
    WARPS: gl.constexpr = gl.num_warps()
    IH: gl.constexpr = (TH - 1) * SH + R
    # An odd number of chunks from one matrix row to the next spreads 8 rows over all the banks.
    PITCH: gl.constexpr = (FOLD * STAGED | 1) * 16
    OUT_PITCH: gl.constexpr = (WARPS | 1) * 16
    # A matrix's second 8 rows are BESIDE its first, or in a narrow tile as many rows LOWER.
    BESIDE: gl.constexpr = 8 * FOLD if TW > 8 * FOLD else 0
    LOWER: gl.constexpr = 0 if BESIDE else TH // 2
    OW: gl.constexpr = 8 * FOLD + BESIDE
    LINES: gl.constexpr = TH - LOWER

    thread = warp.threads()
    lane = thread % 32
    image, wide = gl.program_id(2).to(gl.int64), gl.cdiv(columns.outputs, TW)
    row, column = gl.program_id(1) // wide * TH, gl.program_id(1) % wide * TW
    first_k = gl.program_id(0) * (8 * WARPS)
    warp_k = first_k + thread // 32 * 8
    first_c, warp_c = first_k // KG * CG // 8 * 8, warp_k // KG * CG // 8 * 8
    tile = warp.shared_base()
    filters = tile + (IH * IW // FOLD + 7) // 8 * 8 * PITCH

    # A thread keeps to one column and chunk, so that its addresses are a step apart.
    ITEMS: gl.constexpr = IW * STAGED
    TOGETHER: gl.constexpr = max(32 * WARPS // ITEMS, 1)
    copies, origin = (), x + image * xs.n + first_c
    for step in gl.static_range(0, ITEMS, 32 * WARPS):
        item = step + thread
        line, pixel, chunk = item // ITEMS, item % ITEMS // STAGED, item % STAGED
        top, left = row * SH - rows.before + line, column * SW - columns.before + pixel
        has_column = inside(left, columns) & (first_c + chunk * 8 < c)
        address = tile + (line * IW + pixel) // FOLD * PITCH + (pixel % FOLD * STAGED + chunk) * 16
        pointer = origin + (offset(xs, 0, top, left) + chunk * 8)
        for down in gl.static_range(0, IH, TOGETHER):
            is_read, is_mine = has_column & inside(top + down, rows), line < min(TOGETHER, IH - down)
            copies += ((address + down * IW // FOLD * PITCH, pointer + down * xs.h, is_read, is_mine),)
    for step in gl.static_range(0, WARPS * R * S * CG, 32 * WARPS):
        item = step + thread
        at = first_k * (R * S * CG) + item * 8
        copies += ((filters + item * 16, w + at, at < sizes.k * (R * S * CG), item < WARPS * R * S * CG),)
    if AHEAD:
        for i in gl.static_range(len(copies)):
            prefetch(copies[i][1], copies[i][2] & copies[i][3])
    wait_for_inputs(DEPENDENT)
    for i in gl.static_range(len(copies)):
        warp.copy_async(*copies[i])
    starts = _biases(bias, warp_k + lane % (4 // FOLD) * 2, sizes, FOLD)
    warp.finish_copies()

    window = tile + (warp_c - first_c) * 2
    if FOLD == 2:
        halo_sums.fold(window, IH * IW // 2, PITCH, STAGED * 16)
    second = lane // 8 % 2
    across = gl.minimum(lane % 8 + second * (BESIDE // FOLD), TW // FOLD - 1)
    window += (second * (LOWER * SH * IW // FOLD) + across * SW) * PITCH
    spoilt, pairs = (lane * 0).to(gl.float32), ()
    for plane in gl.static_range(FOLD):
        if FOLD == 2:
            weights = halo_sums.banded(filters, plane, R, S, SW)
        else:
            member = warp_c + lane % 4 * 2 - (warp_k + lane // 4) // KG * CG
            weights = halo_sums.block_diagonal(filters, member, R * S, CG, CHUNKS, PLANAR_W)
        sums = halo_sums.sweep(
            window + plane * STAGED * 16,
            weights,
            starts[plane],
            R,
            SH,
            LINES,
            IW // FOLD * PITCH,
            PITCH,
            CHUNKS,
            dtype,
        )
        for i in gl.static_range(2 * LINES):
            low, high = sums[i // 2][i % 2 * 2], sums[i // 2][i % 2 * 2 + 1]
            # An input that is not finite spoils every sum in its row of a product, so one of them tells.
            spoilt += low * 0.0
            pairs += (warp.rounded_pair(low, high, dtype),)

    if gl.max((spoilt != spoilt).to(gl.int32), 0) == 0:
        # The outputs pass through the tile's memory, to leave in whole sectors.
        warp.synchronise()
        mine = tile + lane // (4 // FOLD) * OUT_PITCH + thread // 32 * 16 + lane % (4 // FOLD) * 4
        for i in gl.static_range(len(pairs)):
            place = i // 2 % LINES * OW + i % 2 * (LOWER * OW + BESIDE)
            warp.write_pair(mine + place * OUT_PITCH + i // 2 // LINES * 8, pairs[i])
        warp.synchronise()
        _write_out(
            tile,
            out + image * ys.n + first_k,
            ys,
            rows,
            columns,
            row,
            column,
            sizes.k - first_k,
            TH,
            TW,
            OW,
            OUT_PITCH,
        )
    else:
        call = (x, w, bias, out, xs, ws, ys, rows, columns, sizes)
        for start in range(0, TH * TW, 4):
            spot, channel = start + lane // 8, warp_k + lane % 8
            at_row, at_column = row + spot // TW, column + spot % TW
            is_output = (spot < TH * TW) & (at_row < rows.outputs) & (at_column < columns.outputs)
            store_one_by_one(call, image, at_row, at_column, channel, is_output & (channel < sizes.k))


@gluon.jit
def _biases(bias: gl.tensor, channel: gl.tensor, sizes: gl.tuple, FOLD: gl.constexpr) -> gl.tuple:
    """What each plane's sums start from."""
    starts = ()
    for plane in gl.static_range(FOLD):
        low, high = (channel * 0).to(gl.float32), (channel * 0).to(gl.float32)
        if bias is not None:
            low = gl.load(bias + channel + 4 * plane, channel < sizes.k, other=0.0).to(gl.float32)
            high = gl.load(bias + channel + 4 * plane + 1, channel < sizes.k, other=0.0).to(gl.float32)
        starts += ((low, high, low, high),)
    return starts


@gluon.jit
def _write_out(
    tile: gl.tensor,
    origin: gl.tensor,
    ys: gl.tuple,
    rows: gl.tuple,
    columns: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    channels: gl.tensor,
    TH: gl.constexpr,
    TW: gl.constexpr,
    OW: gl.constexpr,
    PITCH: gl.constexpr,
) -> None:
    chunk, pixel = warp.threads() % gl.num_warps(), warp.threads() // gl.num_warps()
    is_mine = (pixel % OW < gl.minimum(TW, columns.outputs - column)) & (chunk * 8 < channels)
    target = origin + (offset(ys, 0, row + pixel // OW, column + pixel % OW) + chunk * 8)
    for down in gl.static_range(0, TH, 32 // OW):
        is_written = is_mine & (down + pixel // OW < gl.minimum(TH, rows.outputs - row))
        warp.copy_out(target + down * ys.h, tile + (down * OW + pixel) * PITCH + chunk * 16, is_written)


class _Footprint(NamedTuple):
    width: int  # of the staged tile
    staged: int  # the most chunks of a pixel that a block needs
    chunks: int  # and that a warp does
    weights: int  # registers
    shared: int


def _footprint(
    r: int, rw: int, s: int, sw: int, cg: int, kg: int, th: int, tw: int, warps: int, fold: int
) -> _Footprint:
    # Where groups start within chunks repeats after this many warps.
    firsts = [8 * index // kg * cg // 8 for index in range(8 * kg * warps)]
    chunks = max(cdiv(((8 * index + 7) // kg + 1) * cg, 8) - first for index, first in enumerate(firsts))
    staged = chunks + max(b - a for a, b in zip(firsts[::warps], firsts[warps - 1 :: warps], strict=True))
    window = rw if fold == 1 else cdiv(rw + sw, 2) * 2
    width = (tw - fold) * sw + window
    inputs = cdiv(((th - 1) * s + r) * width, 8 * fold) * 8 * (fold * staged | 1) + warps * r * rw * cg
    outputs = cdiv(th * fold * (16 if tw > 8 * fold else 8), 32) * 32 * (warps | 1)
    return _Footprint(
        width,
        staged,
        chunks,
        r * window // fold * chunks,
        warp.COMPILER_BYTES.value + 16 * max(inputs, outputs),
    )


def kernel(
    dtype: str,
    r: int,
    rw: int,
    s: int,
    sw: int,
    cg: int,
    kg: int,
    th: int,
    tw: int,
    warps: int,
    fold: int = 1,
    planar_w: int = 0,
    bias: int = 0,
    ahead: int = 0,
    dependent: int = 0,
) -> Manifest:
    """A tile is `th` by `tw` outputs. `planar_w` takes weights that are not channels-last."""
    if (
        tw > 16 * fold
        or tw % fold
        or (tw <= 8 * fold and th % 2)
        or fold not in (1, 2 if cg == kg == 1 else 1)
    ):
        raise ValueError("the tile does not fit the matrices")
    requires = [
        *describe.operands(dtype, bias),
        *describe.geometry(r, rw, s, sw),
        f"cg == {cg} and kg == {kg}",
    ]
    requires += ["c % 8 == 0", "k % 8 == 0", *describe.vectors("x", 8), *describe.vectors("out", 8)]
    requires += [f"{t}.size1 * {t}.stride1 + {t}.size2 * {t}.stride2 < 1 << 30" for t in ("x", "out")]
    steps = (rw, 1, r * rw) if planar_w else (rw * cg, cg, 1)
    requires += ["w.align % 16 == 0", "w.span < 1 << 31", f"w.stride0 == {r * rw * cg}"]
    requires += [f"w.size{axis} < 2 or w.stride{axis} == {step}" for axis, step in enumerate(steps, 1)]
    needs = _footprint(r, rw, s, sw, cg, kg, th, tw, warps, fold)
    constants = {
        "R": r,
        "S": rw,
        "SH": s,
        "SW": sw,
        "CG": cg,
        "KG": kg,
        "TH": th,
        "TW": tw,
        "IW": needs.width,
    }
    constants |= {
        "STAGED": needs.staged,
        "CHUNKS": needs.chunks,
        "FOLD": fold,
        "PLANAR_W": planar_w,
        "AHEAD": ahead,
    }
    grid = [f"cdiv(k, {8 * warps})", f"cdiv(rows.outputs, {th}) * cdiv(columns.outputs, {tw})", "n"]
    args = describe.arguments(dtype, bias) + ints("c")
    only = launch(
        halo_mma, grid, args, constants, warps=warps, shared=needs.shared, dependent=bool(dependent)
    )
    return Manifest(requires=tuple(requires), launches=(only,))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    rows, columns = problem.rows, problem.columns
    lanes = describe.input_lanes(problem, problem.c), describe.output_lanes(problem, problem.k)
    if problem.dtype not in describe.HALVES or lanes != (8, 8) or rows.dilation * columns.dilation > 1:
        return
    if problem.kg > MOST_GROUP_FILTERS:
        return
    dependent = int(has_dependent_launch(target))
    shape = describe.filter_class(problem) | {"cg": problem.cg, "kg": problem.kg}
    common = (
        describe.operand_class(problem) | shape | {"planar_w": int(problem.mixed), "dependent": dependent}
    )
    for th, tw, warps, fold, ahead in _tiles(problem):
        th, tw = describe.balanced(rows.outputs, th), describe.balanced(columns.outputs, tw)
        tw += tw % fold
        tile = {"th": th + th % 2 * (tw <= 8 * fold), "tw": tw, "warps": warps, "fold": fold}
        needs = _footprint(**shape, **tile)
        if needs.weights <= MOST_WEIGHT_REGISTERS and needs.shared <= target.shared_bytes // 3:
            yield common | tile | {"ahead": ahead * dependent}


def _tiles(problem: Conv) -> list[tuple[int, int, int, int, int]]:
    plain = [
        (14, 16, 4, 1, 1),
        (14, 16, 4, 1, 0),
        (7, 16, 4, 1, 1),
        (7, 16, 4, 1, 0),
        (14, 16, 8, 1, 1),
        (7, 16, 8, 1, 1),
        (14, 16, 2, 1, 1),
        (28, 8, 4, 1, 1),
        (4, 16, 4, 1, 1),
        (4, 16, 8, 1, 1),
        (4, 16, 16, 1, 1),
    ]
    if problem.c == problem.k == problem.g and problem.columns.taps > 3:
        return [
            (14, 16, 4, 2, 1),
            (14, 16, 4, 2, 0),
            (14, 16, 2, 2, 1),
            (14, 16, 8, 2, 1),
            (7, 32, 4, 2, 1),
            (14, 32, 4, 2, 1),
            (28, 16, 4, 2, 1),
            (14, 16, 4, 1, 1),
            (7, 16, 4, 1, 1),
            (28, 8, 4, 1, 1),
        ]
    return plain
