"""The launches of `teams_kernel.py`."""

import dataclasses

from kernelpool.kernels.common.describe import ints, launch, pointers, vectorisable
from kernelpool.kernels.common.hopper.manifest import size_args
from kernelpool.kernels.common.hopper.ring import BARRIER_BYTES
from kernelpool.kernels.common.split_k import counter_workspace
from kernelpool.kernels.gemm_a16w4.hopper_operands import arranged, words_map, x_in_place
from kernelpool.kernels.gemm_a16w4.operands import Operands, streamable, strides, word_args
from kernelpool.kernels.gemm_a16w4.teams_kernel import Geometry, hopper_mxfp4
from kernelpool.kernels.gemm_a16w4.teams_space import Tiling, planes_of, reads_in_place
from kernelpool.manifest import Manifest


def teams_manifest(operands: Operands, t: Tiling) -> Manifest:
    if t.bk not in (128, 256) or t.bm % (8 * t.share) or not 3 <= t.stages <= 16 // t.parts:
        raise ValueError("needs bk of 128 or 256, 8 rows of x for each sharing block, and 3 to 16 stages")
    if t.repair and (operands.layout or operands.x != "bf16"):
        raise ValueError("only plain weights beside bf16 x are repaired")
    if reads_in_place(t, operands):
        wide = x_in_place(operands.x, t.bm, t.share)
    else:
        reorder = not operands.layout
        wide = arranged("x", operands.x_element, t.bm, t.share, reorder=reorder, aligned=bool(t.aligned))
    needs = [*operands.conditions, *wide.conditions, *streamable("w"), "w_layout != 'shuffled'"]
    needs.append(f"cdiv(k, {t.parts * t.bk}) >= {t.split}")
    if t.aligned:
        needs += [*vectorisable("out", operands.out, 2), "n % 8 == 0"]
    planes, warps, workspace = planes_of(operands), t.parts * t.bn // 16, wide.workspace
    clusters = f"cdiv({planes} * m, {t.bm}) * cdiv(n, {t.bn * t.share})"
    tiles = f"{clusters} * {t.share}"
    args = [words_map("w", t.bn, t.bk), wide.tensor_map, *word_args("w")]
    args += [*pointers(w_scale="uint8"), *strides("w_scale", 0), *operands.output_args()]
    args += size_args(f"{planes} * m", "n", "cdiv(k, 64)", t.bm, t.bn * t.share, clusters, clusters)
    args += ints(groups="k // 32", early_words=f"{t.early // 4} | 0")
    if t.split > 1:
        args += pointers(partials="fp32", counters="int32")
        workspace += counter_workspace(tiles, t.split, t.bm * t.bn)
    geometry = Geometry(t.bm, t.bn, t.bk, t.stages, t.parts, t.split, t.share, t.repair, planes)
    main = launch(
        hopper_mxfp4,
        [tiles, t.split],
        args,
        {"GEOMETRY": " ".join(map(str, dataclasses.astuple(geometry)))},
        warps=warps,
        dependent=True,
        cluster=[t.share] if t.share > 1 else [],
        shared=t.stages * t.parts * t.bn * t.bk // 2 + BARRIER_BYTES.value,
        maxnreg=min(2048 // (warps * t.resident), 255),
    )
    return Manifest(requires=tuple(needs), launches=(*wide.launches, main), workspace=workspace)
