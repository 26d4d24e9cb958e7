"""AITER's GEMM tables, tuned or not."""

from collections.abc import Mapping

from kernelpool.problem import Problem, dtype_name
from kernelpool.shapes.found import make, truth, whole, wholes


def gemm_problem(cells: Mapping[str, str]) -> Problem:
    dtype, out = (dtype_name(cells.get(name, "").lower()) for name in ("dtype", "outdtype"))
    sizes = wholes(cells, "mnk")
    return make(
        "gemm", **sizes, b=whole(cells, "b", 1), dtype=dtype or "bf16", out=out, bias=truth(cells, "bias")
    )
