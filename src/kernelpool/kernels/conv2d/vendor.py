"""cuDNN, MIOpen or the CPU's library, through torch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernelpool.kernels.common.describe import Parameters
from kernelpool.manifest import CallableKernel
from kernelpool.problem import Problem
from kernelpool.target import Target


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, same, groups = options
    return torch.nn.functional.conv2d(x, w, bias, stride, "same" if same else padding, dilation, groups)


def convolve_searched(x: Tensor, *rest: Any) -> Tensor:
    """With `cudnn.benchmark`, under which the library times its own algorithms at a shape's first call."""
    # Torch keeps the first algorithm that it chose for a shape, however it chose it, but keeps one for each
    # setting of TF32. That setting means nothing to 16-bit types, so here it keeps the two choices apart.
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=x.dtype == torch.float32):
        return convolve(x, *rest)


def kernel() -> CallableKernel:
    return CallableKernel(function=convolve)


def space(problem: Problem, target: Target) -> Iterator[Parameters]:
    yield {}
