"""A mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from kernelpool.dispatch import dispatcher
from kernelpool.formats import eight_bits, mxfp4
from kernelpool.kernels.fused_moe.eager import Arguments, activate, scale_shapes
from kernelpool.ops.checks import FLOATS, HALVES, require_dtype, require_shape
from kernelpool.ops.fused_moe_examples import example
from kernelpool.ops.fused_moe_reference import exact_reference, reference
from kernelpool.ops.layouts import as_marked, with_layouts
from kernelpool.ops.matrices import is_sliced, is_transposed
from kernelpool.ops.peers import Peer, unprepared
from kernelpool.ops.schemas.dtypes import EIGHT_BITS, FP8
from kernelpool.ops.schemas.fused_moe import ACTIVATIONS, Moe
from kernelpool.ops.schemas.gemm_a8w8 import MOST_INT8_K
from kernelpool.ops.schemas.gemm_a16w4 import GROUP
from kernelpool.problem import dtype_name
from kernelpool.runtime.op import Binding, Op, Rewrite, Spec

MOST_PAIRS = 1 << 24
_MOST_EXACT_BYTES = 8 << 30  # of weights: with both examples, the gate holds five copies
_TENSORS = Arguments._fields.index("out") + 1


def fused_moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    *,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    activation: str = "silu",
    interleaved: bool = False,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    quantize_activations: str | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    weight_first: bool = False,
    expert_mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Each token of x [T, D] through the experts that `topk_ids` [T, top] names, summed by `topk_weight`.

    w1 is [E, 2I, D], with the gate's rows first or `interleaved`, or [E, I, D] for plain experts; w2 is
    [E, D, I]. Their dtype and the shapes of their scales select the scheme. `activation` is "silu", "gelu"
    or "swiglu". An id that names no expert here adds nothing. docs/ops/moe.md has the whole contract.
    """
    weights, scales = (as_marked(w1), as_marked(w2)), (w1_scale, w2_scale, a1_scale, a2_scale)
    tensors = (x, *weights, topk_weight, topk_ids, *scales, bias1, bias2, expert_mask, out)
    return _dispatch(tensors, (activation, interleaved, weight_first, quantize_activations or ""))


