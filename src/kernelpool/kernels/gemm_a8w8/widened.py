"""torch's fp32 product of widened copies: for the CPU, and for int8 sums too long for 32 bits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernelpool.kernels.common.describe import Parameters
from kernelpool.manifest import CallableKernel
from kernelpool.problem import Problem
from kernelpool.target import Target


def linear(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    product = (x.float() @ w.float().mT).mul_(x_scale.reshape(()) if x_scale.numel() == 1 else x_scale)
    product.mul_(
        w_scale.reshape(()) if w_scale.numel() == 1 else w_scale.mT if w.ndim == 3 else w_scale[:, 0]
    )
    return (product if bias is None else product.add_(bias)).to(out_dtype)


def kernel() -> CallableKernel:
    return CallableKernel(function=linear)


def space(problem: Problem, target: Target) -> Iterator[Parameters]:
    yield {}
