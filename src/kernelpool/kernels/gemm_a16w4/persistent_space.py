"""The tilings of `persistent_kernel.py`, and which are worth racing."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from kernelpool.kernels.common.describe import Parameters, cdiv, changed_fields
from kernelpool.kernels.gemm_a16w4.operands import MXFP4, Operands
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.target import Target

_WIDEST = {128: 256, 192: 192}  # by bn, the most rows of x whose sums fit the registers
_MOST_SPLIT = 4
# By a cluster's size. It lies within one GPC, and an H100's GPCs leave so many SMs over.
_IDLE_SMS = {1: 0, 2: 0, 3: 15, 4: 12}


@dataclass(frozen=True)
class Tiling:
    bm: int
    bn: int
    share: int = 1  # blocks of a cluster that load one tile of x between them
    split: int = 1  # blocks of a cluster that divide K
    swap: int = 0  # two MXFP4 operands change parts, so that w is the one to be decoded beforehand
    words: int = 0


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


def space(problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    operands = Operands.of(problem)
    if not problem.is_streamable or problem.n % 8 or operands.out == "fp32" or problem.m <= 32:
        return
    choices = itertools.product(range(64, 257, 16), _WIDEST, (1,), range(1, _MOST_SPLIT + 1), (0, 1))
    tilings = [
        t
        for choice in choices
        if not why_not(t := Tiling(*choice), operands) and cdiv(problem.k, 64) >= t.split
    ]
    tilings.sort(key=lambda t: _score(t, problem, target))

    whole = [t for t in tilings if t.split == 1]
    chosen = whole[:3] + [dataclasses.replace(t, share=2) for t in whole[:2]]
    chosen += [dataclasses.replace(t, words=1) for t in whole[:2] if problem.k % 128 == 0]
    chosen += [
        t
        for t in tilings
        if t.split > 1 and _score(t, problem, target) < 1.2 * _score(whole[0], problem, target)
    ][:4]
    yield from (operands.parameters | changed_fields(t) for t in chosen)


def _score(t: Tiling, problem: Mxfp4Gemm, target: Target) -> float:
    """For ranking tilings, fitted to an H100's microseconds. It is never shown as a time."""
    m, n = (problem.n, problem.m) if t.swap else (problem.m, problem.n)
    turns = cdiv(cdiv(m, t.bm) * cdiv(n, t.bn) * t.split, target.cus - _IDLE_SMS[t.split])
    step = t.bn * 1.85e-5 * (t.bm**3 + 100**3) ** (1 / 3)
    arranging = 0.7e-6 * m * problem.k if Operands.of(problem).x == MXFP4 else 0
    summing = (t.split > 1) * (0.7 + t.bm * t.bn * (1 - 1 / t.split) * 1.6e-4)
    return (
        2.5 + turns * (cdiv(problem.k, 64 * t.split) * step + 0.2 + t.bm * t.bn * 2e-5 + summing) + arranging
    )
