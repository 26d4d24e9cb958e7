"""Dense GEMM."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelpool.dispatch import dispatcher
from kernelpool.kernels.gemm import vendor
from kernelpool.ops.checks import HALVES, require_dtype, require_shape, sum_of_products
from kernelpool.ops.layouts import as_marked, with_layouts
from kernelpool.ops.matrices import as_batch, as_slice, is_sliced, is_transposed, product_shape
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.problem import dtype_name
from kernelpool.runtime.op import TORCH_DTYPES, Binding, Call, Data, Expected, Op, Rewrite, Spec

DType = torch.dtype | None


def gemm(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, out_dtype: DType = None, out: Tensor | None = None
) -> Tensor:
    """`x @ w.T + bias`, as `F.linear`: x [..., K], w [N, K], bias [N]. Batched for x [B, M, K], w [B, N, K].

    The output has the dtype of x, or `out_dtype=torch.float32`.
    """
    return _dispatch((x, as_marked(w), bias, out), (out_dtype,))


def _check(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor | None, out_dtype: DType) -> list[Spec]:
    require_dtype("x", x, (*HALVES, torch.float32, torch.float64))
    require_dtype("w", w, [x.dtype])
    shape = product_shape(x, w)
    if bias is not None:
        require_dtype("bias", bias, [x.dtype])
        require_shape("bias", bias, shape[-1:])
    if out_dtype not in (None, x.dtype, torch.promote_types(x.dtype, torch.float32)):
        raise TypeError(f"out_dtype must be that of x, or torch.float32 for 16-bit x, not {out_dtype}")
    return [Spec(shape, out_dtype or x.dtype)]


def _bind(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor, out_dtype: DType) -> Binding | Rewrite:
    if x.shape[-1] == 0:
        return _bias_alone
    batch = w.shape[0] if w.ndim == 3 else 1
    x3, w3, out3 = (as_batch(tensor, batch) for tensor in (x, w, out))
    if x3 is None or w3 is None or out3 is None:
        return lambda x, w, bias, out, out_dtype: gemm(x.contiguous(), w, bias, out_dtype=out_dtype)
    problem = Gemm(
        m=x3.shape[1],
        n=w3.shape[1],
        k=x3.shape[2],
        b=batch,
        dtype=dtype_name(x.dtype),
        out=dtype_name(out.dtype),
        bias=bias is not None,
        transposed="x" * is_transposed(x3) + "w" * is_transposed(w3),
        sliced=any(map(is_sliced, (x3, w3, out3))) or is_transposed(out3),
    )
    return Binding(problem, {"x": x3, "w": w3, "out": out3})


def _bias_alone(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor | None, out_dtype: DType) -> Tensor:
    zeros = x.new_zeros(product_shape(x, w), dtype=out_dtype)
    return zeros if bias is None else zeros + bias


def _example(problem: Gemm, data: Data) -> Call:
    def operand(name: str, rows: int, terms: int) -> Tensor:
        flipped = name in problem.transposed
        shape = (problem.k, rows) if flipped else (rows, problem.k)
        values = data.values((problem.b, *shape) if problem.b > 1 else shape, problem.dtype, terms=terms)
        values = as_slice(values) if problem.sliced else values
        return values.mT if flipped else values

    bias = data.values((problem.n,), problem.dtype) if problem.bias else None
    tensors = (operand("x", problem.m, 1), operand("w", problem.n, problem.k), bias, None)
    return Call(tensors, (TORCH_DTYPES.get(problem.out),))


def _reference(x: Tensor, w: Tensor, bias: Tensor | None, out: Any, out_dtype: DType) -> list[Expected]:
    left, right = x.double(), w.double().mT
    value, magnitude = left @ right, left.abs() @ right.abs()
    if bias is not None:
        value, magnitude = value + bias, magnitude + bias.abs()
    return [sum_of_products(value, magnitude, x.shape[-1], out_dtype or x.dtype)]


def _backward(
    gradient: Tensor, x: Tensor, w: Tensor, bias: Tensor | None, out_dtype: DType
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows = gradient.reshape(x.shape[:-1].numel(), w.shape[-2])
    of_bias = None if bias is None else rows.sum(0).to(x.dtype)
    gradient = gradient.to(x.dtype)
    if w.ndim == 3:
        return gradient @ w, gradient.mT @ x, of_bias
    return gradient @ w, rows.to(x.dtype).T @ x.reshape(rows.shape[0], x.shape[-1]), of_bias


def _peers(problem: Gemm) -> dict[str, Callable[..., Callable[[], Tensor]]]:
    def batched(x: Tensor, w: Tensor, bias: Tensor, *rest: Any) -> Tensor:
        return torch.baddbmm(bias, x, w.mT)

    plain: Any = batched if problem.b > 1 and problem.bias and not problem.out else vendor.linear

    def through_lt(*flat: Any) -> Tensor:
        before = torch.backends.cuda.preferred_blas_library()
        torch.backends.cuda.preferred_blas_library("cublaslt")
        try:
            return plain(*flat)
        finally:
            torch.backends.cuda.preferred_blas_library(before)

    ways = {"cublas": plain, "cublaslt": through_lt} if torch.cuda.is_available() else {"blas": plain}
    return {name: functools.partial(functools.partial, way) for name, way in ways.items()}


OP = Op(
    problem=Gemm,
    inputs=("x", "w", "bias"),
    outputs=("out",),
    options={"out_dtype": "ScalarType?"},
    check=_check,
    bind=_bind,
    example=_example,
    reference=_reference,
    peers=_peers,
    samples=(
        Gemm(m=1, n=67, k=1096, bias=True),
        Gemm(m=7, n=104, k=1160, dtype="fp16", out="fp32"),
        Gemm(m=139, n=136, k=200, b=2, bias=True),
        Gemm(m=33, n=37, k=53, transposed="w", sliced=True),
        Gemm(m=37, n=72, k=331, b=2, bias=True, sliced=True),
        Gemm(m=1, n=37, k=1099, dtype="fp16"),
        Gemm(m=5, n=48, k=96, w_layout="shuffled"),
    ),
    is_exact=lambda problem: True,
    autocast=("x", "w", "bias"),
    backward=_backward,
)
OP = with_layouts(OP, "w")
_dispatch = dispatcher(OP)
