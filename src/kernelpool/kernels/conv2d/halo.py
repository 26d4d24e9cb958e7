"""Depthwise and grouped convolution on NVIDIA's matrix units, from a tile of the image in shared memory.

A block copies a tile and its halo once. Each warp then takes 8 output channels, keeps their block-diagonal
weights in registers, and goes down the input rows, multiplying each by every row of the filter.
Channels move in *chunks* of 8, which are 16 bytes.
"""

from collections.abc import Iterator

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common.dependent import prefetch, wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, cdiv, has_dependent_launch, ints, launch
from kernelpool.kernels.conv2d import describe, warp
from kernelpool.kernels.conv2d.pixels import inside, offset, store_one_by_one
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.target import Target

MOST_WEIGHT_REGISTERS = 128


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
    STAGED: gl.constexpr,
    CHUNKS: gl.constexpr,
    PLANAR_W: gl.constexpr,
    AHEAD: gl.constexpr,
    DEPENDENT: gl.constexpr = False,
) -> None:
    # The block stages STAGED chunks of each input pixel, and a warp's groups lie in CHUNKS of them.
    WARPS: gl.constexpr = gl.num_warps()
    IH: gl.constexpr = (TH - 1) * SH + R
    IW: gl.constexpr = (TW - 1) * SW + S
    # An odd number of chunks from pixel to pixel spreads 8 pixels over all the banks.
    PITCH: gl.constexpr = (STAGED | 1) * 16
    OUT_PITCH: gl.constexpr = (WARPS | 1) * 16
    # A matrix's 16 rows are 16 columns of the tile, or in a narrow tile 8 columns of both its halves.
    LOWER: gl.constexpr = TH // 2 if TW <= 8 else 0
    BESIDE: gl.constexpr = 0 if TW <= 8 else 8

    thread = warp.threads()
    lane = thread % 32
    image, wide = gl.program_id(2).to(gl.int64), gl.cdiv(columns.outputs, TW)
    row, column = gl.program_id(1) // wide * TH, gl.program_id(1) % wide * TW
    first_k = gl.program_id(0) * (8 * WARPS)
    first_c = first_k // KG * CG // 8 * 8
    warp_k = first_k + thread // 32 * 8
    warp_c = warp_k // KG * CG // 8 * 8
    tile = warp.shared_base()
    filters = tile + IH * IW * PITCH

    copies, origin = (), x + image * xs.n + first_c
    for step in gl.static_range(0, IH * IW * STAGED, 32 * WARPS):
        item = gl.minimum(step + thread, IH * IW * STAGED - 1)
        pixel, chunk = item // STAGED, item % STAGED
        at_row, at_column = row * SH - rows.before + pixel // IW, column * SW - columns.before + pixel % IW
        is_read = inside(at_row, rows) & inside(at_column, columns) & (first_c + chunk * 8 < c)
        copies += (
            (
                tile + pixel * PITCH + chunk * 16,
                origin + (offset(xs, 0, at_row, at_column) + chunk * 8),
                is_read,
            ),
        )
    for step in gl.static_range(0, WARPS * R * S * CG, 32 * WARPS):
        item = gl.minimum(step + thread, WARPS * R * S * CG - 1)
        at = first_k * (R * S * CG) + item * 8
        copies += ((filters + item * 16, w + at, at < sizes.k * (R * S * CG)),)
    if AHEAD:
        for i in gl.static_range(len(copies)):
            prefetch(copies[i][1], copies[i][2])
    wait_for_inputs(DEPENDENT)
    for i in gl.static_range(len(copies)):
        warp.copy_async(*copies[i])
    zero = (thread * 0).to(gl.float32)
    low, high = zero, zero
    if bias is not None:
        low = gl.load(bias + warp_k + lane % 4 * 2, warp_k < sizes.k, other=0.0).to(gl.float32)
        high = gl.load(bias + warp_k + lane % 4 * 2 + 1, warp_k < sizes.k, other=0.0).to(gl.float32)
    warp.finish_copies()

    member = warp_c + lane % 4 * 2 - (warp_k + lane // 4) // KG * CG
    weights = _block_diagonal(filters + thread // 4 * (R * S * CG * 2), member, R * S, CG, CHUNKS, PLANAR_W)
    second = lane // 8 % 2
    pixel = second * LOWER * SH * IW + gl.minimum(lane % 8 + second * BESIDE, TW - 1) * SW
    window = tile + pixel * PITCH + (warp_c - first_c) * 2
    sums = _sweep(
        window, weights, (low, high, low, high), R, S, SH, TH - LOWER, CHUNKS, PITCH, IW, x.dtype.element_ty
    )

    # An input that is not finite spoils all 8 sums of its pixel, so one of each pixel tells.
    spoilt, pairs = zero, ()
    for i in gl.static_range(TH - LOWER):
        spoilt = gl.fma(sums[i][0], zero, gl.fma(sums[i][2], zero, spoilt))
        pairs += (
            warp.rounded_pair(sums[i][0], sums[i][1], x.dtype.element_ty),
            warp.rounded_pair(sums[i][2], sums[i][3], x.dtype.element_ty),
        )
    if gl.max((spoilt != spoilt).to(gl.int32), 0) == 0:
        warp.synchronise()
        # The outputs pass through the tile's memory, to leave in whole sectors.
        OW: gl.constexpr = 8 + BESIDE
        mine = tile + lane // 4 * OUT_PITCH + thread // 32 * 16 + lane % 4 * 4
        for i in gl.static_range(2 * (TH - LOWER)):
            warp.write_pair(mine + (i // 2 * OW + i % 2 * (LOWER * OW + BESIDE)) * OUT_PITCH, pairs[i])
        warp.synchronise()
        chunk, pixel = thread % WARPS, thread // WARPS
        is_mine = (
            (pixel % OW < TW) & (column + pixel % OW < columns.outputs) & (first_k + chunk * 8 < sizes.k)
        )
        target = (
            out + image * ys.n + (offset(ys, 0, row + pixel // OW, column + pixel % OW) + first_k + chunk * 8)
        )
        for down in gl.static_range(0, TH, 32 // OW):
            is_written = is_mine & (down + pixel // OW < gl.minimum(TH, rows.outputs - row))
            warp.copy_out(
                target + down * ys.h, tile + (down * OW + pixel) * OUT_PITCH + chunk * 16, is_written
            )
    else:
        call = (x, w, bias, out, xs, ws, ys, rows, columns, sizes)
        for start in range(0, TH * TW, 4):
            spot, channel = start + lane // 8, warp_k + lane % 8
            down, across = row + spot // TW, column + spot % TW
            is_output = (
                (spot < TH * TW) & (down < rows.outputs) & (across < columns.outputs) & (channel < sizes.k)
            )
            store_one_by_one(call, image, down, across, channel, is_output)


@gluon.jit
def _block_diagonal(
    filter_: gl.tensor,
    member: gl.tensor,
    TAPS: gl.constexpr,
    CG: gl.constexpr,
    CHUNKS: gl.constexpr,
    PLANAR_W: gl.constexpr,
) -> gl.tuple:
    """A right operand for each tap and chunk. `member` is the place in the filter's group of the lane's first
    input channel; outside the group the weight is zero.
    """
    TAP_STEP: gl.constexpr = 2 if PLANAR_W else 2 * CG
    MEMBER_STEP: gl.constexpr = 2 * TAPS if PLANAR_W else 2
    weights = ()
    for i in gl.static_range(TAPS * CHUNKS):
        low, at = member + i % CHUNKS * 8, filter_ + i // CHUNKS * TAP_STEP
        has_low, has_high = (low >= 0) & (low < CG), (low >= -1) & (low < CG - 1)
        if CG == 1:
            pair = warp.read_half(at) * (has_low.to(gl.int32) + (has_high.to(gl.int32) << 16))
        elif CG % 2 == 0 and not PLANAR_W:
            pair = warp.read_pair(at + gl.where(has_low, low, 0) * 2) * has_low.to(gl.int32)
        else:
            pair = warp.read_half(at + gl.where(has_low, low, 0) * MEMBER_STEP) * has_low.to(gl.int32)
            pair += warp.read_half(at + gl.where(has_high, low + 1, 0) * MEMBER_STEP) * (
                has_high.to(gl.int32) << 16
            )
        weights += (pair,)
    return weights


@gluon.jit
def _sweep(
    window: gl.tensor,
    weights: gl.tuple,
    start: gl.tuple,
    R: gl.constexpr,
    S: gl.constexpr,
    SH: gl.constexpr,
    LINES: gl.constexpr,
    CHUNKS: gl.constexpr,
    PITCH: gl.constexpr,
    IW: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tuple:
    """The sums of LINES output rows."""
    DEPTH: gl.constexpr = S * CHUNKS
    addresses = ()
    for first in gl.static_range(0, DEPTH, 2):
        chunk = gl.minimum(first + warp.threads() % 32 // 16, DEPTH - 1)
        addresses += (window + chunk // CHUNKS * PITCH + chunk % CHUNKS * 16,)
    sums = (start,) * LINES
    for down in gl.static_range((LINES - 1) * SH + R):
        line = ()
        for first in gl.static_range(0, DEPTH, 2):
            line += (
                warp.read_matrix(addresses[first // 2] + down * IW * PITCH, 16 if first + 1 < DEPTH else 8),
            )
        updated = ()
        for i in gl.static_range(LINES):
            if down >= i * SH and down < i * SH + R:
                updated += (
                    _add_line(
                        line, weights[(down - i * SH) * DEPTH : (down - i * SH + 1) * DEPTH], sums[i], dtype
                    ),
                )
            else:
                updated += (sums[i],)
        sums = updated
    return sums


@gluon.jit
def _add_line(line: gl.tuple, weights: gl.tuple, sums: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    for i in gl.static_range(len(line)):
        sums = warp.multiply(line[i], weights[2 * i : 2 * i + 2], sums, dtype)
    return sums


def _chunks(cg: int, kg: int, warps: int) -> tuple[int, int]:
    """The most input chunks that a block, and that a warp, needs. The pattern repeats after 8 * kg blocks."""
    firsts = [8 * index // kg * cg // 8 for index in range(8 * kg * warps)]
    of_warp = max(cdiv(((8 * index + 7) // kg + 1) * cg, 8) - first for index, first in enumerate(firsts))
    spread = max(
        last - first for first, last in zip(firsts[::warps], firsts[warps - 1 :: warps], strict=True)
    )
    return spread + of_warp, of_warp


def _shared_bytes(r: int, rw: int, s: int, sw: int, cg: int, kg: int, th: int, tw: int, warps: int) -> int:
    inputs = ((th - 1) * s + r) * ((tw - 1) * sw + rw) * (_chunks(cg, kg, warps)[0] | 1) + warps * r * rw * cg
    outputs = cdiv(th * (8 if tw <= 8 else 16), 32) * 32 * (warps | 1)
    return warp.COMPILER_BYTES.value + 16 * max(inputs, outputs)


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
    planar_w: int = 0,
    bias: int = 0,
    ahead: int = 0,
    dependent: int = 0,
) -> Manifest:
    """A tile is `th` by `tw` outputs. `planar_w` takes weights that are not channels-last."""
    if tw > 16 or (tw <= 8 and th % 2):
        raise ValueError("a tile is at most 16 wide, and one of at most 8 has two equal halves")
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
    staged, chunks = _chunks(cg, kg, warps)
    constants = {"R": r, "S": rw, "SH": s, "SW": sw, "CG": cg, "KG": kg, "TH": th, "TW": tw}
    constants |= {"STAGED": staged, "CHUNKS": chunks, "PLANAR_W": planar_w, "AHEAD": ahead}
    grid = [f"cdiv(k, {8 * warps})", f"cdiv(rows.outputs, {th}) * cdiv(columns.outputs, {tw})", "n"]
    shared = _shared_bytes(r, rw, s, sw, cg, kg, th, tw, warps)
    args = describe.arguments(dtype, bias) + ints("c")
    only = launch(halo_mma, grid, args, constants, warps=warps, shared=shared, dependent=bool(dependent))
    return Manifest(requires=tuple(requires), launches=(only,))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    rows, columns, cg, kg = problem.rows, problem.columns, problem.cg, problem.kg
    is_vectorised = describe.input_lanes(problem, problem.c) == describe.output_lanes(problem, problem.k) == 8
    if problem.dtype not in describe.HALVES or not is_vectorised or rows.dilation * columns.dilation > 1:
        return
    if kg > 256 or rows.taps * columns.taps * _chunks(cg, kg, 1)[1] > MOST_WEIGHT_REGISTERS:
        return
    dependent = int(has_dependent_launch(target))
    shape = describe.filter_class(problem) | {"cg": cg, "kg": kg}
    common = (
        describe.operand_class(problem) | shape | {"planar_w": int(problem.mixed), "dependent": dependent}
    )
    for th, tw, warps, ahead in (
        (14, 16, 4, 1),
        (14, 16, 4, 0),
        (7, 16, 4, 1),
        (14, 16, 8, 1),
        (7, 16, 8, 1),
        (28, 8, 4, 1),
        (14, 8, 4, 1),
        (4, 16, 4, 1),
    ):
        tile = {
            "th": describe.balanced(rows.outputs, th),
            "tw": describe.balanced(columns.outputs, tw),
            "warps": warps,
        }
        tile["th"] += tile["th"] % 2 * (tile["tw"] <= 8)
        if _shared_bytes(**shape, **tile) <= target.shared_bytes // 3:
            yield common | tile | {"ahead": ahead * dependent}
