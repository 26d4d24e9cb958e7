"""cuBLAS's blockwise kernel, through torch."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from kernelpool.kernels.common.describe import Parameters, vectorisable
from kernelpool.manifest import CallableKernel
from kernelpool.problem import Problem
from kernelpool.target import Target

_LEAST_CUDA = (12, 9)


def is_available() -> bool:
    return tuple(map(int, (torch.version.cuda or "0").split("."))) >= _LEAST_CUDA


def arrange(x_scale: Tensor, w_scale: Tensor) -> tuple[Tensor, Tensor]:
    """cuBLAS takes x's scales column-major, and w's with each row padded to a multiple of four."""
    padded = functional.pad(w_scale, (0, spare)) if (spare := -w_scale.shape[1] % 4) else w_scale.contiguous()
    return x_scale.T.contiguous().T, padded.T


def multiply(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Matrices, with their scales arranged."""
    of_x, of_w = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128
    return functional.scaled_mm(x, w.T, x_scale, of_x, w_scale, of_w, output_dtype=out_dtype)


def linear(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    rows, w, x_scale, w_scale = (tensor.flatten(0, -2) for tensor in (x, w, x_scale, w_scale))
    return multiply(rows, w, *arrange(x_scale, w_scale), out_dtype).view(*x.shape[:-1], -1)


def kernel() -> CallableKernel:
    requires = (
        "q == 'fp8'",
        "wq == ''",
        "b == 1",
        "m % 4 == 0",
        "n % 128 == 0",
        "k % 128 == 0",
        "min(n, k) > 128",
        *vectorisable("x", "fp8", 3),
        *vectorisable("w", "fp8", 3),
        "min(x.stride1, w.stride1) >= k",
        "out.dtype != 'fp16'",
        "min(x_scale.align, w_scale.align) == 16",
    )
    return CallableKernel(function=linear, requires=requires)


def space(problem: Problem, target: Target) -> Iterator[Parameters]:
    if is_available():
        yield {}
