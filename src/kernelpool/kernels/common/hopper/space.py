"""Which tilings are worth racing: those that a rough model of the chip ranks first."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from kernelpool.kernels.common.describe import Parameters, cdiv, next_pow2
from kernelpool.kernels.common.hopper.geometry import (
    PIECE_ROWS,
    ROW_BYTES,
    Tiling,
    geometry_of,
)
from kernelpool.kernels.common.matmul.manifest import Operands
from kernelpool.manifest.codec import changed_fields
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target

_RACED = 9
_RACED_OF_A_SHAPE = 3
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
# By a cluster's size. It lies within one GPC, and an H100's GPCs leave so many SMs over.
IDLE_SMS = {1: 0, 2: 0, 3: 15, 4: 12, 5: 32, 6: 30, 8: 12}
_NEAR_ENOUGH = 1.2  # times the best score
_CLOCKS_PER_US = 2000
_PREFETCHED_WHOLE = 9 << 20


def tilings(problem: Any, operands: Operands, target: Target) -> Iterator[Parameters]:
    is_irregular = problem.transposed or problem.sliced or problem.w_layout or operands.decode
    if is_irregular or problem.k * DTYPE_BYTES[operands.x] % 16 or problem.n % 8:
        return
    best = []
    for ranked in itertools.islice(_ranked(problem, operands, target), _RACED):
        tiling = _refined(ranked, problem, operands)
        best.append(tiling)
        yield changed_fields(tiling) | _pacings(tiling, problem, operands)[0]
    # These need no binary of their own.
    yield from (changed_fields(tiling) | _pacings(tiling, problem, operands)[1] for tiling in best[:3])


def _refined(t: Tiling, problem: Any, operands: Operands) -> Tiling:
    """With the choices that have no part in the ranking."""
    steps = cdiv(problem.k, ROW_BYTES * t.split)
    is_tight = operands.x == "fp8" and t.consumers > 1 and (t.bm if t.swap else t.bn) == 128 and steps > 8
    usual = math.gcd(t.bm // t.share_x, t.box)
    box = min((64, 32, 16), key=lambda rows: -problem.m % rows)
    saves_rows = problem.m < t.bm and -problem.m % usual >= -problem.m % box + 16
    return dataclasses.replace(t, tight=int(is_tight), box=box if saves_rows else t.box)


def _pacings(t: Tiling, problem: Any, operands: Operands) -> list[dict[str, int]]:
    """Small inputs are fetched whole beside the launch before. Larger ones would only get in its way."""
    inputs = problem.b * (problem.m + problem.n) * problem.k * DTYPE_BYTES[operands.x]
    whole, streamed = {"ahead": 12, "early": 1}, {"ahead": 6}
    if problem.m <= t.bm * t.share_w:
        streamed["once"] = 1
    if inputs > 3 * _PREFETCHED_WHOLE:
        return [streamed, streamed | {"ahead": 2}]
    return [whole, streamed] if inputs <= _PREFETCHED_WHOLE else [streamed, whole]


def _ranked(problem: Any, operands: Operands, target: Target) -> Iterator[Tiling]:
    seen: collections.Counter[tuple[int, ...]] = collections.Counter()
    scores = {t: estimate(t, problem, operands, target) for t in _candidates(problem, operands, target)}
    limit = math.inf
    for tiling in sorted(scores, key=scores.__getitem__):
        shape = tiling.bm, tiling.bn, tiling.consumers
        if scores[tiling] <= limit and seen[shape] < _RACED_OF_A_SHAPE and _fits(operands, tiling):
            limit = min(limit, _NEAR_ENOUGH * scores[tiling])
            seen[shape] += 1
            yield tiling


def _fits(operands: Operands, tiling: Tiling) -> bool:
    with contextlib.suppress(ValueError):
        return geometry_of(operands, tiling).stages >= 3
    return False


def _candidates(problem: Any, operands: Operands, target: Target) -> Iterator[Tiling]:
    rows = max(next_pow2(problem.m), 8)
    # With block scales, a swapped piece has a factor to fetch for each of its columns.
    widest = 64 if operands.scales == "block" else 128
    widths = [bm for bm in (8, 16, 32, 64, 128) if rows // 8 <= bm <= min(rows, widest)]
    shapes = [(*shape, 0) for shape in _SHAPES if shape[0] <= rows]
    shapes += [(bm, *shape, 1) for bm in widths for shape in _SWAPPED_SHAPES]
    steps = cdiv(problem.k * DTYPE_BYTES[operands.x], ROW_BYTES)
    for (bm, bn, consumers, swap), (share_x, share_w) in itertools.product(shapes, _SHARES):
        if problem.m <= bm * (share_w - 1) or problem.n <= bn * (share_x - 1) or (share_x > 1 and bm < 64):
            continue
        tiles, mates = problem.b * cdiv(problem.m, bm) * cdiv(problem.n, bn), share_x * share_w
        paired = int(operands.x == "fp8" and (bn if swap else bm) == PIECE_ROWS)
        stores = _stores(bm * bn // consumers, operands)
        ways = [(1, buffers) for buffers in (4, 2, 1) if stores % buffers == 0]
        most = min(steps, target.cus // tiles)
        ways += [
            (split, 0) for split in range(1 if bm <= 32 else 2, min(most, 8) + 1) if split * mates in IDLE_SMS
        ]
        can_halve = (
            bm == 2 * consumers * PIECE_ROWS
            and not swap
            and _ends_half_idle(problem, bm * share_w, bn * share_x, target.cus // mates)
        )
        for (split, buffers), resident in itertools.product(ways, (2, 1) if bm + bn <= 256 else (1,)):
            yield Tiling(
                bm,
                bn,
                consumers,
                swap,
                split,
                share_x,
                share_w,
                resident,
                buffers,
                paired,
                int(can_halve and buffers > 0),
            )


def _ends_half_idle(problem: Any, rows: int, columns: int, clusters: int) -> bool:
    """Whether such tiles take several rounds, of which the last occupies half the clusters at most."""
    rounds, left = divmod(problem.b * cdiv(problem.m, rows) * cdiv(problem.n, columns), clusters)
    return bool(rounds and 0 < 2 * left <= clusters)


def _stores(values: int, operands: Operands) -> int:
    return max(values * DTYPE_BYTES[operands.out] // (PIECE_ROWS * ROW_BYTES), 1)


def estimate(t: Tiling, problem: Any, operands: Operands, target: Target) -> float:
    """A score for ranking tilings, fitted to an H100's microseconds. It is never shown as a time."""
    steps = cdiv(cdiv(problem.k * DTYPE_BYTES[operands.x], ROW_BYTES), t.split)
    cluster, readers = t.split * t.share_x * t.share_w, cdiv(problem.m, t.bm * t.share_w)
    blocks = problem.b * readers * cdiv(problem.n, t.bn * t.share_x) * cluster
    turns = cdiv(blocks, max(target.cus - IDLE_SMS[cluster], cluster))
    if t.buffers and IDLE_SMS[cluster] and turns > 1:  # persistent clusters that found no room start last
        turns = 2 * cdiv(blocks, target.cus)
    occupied, rows = blocks / turns / target.cus, min(t.bm, problem.m)
    busy, of_a_step = _step_times(t, operands, target)
    from_l2 = blocks * steps * (rows / t.share_x + 1.2 * t.bn / t.share_w) * ROW_BYTES / 1e7
    waste = 0.15 * (readers > 1) + 0.02 * (t.split > 1) + (turns > 1) * 0.04 * (t.resident + 1 / occupied - 2)
    from_memory = problem.traffic / min(3e6, 1e5 * blocks / turns) * (1 + waste)
    if t.buffers:
        waits = t.buffers < _stores(t.bm * t.bn // t.consumers, operands)
        storing = rows * t.bn * DTYPE_BYTES[operands.out] / (5e4 if waits else 6e4)
    else:
        storing = rows * t.bn * (1 - 0.8 / t.split) / 5.5e3 + 0.4 * (t.split > 1)
    bounds = (
        from_memory,
        from_l2,
        (turns - 0.4 * t.halves) * steps * of_a_step + (turns - 1) * (storing + 0.5),
    )
    # A full SM makes the next launch wait. One with room may be given two blocks of this launch.
    residence = 0.55 if t.resident == 1 else 0.2 * turns * steps * busy
    joining = 0.24 * (cluster > t.split) + 0.02 * cluster
    return float(sum(bound**4 for bound in bounds) ** (1 / 4) + storing + residence + joining)


def _step_times(t: Tiling, operands: Operands, target: Target) -> tuple[float, float]:
    """How long a step occupies the matrix unit or shared memory, and how long it takes in all."""
    promotes, width = operands.x == "fp8", t.bm if t.swap else t.bn
    pieces, staging = (
        t.bm * t.bn // (PIECE_ROWS * width),
        t.consumers * t.buffers * min(width, 64) * ROW_BYTES,
    )
    stages = min((target.shared_bytes // t.resident - 2048 - staging) // ((t.bm + t.bn) * ROW_BYTES), 12)
    in_flight = max(stages - 1 + promotes - t.paired, 1)
    busy = max(2 * pieces * width, 0.92 * (pieces * (PIECE_ROWS + width) + t.bm + t.bn))  # in clocks
    in_turn = (
        pieces // t.consumers * (max(2 * width, 40 + width) + promotes * (270 + width / 2) / (1 + t.paired))
    )
    clocks = max(busy, in_turn) * (1 + 0.6 / in_flight**2)
    clocks *= 1.08 if promotes and t.consumers == 3 else 1  # measured, against the other tiles
    return busy / _CLOCKS_PER_US, max(clocks / _CLOCKS_PER_US, 0.3 / in_flight)
