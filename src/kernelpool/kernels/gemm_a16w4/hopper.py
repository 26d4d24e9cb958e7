"""The launches of `hopper_kernel.py`, and the tilings that are worth racing."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import (
    Parameters,
    cdiv,
    ints,
    launch,
    next_pow2,
    pointers,
    tensor_map,
    vectorisable,
)
from kernelpool.kernels.common.split_k import counter_workspace
from kernelpool.kernels.gemm_a16w4.arranged import arranging
from kernelpool.kernels.gemm_a16w4.hopper_kernel import hopper_mxfp4
from kernelpool.kernels.gemm_a16w4.operands import Operands, in_words, size_args, strides, word_args
from kernelpool.manifest import Arg, Manifest, TensorMap
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.target import Target

_RACED = 8
# By the rows of x in a tile: bn, bk, the warps of a team, the teams, and the blocks that fit an SM.
_TEAMS = {
    32: (
        (128, 256, 8, 2, 1),
        (128, 256, 8, 1, 2),
        (64, 256, 4, 4, 1),
        (64, 256, 4, 2, 2),
        (128, 512, 8, 1, 1),
        (64, 128, 4, 1, 2),
    ),
    64: (
        (64, 128, 4, 2, 1),
        (64, 128, 4, 3, 1),
        (64, 128, 4, 1, 2),
        (128, 128, 8, 2, 1),
        (128, 128, 8, 1, 2),
    ),
    128: ((64, 128, 4, 1, 1), (128, 128, 8, 1, 1), (256, 128, 8, 1, 1)),
    256: ((128, 128, 8, 1, 1),),
}


def kernel(
    bm: int,
    bn: int,
    bk: int,
    warps: int,
    stages: int,
    parts: int = 1,
    resident: int = 1,
    split: int = 1,
    early: int = 0,
    aligned: int = 1,
    x: str = "bf16",
    out: str = "bf16",
    bias: int = 0,
    layout: str = "",
) -> Manifest:
    """`early` bytes of each row are asked into L2 before the wait. `aligned` is about x and out."""
    operands, planes = Operands(x, out, bias, layout), 2 if x == "fp16" else 1
    needs = [*operands.conditions, *in_words("w"), "w_scale.stride1 == 1", "w_layout != 'shuffled'"]
    needs.append(f"cdiv(k, {bk}) >= {split * parts}")
    if aligned:
        needs += [*vectorisable("x", operands.x_element, 2), *vectorisable("out", out, 2), "n % 8 == 0"]
    tiles = f"cdiv({planes} * m, {bm}) * cdiv(n, {bn})"
    words = TensorMap("int32", ("n", "k // 8"), ("w.stride0 // 4",), (bn, bk // 8), min(bk // 2, 128))
    args = [Arg("w_map", "tensormap", "w", tensor_map=words), *word_args("w"), *pointers(w_scale="uint8")]
    args += [*strides("w_scale", 0), *operands.output_args(), *size_args(), *ints(early_words=early // 4)]
    before, workspace = [], []
    if aligned and x == "bf16" and layout == "paired":
        args.append(tensor_map("x_map", "x", x, (bm, bk), 128))
    else:
        rows = TensorMap("bf16", (f"{planes} * m", "k"), ("k",), (bm, bk), 128)
        first, arranged = arranging("x", operands.x_element, reorder=layout != "paired", dependent=True)
        args.append(Arg("x_map", "tensormap", arranged.name, tensor_map=rows))
        before, workspace = [first], [arranged]
    if split > 1:
        args += pointers(partials="fp32", counters="int32")
        workspace += counter_workspace(tiles, split, bm * bn)
    at_launch = min(512 // resident // (parts * warps // 4 + 1), 168) // 8 * 8
    # The loader keeps its share where there are several teams: ptxas holds them to the loader's number.
    registers = 32 if parts == 1 else at_launch
    constants = {"STAGES": stages, "SPLIT": split, "PARTS": parts, "REGISTERS": registers, "PLANES": planes}
    main = launch(
        hopper_mxfp4, [tiles, split], args, constants, warps=warps, dependent=True, maxnreg=at_launch
    )
    return Manifest(requires=tuple(needs), launches=(*before, main), workspace=tuple(workspace))


def space(problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    if not problem.is_streamable:
        return
    operands = Operands.of(problem)
    rows = problem.m * (2 if operands.x == "fp16" else 1)
    common = {"aligned": int(problem.n % 8 == 0), **operands.parameters}
    tilings = sorted(_tilings(rows, problem, target), key=lambda t: _cost(t, rows, problem, target))
    for rank, tiling in enumerate(tilings[:_RACED]):
        blocks = min(cdiv(problem.n, tiling["bn"]) * tiling["split"], target.cus * tiling["resident"])
        for mebibytes in (8, 2) if rank < 4 and rows <= 256 else (8,) if rows <= 256 else (0,):
            early = min(next_pow2((mebibytes << 20) // (blocks * tiling["bn"])), 4096) if mebibytes else 0
            yield {**tiling, "early": early, **common}


def _tilings(rows: int, problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    widest = min(max(next_pow2(rows), 8), 256)
    for bm in sorted({widest, widest // 2 if widest > 32 else widest, min(widest, 64)}):
        for bn, bk, warps, parts, resident in _TEAMS[max(bm, 32)]:
            room = 226 * 1024 // resident - 1024 - 4 * (parts - 1) * bm * bn
            stages = min(room // (bk * (2 * bm + bn // 2)), 12) // parts * parts
            tiles = cdiv(rows, bm) * cdiv(problem.n, bn)
            for split in {1, *(min(max(target.cus * blocks // tiles, 1), 8) for blocks in (1, resident))}:
                if cdiv(problem.k, bk) >= split * parts and stages >= 2 * parts:
                    values = bm, bn, bk, warps, stages, parts, resident, split
                    yield dict(
                        zip(
                            ("bm", "bn", "bk", "warps", "stages", "parts", "resident", "split"),
                            values,
                            strict=True,
                        )
                    )


def _cost(t: Parameters, rows: int, problem: Mxfp4Gemm, target: Target) -> float:
    """A score for ranking tilings, in roughly an SM's cycles. It is never shown as a time."""
    blocks = cdiv(rows, t["bm"]) * cdiv(problem.n, t["bn"]) * t["split"]
    turns = cdiv(blocks, target.cus)
    busy_warps = t["parts"] * t["warps"] * min(turns, t["resident"])
    decoding = t["bn"] / 32 * (1 + 2 / busy_warps)
    multiplying, loading = t["bn"] * t["bm"] / 2048, (2 * min(t["bm"], rows) + t["bn"] / 2) / 48
    each_k = (decoding**3 + multiplying**3 + loading**3) ** (1 / 3)
    length = cdiv(cdiv(problem.k, t["bk"]), t["split"]) * t["bk"]
    summing = 0 if t["split"] == 1 else 2500 + t["split"] * t["bm"] * t["bn"] / 12
    return float(turns * length * each_k + summing + 1000 * cdiv(turns, t["resident"]))
