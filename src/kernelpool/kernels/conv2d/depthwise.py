"""Direct depthwise convolution. A lane computes a small patch of outputs and reads each input under it once.

Adjacent lanes take adjacent channels, or in the `spatial` variant adjacent patches of one channel.
"""

from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, lanes_of, launch
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.pixels import inside, offset, source
from kernelpool.kernels.conv2d.prefetch import fetch_ahead
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.target import Target

MOST_TAPS = 81
_LANES = 128


@triton.jit
def direct_depthwise(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    xs: tl.tuple,
    ws: tl.tuple,
    ys: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    sizes: tl.tuple,
    ahead: tl.tuple,
    R: tl.constexpr,
    S: tl.constexpr,
    SH: tl.constexpr,
    SW: tl.constexpr,
    TH: tl.constexpr,
    TW: tl.constexpr,
    V: tl.constexpr,
    LANES: tl.constexpr,
    SPATIAL: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    fetch_ahead(x, ahead, DEPENDENT)
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    high, wide, vectors = tl.cdiv(rows.outputs, TH), tl.cdiv(columns.outputs, TW), sizes.k // V
    if SPATIAL:
        patch, vector = lane % (high * wide), lane // (high * wide) % vectors
    else:
        patch, vector = lane // vectors % (high * wide), lane % vectors
    image = lane // (high * wide * vectors)
    row, column, channel = patch // wide * TH, patch % wide * TW, vector * V
    if V > 1:
        image, row, column = image[:, None], row[:, None], column[:, None]
        channel = channel[:, None] + tl.arange(0, V)[None, :]
    top, left, is_live = source(row, 0, rows), source(column, 0, columns), image < sizes.n
    corner = offset(xs, image, top, left) + channel // sizes.kg * xs.c
    wait_for_inputs(DEPENDENT)

    weights: tl.tuple = ()
    for tap in tl.static_range(R * S):
        weights += (tl.load(w + offset(ws, channel, tap // S, tap % S)).to(tl.float32),)
    start = tl.zeros(channel.shape, tl.float32) if bias is None else tl.load(bias + channel).to(tl.float32)
    sums = ((start,) * TW,) * TH
    for down in tl.static_range((TH - 1) * SH + R):
        line: tl.tuple = ()
        has_line = is_live & inside(top + down * rows.dilation, rows)
        for across in tl.static_range((TW - 1) * SW + S):
            at = corner + offset(xs, 0, down * rows.dilation, across * columns.dilation)
            is_read = has_line & inside(left + across * columns.dilation, columns)
            line += (tl.load(x + at, is_read, other=0.0).to(tl.float32),)
        updated: tl.tuple = ()
        for i in tl.static_range(TH):
            totals = sums[i]
            if down >= i * SH and down < i * SH + R:
                totals = _add_line(totals, line, weights[(down - i * SH) * S :][:S], SW)
            updated += (totals,)
        sums = updated
    for spot in tl.static_range(TH * TW):
        at_row, at_column = row + spot // TW, column + spot % TW
        is_written = is_live & (at_row < rows.outputs) & (at_column < columns.outputs)
        at = offset(ys, image, at_row, at_column) + channel * ys.c
        tl.store(out + at, sums[spot // TW][spot % TW].to(out.dtype.element_ty), is_written)


@triton.jit
def _add_line(totals: tl.tuple, line: tl.tuple, weights: tl.tuple, SW: tl.constexpr) -> tl.tuple:
    updated: tl.tuple = ()
    for spot in tl.static_range(len(totals)):
        total = totals[spot]
        for tap in tl.static_range(len(weights)):
            total = tl.fma(line[spot * SW + tap], weights[tap], total)
        updated += (total,)
    return updated


def kernel(
    dtype: str,
    r: int,
    rw: int,
    s: int,
    sw: int,
    th: int,
    tw: int,
    warps: int,
    v: int = 1,
    spatial: int = 0,
    bias: int = 0,
    ahead: int = 0,
    dependent: int = 0,
) -> Manifest:
    """Each lane has `th` by `tw` outputs of `v` channels. Only a lone output can have a dilated filter."""
    requires = [*describe.operands(dtype, bias), "cg == 1", *describe.NARROW]
    requires += describe.geometry(r, rw, s, sw, undilated=th * tw > 1)
    if v > 1:
        requires += ["kg == 1", f"k % {v} == 0", *describe.vectors("x", v), *describe.vectors("out", v)]
    patches = f"n * cdiv(rows.outputs, {th}) * cdiv(columns.outputs, {tw})"
    constants = {
        "R": r,
        "S": rw,
        "SH": s,
        "SW": sw,
        "TH": th,
        "TW": tw,
        "V": v,
        "LANES": _LANES,
        "SPATIAL": spatial,
    }
    grid = [f"cdiv({patches} * (k // {v}), {_LANES})"]
    args = describe.arguments(dtype, bias) + describe.prefetch_arguments(grid, ahead)
    only = launch(direct_depthwise, grid, args, constants, warps=warps, dependent=bool(dependent))
    return Manifest(requires=tuple(requires), launches=(only,))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    taps = problem.terms
    if problem.dtype not in HALVES or problem.cg > 1 or taps > MOST_TAPS:
        return
    common = describe.operand_class(problem) | describe.filter_class(problem)
    common |= {"warps": _LANES // lanes_of(target)}
    lanes = describe.input_lanes(problem, problem.c) if problem.kg == 1 else 1
    is_spatial = problem.layout == "nchw" or problem.k < 16
    if problem.rows.dilation * problem.columns.dilation > 1 or max(problem.s, problem.columns.stride) > 2:
        patches = [(1, 1, 4 if taps <= 9 else 1)]
    elif is_spatial:
        patches = [(7, 2, 1), (14, 2, 1)] if problem.s == 1 and taps <= 9 else [(4, 2, 1)]
    elif taps > 9:  # the time to compile grows steeply with the loads
        patches = [(4 if taps <= 25 else 2, 4, 1)]
    else:
        patches = [(7, 4, 2), (4, 7, 2), (4, 4, 2)] if problem.s == 1 else [(2, 4, 2), (4, 4, 2)]
    for th, tw, v in patches:
        patch = {"th": th, "tw": tw, "v": 1 if is_spatial else min(v, lanes), "spatial": int(is_spatial)}
        for start in describe.launch_classes(problem, target, describe.ALL_AT_ONCE, 0):
            yield common | patch | start
