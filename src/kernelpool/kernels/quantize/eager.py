"""Torch alone, in several passes. It serves the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernelpool.formats import eight_bits, mxfp4
from kernelpool.kernels.common.describe import Parameters
from kernelpool.manifest import CallableKernel
from kernelpool.problem import Problem
from kernelpool.target import Target


def encode(
    x: Tensor, q: Any, scale: Any, scheme: str, dtype: torch.dtype, rounding: str
) -> tuple[Tensor, Tensor]:
    if scheme != "mxfp4":
        return eight_bits.encode(x, scheme, dtype)
    data, scales = mxfp4.encode(x, rounding)
    return data.view(dtype), scales.view(mxfp4.SCALE_DTYPE_OF[dtype])


def kernel() -> CallableKernel:
    return CallableKernel(function=encode)


def space(problem: Problem, target: Target) -> Iterator[Parameters]:
    yield {}
