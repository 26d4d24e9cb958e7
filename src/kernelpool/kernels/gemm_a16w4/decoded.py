"""Torch alone: decode the weights, then the dense GEMM. It serves the CPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernelpool.formats import mxfp4
from kernelpool.kernels.common.describe import Parameters
from kernelpool.manifest import CallableKernel
from kernelpool.problem import Problem
from kernelpool.target import Target

_MOST_DECODED = 1 << 24  # values at a time, which bounds the memory that a call takes


def linear(x: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    total = product(x.float(), w, w_scale)
    return (total if bias is None else total.add_(bias)).to(x.dtype)


def product(x: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
    """In fp32, because fp16 lacks the range of the scales."""
    rows = max(1, _MOST_DECODED // max(1, x.shape[-1]))
    parts = zip(w.view(torch.uint8).split(rows), w_scale.view(torch.uint8).split(rows), strict=True)
    return torch.cat([x @ mxfp4.decode(*part).T for part in parts], -1)


def kernel() -> CallableKernel:
    return CallableKernel(function=linear)


def space(problem: Problem, target: Target) -> Iterator[Parameters]:
    yield {}
