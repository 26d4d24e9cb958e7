"""Per-head RMSNorm and then RoPE, on q and k in one launch."""

from typing import Any

import torch
from torch import Tensor

from kernelpool.dispatch import dispatcher
from kernelpool.kernels.qk_norm_rope import plain
from kernelpool.ops import heads
from kernelpool.ops.checks import require_dtype, require_shape
from kernelpool.ops.peers import eager_and_compiled
from kernelpool.ops.schemas.qk_norm_rope import Rope
from kernelpool.problem import dtype_name
from kernelpool.runtime.op import Binding, Call, Data, Expected, Op, Rewrite, Spec


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: bool = False,
    eps: float = 1e-6,
    out_q: Tensor | None = None,
    out_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Normalise and rotate each head of q [B, T, Hq, D] and k [B, T, Hk, D]. The weights are [D].

    `cos_sin` is fp32 [T, R], cosines first, and rotates the first R values of a head. With `positions`,
    [T] or [B, T], a token takes that row of it, and is not rotated if there is no such row.
    """
    return _dispatch((q, k, q_weight, k_weight, cos_sin, positions, out_q, out_k), (interleaved, eps))


def _check(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos_sin: Tensor, positions: Any, *rest: Any
) -> list[Spec]:
    require_dtype("cos_sin", cos_sin, [torch.float32])
    heads.check_stream("", q, k, q_weight, k_weight, cos_sin, has_ids=positions is not None)
    heads.check_epsilon(rest[-1])
    if positions is not None:
        require_dtype("positions", positions, [torch.int32, torch.int64])
        require_shape("positions", positions, q.shape[1:2], (1, q.shape[1]), q.shape[:2])
    return [Spec(q.shape, q.dtype), Spec(k.shape, k.dtype)]


def _bind(*flat: Any) -> Binding | Rewrite:
    q, k, q_weight, k_weight, cos_sin, positions, out_q, out_k, interleaved, eps = flat
    every = (q, k, q_weight, k_weight, cos_sin, out_q, out_k)
    if not all(tensor.numel() for tensor in every):
        return plain.rope
    if heads.has_strided_rows(every):
        return heads.on_packed_copies(qk_norm_rope, len(OP.inputs))
    ids = "" if positions is None else dtype_name(positions.dtype)
    problem = Rope(**heads.shared_fields(q, k, cos_sin, interleaved, every), ids=ids)
    return Binding(problem, {"positions": positions.expand(q.shape[:2])} if ids else {}, {"eps": float(eps)})


def _example(problem: Rope, data: Data) -> Call:
    positions = data.integers((problem.b, problem.t), 0, problem.t, problem.ids) if problem.ids else None
    tensors = (*heads.example_stream(problem, problem.t, data), positions, None, None)
    return Call(tensors, (problem.style == "interleaved", 1e-6))


def _reference(*flat: Any) -> list[Expected]:
    q, k, q_weight, k_weight, cos_sin, positions, _, _, *options = flat
    angles = plain.rows_of(cos_sin, positions, q.shape[1])
    return [heads.expected(q, q_weight, angles, *options), heads.expected(k, k_weight, angles, *options)]


OP = Op(
    problem=Rope,
    inputs=("q", "k", "q_weight", "k_weight", "cos_sin", "positions"),
    outputs=("out_q", "out_k"),
    options={"interleaved": "bool", "eps": "float"},
    check=_check,
    bind=_bind,
    example=_example,
    reference=_reference,
    peers=lambda problem: eager_and_compiled(plain.rope),
    samples=(
        Rope(b=2, t=11, hq=3, hk=1, d=128),
        Rope(b=3, t=5, hq=2, hk=3, d=80, style="interleaved", dtype="fp16", rotary=48, ids="int64"),
        Rope(b=1, t=7, hq=2, hk=1, d=134, rotary=70, sliced=True),
    ),
)
_dispatch = dispatcher(OP)
