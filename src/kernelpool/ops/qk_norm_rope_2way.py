"""Per-head RMSNorm and RoPE on two streams of tokens, such as text and image, joined in one launch."""

from typing import Any

import torch
from torch import Tensor

from kernelpool.dispatch import dispatcher
from kernelpool.kernels.qk_norm_rope_2way import plain
from kernelpool.ops import heads
from kernelpool.ops.checks import require_dtype, require_shape
from kernelpool.ops.peers import eager_and_compiled
from kernelpool.ops.schemas.qk_norm_rope_2way import Rope2Way
from kernelpool.runtime.op import Binding, Call, Data, Expected, Op, Rewrite, Spec


def qk_norm_rope_2way(
    q0: Tensor,
    k0: Tensor,
    q1: Tensor,
    k1: Tensor,
    q_weight0: Tensor,
    k_weight0: Tensor,
    q_weight1: Tensor,
    k_weight1: Tensor,
    cos_sin0: Tensor,
    cos_sin1: Tensor,
    *,
    interleaved: bool = False,
    eps: float = 1e-6,
    out_q: Tensor | None = None,
    out_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`qk_norm_rope` on streams of T0 and T1 tokens, giving [B, T0 + T1, H, D] with stream 0 first.

    Both `cos_sin` have the dtype of q, or are fp32. The norm and its weight are rounded once, together.
    """
    weights = (q_weight0, k_weight0, q_weight1, k_weight1)
    return _dispatch((q0, k0, q1, k1, *weights, cos_sin0, cos_sin1, out_q, out_k), (interleaved, eps))


def _check(*flat: Any) -> list[Spec]:
    (q0, k0, *_, cos_sin0), (q1, k1, *_, cos_sin1) = streams = plain.streams_of(flat)
    require_dtype("cos_sin0", cos_sin0, [q0.dtype, torch.float32])
    require_dtype("cos_sin1", cos_sin1, [cos_sin0.dtype])
    require_dtype("q1", q1, [q0.dtype])
    for number, (q, k, q_weight, k_weight, cos_sin) in enumerate(streams):
        heads.check_stream(str(number), q, k, q_weight, k_weight, cos_sin, has_ids=False)
    require_shape("q1", q1, (q0.shape[0], q1.shape[1], *q0.shape[2:]))
    require_shape("k1", k1, (k0.shape[0], k1.shape[1], *k0.shape[2:]))
    require_shape("cos_sin1", cos_sin1, (cos_sin1.shape[0], cos_sin0.shape[1]))
    heads.check_epsilon(flat[-1])
    return [Spec((x.shape[0], q0.shape[1] + q1.shape[1], *x.shape[2:]), x.dtype) for x in (q0, k0)]


def _bind(*flat: Any) -> Binding | Rewrite:
    *every, interleaved, eps = flat
    if not all(tensor.numel() for tensor in every):
        return plain.rope
    if heads.has_strided_rows(every):
        return heads.on_packed_copies(qk_norm_rope_2way, len(OP.inputs))
    (q0, k0, *_, cos_sin0), (q1, *_) = plain.streams_of(flat)
    fields = heads.shared_fields(q0, k0, cos_sin0, interleaved, every)
    table = "fp32" if cos_sin0.dtype == torch.float32 else ""
    return Binding(Rope2Way(**fields, t1=q1.shape[1], table=table), scalars={"eps": float(eps)})


def _example(problem: Rope2Way, data: Data) -> Call:
    first, second = (heads.example_stream(problem, tokens, data) for tokens in (problem.t, problem.t1))
    inputs = (*first[:2], *second[:2], *first[2:4], *second[2:4], first[4], second[4])
    return Call((*inputs, None, None), (problem.style == "interleaved", 1e-6))


def _reference(*flat: Any) -> list[Expected]:
    def joined(role: int) -> Expected:
        parts = [
            heads.expected(stream[role], stream[2 + role], stream[4][: stream[role].shape[1]], *flat[-2:])
            for stream in plain.streams_of(flat)
        ]
        bounds = [torch.as_tensor(part.bound) for part in parts]
        return Expected(torch.cat([part.value for part in parts], 1), torch.cat(bounds, 1))

    return [joined(0), joined(1)]


OP = Op(
    problem=Rope2Way,
    inputs=(
        *("q0", "k0", "q1", "k1"),
        *("q_weight0", "k_weight0", "q_weight1", "k_weight1"),
        *("cos_sin0", "cos_sin1"),
    ),
    outputs=("out_q", "out_k"),
    options={"interleaved": "bool", "eps": "float"},
    check=_check,
    bind=_bind,
    example=_example,
    reference=_reference,
    peers=lambda problem: eager_and_compiled(plain.rope),
    samples=(
        Rope2Way(b=2, t=11, t1=3, hq=3, hk=2, d=64, style="interleaved"),
        Rope2Way(b=1, t=2, t1=5, hq=2, hk=1, d=22, rotary=10, dtype="fp16", table="fp32", sliced=True),
    ),
)
_dispatch = dispatcher(OP)
