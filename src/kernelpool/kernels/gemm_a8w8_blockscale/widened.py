"""The CPU's fp32 BLAS, on copies that are widened and scaled."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernelpool.formats.eight_bits import spread
from kernelpool.kernels.common.describe import Parameters
from kernelpool.manifest import CallableKernel
from kernelpool.problem import Problem
from kernelpool.target import Target


def linear(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    left = x.float().mul_(spread(x_scale, "1x128", x.shape))
    return (left @ w.float().mul_(spread(w_scale, "128x128", w.shape)).mT).to(out_dtype)


def kernel() -> CallableKernel:
    return CallableKernel(function=linear)


def space(problem: Problem, target: Target) -> Iterator[Parameters]:
    yield {}
