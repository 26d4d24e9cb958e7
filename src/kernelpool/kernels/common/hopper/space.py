"""Which tilings are worth racing: those that a rough model of the chip ranks first."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from kernelpool.kernels.common.describe import Parameters, cdiv, next_pow2
from kernelpool.kernels.common.hopper.geometry import (
    MOST_CLUSTER_BLOCKS,
    PIECE_ROWS,
    ROW_BYTES,
    Tiling,
    geometry_of,
)
from kernelpool.kernels.common.matmul.manifest import Operands
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target

_RACED = 8
_RACED_OF_A_SHAPE = 3
_PACINGS = ((0, 0, 1), (6, 0, 1), (12, 1, 1), (12, 0, 0), (12, 1, 0), (0, 0, 0))  # ahead, early, once
# (bm, bn, consumers) with x cut into pieces, and (bn, consumers) with w.
_SHAPES = (
    (64, 64, 1),
    (64, 128, 1),
    (128, 64, 2),
    (128, 128, 2),
    (192, 128, 3),
    (256, 128, 2),
    (128, 256, 2),
)
_SWAPPED_SHAPES = ((64, 1), (128, 1), (128, 2), (192, 1))
_SHARES = ((1, 1), (2, 1), (1, 2), (4, 1), (1, 4))
_CLOCKS_PER_US = 1700
_SMS_OF_A_GPC = 16


def tilings(problem: Any, operands: Operands, target: Target) -> Iterator[Parameters]:
    is_irregular = problem.transposed or problem.sliced or problem.w_layout or operands.decode
    if is_irregular or problem.k * DTYPE_BYTES[operands.x] % 16 or problem.n % 8:
        return
    best = list(itertools.islice(ranked(problem, operands, target), _RACED))
    # These share the binaries of the first two.
    paced = (dataclasses.replace(t, ahead=a, early=e, once=o) for t in best[:2] for a, e, o in _PACINGS)
    for tiling in dict.fromkeys([*best, *(paced if problem.m <= 1024 else ())]):
        yield {
            f.name: value
            for f in dataclasses.fields(tiling)
            if (value := getattr(tiling, f.name)) != f.default
        }


def ranked(problem: Any, operands: Operands, target: Target) -> Iterator[Tiling]:
    seen: collections.Counter[tuple[int, ...]] = collections.Counter()
    for tiling in sorted(
        _candidates(problem, operands, target), key=lambda t: estimate(t, problem, operands, target)
    ):
        shape = tiling.bm, tiling.bn, tiling.consumers
        if seen[shape] < _RACED_OF_A_SHAPE and _fits(operands, tiling):
            seen[shape] += 1
            yield tiling


def _fits(operands: Operands, tiling: Tiling) -> bool:
    with contextlib.suppress(ValueError):
        return geometry_of(operands, tiling).stages >= 3
    return False


def _candidates(problem: Any, operands: Operands, target: Target) -> Iterator[Tiling]:
    rows = max(next_pow2(problem.m), 8)
    widths = [bm for bm in (8, 16, 32, 64, 128) if rows // 8 <= bm <= rows]
    shapes = [Tiling(bm, bn, consumers) for bm, bn, consumers in _SHAPES if bm <= rows]
    shapes += [Tiling(bm, bn, consumers, swap=1) for bm in widths for bn, consumers in _SWAPPED_SHAPES]
    steps = cdiv(problem.k * DTYPE_BYTES[operands.x], ROW_BYTES)
    pacing = {"ahead": 12, "early": int(problem.traffic < 24 << 20)}
    for t, (share_x, share_w) in itertools.product(shapes, _SHARES):
        has_mates = problem.m > t.bm * (share_w - 1) and problem.n > t.bn * (share_x - 1)
        if not has_mates or (share_x > 1 and t.bm < 64):
            continue
        tiles = problem.b * cdiv(problem.m, t.bm) * cdiv(problem.n, t.bn)
        stores = max(t.bm * t.bn // t.consumers * DTYPE_BYTES[operands.out] // (PIECE_ROWS * ROW_BYTES), 1)
        most = min(steps, 2 * target.cus // tiles, MOST_CLUSTER_BLOCKS // (share_x * share_w))
        splits = [split for split in (1, 2, 3, 4, 5, 8) if split <= most]
        ways = [{"buffers": buffers} for buffers in (4, 2, 1) if stores % buffers == 0]
        for way, resident in itertools.product([*ways, *({"split": split} for split in splits)], (2, 1)):
            yield dataclasses.replace(t, share_x=share_x, share_w=share_w, resident=resident, **way, **pacing)


def estimate(t: Tiling, problem: Any, operands: Operands, target: Target) -> float:
    """A score for ranking tilings, in roughly microseconds of an H100. It is never shown as a time."""
    steps = cdiv(cdiv(problem.k * DTYPE_BYTES[operands.x], ROW_BYTES), t.split)
    cluster = t.split * t.share_x * t.share_w
    blocks = problem.b * cdiv(problem.m, t.bm * t.share_w) * cdiv(problem.n, t.bn * t.share_x) * cluster
    # A cluster lies within one GPC, and these differ in size.
    sms = (
        target.cus
        if cluster <= 2
        else max(target.cus // _SMS_OF_A_GPC, 1) * (_SMS_OF_A_GPC // cluster * cluster)
    )
    turns = (
        cdiv(blocks, sms)
        if sms >= target.cus or blocks <= sms or not t.buffers
        else 2 * cdiv(blocks, target.cus)
    )
    width = t.bm if t.swap else t.bn
    pieces = t.bm * t.bn // (PIECE_ROWS * width)
    product = max(2 * width, 80 + width)
    in_turn = pieces // t.consumers * (product + (150 + width // 2 if operands.x == "fp8" else 0))
    multiplying = turns * steps * max(pieces * product, in_turn) / _CLOCKS_PER_US
    receiving = turns * steps * (t.bm + t.bn) * ROW_BYTES / 1e5
    from_l2 = blocks * steps * (min(t.bm, problem.m) / t.share_x + t.bn / t.share_w) * ROW_BYTES / 6e6
    bounds = (problem.traffic / 3e6, multiplying, receiving, from_l2)
    storing = turns * t.bm * t.bn / (3e4 + 1e4 * t.buffers if t.buffers else 1.2e4)
    fixed = 0.5 * (t.split > 1) + 0.3 * (cluster > t.split) + 0.05 * cluster + 0.7 * (t.resident == 1)
    return float(sum(bound**4 for bound in bounds) ** (1 / 4) + storing + fixed)
