"""The merge of split attention partials by their log-sum-exp."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelpool.dispatch import dispatcher
from kernelpool.ops.checks import FLOATS, FP8, require_among, require_dtype, require_shape, step_at
from kernelpool.ops.matrices import as_slice, is_sliced
from kernelpool.ops.peers import Peer, eager_and_compiled
from kernelpool.ops.schemas.mla_reduce import Reduce
from kernelpool.problem import dtype_name
from kernelpool.runtime.op import TORCH_DTYPES, Binding, Call, Data, Expected, Op, Rewrite, Spec


def mla_reduce(
    partial_out: Tensor,
    partial_lse: Tensor,
    indptr: Tensor,
    partial_map: Tensor,
    *,
    final_map: Tensor | None = None,
    max_seqlen_q: int = 1,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    lse_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge partial_out [P, H, Dv] by partial_lse [P, H], a natural logarithm, into (out, lse).

    Tile t has the splits `partial_map[indptr[t] : indptr[t + 1]]`, each the first row of a partial. It fills
    `max_seqlen_q` output rows, or the range `final_map[t]` of `out`. Row j of it merges row j of each split.
    """
    if final_map is not None and lse_out is None and isinstance(out, Tensor):
        lse_out = out.new_full(out.shape[:2], -math.inf, dtype=torch.float32)
    tensors = (partial_out, partial_lse, indptr, partial_map, final_map, out, lse_out)
    return _dispatch(tensors, (max_seqlen_q, out_dtype, out is not None, lse_out is not None))


def _check(*flat: Any) -> list[Spec]:
    partial_out, partial_lse, indptr, partial_map, final_map, out, _, queries, out_dtype, _, _ = flat
    require_dtype("partial_out", partial_out, FLOATS)
    require_dtype("partial_lse", partial_lse, [torch.float32])
    require_dtype("indptr", indptr, [torch.int32])
    require_dtype("partial_map", partial_map, [torch.int32])
    if partial_out.ndim != 3 or partial_out.shape[2] == 0:
        raise ValueError(f"partial_out must be [P, H, Dv] with Dv > 0, not {tuple(partial_out.shape)}")
    require_shape("partial_lse", partial_lse, partial_out.shape[:2])
    if indptr.ndim != 1 or indptr.shape[0] == 0:
        raise ValueError(f"indptr must be [tiles + 1], not {tuple(indptr.shape)}")
    require_shape("partial_map", partial_map, [partial_map.numel()])
    if not isinstance(queries, int | torch.SymInt) or queries < 1:
        raise ValueError(f"max_seqlen_q must be a whole number from 1, not {queries!r}")
    require_among("out_dtype", out_dtype, (*FLOATS, *FP8))
    rows = (indptr.shape[0] - 1) * queries
    if final_map is not None:
        require_dtype("final_map", final_map, [torch.int32])
        require_shape("final_map", final_map, [indptr.shape[0] - 1, 2])
        if out is None or out.ndim != 3:
            raise ValueError("with final_map, out must be given, as [rows, H, Dv]")
        rows = out.shape[0]
    return [
        Spec((rows, *partial_out.shape[1:]), out_dtype),
        Spec((rows, partial_out.shape[1]), torch.float32),
    ]


def _bind(*flat: Any) -> Binding | Rewrite:
    partial_out, _, indptr, partial_map, final_map, out, _, queries, _, keep_out, keep_lse = flat
    tiles, (_, heads, size) = indptr.shape[0] - 1, partial_out.shape
    if tiles == 0:
        return lambda *flat: flat[5:7]
    maps = [tensor for tensor in (indptr, partial_map, final_map) if tensor is not None]
    if not all(tensor.is_contiguous() for tensor in maps):
        return _with_packed_maps
    problem = Reduce(
        b=tiles,
        s=max(math.ceil(partial_map.shape[0] / tiles), 1),
        h=heads,
        d=size,
        q=queries,
        dtype=dtype_name(partial_out.dtype),
        out=dtype_name(out.dtype),
        mapped=final_map is not None,
        sliced=is_sliced(partial_out) or is_sliced(out),
    )
    return Binding(problem, scalars={"keep_out": keep_out, "keep_lse": keep_lse})


def _with_packed_maps(*flat: Any) -> tuple[Tensor, Tensor]:
    maps = (None if tensor is None else tensor.contiguous() for tensor in flat[2:5])
    return _dispatch((*flat[:2], *maps, *flat[5:7]), flat[7:])


