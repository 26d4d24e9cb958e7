"""Our ops under AITER's names and signatures: `from kernelpool import aiter`.

An argument that only steers AITER's choice of kernel is ignored. One that would change the result, and that
no op of ours has, raises `NotImplementedError`.
"""

import enum
import types
from typing import Any

import torch
from torch import Tensor

import kernelpool as kp
from kernelpool.formats import layouts
from kernelpool.ops.schemas.gemm_a8w8_blockscale import BLOCK, blocks

ActivationType = enum.IntEnum("ActivationType", "No Silu Gelu Swiglu Situv2", start=-1)
QuantType = enum.IntEnum(
    "QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128 per_256x128 per_1024x128", start=0
)
Maybe = Tensor | None
_BF16, _FP4, _E8M0 = torch.bfloat16, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
_ACTIVATIONS = {ActivationType.Silu: "silu", ActivationType.Gelu: "gelu", ActivationType.Swiglu: "swiglu"}
_ROUNDINGS = {0: "ocp", 1: "up"}  # AITER's RoundDown and RoundUp


def gemm_a16w16(
    A: Tensor,
    B: Tensor,
    bias: Maybe = None,
    otype: torch.dtype | None = None,
    scale_a: Maybe = None,
    scale_b: Maybe = None,
    scale_c: Maybe = None,
) -> Tensor:
    _refuse(scale_c=scale_c is not None)
    if A.itemsize == 1:
        one = A.new_ones(1, dtype=torch.float32)
        scales = (one if scale is None else scale for scale in (scale_a, scale_b))
        return kp.gemm_a8w8(A, B, *scales, bias, out_dtype=otype or A.dtype)
    _refuse(scale_a=scale_a is not None, scale_b=scale_b is not None)
    if otype in (None, A.dtype, torch.float32):
        return kp.gemm(A, B, bias, out_dtype=otype)
    return kp.gemm(A, B, bias, out_dtype=torch.float32).to(otype)


def _mm(inp: Tensor, weights: Tensor, *rest: Any, **named: Any) -> Tensor:
    return gemm_a16w16(inp, weights, *rest, **named)


tgemm = types.SimpleNamespace(mm=_mm)


def batched_gemm_bf16_CK(
    XQ: Tensor, WQ: Tensor, bias: Maybe = None, dtype: torch.dtype = _BF16, splitK: int | None = None
) -> Tensor:
    return gemm_a16w16(XQ, WQ, _row(bias), dtype)


def gemm_a8w8(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Maybe = None,
    dtype: torch.dtype = _BF16,
    splitK: int | None = None,
) -> Tensor:
    scales = _per_row(x_scale, XQ), _per_row(w_scale, WQ)
    return kp.gemm_a8w8(XQ, WQ, *scales, _row(bias), out_dtype=dtype)


batched_gemm_a8w8_CK = gemm_a8w8


def gemm_a8w8_bpreshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Maybe = None,
    dtype: torch.dtype = _BF16,
    check: bool = False,
) -> Tensor:
    if (padding := WQ.shape[-1] - XQ.shape[-1]) > 0:  # from `shuffle_weight(..., pad_k_to=...)`
        XQ = torch.nn.functional.pad(XQ.view(torch.uint8), (0, padding)).view(XQ.dtype)
    scales = _per_row(x_scale, XQ), _per_row(w_scale, WQ)
    return kp.gemm_a8w8(XQ, layouts.as_shuffled(WQ), *scales, _row(bias), out_dtype=dtype)


def gemm_a8w8_blockscale(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = _BF16,
    isBpreshuffled: bool = False,
) -> Tensor:
    if isBpreshuffled:
        return gemm_a8w8_blockscale_bpreshuffle(XQ, WQ, x_scale, w_scale, dtype)
    return kp.gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, out_dtype=dtype)


def gemm_a8w8_blockscale_bpreshuffle(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = _BF16, out: Maybe = None
) -> Tensor:
    if x_scale.is_contiguous():  # AITER reads its bytes as column-major, whatever its strides say
        x_scale = x_scale.view(x_scale.shape[::-1]).mT
    return kp.gemm_a8w8_blockscale(XQ, layouts.as_shuffled(WQ), x_scale, w_scale, out_dtype=dtype, out=out)


def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = _BF16,
    y: Maybe = None,
    config: object = None,
    skip_reduce: bool = False,
) -> Tensor:
    _refuse(skip_reduce=skip_reduce)
    return kp.gemm_a4w4(x, w, x_scales, w_scales, out_dtype=dtype if y is None else y.dtype, out=y)


