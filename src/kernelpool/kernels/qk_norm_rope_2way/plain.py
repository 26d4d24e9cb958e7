"""Plain torch, with the kernels' roundings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelpool.kernels.qk_norm_rope.plain import normalised, rotated, space
from kernelpool.manifest import CallableKernel

__all__ = ["kernel", "rope", "space", "streams_of"]


def streams_of(flat: Sequence[Any]) -> list[tuple[Tensor, ...]]:
    """For each stream: q, k, their weights and cos_sin."""
    return [(*flat[2 * i : 2 * i + 2], *flat[4 + 2 * i : 6 + 2 * i], flat[8 + i]) for i in range(2)]


def rope(*flat: Any) -> tuple[Tensor, ...]:
    interleaved, eps = flat[-2:]

    def turn(x: Tensor, weight: Tensor, cos_sin: Tensor) -> Tensor:
        return rotated((normalised(x, eps) * weight).to(x.dtype), cos_sin[: x.shape[1]], interleaved)

    streams = streams_of(flat)
    return tuple(torch.cat([turn(s[role], s[2 + role], s[4]) for s in streams], 1) for role in range(2))


def kernel() -> CallableKernel:
    return CallableKernel(function=rope)