def _example(problem: Reduce, data: Data) -> Call:
    """Each tile has `s` splits, or a ragged count in an exact example."""
    b, q, splits = problem.b, problem.q, problem.b * problem.s

    def shuffled(count: int) -> Tensor:
        return data.integers((count,), 0, 1 << 30).argsort().int()

    values = data.values((splits * q, problem.h, problem.d), problem.dtype)
    lse = data.values((splits * q, problem.h), "fp32", scale=2.0)
    indptr = torch.arange(b + 1, dtype=torch.int32, device=data.device) * problem.s
    partial_map = shuffled(splits) * q
    if data.exact:
        indptr[1:-1] = data.integers((b - 1,), 0, splits).sort().values
        # Only a tile's last split counts, so that it is copied through. Its exponential is out of range.
        is_last = torch.isin(partial_map.argsort() + 1, indptr).repeat_interleave(q)[:, None]
        values, lse = values.where(is_last[..., None], math.nan), (128 * lse).where(is_last, -math.inf)
    final_map = out = lse_out = None
    if problem.mapped:
        starts = shuffled(b) * q
        final_map = torch.stack([starts, starts + q], 1)
        out = data.values((b * q, problem.h, problem.d), problem.out)
        lse_out = data.values((b * q, problem.h), "fp32")
    values = as_slice(values) if problem.sliced else values
    tensors = (values, lse, indptr, partial_map, final_map, out, lse_out)
    return Call(tensors, (q, TORCH_DTYPES[problem.out], problem.mapped, problem.mapped))


def _reference(*flat: Any) -> list[Expected]:
    partial_out, partial_lse, indptr, partial_map, final_map, out, _, queries, out_dtype = flat[:-2]
    keep_out, keep_lse = flat[-2:]
    bounds, entries = indptr.clamp(0, len(partial_map)).tolist(), partial_map.tolist()
    if final_map is None:
        ranges = [(tile * queries, (tile + 1) * queries) for tile in range(len(bounds) - 1)]
    else:
        ranges = final_map.tolist()
    rows = len(ranges) * queries if final_map is None else len(out)
    value, size = partial_out.new_zeros((2, rows, *partial_out.shape[1:]), dtype=torch.float64)
    lse = torch.full_like(value[..., 0], -math.inf)
    covered, most = [False] * rows, 1
    for (start, stop), begin, end in zip(ranges, bounds, bounds[1:], strict=False):
        for row in range(start, min(stop, rows)) if start >= 0 and begin < end else ():
            taken = [e + row - start for e in entries[begin:end] if 0 <= e < len(partial_out) - row + start]
            logs = partial_lse[taken].double()
            lse[row] = logs.logsumexp(0)
            terms = (logs - lse[row]).exp()[..., None] * partial_out[taken]
            terms = terms.masked_fill(logs[..., None] == -math.inf, 0)
            value[row], size[row], covered[row] = terms.sum(0), terms.abs().sum(0), True
            most = max(most, len(taken))
    limits, error = torch.finfo(out_dtype), (8 + math.sqrt(most)) * 2.0**-22
    if out_dtype in FP8:
        value = value.clamp(limits.min, limits.max)
    mask = torch.tensor(covered, dtype=torch.bool, device=value.device)[:, None].expand(lse.shape)
    bound = step_at(value, out_dtype) / 2 + error * size
    return [
        Expected(value, bound, mask[..., None].expand(value.shape) if keep_out else None),
        Expected(lse, error * (1 + lse.abs().nan_to_num(posinf=0)), mask if keep_lse else None),
    ]


def _dense(values: Tensor, logs: Tensor, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    lse = logs.logsumexp(1, keepdim=True)
    return ((logs - lse).exp()[..., None] * values).sum(1).to(out_dtype).flatten(0, 1), lse.flatten(0, 2)


def _peers(problem: Reduce) -> dict[str, Peer]:
    """Plain torch has no ragged merge, so it is handed the partials as [tiles, splits, rows, H, Dv]."""

    def peer(function: Callable[..., Any]) -> Peer:
        def prepare(values: Tensor, logs: Tensor, _: Tensor, entries: Tensor, ranges: Any, *rest: Any) -> Any:
            rows = entries.view(problem.b, problem.s, 1) + torch.arange(problem.q, device=entries.device)
            rows = rows if ranges is None else rows[ranges[:, 0].argsort()]
            return functools.partial(function, values[rows], logs[rows], TORCH_DTYPES[problem.out])

        return prepare

    return eager_and_compiled(_dense, peer)


OP = Op(
    problem=Reduce,
    inputs=("partial_out", "partial_lse", "indptr", "partial_map", "final_map"),
    outputs=("out", "lse_out"),
    options={"max_seqlen_q": "int", "out_dtype": "ScalarType", "keep_out": "bool", "keep_lse": "bool"},
    check=_check,
    bind=_bind,
    example=_example,
    reference=_reference,
    peers=_peers,
    samples=(
        Reduce(b=3, s=5, h=3, d=144),
        Reduce(b=1, s=150, h=1, d=40),
        Reduce(b=4, s=3, h=2, d=64, q=2, dtype="bf16", out="fp8", mapped=True),
        Reduce(b=2, s=19, h=1, d=37, dtype="fp16", out="fp32", sliced=True),
    ),
    is_exact=lambda problem: True,
)
_dispatch = dispatcher(OP)