def _check(*flat: Any) -> list[Spec]:
    given = Arguments._make(flat)
    x, w1, w2 = given.x, given.w1, given.w2
    require_dtype("x", x, HALVES)
    require_dtype("w1", w1, (x.dtype, *eight_bits.LARGEST, *mxfp4.DATA_DTYPES))
    require_dtype("w2", w2, mxfp4.DATA_DTYPES if given.is_mxfp4 else [w1.dtype])
    require_dtype("topk_weight", given.topk_weight, FLOATS)
    require_dtype("topk_ids", given.topk_ids, (torch.int32, torch.int64))
    _require_axes("x", x, "T", "D")
    _require_axes("w1", w1, "E", "2I", "D")
    _require_axes("w2", w2, "E", "D", "I")
    _require_axes("topk_ids", given.topk_ids, "T", "top")
    (t, d), e, i, top = x.shape, w1.shape[0], given.inner, given.topk_ids.shape[1]
    if given.is_mxfp4 and (d % GROUP or i % GROUP):
        raise ValueError(f"x and w2 have D = {d} and I = {i}, and MXFP4 needs multiples of {GROUP}")
    require_shape("w2", w2, (e, d, w2.shape[2]))
    require_shape("w1", w1, *((e, rows, d // 2 if given.is_mxfp4 else d) for rows in (2 * i, i)))
    require_shape("topk_ids", given.topk_ids, (t, top))
    require_shape("topk_weight", given.topk_weight, (t, top))
    if t * top > MOST_PAIRS:
        raise ValueError(f"topk_ids has {t * top} entries, and the limit is {MOST_PAIRS}")
    if given.activation not in ACTIVATIONS:
        raise ValueError(f"activation must be {' or '.join(ACTIVATIONS)}, not {given.activation!r}")
    if w1.shape[1] != 2 * i and (given.interleaved or given.activation == "swiglu"):
        raise ValueError(f"w1 must have 2I = {2 * i} rows when interleaved or with swiglu, not {w1.shape[1]}")
    for name, bias, w in (("bias1", given.bias1, w1), ("bias2", given.bias2, w2)):
        if bias is not None:
            require_dtype(name, bias, FLOATS)
            require_shape(name, bias, w.shape[:2])
    if given.expert_mask is not None:
        require_dtype("expert_mask", given.expert_mask, (torch.bool, torch.uint8, torch.int32, torch.int64))
        _require_axes("expert_mask", given.expert_mask, "all experts")
    _check_scales(given)
    return [Spec((t, d), x.dtype)]


def _require_axes(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], not {tuple(tensor.shape)}")


def _check_scales(given: Arguments) -> None:
    dtype, d = given.w1.dtype, given.x.shape[1]
    sides = (("w1_scale", given.w1_scale, given.w1, d), ("w2_scale", given.w2_scale, given.w2, given.inner))
    for name, scale, w, k in sides:
        if dtype in HALVES:
            if scale is not None:
                raise ValueError(f"{name} is for quantised weights, and these are {dtype}")
            continue
        require_dtype(name, scale, mxfp4.SCALE_DTYPES if given.is_mxfp4 else [torch.float32])
        assert scale is not None
        schemes = ("tensor", "row", "block") if dtype.is_floating_point else ("tensor", "row")
        shapes = [shape for scheme in schemes for shape in scale_shapes(w, scheme)]
        require_shape(name, scale, *([(*w.shape[:2], k // GROUP)] if given.is_mxfp4 else shapes))
        if dtype == torch.int8 and k > MOST_INT8_K:
            raise ValueError(f"{name[:2]} has rows of {k}, and the limit for int8 is {MOST_INT8_K}")
    if dtype in eight_bits.LARGEST and given.scale is None:
        raise ValueError("w1_scale and w2_scale must both be per tensor, per row or per block")
    if given.a1_scale is not None or given.a2_scale is not None:
        if dtype not in eight_bits.LARGEST or given.scale == "block":
            raise ValueError("a1_scale and a2_scale are for 8-bit weights with tensor or row scales")
        for name, scale in (("a1_scale", given.a1_scale), ("a2_scale", given.a2_scale)):
            require_dtype(name, scale, [torch.float32])
            assert scale is not None
            require_shape(name, scale, (), (1,), (1, 1))
    if given.quantize_activations not in (("", "fp8", "fp4") if given.is_mxfp4 else ("",)):
        raise ValueError(
            f"quantize_activations is fp8 or fp4, with MXFP4 weights, not {given.quantize_activations!r}"
        )


def _bind(*flat: Any) -> Binding | Rewrite:
    given = Arguments._make(flat)
    x, w1, w2, mask, out = given.x, given.w1, given.w2, given.expert_mask, given.out
    assert out is not None
    if 0 in (w1.shape[0], given.topk_ids.shape[1]) or (mask is not None and mask.numel() == 0):
        return lambda x, *_: torch.zeros_like(x)
    if given.inner == 0:
        raise ValueError("w2 must have at least one column")
    biases = [bias for bias in (given.bias1, given.bias2) if bias is not None]
    small = (given.topk_weight, given.topk_ids, *biases)
    if len(biases) == 1 or not all(tensor.is_contiguous() for tensor in small):
        return _with_small_inputs_packed
    transposed = is_transposed(w1) and is_transposed(w2) and not given.is_mxfp4
    by_rows = (x, out) if transposed else (x, out, w1, w2)
    scheme = given.scale if w1.dtype in eight_bits.LARGEST else "row"
    assert scheme
    problem = Moe(
        t=x.shape[0],
        d=x.shape[1],
        i=given.inner,
        e=w1.shape[0],
        top=given.topk_ids.shape[1],
        q="mxfp4" if given.is_mxfp4 else dtype_name(w1.dtype),
        dtype=dtype_name(x.dtype),
        scale=scheme,
        a=given.quantize_activations,
        act=given.activation,
        gated=w1.shape[1] != given.inner,
        interleaved=bool(given.interleaved),
        bias=bool(biases),
        weight_first=bool(given.weight_first),
        static=given.a1_scale is not None,
        mask=0 if mask is None else mask.numel(),
        transposed=transposed,
        sliced=any(map(is_sliced, (x, w1, w2, out))) or any(map(is_transposed, by_rows)),
    )
    views = {}
    for name, scale, w in (("w1_scale", given.w1_scale, w1), ("w2_scale", given.w2_scale, w2)):
        if scale is not None and problem.q in EIGHT_BITS and scheme != "block":
            views[name] = scale[(..., *[None] * (3 - scale.ndim))].expand(*w.shape[:2], 1)
    return Binding(problem, views)


def _with_small_inputs_packed(*flat: Any) -> Tensor:
    given = Arguments._make(flat)
    bias1, bias2 = given.bias1, given.bias2
    if bias1 is not None or bias2 is not None:
        sides = ((bias1, given.w1), (bias2, given.w2))
        bias1, bias2 = (given.x.new_zeros(w.shape[:2]) if b is None else b.contiguous() for b, w in sides)
    weight, ids = given.topk_weight.contiguous(), given.topk_ids.contiguous()
    packed = given._replace(topk_weight=weight, topk_ids=ids, bias1=bias1, bias2=bias2)
    return _dispatch(packed[:_TENSORS], packed[_TENSORS:])


def _grouped(*flat: Any) -> Tensor:
    """Sort, gather and torch's grouped GEMMs, none of which reads back to the host."""
    given = Arguments._make(flat)
    (t, top), e = given.topk_ids.shape, given.w1.shape[0]
    ids, order = given.topk_ids.flatten().sort()
    ends = torch.searchsorted(ids, torch.arange(1, e + 1, device=ids.device, dtype=ids.dtype), out_int32=True)

    def project(a: Tensor, rows: Tensor | slice, w: Tensor, w_scale: Tensor | None) -> Tensor:
        if w_scale is None:
            return torch._grouped_mm(a[rows], w.mT, ends)
        scale = a.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / eight_bits.LARGEST[w.dtype]
        codes = (a / scale).to(w.dtype).view(torch.uint8)[rows].view(w.dtype)
        return torch._scaled_grouped_mm(
            codes, w.mT, scale[rows, 0], w_scale.flatten(1), ends, out_dtype=given.x.dtype
        )

    h = activate(given, project(given.x, order // top, given.w1, given.w1_scale))
    y = project(h, slice(None), given.w2, given.w2_scale)[order.argsort()].view(t, top, -1)
    return torch.bmm(given.topk_weight[:, None].to(y.dtype), y)[:, 0]


def _peers(problem: Moe) -> dict[str, Peer]:
    has_extras = problem.bias or problem.weight_first or problem.static or problem.mask
    if has_extras or problem.q not in ("bf16", *FP8) or problem.scale != "row":
        return {}
    return {"grouped_mm": unprepared(_grouped)}


OP = with_layouts(
    Op(
        problem=Moe,
        inputs=Arguments._fields[: _TENSORS - 1],
        outputs=("out",),
        options={
            "activation": "str",
            "interleaved": "bool",
            "weight_first": "bool",
            "quantize_activations": "str",
        },
        check=_check,
        bind=_bind,
        example=example,
        reference=reference,
        peers=_peers,
        samples=(
            Moe(t=2, d=192, i=64, e=5, top=3, q="fp16", act="swiglu", interleaved=True, bias=True),
            Moe(t=19, d=128, i=128, e=3, top=2, q="fp8", act="gelu", weight_first=True, mask=5),
            Moe(t=3, d=37, i=21, e=4, top=2, q="int8", scale="tensor", gated=False, static=True, sliced=True),
            Moe(t=2, d=160, i=144, e=3, top=2, q="fp8", scale="block"),
            Moe(t=2, d=96, i=32, e=3, top=2, q="mxfp4", a="fp8", bias=True),
            Moe(t=2, d=64, i=32, e=3, top=2, w1_layout="shuffled", w2_layout="shuffled"),
        ),
        is_exact=lambda problem: problem.e * problem.expert_bytes <= _MOST_EXACT_BYTES,
        exact_reference=exact_reference,
    ),
    "w1",
    "w2",
)
_dispatch = dispatcher(OP)
