"""The CPU's fp32 BLAS on widened copies, which wins where the CPU has no 16-bit arithmetic."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernelpool.kernels.common.describe import Parameters
from kernelpool.manifest import CallableKernel
from kernelpool.problem import Problem
from kernelpool.target import Target


def linear(
    x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    product = x.float() @ w.float().mT
    return (product if bias is None else product.add_(bias)).to(out_dtype or x.dtype)


def kernel() -> CallableKernel:
    return CallableKernel(function=linear, requires=("dtype in ('bf16', 'fp16')",))


def space(problem: Problem, target: Target) -> Iterator[Parameters]:
    yield {}
