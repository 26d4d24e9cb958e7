"""GEMM whose activations and weights are both MXFP4."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelpool.dispatch import dispatcher
from kernelpool.formats import mxfp4
from kernelpool.kernels.gemm_a4w4 import decoded
from kernelpool.ops.checks import FLOATS, require_among
from kernelpool.ops.layouts import as_marked, with_layouts
from kernelpool.ops.matrices import product_shape
from kernelpool.ops.mxfp4 import (
    any_sliced,
    as_matrices,
    example_operand,
    expected_product,
    require_mxfp4,
    require_mxfp4_weight,
)
from kernelpool.ops.schemas.gemm_a4w4 import GemmA4W4
from kernelpool.problem import dtype_name
from kernelpool.runtime.op import TORCH_DTYPES, Binding, Call, Data, Expected, Op, Rewrite, Spec


def gemm_a4w4(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ w.T` for MXFP4 x [..., K/2] and w [N, K/2], with e8m0 scales [..., K/32] and [N, K/32].

    MXFP4 is uint8 or torch's own dtypes; w and both scales may also be as `prepack` returns them.
    """
    if getattr(x, "is_shuffled", False):
        raise ValueError("x is marked is_shuffled, and only w may be shuffled")
    return _dispatch((x, as_marked(w), x_scale, w_scale, out), (out_dtype,))


def _check(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Any, out_dtype: torch.dtype
) -> list[Spec]:
    require_mxfp4("x", x, x_scale)
    require_mxfp4_weight(w, w_scale)
    require_among("out_dtype", out_dtype, FLOATS)
    return [Spec(product_shape(x, w), out_dtype)]


def _bind(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Tensor, out_dtype: torch.dtype
) -> Binding | Rewrite:
    if x.shape[-1] == 0:
        return decoded.linear
    if not (views := as_matrices(x=x, w=w, x_scale=x_scale, w_scale=w_scale, out=out)):
        return _on_contiguous
    (m, n), k = views["out"].shape, 2 * x.shape[-1]
    return Binding(GemmA4W4(m, n, k, any_sliced(views), out=dtype_name(out_dtype)), views)


def _on_contiguous(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Any, out_dtype: torch.dtype
) -> Tensor:
    x, x_scale = (tensor.view(torch.uint8).contiguous() for tensor in (x, x_scale))
    return gemm_a4w4(x, w, x_scale, w_scale, out_dtype=out_dtype)


def _example(problem: GemmA4W4, data: Data) -> Call:
    x, x_scale = example_operand(data, (problem.m, problem.k), sliced=problem.sliced)
    w, w_scale = example_operand(data, (problem.n, problem.k), terms=problem.k, sliced=problem.sliced)
    return Call((x, w, x_scale, w_scale, None), (TORCH_DTYPES[problem.out],))


def _reference(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Any, out_dtype: torch.dtype
) -> list[Expected]:
    return [expected_product(mxfp4.decode(x, x_scale), w, w_scale, None, out_dtype)]


def _on_decoded_operands(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Any, out_dtype: torch.dtype
) -> Callable[[], Tensor]:
    operands = (mxfp4.decode(*pair, torch.bfloat16).to(out_dtype) for pair in ((x, x_scale), (w, w_scale)))
    return functools.partial(torch.nn.functional.linear, *operands)


OP = Op(
    problem=GemmA4W4,
    inputs=("x", "w", "x_scale", "w_scale"),
    outputs=("out",),
    options={"out_dtype": "ScalarType"},
    check=_check,
    bind=_bind,
    example=_example,
    reference=_reference,
    peers=lambda problem: {"cublas-on-bf16-operands": _on_decoded_operands},
    samples=(
        GemmA4W4(m=3, n=67, k=1184, out="fp32"),
        GemmA4W4(m=131, n=136, k=352, w_layout="paired"),
        GemmA4W4(m=5, n=37, k=96, out="fp16", sliced=True),
        GemmA4W4(m=9, n=48, k=288, w_layout="shuffled", w_scale_layout="shuffled", x_scale_layout="shuffled"),
    ),
    is_exact=lambda problem: True,
)
OP = with_layouts(OP, "w")
_dispatch = dispatcher(OP)
