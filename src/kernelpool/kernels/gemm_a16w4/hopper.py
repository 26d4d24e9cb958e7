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
from kernelpool.kernels.gemm_a16w4.arranged import arranging
from kernelpool.kernels.gemm_a16w4.hopper_kernel import Geometry, hopper_mxfp4
from kernelpool.kernels.gemm_a16w4.operands import Operands, in_words, size_args, strides, word_args
from kernelpool.manifest import Arg, Launch, Manifest, TensorMap, Workspace
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target

_RACED = 4
# By the rows of x in a tile: bn, bk, the teams, and the blocks that fit an SM.
_SHAPES = {
    16: ((64, 256, 4, 1), (64, 256, 2, 2), (128, 256, 2, 1), (128, 256, 1, 2), (64, 256, 1, 4)),
    32: ((64, 256, 2, 1), (64, 128, 4, 1), (64, 128, 2, 2), (128, 256, 2, 1), (128, 256, 1, 2)),
    64: ((64, 128, 2, 1), (64, 128, 1, 2), (128, 128, 2, 1), (128, 128, 1, 2)),
    128: ((64, 128, 1, 1), (128, 128, 1, 1), (256, 128, 1, 1)),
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
    x: str = "bf16",
    out: str = "bf16",
    bias: int = 0,
    layout: str = "",
) -> Manifest:
    """`early` bytes of each row are asked into L2 before the wait. `aligned` is about x and out."""
    if bk not in (128, 256) or bm % (8 * share) or not 3 <= stages <= 16 // parts:
        raise ValueError("needs bk of 128 or 256, 8 rows of x for each sharing block, and 3 to 16 stages")
    operands, planes = Operands(x, out, bias, layout), 2 if x == "fp16" else 1
    needs = [*operands.conditions, *in_words("w"), "w_scale.stride1 == 1", "w_layout != 'shuffled'"]
    needs.append(f"cdiv(k, {parts * bk}) >= {split}")
    if aligned:
        needs += [*vectorisable("x", operands.x_element, 2), *vectorisable("out", out, 2), "n % 8 == 0"]
    tiles = f"cdiv({planes} * m, {bm}) * cdiv(n, {bn * share}) * {share}"
    args = [
        matrix_map("w_map", "w", "int32", ("n", "k // 8"), "w.stride0 // 4", (bn, bk // 8)),
        *word_args("w"),
    ]
    args += [*pointers(w_scale="uint8"), *strides("w_scale", 0), *operands.output_args(), *size_args()]
    if repair and (layout or x != "bf16" or not aligned):
        raise ValueError("only plain weights beside aligned bf16 x are repaired")
    before, workspace, source, stride = x_source(
        operands, bool(aligned and x == "bf16" and (repair or layout))
    )
    args.append(matrix_map("x_map", source, "bf16", (f"{planes} * m", "k"), stride, (bm // share, 64)))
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
    return Manifest(requires=tuple(needs), launches=(*before, main), workspace=tuple(workspace))


def x_source(operands: Operands, in_place: bool) -> tuple[list[Launch], list[Workspace], str, str]:
    """The launch and the workspace that arrange x, if any; then the tensor that TMA reads, and its stride."""
    if in_place:
        return [], [], "x", "x.stride0"
    first, arranged = arranging("x", operands.x_element, reorder=not operands.layout, dependent=True)
    return [first], [arranged], arranged.name, "k"


def matrix_map(
    name: str, tensor: str, dtype: str, shape: tuple[str, str], stride: str, box: tuple[int, int]
) -> Arg:
    """A tensor map over a batch of one, swizzled over the width of the box."""
    swizzle = box[1] * DTYPE_BYTES[dtype]
    tensor_map = TensorMap(dtype, ("1", *shape), (stride, stride), (1, *box), swizzle)
    return Arg(name, "tensormap", tensor, tensor_map=tensor_map)


def space(problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    if not problem.is_streamable:
        return
    operands = Operands.of(problem)
    rows = problem.m * (2 if operands.x == "fp16" else 1)
    common = {"aligned": int(problem.n % 8 == 0), **operands.parameters}
    tilings = sorted(_tilings(rows, problem, target), key=lambda t: _cost(t, rows, problem, target))
    for rank, tiling in enumerate(tilings[: _RACED if rows <= 512 else 2]):
        early = 256 if rows <= 64 else 0
        yield {**tiling, "early": early, **common}
        if rank < 2 and operands.x == "bf16" and not operands.layout and common["aligned"] and rows <= 256:
            for early in (256, 512, 1024) if rows <= 64 else (0,):
                yield {**tiling, "early": early, "repair": 1, **common}


def _tilings(rows: int, problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    widest = min(max(next_pow2(rows), 8), 256)
    for bm in sorted({widest, widest // 2 if widest > 32 else widest, min(widest, 64)}):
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
    decoding, multiplying = t["bn"] / 27 * (1 + 2.5 / warps), t["bn"] * t["bm"] / 2048 * (1 + 1.1 / warps)
    loading = (2 * min(t["bm"], rows) / t["share"] + t["bn"] / 2) / 57
    length = cdiv(cdiv(problem.k, t["bk"] * t["parts"]), t["split"]) * t["bk"] * t["parts"]
    busy = turns * length * (decoding**3 + multiplying**3 + loading**3) ** (1 / 3)
    streaming = problem.n * problem.k / 4500
    summing = 0 if t["split"] == 1 else 3200 + t["split"] * t["bm"] * t["bn"] / 8.5
    starting = 4400 * cdiv(turns, t["resident"]) + 1100 * (t["share"] > 1) + 290 * (t["resident"] == 1)
    return float((busy**4 + streaming**4) ** (1 / 4) + summing + starting)
