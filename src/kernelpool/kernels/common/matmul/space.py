"""Which tilings are worth racing: those that a rough model of the chip ranks first."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from kernelpool.kernels.common.describe import Parameters, cdiv, has_dependent_launch, lanes_of, next_pow2
from kernelpool.kernels.common.matmul import cluster_sum
from kernelpool.kernels.common.matmul.manifest import Operands, Tiling
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target

MOST_SKINNY_ROWS = 512
_RACED = 8
_CUS_OF_A_DIE = {"gfx942": 38, "gfx950": 32}


def skinny(problem: Any, operands: Operands, target: Target) -> Iterator[Parameters]:
    """Few rows of x: w streams through small tiles, and K is split until every SM has work."""
    if problem.m > MOST_SKINNY_ROWS:
        return
    rows = [bm for bm in (16, 32, 64, 128) if bm <= max(next_pow2(problem.m), 16)]
    tilings = []
    for bm, bn in itertools.product(rows, (16, 32, 64, 128)):
        if bm * bn > 64 * 128 or bm > 2 * bn:
            continue
        whole = _tiling(problem, operands, target, bm, bn, swap=1)
        tiles = problem.b * cdiv(problem.m, bm) * cdiv(problem.n, bn)
        tilings.append(whole)
        for split in (2, 3, 4, 6, 8, 16):
            if tiles * split <= 8 * target.cus and cdiv(problem.k, whole.bk) >= split:
                in_cluster = (
                    target.arch == "sm_90"
                    and split in (2, 4, 8, 16)
                    and cluster_sum.suits(bn, bm, whole.warps)
                )
                tilings.append(
                    _tiling(problem, operands, target, bm, bn, swap=1, split=split, cluster=int(in_cluster))
                )
    yield from _ranked(tilings, problem, operands, target, _RACED)


def tiled(problem: Any, operands: Operands, target: Target) -> Iterator[Parameters]:
    """Large tiles, and last of all one kernel that takes any strides and sizes."""
    shapes = [(64, 64), (64, 128), (128, 64), (128, 128)]
    if operands.scales == "block" and target.arch == "gfx1201":
        shapes.remove((128, 128))  # it spills
    if operands.scales != "block" and not operands.decode and target.arch not in ("gfx1201", "gfx90a"):
        shapes += [(128, 256)] if operands.x not in ("fp8", "fp8fnuz") or target.vendor == "amd" else []
    tilings = [
        _tiling(problem, operands, target, bm, bn) for bm, bn in shapes if bm <= max(next_pow2(problem.m), 64)
    ]
    yield from _ranked(tilings, problem, operands, target, 3 if problem.m > 64 else 1)
    yield _parameters(Tiling(64, 64, 32, 4, 2, form="aaa", wide=1))


def _tiling(problem: Any, operands: Operands, target: Target, bm: int, bn: int, **choices: int) -> Tiling:
    item, is_nvidia, form = DTYPE_BYTES[operands.x], target.vendor == "nvidia", _form(problem, operands)
    is_streaming, is_plain = bool(choices.get("swap")), "a" not in form[:2] and not operands.decode
    row_bytes = min(max(16384 // (bm + bn) // 128 * 128, 128), 512) if is_streaming and is_plain else 128
    bk = min(next_pow2(row_bytes) // item, 128 if operands.scales == "block" else 512) // (
        1 if is_plain else 2
    )
    # A streaming block leaves room for another, so that the next launch can start beside it.
    room = min(target.shared_bytes, 110 * 1024) if is_streaming else target.shared_bytes - 4096
    room -= cluster_sum.shared_bytes(bn, bm) if choices.get("cluster") else 0
    stages = min(room // ((bm + bn) * bk * item), 6 if is_streaming else 4) if is_nvidia and is_plain else 2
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
        xcds=1 if is_streaming else cdiv(target.cus, _CUS_OF_A_DIE.get(target.arch, target.cus)),
        **choices,
    )


def _form(problem: Any, operands: Operands) -> str:
    def letter(name: str, dtype: str, rows: int, columns: int) -> str:
        if name == "w" and problem.w_layout:
            return "s"
        is_transposed = name in problem.transposed
        if problem.sliced or (rows if is_transposed else columns) * DTYPE_BYTES[dtype] % 16:
            return "a"
        return "t" if is_transposed else "p"

    inputs = letter("x", operands.x, problem.m, problem.k) + letter("w", operands.w, problem.n, problem.k)
    return inputs + letter("out", operands.out, problem.m, problem.n)


def _ranked(
    tilings: list[Tiling], problem: Any, operands: Operands, target: Target, count: int
) -> Iterator[Parameters]:
    yield from map(_parameters, sorted(tilings, key=lambda t: estimate(t, problem, operands, target))[:count])


def estimate(t: Tiling, problem: Any, operands: Operands, target: Target) -> float:
    """A score for ranking tilings, in roughly microseconds of an H100. It is never shown as a time."""
    item, length = DTYPE_BYTES[operands.x], cdiv(cdiv(problem.k, t.bk), t.split) * t.bk
    blocks = problem.b * cdiv(problem.m, t.bm) * cdiv(problem.n, t.bn) * t.split
    turns = cdiv(blocks, target.cus)
    loading = turns * (min(t.bm, problem.m) + t.bn) * length * item / 50e3
    multiplying = turns * t.bm * t.bn * length * item / (4e6 if (t.bn if t.swap else t.bm) >= 64 else 1.5e6)
    waiting = cdiv(turns, 2) * length / t.bk * (0.1 + 0.7 / (t.stages - 1))
    summing = 0 if t.split == 1 else (0.4 if t.cluster else 1.5) + turns * t.bm * t.bn / 1e4
    bounds = (problem.traffic / 2.9e6, loading, multiplying, waiting)
    return float(sum(bound**3 for bound in bounds) ** (1 / 3) + summing)


def _parameters(tiling: Tiling) -> Parameters:
    fields = dataclasses.fields(tiling)
    return {f.name: getattr(tiling, f.name) for f in fields if getattr(tiling, f.name) != f.default}
