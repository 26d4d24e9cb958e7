"""What the two RoPE ops share: tensors of heads, [B, T, H, D], that are normalised and then rotated."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelpool.ops.checks import HALVES, require_dtype, require_shape
from kernelpool.ops.matrices import as_slice, is_sliced
from kernelpool.ops.schemas.qk_norm_rope import Heads
from kernelpool.problem import dtype_name
from kernelpool.runtime.op import Data, Expected

_EXAMPLE_ANGLES = 1000.0  # radians, so that no two tokens turn alike


def check_stream(
    suffix: str, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos_sin: Tensor, has_ids: bool
) -> None:
    """`suffix` ends the arguments' names. The caller has checked the dtype of `cos_sin`."""
    require_dtype(f"q{suffix}", q, HALVES)
    for name, tensor in (("k", k), ("q_weight", q_weight), ("k_weight", k_weight)):
        require_dtype(f"{name}{suffix}", tensor, [q.dtype])
    if q.ndim != 4 or q.shape[3] % 2:
        raise ValueError(f"q{suffix} must be [B, T, H, D] with D even, not {tuple(q.shape)}")
    batch, tokens, _, size = q.shape
    if k.ndim != 4 or (k.shape[0], k.shape[1], k.shape[3]) != (batch, tokens, size):
        raise ValueError(f"k{suffix} must be [{batch}, {tokens}, H, {size}], not {tuple(k.shape)}")
    require_shape(f"q_weight{suffix}", q_weight, [size])
    require_shape(f"k_weight{suffix}", k_weight, [size])
    if cos_sin.ndim != 2 or cos_sin.shape[1] % 2 or not min(size, 2) <= cos_sin.shape[1] <= size:
        shape = tuple(cos_sin.shape)
        raise ValueError(f"cos_sin{suffix} must be [T, R] with R even and from 2 to {size}, not {shape}")
    if not has_ids and cos_sin.shape[0] < tokens:
        raise ValueError(f"cos_sin{suffix} has {cos_sin.shape[0]} rows for {tokens} tokens")


def check_epsilon(eps: float) -> None:
    if not isinstance(eps, int | float | torch.SymFloat) or not eps >= 0:
        raise ValueError(f"eps must be a number that is not negative, not {eps!r}")


def shared_fields(q: Tensor, k: Tensor, cos_sin: Tensor, interleaved: bool, every: Sequence[Tensor]) -> Any:
    """The fields of `Heads` for a call whose floating-point tensors are `every`."""
    return {
        **dict(zip(("b", "t", "hq", "d"), q.shape, strict=True)),
        "hk": k.shape[2],
        "style": "interleaved" if interleaved else "neox",
        "dtype": dtype_name(q.dtype),
        "rotary": cos_sin.shape[1],
        "sliced": any(is_sliced(torch.atleast_2d(tensor)) for tensor in every),
    }


def on_packed_copies(function: Callable[..., Any], inputs: int) -> Callable[..., Any]:
    """A rewrite for tensors whose last dimension is strided, which no kernel takes."""

    def rewrite(*flat: Any) -> Any:
        packed = (None if tensor is None else tensor.contiguous() for tensor in flat[:inputs])
        return function(*packed, interleaved=flat[-2], eps=flat[-1])

    return rewrite


def has_strided_rows(tensors: Sequence[Tensor]) -> bool:
    return any(tensor.stride(-1) != 1 for tensor in tensors)


def example_stream(problem: Heads, tokens: int, data: Data) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """q, k, their weights and cos_sin."""
    shapes = ((problem.b, tokens, heads, problem.d) for heads in (problem.hq, problem.hk))
    q, k = (data.values(shape, problem.dtype) for shape in shapes)
    for x in (q, k):  # heads of unlike sizes, some so small that epsilon counts
        x.mul_(torch.exp2(-5.0 * data.integers((*x.shape[:3], 1), 0, 3)))
    if problem.sliced:
        q, k = as_slice(q), as_slice(k)
    q_weight, k_weight = (data.values((problem.d,), problem.dtype) for _ in "qk")
    angles = data.values((tokens, problem.rotated // 2), "fp32", scale=_EXAMPLE_ANGLES)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    return q, k, q_weight, k_weight, cos_sin if problem.table_dtype == "fp32" else cos_sin.to(q.dtype)


def expected(x: Tensor, weight: Tensor, angles: Tensor, interleaved: bool, eps: float) -> Expected:
    """In fp64 with no rounding, for the rows of cos_sin in `angles`. The bound allows three roundings."""
    limits, x, width = torch.finfo(x.dtype), x.double(), angles.shape[-1]
    unit = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    value = unit * weight
    size = (unit.abs().clamp(min=limits.tiny) * weight.abs()).clamp(min=limits.tiny)
    cos, sin = angles.double().unsqueeze(-2).chunk(2, -1)
    a = (..., slice(0, width, 2) if interleaved else slice(0, width // 2))
    b = (..., slice(1, width, 2) if interleaved else slice(width // 2, width))
    turned = torch.complex(value[a], value[b]) * torch.complex(cos, sin)
    value[a], value[b] = turned.real, turned.imag
    size[a], size[b] = size[a] * cos.abs() + size[b] * sin.abs(), size[b] * cos.abs() + size[a] * sin.abs()
    return Expected(value, limits.eps * (size + value.abs().clamp(min=limits.tiny)))
