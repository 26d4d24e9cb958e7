"""What the dense families share."""

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.common.matmul.manifest import Operands, Tiling, manifest
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.gemm import Gemm


def types_of(problem: Gemm) -> Parameters:
    """The parameters that every family starts with."""
    return {"dtype": problem.dtype, "out": problem.out, "bias": int(problem.bias)}


def type_conditions(dtype: str, out: str, bias: int) -> list[str]:
    return [f"dtype == '{dtype}'", f"out.dtype == '{out or dtype}'", "bias" if bias else "not bias"]


def operands(dtype: str, out: str, bias: int) -> Operands:
    return Operands(dtype, dtype, out or dtype, dtype if bias else "")


def portable(dtype: str = "bf16", out: str = "", bias: int = 0, **tiling: int | str) -> Manifest:
    return manifest(operands(dtype, out, bias), Tiling(**tiling), type_conditions(dtype, out, bias))  # type: ignore[arg-type]
