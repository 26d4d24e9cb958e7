"""What the two 8-bit GEMMs share."""

import math
from typing import Any

import torch
from torch import Tensor

from kernelpool.ops.checks import FLOATS, FP8, require_among, require_dtype, sum_of_products
from kernelpool.ops.matrices import as_batch, as_slice, is_sliced, is_transposed, product_shape
from kernelpool.ops.schemas.gemm_a8w8 import EightBitGemm
from kernelpool.ops.schemas.gemm_a8w8_blockscale import blocks
from kernelpool.problem import dtype_name
from kernelpool.runtime.op import Data, Expected, Spec


def check_product(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out_dtype: torch.dtype) -> Spec:
    require_dtype("w", w, FP8 if x.dtype in FP8 else [x.dtype])
    require_dtype("x_scale", x_scale, [torch.float32])
    require_dtype("w_scale", w_scale, [torch.float32])
    require_among("out_dtype", out_dtype, FLOATS)
    return Spec(product_shape(x, w), out_dtype)


def batched(**tensors: Tensor) -> dict[str, Tensor] | None:
    """Each as [B, rows, columns], or None where the leading dimensions of one cannot be merged."""
    batch = tensors["w"].shape[0] if tensors["w"].ndim == 3 else 1
    views = {name: view for name, tensor in tensors.items() if (view := as_batch(tensor, batch)) is not None}
    return views if len(views) == len(tensors) else None


def shared_fields(views: dict[str, Tensor]) -> dict[str, Any]:
    x, w, out = views["x"], views["w"], views["out"]
    return {
        **dict(zip("bmk", x.shape, strict=True), n=w.shape[1]),
        "q": dtype_name(x.dtype),
        "wq": dtype_name(w.dtype),
        "out": dtype_name(out.dtype),
        "transposed": "x" * is_transposed(x) + "w" * is_transposed(w),
        "sliced": any(map(is_sliced, (x, w, out))) or is_transposed(out),
    }


def shaped(problem: EightBitGemm, rows: int, columns: int) -> tuple[int, ...]:
    return (problem.b, rows, columns) if problem.b > 1 else (rows, columns)


def operands(problem: EightBitGemm, data: Data, sparsity: int = 1) -> tuple[Tensor, Tensor]:
    """`sparsity` thins an exact w, for sums whose terms have scales of their own."""

    def operand(name: str, dtype: str, rows: int, terms: int) -> Tensor:
        flipped = name in problem.transposed
        shape = shaped(problem, problem.k, rows) if flipped else shaped(problem, rows, problem.k)
        values = data.values(shape, dtype, terms=terms)
        values = as_slice(values) if problem.sliced else values
        return values.mT if flipped else values

    x = operand("x", problem.q, problem.m, 1)
    return x, operand("w", problem.w_dtype, problem.n, sparsity * problem.k)


def expected(left: Tensor, right: Tensor, bias: Tensor | None, q: torch.dtype, out: torch.dtype) -> Expected:
    """From operands that are scaled and in fp64."""
    value, magnitude = left @ right.mT, left.abs() @ right.abs().mT
    # An fp8 unit keeps about 14 bits over each run of 128 products. Between runs, errors add at random.
    coarse = 2.0**-9 / math.sqrt(max(blocks(left.shape[-1]), 1)) * magnitude if q in FP8 else 0.0
    if bias is not None:
        value, magnitude = value + bias, magnitude + bias.abs()
    # The scales are two more roundings of each term.
    return Expected(value, sum_of_products(value, magnitude, left.shape[-1] + 2, out).bound + coarse)
