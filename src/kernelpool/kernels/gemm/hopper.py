"""Hopper's warp-specialised kernel."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.common.hopper.geometry import Tiling
from kernelpool.kernels.common.hopper.manifest import manifest
from kernelpool.kernels.common.hopper.space import tilings
from kernelpool.kernels.gemm.describe import operands, type_conditions, types_of
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.target import Target


def kernel(dtype: str = "bf16", out: str = "", bias: int = 0, **tiling: int) -> Manifest:
    return manifest(operands(dtype, out, bias), Tiling(**tiling), type_conditions(dtype, out, bias))


def space(problem: Gemm, target: Target) -> Iterator[Parameters]:
    if problem.dtype in HALVES:
        types = types_of(problem)
        yield from (types | tiling for tiling in tilings(problem, operands(**types), target))
