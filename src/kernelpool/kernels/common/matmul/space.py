"""Which tilings are worth racing: those that a rough model of the chip ranks first."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from kernelpool.kernels.common.describe import (
    Parameters,
    cdiv,
    has_dependent_launch,
    lanes_of,
    next_pow2,
)
from kernelpool.kernels.common.matmul import cluster_sum
from kernelpool.kernels.common.matmul.manifest import Operands, Tiling
from kernelpool.manifest.codec import changed_fields
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target

_MOST_SKINNY_ROWS = 512
_RACED = 12
_RACED_OF_A_SPLIT = 4
_PIPELINES = ((128, 4), (128, 6), (256, 4), (512, 3))  # the bytes of K in a step, and the steps in flight


def skinny(problem: Any, operands: Operands, target: Target) -> Iterator[Parameters]:
    """A small output: w streams through small tiles, and K is split until every SM has work."""
    if problem.m <= _MOST_SKINNY_ROWS or problem.m * problem.n <= _MOST_SKINNY_ROWS**2:
        yield from _ranked(
            dict.fromkeys(_streaming(problem, operands, target)), problem, operands, target, _RACED
        )


def _streaming(problem: Any, operands: Operands, target: Target) -> Iterator[Tiling]:
    has_clusters = target.arch == "sm_90"
    least = 8 if has_clusters else 16
    rows = [bm for bm in (8, 16, 32, 64) if least <= bm <= max(next_pow2(problem.m), 16)]
    # Hopper's matrix unit is fast only on 64 rows at a time.
    columns, splits = (
        ((64, 128), (1, 2, 4, 8, 16)) if has_clusters else ((16, 32, 64), (1, 2, 3, 4, 6, 8, 16))
    )
    for bm, bn, split, (row_bytes, stages) in itertools.product(rows, columns, splits, _PIPELINES):
        choices = {"swap": 1, "split": split, "cluster": int(has_clusters and split > 1)}
        tiling = _tiling(problem, operands, target, bm, bn, row_bytes, stages, **choices)
        blocks = problem.b * cdiv(problem.m, bm) * cdiv(problem.n, bn) * split
        if bm <= 2 * bn and (
            split == 1 or (blocks <= 8 * target.cus and split <= cdiv(problem.k, tiling.bk))
        ):
            yield tiling


def tiled(problem: Any, operands: Operands, target: Target) -> Iterator[Parameters]:
    """Large tiles, and last of all one kernel that takes any strides and sizes."""
    shapes = [(64, 64), (64, 128), (128, 64), (128, 128)]
    if operands.scales == "block" and target.arch == "gfx1201":
        shapes.remove((128, 128))  # it spills
    if operands.scales != "block" and not operands.decode and target.arch not in ("gfx1201", "gfx90a"):
        shapes += [(128, 256)] if operands.x not in ("fp8", "fp8fnuz") or target.vendor == "amd" else []
    tilings = [
        _tiling(problem, operands, target, bm, bn, 128, 4)
        for bm, bn in shapes
        if bm <= max(next_pow2(problem.m), 64)
    ]
    yield from _ranked(tilings, problem, operands, target, 3 if problem.m > 64 else 1)
    yield changed_fields(Tiling(64, 64, 32, 4, 2, form="aaa", wide=1))


def _tiling(
    problem: Any,
    operands: Operands,
    target: Target,
    bm: int,
    bn: int,
    row_bytes: int,
    stages: int,
    **choices: int,
) -> Tiling:
    item, is_nvidia, form = DTYPE_BYTES[operands.x], target.vendor == "nvidia", _form(problem, operands)
    is_streaming, is_plain = bool(choices.get("swap")), not (set(form[:2]) & set("au") or operands.decode)
    room = target.shared_bytes - 4096 - (cluster_sum.shared_bytes(bn, bm) if choices.get("cluster") else 0)
    while (bm + bn) * row_bytes * (3 if is_nvidia else 2) > room and row_bytes > 128:
        row_bytes //= 2
    bk = min(row_bytes // item, 128 if operands.scales == "block" else 512) if is_plain else 64 // item
    stages = min(room // ((bm + bn) * bk * item), stages) if is_nvidia and is_plain else 2
    largest = max(problem.m * problem.k, problem.n * problem.k, problem.m * problem.n) * problem.b
    dependent = has_dependent_launch(target)
    return Tiling(
        bm,
        bn,
        bk,
        warps=8 if bm * bn >= (512 if is_nvidia else 256) * lanes_of(target) else 4,
        stages=max(stages, 2),
        form=form,
        whole_k=int(not is_streaming and problem.k % bk == 0),
        wide=int(largest * max(item, DTYPE_BYTES[operands.out]) >= 1 << 30),
        ahead=8 * dependent,
        dependent=int(dependent),
        xcds=1 if is_streaming else target.xcds,
        **choices,
    )


def _form(problem: Any, operands: Operands) -> str:
    def letter(name: str, dtype: str, rows: int, columns: int) -> str:
        if name == "w" and problem.w_layout:
            return "s"
        is_transposed = name in problem.transposed
        if problem.sliced or (rows if is_transposed else columns) * DTYPE_BYTES[dtype] % 16:
            return "a" if is_transposed else "u"
        return "t" if is_transposed else "p"

    inputs = letter("x", operands.x, problem.m, problem.k) + letter("w", operands.w, problem.n, problem.k)
    return inputs + letter("out", operands.out, problem.m, problem.n)


def _ranked(
    tilings: Iterable[Tiling], problem: Any, operands: Operands, target: Target, count: int
) -> Iterator[Parameters]:
    """The best by `estimate`, and of each split only a few, since that is where it errs most."""
    seen: collections.Counter[int] = collections.Counter()
    for tiling in sorted(tilings, key=lambda t: estimate(t, problem, operands, target)):
        if seen[tiling.split] < _RACED_OF_A_SPLIT and seen.total() < count:
            seen[tiling.split] += 1
            yield changed_fields(tiling)


def estimate(t: Tiling, problem: Any, operands: Operands, target: Target) -> float:
    """A score for ranking tilings, fitted to races on an H100. It is never shown as a time."""
    steps, step_bytes = cdiv(cdiv(problem.k, t.bk), t.split), (t.bm + t.bn) * t.bk * DTYPE_BYTES[operands.x]
    blocks = problem.b * cdiv(problem.m, t.bm) * cdiv(problem.n, t.bn) * t.split
    shared = t.stages * step_bytes + t.cluster * cluster_sum.shared_bytes(t.bn, t.bm)
    resident = min(max(target.shared_bytes // shared, 1), 6)
    # A cluster stays within one group of SMs, so large ones leave some idle.
    turns = cdiv(blocks, target.cus * 10 // 11 if t.cluster and t.split >= 4 else target.cus)
    waiting = cdiv(turns, resident) * steps * 0.26
    moving = (
        (turns + blocks / target.cus)
        / 2
        * (steps * step_bytes * 1.4e-5 + (t.split > 1) * t.bm * t.bn * 7.3e-4)
    )
    bound = (waiting**3 + moving**3 + (problem.traffic / 3e6) ** 3) ** (1 / 3)
    # The less of an SM a launch fills, the sooner the next one starts beside it.
    crowding = 0.32 * min(turns / resident, 1) + shared * 1e-5
    return float(bound + crowding + 1.2 * (t.split > 1 and not t.cluster))
