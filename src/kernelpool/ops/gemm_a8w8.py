"""int8 or fp8 GEMM with a scale for each row, or for each tensor."""

from typing import Any

import torch
from torch import Tensor

from kernelpool.dispatch import dispatcher
from kernelpool.kernels.gemm_a8w8 import vendor, widened
from kernelpool.ops import eight_bits
from kernelpool.ops.checks import FLOATS, FP8, require_dtype, require_shape
from kernelpool.ops.layouts import as_marked, with_layouts
from kernelpool.ops.matrices import product_shape
from kernelpool.ops.peers import Peer, unprepared
from kernelpool.ops.schemas.gemm_a8w8 import MOST_INT8_K, GemmA8W8
from kernelpool.problem import dtype_name
from kernelpool.runtime.op import TORCH_DTYPES, Binding, Call, Data, Expected, Op, Rewrite, Spec

_LEAST_INT_MM_ROWS = 32


def gemm_a8w8(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """`(x * x_scale) @ (w * w_scale).T + bias`: x [..., K], w [N, K], bias [N]. Batched for w [B, N, K].

    x and w are both int8, or each either e4m3 flavour. The fp32 scales are [..., 1] and [N, 1] (batched:
    [B, N, 1]), or have one element.
    """
    return _dispatch((x, as_marked(w), x_scale, w_scale, bias, out), (out_dtype,))


def _check(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    out: Any,
    out_dtype: torch.dtype,
) -> list[Spec]:
    require_dtype("x", x, (torch.int8, *FP8))
    spec = eight_bits.check_product(x, w, x_scale, w_scale, out_dtype)
    for name, scale, operand in (("x_scale", x_scale, x), ("w_scale", w_scale, w)):
        if scale.numel() != 1:
            require_shape(name, scale, (*operand.shape[:-1], 1), (1,))
    if bias is not None:
        require_dtype("bias", bias, FLOATS)
        require_shape("bias", bias, spec.shape[-1:])
    return [spec]


def _for_each_row(scale: Tensor, operand: Tensor) -> Tensor:
    return scale.reshape(()).expand(*operand.shape[:-1], 1) if scale.numel() == 1 else scale


def _bind(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None, out: Tensor, out_dtype: Any
) -> Binding | Rewrite:
    if x.shape[-1] == 0:
        return _bias_alone
    if x.dtype == torch.int8 and x.shape[-1] > MOST_INT8_K:
        return widened.linear
    scales = {"x_scale": _for_each_row(x_scale, x), "w_scale": _for_each_row(w_scale, w)}
    if not (views := eight_bits.batched(x=x, w=w, out=out, **scales)):
        return _on_copies
    # A single row has a single scale either way, and counts as scaled by row.
    shared = (name for name in "xw" if views[f"{name}_scale"].stride(1) == 0 and views[name].shape[1] > 1)
    problem = GemmA8W8(
        **eight_bits.shared_fields(views),
        per_tensor="".join(shared),
        bias=bias is not None,
        bias_dtype="" if bias is None else dtype_name(bias.dtype),
    )
    return Binding(problem, views)


def _bias_alone(
    x: Tensor, w: Tensor, x_scale: Any, w_scale: Any, bias: Any, out: Any, out_dtype: Any
) -> Tensor:
    zeros = x.new_zeros(product_shape(x, w), dtype=out_dtype)
    return zeros if bias is None else zeros.add_(bias)


def _on_copies(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Any, bias: Any, out: Any, out_dtype: Any
) -> Tensor:
    return gemm_a8w8(x.contiguous(), w, x_scale.contiguous(), w_scale, bias, out_dtype=out_dtype)


def _example(problem: GemmA8W8, data: Data) -> Call:
    def scale(name: str, rows: int) -> Tensor:
        shape = (1,) if name in problem.per_tensor else eight_bits.shaped(problem, rows, 1)
        return data.scales(shape, 1 / 128 if problem.q == "int8" else 1 / 2)

    bias = data.values((problem.n,), problem.bias_type) if problem.bias else None
    tensors = (*eight_bits.operands(problem, data), scale("x", problem.m), scale("w", problem.n), bias, None)
    return Call(tensors, (TORCH_DTYPES[problem.out],))


def _reference(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None, out: Any, out_dtype: Any
) -> list[Expected]:
    left, right = x.double() * _for_each_row(x_scale, x), w.double() * _for_each_row(w_scale, w)
    return [eight_bits.expected(left, right, bias, x.dtype, out_dtype)]


def _int_mm(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Any, out_dtype: Any) -> Tensor:
    product = torch._int_mm(x, w.T) * x_scale * w_scale.reshape(1, -1)
    return (product if bias is None else product + bias).to(out_dtype)


def _compiled_int_mm(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Any, out: Any, out_dtype: Any
) -> Any:
    padding = (0, 0, 0, max(_LEAST_INT_MM_ROWS - len(x), 0))
    rows, scales = (torch.nn.functional.pad(tensor, padding) for tensor in (x, _for_each_row(x_scale, x)))
    compiled = torch.compile(_int_mm, dynamic=False)
    return lambda: compiled(rows, w, scales, w_scale, bias, out_dtype)[: len(x)]


def _peers(problem: GemmA8W8) -> dict[str, Peer]:
    is_plain = problem.b == 1 and not (problem.wq or problem.transposed or problem.sliced)
    if not (torch.cuda.is_available() and is_plain and problem.n % 16 == problem.k % 16 == 0):
        return {"widened": unprepared(widened.linear)}
    if problem.q == "int8":
        return {"int_mm+compile": _compiled_int_mm}
    return {"scaled_mm": unprepared(vendor.linear)}


OP = Op(
    problem=GemmA8W8,
    inputs=("x", "w", "x_scale", "w_scale", "bias"),
    outputs=("out",),
    options={"out_dtype": "ScalarType"},
    check=_check,
    bind=_bind,
    example=_example,
    reference=_reference,
    peers=_peers,
    samples=(
        GemmA8W8(m=3, n=80, k=1104, bias=True),
        GemmA8W8(m=139, n=136, k=272, b=2, q="int8", out="fp32", bias=True, bias_dtype="fp16"),
        GemmA8W8(m=20, n=48, k=160, q="fp8fnuz", out="fp16", per_tensor="xw"),
        GemmA8W8(m=33, n=37, k=53, wq="fp8fnuz", transposed="w", sliced=True, per_tensor="w"),
        GemmA8W8(m=5, n=48, k=96, q="int8", w_layout="shuffled"),
    ),
    is_exact=lambda problem: True,
)
OP = with_layouts(OP, "w")
_dispatch = dispatcher(OP)
