"""Torch alone: decode both operands, then the dense GEMM."""

import torch
from torch import Tensor

from kernelpool.formats import mxfp4
from kernelpool.kernels.gemm_a16w4.decoded import product, space
from kernelpool.manifest import CallableKernel

__all__ = ["kernel", "linear", "space"]


def linear(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    return product(mxfp4.decode(x, x_scale), w, w_scale).to(out_dtype)


def kernel() -> CallableKernel:
    return CallableKernel(function=linear)
