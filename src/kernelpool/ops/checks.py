"""Argument checks and error bounds that several ops share."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from kernelpool.runtime.op import Expected

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def require_dtype(name: str, tensor: Tensor | None, allowed: Collection[torch.dtype]) -> None:
    if tensor is None:
        raise TypeError(f"{name} must be a tensor, not None")
    require_among(name, tensor.dtype, allowed)


def require_among(name: str, dtype: torch.dtype, allowed: Collection[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {dtype}")


def require_shape(name: str, tensor: Tensor, *allowed: Sequence[int]) -> None:
    if not any(tuple(tensor.shape) == tuple(shape) for shape in allowed):
        shapes = " or ".join(str(tuple(shape)) for shape in allowed)
        raise ValueError(f"{name} must have shape {shapes}, not {tuple(tensor.shape)}")


def step_at(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between the numbers of a floating-point dtype at these values."""
    limits = torch.finfo(dtype)
    sizes = values.abs().clamp(min=limits.tiny)
    return limits.eps * sizes / (2 * sizes.frexp().mantissa)


def sum_of_products(value: Tensor, magnitude: Tensor, terms: int, dtype: torch.dtype) -> Expected:
    """Bound a sum in fp32 that is then rounded to `dtype`. `magnitude` sums the terms' absolute values.

    The factor 2^-22 allows for matrix units that truncate as they accumulate.
    """
    limits = torch.finfo(dtype)
    rounding = limits.eps * value.abs().clamp(min=limits.tiny)
    return Expected(value, rounding + math.sqrt(terms) * 2.0**-22 * magnitude)
