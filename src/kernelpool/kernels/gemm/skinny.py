"""Streams w through small tiles for a few rows of x, and splits K within the one launch."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.common.matmul.space import skinny
from kernelpool.kernels.gemm.describe import operands, portable, types_of
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.target import Target

kernel = portable


def space(problem: Gemm, target: Target) -> Iterator[Parameters]:
    if problem.dtype in HALVES:
        types = types_of(problem)
        yield from (types | tiling for tiling in skinny(problem, operands(**types), target))
