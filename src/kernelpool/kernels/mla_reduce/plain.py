"""Plain torch for CPU tensors. It reads the maps on the host."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernelpool.kernels.common.describe import Parameters
from kernelpool.manifest import CallableKernel
from kernelpool.problem import Problem
from kernelpool.target import Target


def merge(*flat: Any) -> tuple[Tensor, Tensor]:
    values, logs, indptr, entries, final_map, out, lse, queries, out_dtype, keep_out, keep_lse = flat
    bounds = indptr.clamp(0, len(entries)).tolist()
    rows = (len(bounds) - 1) * queries if final_map is None else len(out)
    if not keep_out:
        out = values.new_zeros((rows, *values.shape[1:]), dtype=out_dtype)
    if not keep_lse:
        lse = logs.new_full((rows, logs.shape[1]), -math.inf)
    limit = torch.finfo(out_dtype).max if out_dtype.itemsize == 1 else math.inf
    for tile in range(len(bounds) - 1):
        start, stop = (
            (tile * queries, (tile + 1) * queries) if final_map is None else final_map[tile].tolist()
        )
        firsts = entries[bounds[tile] : bounds[tile + 1]].long()
        for step in range(min(stop, rows) - start if start >= 0 and len(firsts) else 0):
            taken = firsts[(firsts >= 0) & (firsts + step < len(values))] + step
            terms = logs[taken].softmax(0)[..., None] * values[taken]
            merged = terms.masked_fill(logs[taken][..., None] == -math.inf, 0).sum(0)
            out[start + step], lse[start + step] = merged.clamp(-limit, limit), logs[taken].logsumexp(0)
    return out, lse


def kernel() -> CallableKernel:
    return CallableKernel(function=merge)


def space(problem: Problem, target: Target) -> Iterator[Parameters]:
    yield {}
