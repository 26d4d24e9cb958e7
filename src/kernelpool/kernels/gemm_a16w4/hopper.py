"""The launches of `hopper_kernel.py`, and the tilings that are worth racing."""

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

# By the rows of x in a tile: bn, bk, the teams, and the blocks that fit an SM.
_SHAPES = {
    16: ((64, 256, 4, 1), (64, 256, 2, 2), (128, 256, 2, 1), (128, 256, 1, 2), (64, 256, 1, 4)),
    32: ((64, 256, 2, 1), (64, 128, 4, 1), (64, 128, 2, 2), (128, 256, 2, 1), (128, 256, 1, 2)),
    64: ((64, 128, 2, 1), (64, 128, 1, 2), (128, 128, 2, 1), (128, 128, 1, 2)),
    128: ((64, 128, 1, 1), (64, 128, 2, 1), (128, 128, 1, 1), (256, 128, 1, 1)),
    256: ((128, 128, 1, 1),),
}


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
    pad: int = 0,
    x: str = "bf16",
    out: str = "bf16",
    bias: int = 0,
    layout: str = "",
) -> Manifest:
    """`early` bytes of each row are asked into L2 before the wait. `aligned` is about x and out."""
    if bk not in (128, 256) or bm % (8 * share) or not 3 <= stages <= 16 // parts:
        raise ValueError("needs bk of 128 or 256, 8 rows of x for each sharing block, and 3 to 16 stages")
    if repair and (layout or x != "bf16"):
        raise ValueError("only plain weights beside bf16 x are repaired")
    operands, planes = Operands(x, out, bias, layout), 2 if x == "fp16" else 1
    if repair or (aligned and layout and x == "bf16"):
        wide = x_in_place(x)
    else:
        wide = arranged("x", operands.x_element, reorder=not layout, aligned=bool(aligned))
    needs = [*operands.conditions, *wide.conditions, *streamable("w"), "w_layout != 'shuffled'"]
    needs.append(f"cdiv(k, {parts * bk}) >= {split}")
    if aligned:
        needs += [*vectorisable("out", out, 2), "n % 8 == 0"]
    tiles = f"cdiv({planes} * m, {bm}) * cdiv(n, {bn * share}) * {share}"
    args = [
        words_map("w", bn, bk),
        wide.tensor_map("bf16", f"max({planes} * m, {bm * pad})", bm // share),
        *word_args("w"),
    ]
    args += [*pointers(w_scale="uint8"), *strides("w_scale", 0), *operands.output_args(), *size_args()]
    workspace = tuple(
        dataclasses.replace(w, bytes=f"max({w.bytes}, {2 * bm * pad} * k)") for w in wide.workspace
    )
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
    common = {"aligned": int(problem.n % 8 == 0), **operands.parameters}
    repairs = (0, 1) if operands.x == "bf16" and not operands.layout else (0,)
    tilings = [t | {"repair": repair} for t in _tilings(rows, problem, target) for repair in repairs]
    tilings.sort(key=lambda t: _cost(t, rows, problem, target))
    seen = {}
    for tiling in tilings:
        key = tiling["bm"], tiling["bn"], tiling["parts"]
        seen[key] = seen.get(key, 0) + 1
        if seen[key] <= 3 and sum(min(v, 3) for v in seen.values()) <= (
            9 if problem.m * problem.n < 2.5e6 else 1
        ):
            yield {**tiling, "early": 256 if rows <= 256 else 0, **common}
            if rows < tiling["bm"] and not tiling["repair"] and not operands.layout and len(seen) < 3:
                yield {**tiling, "early": 256, "pad": 1, **common}


def _tilings(rows: int, problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    widest = min(max(next_pow2(rows), 8), 256)
    for bm in sorted({widest, min(widest, 128), min(widest, 64), min(widest, 32)}):
        for (bn, bk, parts, resident), share in itertools.product(_SHAPES[max(bm, 16)], (1, 2, 4)):
            stages = min((228 * 1024 // resident - 2048) // (parts * bk * (2 * bm + bn // 2)), 8, 16 // parts)
            tiles = cdiv(rows, bm) * cdiv(problem.n, bn * share) * share
            for split in {1, *(min(max(target.cus * blocks // tiles, 1), 8) for blocks in (1, resident))}:
                if cdiv(problem.k, bk * parts) >= split and stages >= 3 and bm >= 8 * share:
                    shape = {"bm": bm, "bn": bn, "bk": bk, "stages": stages, "parts": parts}
                    yield {**shape, "resident": resident, "split": split, "share": share}


def _cost(t: Parameters, rows: int, problem: Mxfp4Gemm, target: Target) -> float:
    """A score for ranking tilings, in roughly an SM's cycles, fitted to races on an H100."""
    blocks = cdiv(rows, t["bm"]) * cdiv(problem.n, t["bn"] * t["share"]) * t["share"] * t["split"]
    # Clusters of four leave some SMs of each GPC unused.
    turns = cdiv(blocks, target.cus if t["share"] < 4 else cdiv(10 * target.cus, 11))
    warps = t["parts"] * t["bn"] // 16 * min(turns, t["resident"])
    decoding, multiplying = (
        t["bn"] / 27 * (1 + 2.5 / warps) * (1 + 0.4 * t["repair"]),
        t["bn"] * t["bm"] / 2048 * (1 + 1.1 / warps),
    )
    loading = (2 * min(t["bm"], rows) / t["share"] + t["bn"] / 2) / 57
    length = cdiv(cdiv(problem.k, t["bk"] * t["parts"]), t["split"]) * t["bk"] * t["parts"]
    busy = turns * length * (decoding**3 + multiplying**3 + loading**3) ** (1 / 3)
    streaming = problem.n * problem.k / 4500
    summing = 0 if t["split"] == 1 else 3200 + t["split"] * t["bm"] * t["bn"] / 8.5
    starting = 4400 * cdiv(turns, t["resident"]) + 1100 * (t["share"] > 1) + 290 * (t["resident"] == 1)
    return float(
        (busy**4 + streaming**4) ** (1 / 4)
        + summing
        + starting
        + (1 - t["repair"]) * (1500 + rows * problem.k / 450)
    )
