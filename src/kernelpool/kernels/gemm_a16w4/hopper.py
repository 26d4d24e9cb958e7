"""The launches of `hopper_kernel.py`, and the tilings that are worth racing."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

from kernelpool.kernels.common.describe import (
    Parameters,
    cdiv,
    ints,
    launch,
    next_pow2,
    pointers,
    vectorisable,
)
from kernelpool.kernels.common.hopper.ring import BARRIER_BYTES
from kernelpool.kernels.common.split_k import counter_workspace
from kernelpool.kernels.gemm_a16w4.hopper_kernel import Geometry, hopper_mxfp4
from kernelpool.kernels.gemm_a16w4.hopper_operands import arranged, words_map, x_in_place
from kernelpool.kernels.gemm_a16w4.operands import Operands, size_args, streamable, strides, word_args
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.target import Target

_RACED = 8
_RACED_OF_A_SHAPE = 3
# By the rows of x in a tile: bn, bk, the teams, and the blocks that fit an SM.
_SHAPES = {
    16: ((64, 256, 4, 1), (64, 256, 2, 2), (128, 256, 2, 1)),
    32: ((64, 128, 4, 1), (64, 128, 2, 2), (128, 256, 2, 1)),
    64: ((64, 128, 2, 1), (128, 128, 2, 1), (128, 128, 1, 2)),
    128: ((64, 128, 2, 1), (128, 128, 1, 1), (256, 128, 1, 1)),
    256: ((128, 128, 1, 1),),
}
_MOST_SPLIT = 8


def kernel(
    bm: int,
    bn: int,
    bk: int,
    stages: int,
    parts: int = 1,
    resident: int = 1,
    split: int = 1,
    share: int = 1,
    early: int = 0,
    aligned: int = 1,
    repair: int = 0,
    x: str = "bf16",
    out: str = "bf16",
    bias: int = 0,
    layout: str = "",
) -> Manifest:
    """`early` bytes of each row are asked into L2 before the wait. `aligned` is about x and out.

    `repair` pairs up plain weights as they are decoded, which spares the launch that reorders x.
    """
    if bk not in (128, 256) or bm % (8 * share) or not 3 <= stages <= 16 // parts:
        raise ValueError("needs bk of 128 or 256, 8 rows of x for each sharing block, and 3 to 16 stages")
    if repair and (layout or x != "bf16"):
        raise ValueError("only plain weights beside bf16 x are repaired")
    operands, planes = Operands(x, out, bias, layout), 2 if x == "fp16" else 1
    if repair or (aligned and layout and x == "bf16"):
        wide = x_in_place(x, bm, share)
    else:
        wide = arranged("x", operands.x_element, bm, share, reorder=not layout, aligned=bool(aligned))
    needs = [*operands.conditions, *wide.conditions, *streamable("w"), "w_layout != 'shuffled'"]
    needs.append(f"cdiv(k, {parts * bk}) >= {split}")
    if aligned:
        needs += [*vectorisable("out", out, 2), "n % 8 == 0"]
    tiles = f"cdiv({planes} * m, {bm}) * cdiv(n, {bn * share}) * {share}"
    args = [words_map("w", bn, bk), wide.tensor_map, *word_args("w")]
    args += [*pointers(w_scale="uint8"), *strides("w_scale", 0), *operands.output_args(), *size_args()]
    workspace = wide.workspace
    if split > 1:
        args += pointers(partials="fp32", counters="int32")
        workspace += counter_workspace(tiles, split, bm * bn)
    geometry = dataclasses.astuple(Geometry(bm, bn, bk, stages, parts, split, share, repair, planes))
    warps = parts * bn // 16
    main = launch(
        hopper_mxfp4,
        [tiles, split],
        [*args, *ints(early_words=f"{early // 4} | 0")],
        {"GEOMETRY": " ".join(map(str, geometry))},
        warps=warps,
        dependent=True,
        cluster=[share] if share > 1 else [],
        shared=stages * parts * bn * bk // 2 + BARRIER_BYTES.value,
        maxnreg=min(2048 // (warps * resident), 255),
    )
    return Manifest(requires=tuple(needs), launches=(*wide.launches, main), workspace=workspace)


def space(problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    if not problem.is_streamable:
        return
    operands = Operands.of(problem)
    rows = problem.m * (2 if operands.x == "fp16" else 1)
    common = {"aligned": int(problem.n % 8 == 0), "early": 256 if rows <= 256 else 0, **operands.parameters}
    tilings = sorted(_tilings(rows, problem, target), key=lambda t: _score(t, rows, problem, target))
    seen: collections.Counter[tuple[int, ...]] = collections.Counter()
    for tiling in tilings:
        shape = tiling["bm"], tiling["bn"], tiling["parts"]
        if seen[shape] < _RACED_OF_A_SHAPE and seen.total() < _RACED:
            seen[shape] += 1
            yield tiling | common
    if rows <= 64:  # this needs no binary of its own
        yield tilings[0] | common | {"early": 1024}


def _tilings(rows: int, problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    operands, widest = Operands.of(problem), min(max(next_pow2(rows), 8), 256)
    repairs = (0, 1) if operands.can_repair and operands.x == "bf16" else (0,)
    for bm in sorted({min(widest, most) for most in (32, 64, 128, 256)}):
        for (bn, bk, parts, resident), share in itertools.product(_SHAPES[max(bm, 16)], (1, 2, 4)):
            stages = min((228 * 1024 // resident - 2048) // (parts * bk * (2 * bm + bn // 2)), 8)
            tiles = cdiv(rows, bm) * cdiv(problem.n, bn * share) * share
            most = min(cdiv(problem.k, bk * parts), _MOST_SPLIT)
            splits = {1, *(min(max(target.cus * blocks // tiles, 1), most) for blocks in (1, resident))}
            for split, repair in itertools.product(sorted(splits), repairs):
                if bm >= 8 * share:
                    shape = {"bm": bm, "bn": bn, "bk": bk, "stages": stages, "parts": parts}
                    yield {**shape, "resident": resident, "split": split, "share": share, "repair": repair}


def _score(t: Parameters, rows: int, problem: Mxfp4Gemm, target: Target) -> float:
    """For ranking tilings, fitted to an H100's microseconds. It is never shown as a time."""
    bm, bn, parts, split, share, repair = (
        t[name] for name in ("bm", "bn", "parts", "split", "share", "repair")
    )
    operands = Operands.of(problem)
    in_place = repair or (operands.x == "bf16" and bool(operands.layout))
    blocks = cdiv(rows, bm) * cdiv(problem.n, bn * share) * share * split
    # Clusters of four leave some SMs of each GPC unused.
    turns = cdiv(blocks, target.cus if share < 4 else cdiv(10 * target.cus, 11))
    crowding = turns + 0.14 * (turns < t["resident"])  # an SM with room may be given two blocks
    chunks = cdiv(cdiv(problem.k, t["bk"] * parts), split) * t["bk"] * parts // 64
    multiplying, decoding = bn * bm * 1.8e-5, bn * (1.13e-3 + 6.2e-4 * repair)
    waiting = (0.195 + 0.071 * repair) / (parts * min(crowding, t["resident"]))
    missing_rows = min(max(bm - rows, 0), bm / share) * in_place
    loading = (5.7e-4 * bm / share + 1.16e-3 * bn) * blocks / turns / target.cus + 3e-3 * missing_rows
    busy = crowding * chunks * _soft_max(_soft_max(multiplying, decoding, waiting, power=3), loading)
    streaming = (0.53 * problem.n + 2 * problem.m * in_place) * problem.k / 3.4e6
    summing = (split > 1) * (1.28 + 6.4e-5 * split * bm * bn * turns)
    storing = cdiv(turns, t["resident"]) * (0.57 + 1.1e-4 * parts * bm * bn)
    starting = 0.19 * parts + 0.26 * (share > 1) + 0.09 * (turns >= t["resident"])
    arranging = 0 if in_place else 1.19 + 1.13e-6 * rows * problem.k
    return float(_soft_max(busy, streaming) + summing + storing + starting + arranging)


def _soft_max(*bounds: float, power: int = 4) -> float:
    return float(sum(bound**power for bound in bounds) ** (1 / power))
