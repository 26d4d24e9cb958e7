"""The tilings of `persistent_kernel.py`, and which are worth racing."""

import dataclasses
import itertools
from dataclasses import dataclass

from kernelpool.kernels.common.describe import cdiv
from kernelpool.kernels.common.hopper.space import IDLE_SMS
from kernelpool.kernels.gemm_a16w4.operands import MXFP4, Operands
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.target import Target

_RACED = 5
_RACED_SHARED = 2
_WIDEST = {128: 256, 192: 192}  # by bn, the most rows of x whose sums fit the registers
_MOST_SPLIT = 4


@dataclass(frozen=True)
class Tiling:
    bm: int
    bn: int
    share: int = 1  # blocks of a cluster that load one tile of x between them
    split: int = 1  # blocks of a cluster that divide K
    swap: int = 0  # two MXFP4 operands change parts, so that w is the one to be decoded beforehand


def why_not(t: Tiling, operands: Operands) -> str | None:
    rules = {
        "the sums fit the registers": 0 < t.bm <= _WIDEST.get(t.bn, 0),
        "each block stores whole boxes": t.bm % (t.split * (64 if t.swap else 16)) == 0,
        "two blocks at most share x": t.share in (1, 2),
        "blocks that divide K share nothing": t.split == 1 or (t.share == 1 and t.split <= _MOST_SPLIT),
        "only MXFP4 operands change parts": not t.swap or operands.x == MXFP4,
        "the output has 16 bits": operands.out != "fp32",
    }
    return next(
        (f"the tiling breaks the rule that {rule}" for rule, holds in rules.items() if not holds), None
    )


def repairs(t: Tiling, operands: Operands) -> bool:
    """With `swap`, reordering puts paired weights in the order of K, and x, which is plain, must follow."""
    return bool(operands.layout) if t.swap else operands.can_repair


def best(problem: Mxfp4Gemm, target: Target) -> dict[Tiling, float]:
    """Each with its score, the least first."""
    if problem.n % 8:
        return {}
    operands = Operands.of(problem)
    choices = itertools.product(range(64, 257, 16), _WIDEST, range(1, _MOST_SPLIT + 1), (0, 1))
    tilings = [Tiling(bm, bn, split=split, swap=swap) for bm, bn, split, swap in choices]
    tilings = [t for t in tilings if not why_not(t, operands) and cdiv(problem.k, 64) >= t.split]
    scores = {t: _score(t, problem, operands, target) for t in tilings}
    chosen = {t: scores[t] for t in sorted(scores, key=scores.__getitem__)[:_RACED]}
    unsplit = [t for t in chosen if t.split == 1][:_RACED_SHARED]
    return chosen | {dataclasses.replace(t, share=2): scores[t] for t in unsplit}


def _score(t: Tiling, problem: Mxfp4Gemm, operands: Operands, target: Target) -> float:
    """For ranking tilings, fitted to an H100's microseconds. It is never shown as a time."""
    m, n = (problem.n, problem.m) if t.swap else (problem.m, problem.n)
    blocks = cdiv(m, t.bm) * cdiv(n, t.bn) * t.split
    turns = cdiv(blocks, max(target.cus - IDLE_SMS[t.split], t.split))
    occupied = blocks / turns / target.cus
    multiplying, loading = t.bm * t.bn * 1.54e-5, t.bm * occupied * 1.48e-3
    decoding = t.bn * (1.43e-3 + 5.98e-4 * repairs(t, operands) + 3.24e-4 * (operands.x == "fp16"))
    # With fewer SMs at work, the chip keeps a higher clock.
    step = (multiplying**3 + decoding**3 + loading**3) ** (1 / 3) * (0.932 + 0.14 * occupied)
    missing_rows = max(t.bm - m, 0) * (operands.x != MXFP4)
    step = max(step, 4e-3 * missing_rows)
    storing = t.bm * t.bn * (3.57e-5 + 1.65e-4 * (1 - 1 / t.split)) + 0.176 * (t.split > 1)
    arranging = 0.725 + 8.4e-7 * m * problem.k if operands.x == MXFP4 else 0
    return float(3.16 + turns * (cdiv(problem.k, 64 * t.split) * step + storing) + arranging)
