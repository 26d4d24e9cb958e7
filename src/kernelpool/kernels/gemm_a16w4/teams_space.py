"""The tilings of `teams_kernel.py`, and which are worth racing."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from kernelpool.kernels.common.describe import cdiv, next_pow2
from kernelpool.kernels.gemm_a16w4.operands import MXFP4, Operands
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.target import Target

_RACED = 7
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


@dataclass(frozen=True)
class Tiling:
    bm: int
    bn: int
    bk: int
    stages: int  # of each team
    parts: int = 1  # teams
    resident: int = 1  # blocks that fit an SM
    split: int = 1  # blocks that divide K
    share: int = 1  # blocks of a cluster that load one tile of x between them
    early: int = 0  # the bytes of each row of w that are asked into L2 before the wait
    aligned: int = 1  # x and out are
    repair: int = 0  # plain weights are decoded in the order of x, which spares the launch that reorders it


def planes_of(operands: Operands) -> int:
    """The rows of a tile for each row of x."""
    return 2 if operands.x == "fp16" else 1


def reads_in_place(t: Tiling, operands: Operands) -> bool:
    return bool(t.repair or (t.aligned and operands.layout and operands.x == "bf16"))


def best(problem: Mxfp4Gemm, target: Target, largest: float) -> dict[Tiling, float]:
    """Each with its score, the least first. No tile has more values than `largest`."""
    operands = Operands.of(problem)
    tilings = (t for t in _tilings(problem, operands, target) if t.bm * t.bn <= largest)
    scores = {t: _score(t, problem, operands, target) for t in tilings}
    seen: collections.Counter[tuple[int, ...]] = collections.Counter()
    chosen = {}
    for t in sorted(scores, key=scores.__getitem__):
        if seen[t.bm, t.bn, t.parts] < _RACED_OF_A_SHAPE and seen.total() < _RACED:
            seen[t.bm, t.bn, t.parts] += 1
            chosen[t] = scores[t]
    for t in list(chosen)[:2]:
        chosen[dataclasses.replace(t, early=4 * t.early)] = scores[t]  # the same binary
    return chosen


def _tilings(problem: Mxfp4Gemm, operands: Operands, target: Target) -> Iterator[Tiling]:
    rows = problem.m * planes_of(operands)
    widest, early, aligned = min(max(next_pow2(rows), 8), 256), 256 * (rows <= 256), int(problem.n % 8 == 0)
    repairs = (0, 1) if operands.can_repair and operands.x == "bf16" else (0,)
    for bm in sorted({min(widest, most) for most in (32, 64, 128, 256)}):
        for (bn, bk, parts, resident), share in itertools.product(_SHAPES[max(bm, 16)], (1, 2, 4)):
            stages = min((228 * 1024 // resident - 2048) // (parts * bk * (2 * bm + bn // 2)), 8)
            tiles = cdiv(rows, bm) * cdiv(problem.n, bn * share) * share
            most = min(cdiv(problem.k, bk * parts), _MOST_SPLIT)
            splits = {1, *(min(max(target.cus * blocks // tiles, 1), most) for blocks in (1, resident))}
            for split, repair in itertools.product(sorted(splits), repairs):
                if bm >= 8 * share:
                    yield Tiling(bm, bn, bk, stages, parts, resident, split, share, early, aligned, repair)


def _score(t: Tiling, problem: Mxfp4Gemm, operands: Operands, target: Target) -> float:
    """For ranking tilings, fitted to an H100's microseconds. It is never shown as a time."""
    rows, in_place = problem.m * planes_of(operands), reads_in_place(t, operands)
    blocks = cdiv(rows, t.bm) * cdiv(problem.n, t.bn * t.share) * t.share * t.split
    # Clusters of four leave some SMs of each GPC unused.
    turns = cdiv(blocks, target.cus if t.share < 4 else cdiv(10 * target.cus, 11))
    # Started early, behind the launch that arranges x, two blocks may land on an SM that has room.
    crowding = turns + 0.412 * (turns < t.resident and not in_place)
    chunks = cdiv(cdiv(problem.k, t.bk * t.parts), t.split) * t.bk * t.parts // 64
    multiplying, decoding = t.bn * t.bm * 1.55e-5, t.bn * (1.55e-3 + 3.63e-4 * t.repair)
    waiting = (0.0792 + 0.0964 * t.repair + 1.24e-3 * t.bm) / (t.parts * min(crowding, t.resident))
    missing_rows = min(t.bm - rows, t.bm / t.share) if in_place and t.bm - rows > 8 else 0
    loading = (
        5.41e-4 * t.bm / t.share + 1.26e-3 * t.bn
    ) * blocks / turns / target.cus + 2.18e-3 * missing_rows
    busy = crowding * chunks * _soft_max(_soft_max(multiplying, decoding, waiting, power=3), loading)
    # Blocks that read the same x at once do not all find it in L2.
    x_reads = in_place * min(0.886 + 0.187 * cdiv(problem.n, t.bn * t.share), 2)
    streaming = (0.691 * problem.n + 2 * problem.m * x_reads) * problem.k / 2.96e6
    summing = (t.split > 1) * (0.923 + 6.13e-5 * t.split * t.bm * t.bn * turns)
    storing = cdiv(turns, t.resident) * (0.95 + 1.14e-4 * t.parts * t.bm * t.bn)
    starting = 0.12 * t.parts + 0.164 * (t.share > 1) + 0.0829 * (turns >= t.resident)
    arranging = 0 if in_place else 0.768 + rows * problem.k * (8.29e-7 if operands.x == MXFP4 else 1.24e-6)
    return float(_soft_max(busy, streaming) + summing + storing + starting + arranging)


def _soft_max(*bounds: float, power: int = 4) -> float:
    return float(sum(bound**power for bound in bounds) ** (1 / power))
