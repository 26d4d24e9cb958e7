"""cuBLASLt where it suits the call, and otherwise torch's BLAS: cuBLAS, hipBLASLt or the CPU's."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.gemm import cublaslt, widened
from kernelpool.manifest import CallableKernel
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.target import Target

_RACED_RANKS = 4


def linear(
    x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    if out_dtype in (None, x.dtype):
        if w.ndim == 3:
            if bias is None:
                return torch.bmm(x, w.mT)
            if x.is_cuda and x.itemsize == 2:  # cuBLAS may round the product before it adds the bias
                return linear(x, w, bias, None, torch.float32).to(x.dtype)
            return torch.baddbmm(bias, x, w.mT)
        if bias is None or x.ndim == 2:
            return torch.nn.functional.linear(x, w, bias)
        # On other x, torch rounds the product before it adds the bias.
        return torch.addmm(bias, x.reshape(-1, x.shape[-1]), w.T).view(*x.shape[:-1], -1)
    if not x.is_cuda:
        return widened.linear(x, w, bias, out, out_dtype)
    if w.ndim == 3:
        product = torch.bmm(x, w.mT, torch.float32)
    else:
        product = torch.mm(x.reshape(-1, x.shape[-1]), w.T, torch.float32).view(*x.shape[:-1], -1)
    return product if bias is None else product.add_(bias)


def linear_through_fp32(x: Tensor, w: Tensor, bias: Tensor | None, *outputs: object) -> Tensor:
    return linear(x, w, bias, None, torch.float32).to(x.dtype)


def kernel(through_fp32: int = 0, workspace: int = 1, rank: int = 0) -> CallableKernel:
    """For cuBLASLt, `workspace` is a limit in MiB, and `rank` a place in its own order of algorithms."""
    if through_fp32:
        return CallableKernel(function=linear_through_fp32, requires=("out.dtype in ('bf16', 'fp16')",))
    return CallableKernel(function=linear, bind=functools.partial(cublaslt.bind, workspace << 20, rank))


def space(problem: Gemm, target: Target) -> Iterator[Parameters]:
    # On unaligned operands, cuBLAS may split K and round each part to the output's type.
    is_unaligned = problem.has_unaligned_inputs or problem.n % 8 > 0
    is_narrow = target.vendor == "nvidia" and problem.out_dtype in ("bf16", "fp16")
    if is_narrow and is_unaligned:
        yield {"through_fp32": 1}
    elif target.vendor == "nvidia" and problem.dtype in HALVES and (is_narrow or not problem.bias):
        # With more workspace, cuBLASLt splits K among more blocks. That pays on small, deep products.
        is_deep = problem.k >= 8192 and problem.n <= 2560 and problem.b * problem.m * problem.n <= 1_200_000
        for rank, workspace in itertools.product(range(_RACED_RANKS), (32, 1) if is_deep else (1, 32)):
            yield {"workspace": workspace, "rank": rank}
    else:
        yield {}
