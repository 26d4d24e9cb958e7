"""fp8 GEMM with a scale for each 1x128 block of x and each 128x128 block of w."""

from typing import Any

import torch
from torch import Tensor

from kernelpool.dispatch import dispatcher
from kernelpool.formats.eight_bits import spread
from kernelpool.kernels.gemm_a8w8_blockscale import vendor, widened
from kernelpool.ops import eight_bits
from kernelpool.ops.checks import FP8, require_dtype, require_shape
from kernelpool.ops.layouts import as_marked, with_layouts
from kernelpool.ops.matrices import is_transposed, product_shape
from kernelpool.ops.peers import Peer, unprepared
from kernelpool.ops.schemas.gemm_a8w8_blockscale import BLOCK, GemmBlockscale, blocks
from kernelpool.runtime.op import TORCH_DTYPES, Binding, Call, Data, Expected, Op, Rewrite, Spec


def gemm_a8w8_blockscale(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ w.T`, each block times its scale: x [..., K], w [N, K]. Batched for x [B, M, K], w [B, N, K].

    x and w are each either e4m3 flavour. The fp32 scales are [..., K/128] and [N/128, K/128], rounded up,
    with any strides.
    """
    return _dispatch((x, as_marked(w), x_scale, w_scale, out), (out_dtype,))


def _check(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Any, out_dtype: Any) -> list[Spec]:
    require_dtype("x", x, FP8)
    spec = eight_bits.check_product(x, w, x_scale, w_scale, out_dtype)
    require_shape("x_scale", x_scale, (*x.shape[:-1], blocks(x.shape[-1])))
    require_shape("w_scale", w_scale, (*w.shape[:-2], *map(blocks, w.shape[-2:])))
    return [spec]


def _bind(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Tensor, out_dtype: Any
) -> Binding | Rewrite:
    if x.shape[-1] == 0:
        return lambda x, w, *_: x.new_zeros(product_shape(x, w), dtype=out_dtype)
    if not (views := eight_bits.batched(x=x, w=w, x_scale=x_scale, w_scale=w_scale, out=out)):
        return _on_copies
    problem = GemmBlockscale(**eight_bits.shared_fields(views), column_scales=is_transposed(views["x_scale"]))
    return Binding(problem, views)


def _on_copies(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Any, out_dtype: Any) -> Tensor:
    return gemm_a8w8_blockscale(x.contiguous(), w, x_scale.contiguous(), w_scale, out_dtype=out_dtype)


def _example(problem: GemmBlockscale, data: Data) -> Call:
    x_scale = data.scales(eight_bits.shaped(problem, problem.m, blocks(problem.k)), 1 / 2)
    w_scale = data.scales(eight_bits.shaped(problem, blocks(problem.n), blocks(problem.k)), 1 / 2)
    x_scale = x_scale.mT.contiguous().mT if problem.column_scales else x_scale
    x, w = eight_bits.operands(problem, data, sparsity=48)
    return Call((x, w, x_scale, w_scale, None), (TORCH_DTYPES[problem.out],))


def _reference(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Any, out_dtype: Any
) -> list[Expected]:
    left = x.double() * spread(x_scale, "1x128", x.shape)
    right = w.double() * spread(w_scale, "128x128", w.shape)
    return [eight_bits.expected(left, right, None, x.dtype, out_dtype)]


def _cublas(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, out: Any, out_dtype: Any) -> Any:
    padding = (0, 0, 0, -len(x) % 4)
    rows = torch.nn.functional.pad(x.view(torch.uint8), padding).view(x.dtype)
    scales = vendor.arrange(torch.nn.functional.pad(x_scale, padding), w_scale)
    return lambda: vendor.multiply(rows, w, *scales, out_dtype)[: len(x)]


def _peers(problem: GemmBlockscale) -> dict[str, Peer]:
    is_plain = (
        problem.b == 1
        and problem.q == problem.w_dtype == "fp8"
        and not (problem.transposed or problem.sliced)
    )
    is_hopper = (
        torch.cuda.is_available() and vendor.is_available() and torch.cuda.get_device_capability()[0] == 9
    )
    if is_plain and is_hopper and problem.n % BLOCK == problem.k % BLOCK == 0:
        return {"cublas-blockwise": _cublas}
    return {"widened": unprepared(widened.linear)}


OP = Op(
    problem=GemmBlockscale,
    inputs=("x", "w", "x_scale", "w_scale"),
    outputs=("out",),
    options={"out_dtype": "ScalarType"},
    check=_check,
    bind=_bind,
    example=_example,
    reference=_reference,
    peers=_peers,
    samples=(
        GemmBlockscale(m=3, n=200, k=1104),
        GemmBlockscale(m=139, n=136, k=272, b=2, out="fp32", column_scales=True),
        GemmBlockscale(m=8, n=256, k=256),
        GemmBlockscale(m=20, n=48, k=160, q="fp8fnuz", out="fp16"),
        GemmBlockscale(m=33, n=137, k=153, wq="fp8fnuz", transposed="x", sliced=True),
        GemmBlockscale(m=5, n=144, k=160, w_layout="shuffled"),
    ),
    is_exact=lambda problem: True,
)
OP = with_layouts(OP, "w")
_dispatch = dispatcher(OP)