def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Maybe = None,
    dtype: torch.dtype = _BF16,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    apreshuffle: bool | None = False,
    global_A_scale: Maybe = None,
    global_B_scale: Maybe = None,
) -> Tensor:
    _refuse(bias=bias is not None, alpha=alpha not in (None, 1), beta=beta, apreshuffle=apreshuffle)
    _refuse(global_A_scale=global_A_scale is not None, global_B_scale=global_B_scale is not None)
    scales = map(layouts.as_shuffled_scale, (A_scale, B_scale))
    return kp.gemm_a4w4(A, B if bpreshuffle is False else layouts.as_shuffled(B), *scales, out_dtype=dtype)


def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    _refuse(layout=tuple(layout) != (16, 16), use_int4=use_int4)
    _refuse(is_guinterleave=is_guinterleave, pad_k_to=pad_k_to)
    shuffled: Any = layouts.pack_weight(x, layouts.SHUFFLED).view(x.shape).view(x.dtype)
    shuffled.is_shuffled = True
    return shuffled


def e8m0_shuffle(scale: Tensor) -> Tensor:
    tiles = layouts.pack_scale(scale, layouts.SHUFFLED)
    return tiles.view(32 * tiles.shape[0], 8 * tiles.shape[1]).view(scale.dtype)


def pertoken_quant(
    x: Tensor,
    scale: Maybe = None,
    x_scale: Maybe = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> tuple[Tensor, Tensor]:
    _refuse(scale=scale is not None, x_scale=x_scale is not None, dtypeMax=dtypeMax)
    q, found = kp.quantize(x, "row", quant_dtype)
    return q, found.to(scale_dtype)


def per_tensor_quant(
    x: Tensor,
    scale: Maybe = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> tuple[Tensor, Tensor]:
    _refuse(scale=scale is not None, dtypeMax=dtypeMax)
    q, found = kp.quantize(x, "tensor", quant_dtype)
    return q, found.view(1).to(scale_dtype)


def per_group_quant_hip(
    x: Tensor,
    scale: Maybe = None,
    quant_dtype: torch.dtype = torch.int8,
    group_size: int = BLOCK,
    transpose_scale: bool = False,
    num_rows: Maybe = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    _refuse(scale=scale is not None, group_size=group_size != BLOCK, scale_type=scale_type != torch.float32)
    q, found = kp.quantize(x, "1x128", quant_dtype)
    return q, found.flatten(0, -2).mT.contiguous().view(found.shape) if transpose_scale else found


def per_1x32_f4_quant(
    x: Tensor,
    scale: Maybe = None,
    quant_dtype: torch.dtype = _FP4,
    shuffle: bool = False,
    pack_dim: int = -1,
    round_mode: Any = 1,
) -> tuple[Tensor, Tensor]:
    _refuse(scale=scale is not None, quant_dtype=quant_dtype != _FP4, pack_dim=pack_dim != -1)
    _refuse(round_mode=int(round_mode) not in _ROUNDINGS)
    q, found = kp.quantize(x, "mxfp4", rounding=_ROUNDINGS[int(round_mode)])
    found = found.view(_E8M0).flatten(0, -2)
    return q.view(_FP4), e8m0_shuffle(found) if shuffle else found


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Maybe = None,
    activation: Any = ActivationType.Silu,
    quant_type: Any = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Maybe = None,
    w2_scale: Maybe = None,
    a1_scale: Maybe = None,
    a2_scale: Maybe = None,
    block_size_M: int | None = None,
    num_local_tokens: Maybe = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Maybe = None,
    bias2: Maybe = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    *,
    gate_mode: str | None = "separated",
) -> Tensor:
    """The enums may be ours or AITER's own."""
    act, scheme = ActivationType(int(activation)), QuantType(int(quant_type))
    _refuse(activation=act not in _ACTIVATIONS, dtype=dtype not in (None, hidden_states.dtype))
    _refuse(
        hidden_pad=hidden_pad,
        intermediate_pad=intermediate_pad,
        gate_mode=gate_mode not in (None, "separated"),
    )
    _refuse(num_local_tokens=num_local_tokens is not None, swiglu_limit=swiglu_limit is not None)
    return kp.fused_moe(
        hidden_states,
        w1,
        w2,
        topk_weight,
        topk_ids,
        w1_scale=_expert_scale(w1_scale, w1, scheme),
        w2_scale=_expert_scale(w2_scale, w2, scheme),
        a1_scale=a1_scale,
        a2_scale=a2_scale,
        activation=_ACTIVATIONS[act],
        bias1=bias1,
        bias2=bias2,
        weight_first=bool(doweight_stage1),
        expert_mask=expert_mask,
    )


def fused_qk_norm_rope_1way(
    q: Tensor,
    k: Tensor,
    w_q: Tensor,
    w_k: Tensor,
    cos_sin: Tensor,
    batch_size: int,
    num_tokens: int,
    num_heads_q: int,
    num_heads_k: int,
    head_size: int,
    is_interleaved: bool,
    eps: float,
    out_q: Tensor,
    out_k: Tensor,
) -> None:
    heads = (batch_size, num_tokens, num_heads_q, num_heads_k, head_size)
    out_q, out_k = _heads(out_q, out_k, *heads)
    kp.qk_norm_rope(
        *_heads(q, k, *heads),
        w_q,
        w_k,
        cos_sin,
        interleaved=is_interleaved,
        eps=eps,
        out_q=out_q,
        out_k=out_k,
    )


def fused_qk_norm_rope_2way(
    q0: Tensor,
    k0: Tensor,
    q1: Tensor,
    k1: Tensor,
    w_q0: Tensor,
    w_k0: Tensor,
    w_q1: Tensor,
    w_k1: Tensor,
    cos_sin0: Tensor,
    cos_sin1: Tensor,
    batch_size: int,
    num_tokens0: int,
    num_tokens1: int,
    num_heads_q: int,
    num_heads_k: int,
    head_size: int,
    is_interleaved: bool,
    eps: float,
    out_q01: Tensor,
    out_k01: Tensor,
) -> None:
    heads = (num_heads_q, num_heads_k, head_size)
    out_q, out_k = _heads(out_q01, out_k01, batch_size, num_tokens0 + num_tokens1, *heads)
    streams = (
        *_heads(q0, k0, batch_size, num_tokens0, *heads),
        *_heads(q1, k1, batch_size, num_tokens1, *heads),
    )
    tables = (w_q0, w_k0, w_q1, w_k1, cos_sin0, cos_sin1)
    kp.qk_norm_rope_2way(*streams, *tables, interleaved=is_interleaved, eps=eps, out_q=out_q, out_k=out_k)


def mla_reduce_v1(
    partial_output: Tensor,
    partial_lse: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Maybe,
    reduce_partial_map: Tensor,
    max_seqlen_q: int,
    num_kv_splits: int,
    final_output: Tensor,
    final_lse: Maybe = None,
) -> None:
    rows, heads, width = partial_output.shape[0], *final_output.shape[-2:]
    kp.mla_reduce(
        partial_output.view(rows, heads, width),  # `mla_decode_fwd` gives partials an axis of size 1
        partial_lse.view(rows, heads),
        reduce_indptr,
        reduce_partial_map,
        final_map=reduce_final_map,
        max_seqlen_q=max_seqlen_q,
        out_dtype=final_output.dtype,
        out=final_output,
        lse_out=final_lse,
    )


def _refuse(**is_asked_for: object) -> None:
    for name, is_asked in is_asked_for.items():
        if is_asked:
            raise NotImplementedError(f"kernelpool has nothing for this value of AITER's {name}")


def _row(bias: Maybe) -> Maybe:
    """AITER's callers give a bias as [N] or as [1, N]."""
    return bias if bias is None or bias.ndim == 1 else bias.flatten()


def _per_row(scale: Tensor, operand: Tensor) -> Tensor:
    """AITER reads scales as a flat list, so its callers give [N], [1, N] or [N, 1]."""
    rows = operand.shape[:-1]
    return scale.view(*rows, 1) if scale.numel() == rows.numel() and scale.is_contiguous() else scale


def _expert_scale(scale: Maybe, w: Tensor, scheme: QuantType) -> Maybe:
    experts, rows, columns = w.shape
    shapes = {
        QuantType.per_Tensor: (experts,),
        QuantType.per_Token: (experts, rows, 1),
        QuantType.per_1x128: (experts, blocks(rows), blocks(columns)),
        QuantType.per_128x128: (experts, blocks(rows), blocks(columns)),
    }
    # AITER shuffles MXFP4 experts in several ways that the tensors do not tell apart.
    _refuse(quant_type=scheme not in (QuantType.No, *shapes))
    return scale if scale is None or scheme == QuantType.No else scale.reshape(shapes[scheme])


def _heads(
    q: Tensor, k: Tensor, batch: int, tokens: int, of_q: int, of_k: int, size: int
) -> tuple[Tensor, Tensor]:
    return q.view(batch, tokens, of_q, size), k.view(batch, tokens, of_k, size)
