"""GEMM with MXFP4 weights and 16-bit activations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelpool.dispatch import dispatcher
from kernelpool.formats import mxfp4
from kernelpool.kernels.gemm_a16w4 import decoded
from kernelpool.ops.checks import HALVES, require_dtype, require_shape
from kernelpool.ops.layouts import as_marked, with_layouts
from kernelpool.ops.matrices import as_slice, product_shape
from kernelpool.ops.mxfp4 import (
    any_sliced,
    as_matrices,
    example_operand,
    expected_product,
    require_mxfp4_weight,
)
from kernelpool.ops.schemas.gemm_a16w4 import GemmA16W4
from kernelpool.problem import dtype_name
from kernelpool.runtime.op import Binding, Call, Data, Expected, Op, Rewrite, Spec


def gemm_a16w4(
    x: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`x @ w.T + bias` for bf16 or fp16 x [..., K] and MXFP4 w [N, K/2] with e8m0 scales [N, K/32].

    MXFP4 is uint8 or torch's own dtypes, plain or as `prepack` returns it. The output has the dtype of x.
    """
    return _dispatch((x, as_marked(w), w_scale, bias, out), ())


def _check(x: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None, out: Tensor | None) -> list[Spec]:
    require_dtype("x", x, HALVES)
    require_mxfp4_weight(w, w_scale)
    shape = product_shape(x, w, w_packing=2)
    if bias is not None:
        require_dtype("bias", bias, [x.dtype])
        require_shape("bias", bias, shape[-1:])
    return [Spec(shape, x.dtype)]


def _bind(x: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None, out: Tensor) -> Binding | Rewrite:
    if x.shape[-1] == 0:
        return decoded.linear
    if not (views := as_matrices(x=x, w=w, w_scale=w_scale, out=out)):
        return lambda x, w, w_scale, bias, out: gemm_a16w4(x.contiguous(), w, w_scale, bias)
    (m, k), n = views["x"].shape, w.shape[0]
    problem = GemmA16W4(m, n, k, any_sliced(views), dtype=dtype_name(x.dtype), bias=bias is not None)
    return Binding(problem, views)


def _example(problem: GemmA16W4, data: Data) -> Call:
    x = data.values((problem.m, problem.k), problem.dtype)
    w, w_scale = example_operand(data, (problem.n, problem.k), terms=problem.k, sliced=problem.sliced)
    bias = data.values((problem.n,), problem.dtype) if problem.bias else None
    return Call((as_slice(x) if problem.sliced else x, w, w_scale, bias, None), ())


def _reference(x: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None, out: Any) -> list[Expected]:
    return [expected_product(x, w, w_scale, bias, x.dtype)]


def _backward(
    gradient: Tensor, x: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None
) -> tuple[Tensor, None, None, Tensor | None]:
    of_x = (gradient.float() @ mxfp4.decode(w, w_scale)).to(x.dtype)
    return of_x, None, None, None if bias is None else gradient.sum_to_size(bias.shape)


def _on_decoded_weights(
    x: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None, out: Any
) -> Callable[[], Tensor]:
    return functools.partial(
        torch.nn.functional.linear, x, mxfp4.decode(w, w_scale, torch.bfloat16).to(x.dtype), bias
    )


OP = Op(
    problem=GemmA16W4,
    inputs=("x", "w", "w_scale", "bias"),
    outputs=("out",),
    options={},
    check=_check,
    bind=_bind,
    example=_example,
    reference=_reference,
    peers=lambda problem: {"cublas-on-bf16-weights": _on_decoded_weights},
    samples=(
        GemmA16W4(m=3, n=67, k=1184, bias=True),
        GemmA16W4(m=131, n=136, k=352, w_layout="paired"),
        GemmA16W4(m=5, n=37, k=96, dtype="fp16", sliced=True),
        GemmA16W4(m=9, n=48, k=288, w_layout="shuffled", w_scale_layout="shuffled"),
    ),
    is_exact=lambda problem: True,
    autocast=("x", "bias"),
    backward=_backward,
)
OP = with_layouts(OP, "w")
_dispatch = dispatcher(OP)
