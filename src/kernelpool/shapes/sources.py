"""Recognising a shape source by its content."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelpool.home import BUNDLED
from kernelpool.problem import Problem, parse_problem
from kernelpool.shapes import aiter
from kernelpool.shapes.found import ShapeList
from kernelpool.tables import format_table, read_table


def read_problems(
    paths: Iterable[str | Path],
    *,
    op: str | None = None,
    tp: int = 1,
    quant: str | None = None,
    tokens: Sequence[int] | None = None,
) -> ShapeList:
    found = ShapeList()
    for path in map(Path, paths):
        if not path.exists() and (BUNDLED / f"{path}.csv").exists():
            path = BUNDLED / f"{path}.csv"
        for row in read_table(
            path, lambda c: c >= {"op", "sizes"} or c >= {"m", "n", "k"}, "op,sizes or M,N,K"
        ):
            if "sizes" in row.cells:
                found.read(row.place, parse_problem, row.cells["op"], row.cells["sizes"])
            else:
                found.read(row.place, aiter.gemm_problem, row.cells)
    return found


def format_problems(problems: Iterable[Problem]) -> str:
    return format_table(("op", "sizes"), ((problem.op, problem.sizes) for problem in problems))
