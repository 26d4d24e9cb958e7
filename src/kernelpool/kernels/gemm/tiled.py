"""A block for each large tile of the output, on any strides."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.common.matmul.space import tiled
from kernelpool.kernels.gemm.describe import operands, portable, types_of
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.target import Target

kernel = portable


def space(problem: Gemm, target: Target) -> Iterator[Parameters]:
    if problem.dtype in HALVES:
        types = types_of(problem)
        yield from (types | tiling for tiling in tiled(problem, operands(**types), target))
