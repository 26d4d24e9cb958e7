"""The tilings of `persistent_kernel.py`, and which are worth racing."""

import dataclasses
import itertools
from dataclasses import dataclass

from kernelpool.kernels.common.describe import cdiv
from kernelpool.kernels.common.hopper.space import IDLE_SMS
from kernelpool.kernels.gemm_a16w4.operands import MXFP4, Operands
from kernelpool.manifest.expression import evaluate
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
    pieces: int = 0  # of each tile of the last round, which the blocks without one sum for it
    swap: int = 0  # two MXFP4 operands change parts, so that w is the one to be decoded beforehand


def why_not(t: Tiling, operands: Operands) -> str | None:
    if t.split < 1:
        return "K has at least one part"
    rules = {
        "the sums fit the registers": 0 < t.bm <= _WIDEST.get(t.bn, 0),
        "each block moves whole swizzle atoms": t.bm % (8 * t.split * max(t.share, 1 + t.swap)) == 0,
        "two blocks at most share x": t.share in (1, 2),
        "blocks that divide K share nothing": t.split == 1 or (t.share == 1 and t.split <= _MOST_SPLIT),
        "a tile has a few pieces at most": 0 <= t.pieces <= _MOST_SPLIT,
        "helped blocks have no cluster": not t.pieces or t.share == t.split == 1,
        "only MXFP4 operands change parts": not t.swap or operands.x == MXFP4,
        "the output has 16 bits": operands.out != "fp32",
    }
    return next(
        (f"the tiling breaks the rule that {rule}" for rule, holds in rules.items() if not holds), None
    )


def repairs(t: Tiling, operands: Operands) -> bool:
    """With `swap`, reordering puts paired weights in the order of K, and x, which is plain, must follow."""
    return bool(operands.layout) if t.swap else operands.can_repair


def piece_steps(t: Tiling, helped: str) -> str:
    """So that helpers and owners end together. A piece takes four steps to write, and four to arrive."""
    turns = f"cdiv({helped} * {t.pieces}, cus - {helped})"
    return f"max((cdiv(k, 64) - 4 * {turns} - 4) // ({t.pieces} + {turns}), 1)"


def best(problem: Mxfp4Gemm, target: Target) -> dict[Tiling, float]:
    """Each with its score, the least first."""
    if problem.n % 8:
        return {}
    operands = Operands.of(problem)
    ways = [{"split": count} for count in range(1, _MOST_SPLIT + 1)] + [{"pieces": 1}, {"pieces": 2}]
    choices = itertools.product(range(64, 257, 8), _WIDEST, (0, 1), ways)
    tilings = [Tiling(bm, bn, swap=swap, **way) for bm, bn, swap, way in choices]
    tilings = [t for t in tilings if not why_not(t, operands) and cdiv(problem.k, 64) >= t.split + t.pieces]
    scores = {t: _score(t, problem, operands, target) for t in tilings}
    chosen = {t: scores[t] for t in sorted(scores, key=scores.__getitem__)[:_RACED]}
    shared = {dataclasses.replace(t, share=2): scores[t] for t in chosen}
    return chosen | {t: shared[t] for t in [t for t in shared if not why_not(t, operands)][:_RACED_SHARED]}


def _score(t: Tiling, problem: Mxfp4Gemm, operands: Operands, target: Target) -> float:
    """For ranking tilings, fitted to an H100's microseconds. It is never shown as a time."""
    m, n = (problem.n, problem.m) if t.swap else (problem.m, problem.n)
    blocks, steps = cdiv(m, t.bm) * cdiv(n, t.bn) * t.split, cdiv(problem.k, 64 * t.split)
    turns, helped = cdiv(blocks, max(target.cus - IDLE_SMS[t.split], t.split)), blocks % target.cus
    facts = {"helped": helped, "cus": target.cus, "k": problem.k}
    spared = t.pieces * evaluate(piece_steps(t, "helped"), facts) if t.pieces and helped else 0
    occupied = blocks * steps / (turns * steps - spared) / target.cus
    multiplying, loading = t.bm * t.bn * 1.51e-5, t.bm * occupied * 1.49e-3
    decoding = t.bn * (1.83e-3 + 2.49e-4 * repairs(t, operands))
    # With fewer SMs at work, the chip keeps a higher clock.
    step = (multiplying**3 + decoding**3 + loading**3) ** (1 / 3) * (0.95 + 0.098 * occupied)
    missing_rows = max(t.bm - m, 0) * (operands.x != MXFP4)
    step = max(step, 4.00e-3 * missing_rows) * (1 + 0.024 * (t.pieces > 0))
    storing = t.bm * t.bn * (4.69e-5 + 1.93e-4 * (1 - 1 / t.split)) + 0.116 * (t.split > 1)
    gathering = t.pieces * (0.142 + t.bm * t.bn * helped * 1.13e-6)
    arranging = 0.835 + 5.99e-7 * m * problem.k if operands.x == MXFP4 else 0
    return float(2.19 + (turns * steps - spared) * step + turns * storing + gathering + arranging)
