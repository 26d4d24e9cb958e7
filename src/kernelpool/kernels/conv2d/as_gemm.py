"""Seeing a convolution as Hopper's GEMM, which takes x [B, M, K], w [B, N, K] and out [B, M, N]."""

from typing import NamedTuple

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.common.restating import tensor_facts
from kernelpool.kernels.gemm import hopper
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.target import Target


class Strides(NamedTuple):
    matrix: str
    row: str


def gemm_facts(batches: str, m: str, **strides: Strides) -> dict[str, str]:
    """For `restated`. N is a group's filters and K its channels, which are each tensor's last axis."""
    meanings = {"b": batches, "m": m, "n": "kg", "k": "cg"}
    for tensor, shape in {"x": (m, "cg"), "w": ("kg", "cg"), "out": (m, "kg")}.items():
        meanings |= tensor_facts(tensor, (batches, *shape), (*strides[tensor], f"{tensor}.stride3"))
    return meanings


def gemm_tilings(problem: Conv, target: Target, batches: int, terms: int) -> list[Parameters]:
    """Those that the GEMM would race, if the batches shared out the outputs and each summed so many terms."""
    rows = problem.pixels * problem.g // batches
    gemm = Gemm(rows, problem.kg, terms, batches, problem.dtype, bias=problem.bias)
    return [without(tiling, "out") for tiling in hopper.space(gemm, target)]


def without(parameters: Parameters, *names: str) -> Parameters:
    return {name: value for name, value in parameters.items() if name not in names}
