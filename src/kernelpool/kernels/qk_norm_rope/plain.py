"""Plain torch, with the kernels' roundings."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernelpool.kernels.common.describe import Parameters
from kernelpool.manifest import CallableKernel
from kernelpool.problem import Problem
from kernelpool.target import Target


def rows_of(cos_sin: Tensor, positions: Tensor | None, tokens: int) -> Tensor:
    """Each token's cosines and sines. A position outside the table gets those of the angle 0."""
    if positions is None:
        return cos_sin[:tokens]
    rows, width = cos_sin.shape
    no_turn = torch.arange(width, device=cos_sin.device) < width // 2
    inside = (positions >= 0) & (positions < rows)
    found = cos_sin[positions * inside] if rows else cos_sin.new_zeros(width)
    return torch.where(inside[..., None], found, no_turn)


def normalised(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rotated(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    half, axis = angles.shape[-1] // 2, -1 if interleaved else -2
    cos, sin = angles.float().unsqueeze(-2).unflatten(-1, (2, half)).unbind(-2)
    a, b = x[..., : 2 * half].float().unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)
    return turned if 2 * half == x.shape[-1] else torch.cat([turned, x[..., 2 * half :]], -1)


def rope(*flat: Any) -> tuple[Tensor, ...]:
    q, k, q_weight, k_weight, cos_sin, positions, _, _, interleaved, eps = flat
    angles = rows_of(cos_sin, positions, q.shape[1])
    weighted = (normalised(x, eps).to(x.dtype) * weight for x, weight in ((q, q_weight), (k, k_weight)))
    return tuple(rotated(x, angles, interleaved).contiguous() for x in weighted)


def kernel() -> CallableKernel:
    return CallableKernel(function=rope)


def space(problem: Problem, target: Target) -> Iterator[Parameters]:
    yield {}
