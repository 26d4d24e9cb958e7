"""The vendor's fp8 kernels, through `torch._scaled_mm` without fast accumulation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernelpool.kernels import HAS_FP8_UNIT
from kernelpool.kernels.common.describe import Parameters, vectorisable
from kernelpool.manifest import CallableKernel
from kernelpool.ops.schemas.dtypes import FP8
from kernelpool.ops.schemas.gemm_a8w8 import GemmA8W8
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
    rows = x.reshape(-1, x.shape[-1])
    if x_scale.numel() == w_scale.numel() == 1:
        scales = x_scale.reshape(()), w_scale.reshape(())
    else:
        scales = _for_each(x_scale, len(rows))[:, None], _for_each(w_scale, w.shape[-2])[None, :]
    product = torch._scaled_mm(rows, w.reshape(w.shape[-2:]).T, *scales, bias=bias, out_dtype=out_dtype)
    return product.view(*x.shape[:-1], -1)


def _for_each(scale: Tensor, rows: int) -> Tensor:
    return scale.reshape(-1).expand(rows).contiguous()


def kernel(q: str = "fp8") -> CallableKernel:
    requires = (
        f"q == '{q}'",
        "wq == ''",
        "b == 1",
        "k % 16 == 0",
        "n % 16 == 0",
        HAS_FP8_UNIT[q],
        "out.dtype == 'bf16'",
        "not bias or (bias_dtype == '' and bias.align == 16 and bias.stride0 == 1)",
        *vectorisable("x", q, 3),
        *vectorisable("w", q, 3),
        "min(x.stride1, w.stride1) >= k",
        "min(x_scale.align, w_scale.align) == 16",
    )
    return CallableKernel(function=linear, requires=requires)


def space(problem: GemmA8W8, target: Target) -> Iterator[Parameters]:
    if problem.q in FP8:
        yield {"q": problem.q}
