"""Sort, two tiled GEMMs and a sum, on any GPU and for every scheme and layout."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, cdiv, launch, next_pow2
from kernelpool.kernels.fused_moe.kind import Kind
from kernelpool.kernels.fused_moe.stages import PAIRS, Projection, slots_for, sorted_manifest, summing
from kernelpool.kernels.fused_moe.tiled_projection import tiled_projection
from kernelpool.manifest import Arg, Launch, Manifest
from kernelpool.ops.schemas.fused_moe import Moe
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target

_SUMS_PER_WARP = 1024


def kernel(
    kind: str, slots: int, bm: int, bn1: int, bk1: int, stages1: int, bn2: int, bk2: int, stages2: int
) -> Manifest:
    """Tiles of `bm` pairs by `bn` weight rows, for the first and the second projection."""
    parsed = Kind.parse(kind)

    def project(projection: Projection, args: list[Arg]) -> Launch:
        bn, bk, stages = (bn1, bk1, stages1) if projection.is_first else (bn2, bk2, stages2)
        likely_tiles = f"min({PAIRS}, max(e, cdiv({PAIRS}, {bm})))"
        constants = projection.constants | parsed.weight_constants | {"BM": bm, "BN": bn, "BK": bk}
        return launch(
            tiled_projection,
            [f"{likely_tiles} * {projection.strips(bn)}"],
            [*args, *projection.weights()],
            constants | {"NATIVE": parsed.native and parsed.q == "mxfp4"},
            warps=8 if bm * bn >= 8 * _SUMS_PER_WARP else 4,
            stages=stages,
            dependent=parsed.dependent,
        )

    requires = [f"{bk1} == {bk2} == 128"] * parsed.block
    return sorted_manifest(parsed, bm, project, summing(parsed, slots), requires)


def space(problem: Moe, target: Target) -> Iterator[Parameters]:
    kind = Kind.of(problem, target)
    if kind.layout == "any":  # loads of single elements take a register and an address each
        shapes = [(16 if problem.crowd <= 16 else 32, 32, 64, 32, 64)]
    else:
        shapes = _shapes(min(max(next_pow2(problem.crowd), 16), 128), kind, target)
    for bm, bn1, row1, bn2, row2 in shapes:
        bk1, stages1 = _depth(kind, target, bm, bn1, row1, problem.d)
        bk2, stages2 = _depth(kind, target, bm, bn2, row2, problem.i)
        tiles = {"bn1": bn1, "bk1": bk1, "stages1": stages1, "bn2": bn2, "bk2": bk2, "stages2": stages2}
        yield {"kind": str(kind), "slots": slots_for(problem.top), "bm": bm, **tiles}


def _shapes(bm: int, kind: Kind, target: Target) -> list[tuple[int, int, int, int, int]]:
    """A tile's pairs; then, for each projection, its weight rows and a step's bytes of activations."""
    is_decoded = kind.decode or kind.scaling == "mx"
    if bm <= 32:
        narrow = [(64, 256, 64, 256), (128, 256, 128, 256), (32, 512, 256, 128)]
        if is_decoded:
            narrow = [narrow[1], narrow[0]] if kind.scaling == "mx" and target.arch == "sm_90" else narrow[:2]
        return [(bm, *shape) for shape in narrow]
    if target.vendor == "nvidia" and not is_decoded and not kind.quantises and bm == 128:
        return [(bm, 256, 128, 256, 128), (bm, 128, 128, 128, 128), (64, 128, 128, 128, 128)]
    shapes = [(bm, 128, 128, 128, 128), (64, 64, 128, 64, 128), (32, 128, 256, 128, 128)]
    if kind.block:  # a step's product needs registers of its own
        return [(32, 64, 128, 64, 128)] if target.arch == "gfx1201" else shapes[1:]
    return [(64, 128, 128, 128, 128), *shapes[1:]] if target.arch == "gfx1201" else shapes


def _depth(kind: Kind, target: Target, bm: int, bn: int, row_bytes: int, k: int) -> tuple[int, int]:
    """A step's length along K, and the stages that fit in shared memory."""
    width = 2 if kind.decode else DTYPE_BYTES[kind.a_dtype]
    bk = 128 if kind.block else min(row_bytes // width, max(next_pow2(k), 64))
    stage = (bm + bn) * bk * width
    if target.vendor == "amd":
        return bk, 2 if stage <= target.shared_bytes // 2 else 1
    return bk, max(1, min(4, (target.shared_bytes - 8192) // stage, cdiv(k, bk)))
