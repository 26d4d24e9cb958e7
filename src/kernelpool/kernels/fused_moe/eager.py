"""A loop over the experts in torch, for CPU tensors. Its pieces also serve the op's reference."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kernelpool.formats import eight_bits, mxfp4
from kernelpool.kernels.common.describe import Parameters
from kernelpool.manifest import CallableKernel
from kernelpool.ops.schemas.gemm_a8w8_blockscale import blocks
from kernelpool.ops.schemas.gemm_a16w4 import GROUP
from kernelpool.problem import Problem
from kernelpool.target import Target


class Arguments(NamedTuple):
    """The op's flat arguments."""

    x: Tensor
    w1: Tensor
    w2: Tensor
    topk_weight: Tensor
    topk_ids: Tensor
    w1_scale: Tensor | None
    w2_scale: Tensor | None
    a1_scale: Tensor | None
    a2_scale: Tensor | None
    bias1: Tensor | None
    bias2: Tensor | None
    expert_mask: Tensor | None
    out: Tensor | None
    activation: str
    interleaved: bool
    weight_first: bool
    quantize_activations: str

    @property
    def is_mxfp4(self) -> bool:
        return self.w1.dtype in mxfp4.DATA_DTYPES

    @property
    def inner(self) -> int:
        return self.w2.shape[2] * (2 if self.is_mxfp4 else 1)

    @property
    def scale(self) -> str | None:
        """What shares a scale in 8-bit weights, by the scales' shapes. None if they fit no scheme."""
        for scheme in ("tensor", "row", "block"):
            sides = ((self.w1, self.w1_scale), (self.w2, self.w2_scale))
            if all(s is not None and tuple(s.shape) in scale_shapes(w, scheme) for w, s in sides):
                return scheme
        return None


def scale_shapes(w: Tensor, scheme: str) -> list[tuple[int, ...]]:
    """The shapes that the scales of 8-bit weights may have, that of three dimensions first."""
    e, n, k = w.shape
    if scheme == "block":
        return [(e, blocks(n), blocks(k))]
    return [(e, n, 1), (e, n)] if scheme == "row" else [(e, 1, 1), (e, 1), (e,)]


def local_ids(given: Arguments) -> Tensor:
    """Each pair's index into the weights. It is E where the pair has no expert here."""
    ids, mask, e = given.topk_ids.flatten().long(), given.expert_mask, given.w1.shape[0]
    if mask is not None:
        table = functional.pad(torch.where(mask != 0, (mask != 0).cumsum(0) - 1, e), (0, 1), value=e)
        ids = table[torch.where((ids >= 0) & (ids < len(mask)), ids, len(mask))]
    return torch.where((ids >= 0) & (ids < e), ids, e)


def routed(given: Arguments) -> tuple[Tensor, list[tuple[int, slice]]]:
    """The pairs that have an expert here, sorted by it, and each expert's stretch of them."""
    ids, e = local_ids(given), given.w1.shape[0]
    ends = ids.bincount(minlength=e)[:e].cumsum(0).tolist()
    stretches = [
        (index, slice(a, b)) for index, (a, b) in enumerate(zip([0, *ends], ends, strict=False)) if a < b
    ]
    return ids.argsort(stable=True)[: ends[-1]], stretches


def expert_weights(given: Arguments, index: int, dtype: torch.dtype, *, is_first: bool) -> Tensor:
    w, scale = (given.w1, given.w1_scale) if is_first else (given.w2, given.w2_scale)
    if scale is None:
        return w[index].to(dtype)
    if given.is_mxfp4:
        return mxfp4.decode(w[index], scale[index]).to(dtype)
    if given.scale == "block":
        return w[index].to(dtype) * eight_bits.spread(scale[index], "128x128", w.shape[1:])
    return w[index].to(dtype) * scale[index].reshape(-1, 1)


def as_multiplied(given: Arguments, values: Tensor, static: Tensor | None) -> Tensor:
    """The fp32 values that 16-bit activations have once they are quantised for these weights."""
    values, dtype = values.to(given.x.dtype).float(), given.w1.dtype
    if given.quantize_activations == "fp4":
        return mxfp4.decode(*mxfp4.encode(values, "up"))
    if given.quantize_activations == "fp8":
        groups = values.unflatten(-1, (values.shape[-1] // GROUP, GROUP))
        fraction, exponent = torch.frexp(groups.abs().amax(-1, keepdim=True))
        factors = torch.exp2((exponent - 9 + (fraction > 0.875)).clamp(min=-126).double()).float()
        return ((groups / factors).to(torch.float8_e4m3fn).float() * factors).flatten(-2)
    if dtype not in eight_bits.LARGEST:
        return values
    if static is None:
        scheme = "1x128" if given.scale == "block" else "row"
        codes, scale = eight_bits.encode(values, scheme, dtype)
        return codes.float() * eight_bits.spread(scale, scheme, values.shape)
    scale = static.reshape(1, 1).where(values.isfinite().all(-1, keepdim=True), torch.nan)
    scaled = (values / scale).clamp(-eight_bits.LARGEST[dtype], eight_bits.LARGEST[dtype])
    return (scaled.to(dtype).float() if dtype.is_floating_point else scaled.round()) * scale


def gate_and_up(given: Arguments, values: Tensor) -> tuple[Tensor, Tensor | None]:
    if values.shape[-1] == given.inner:
        return values, None
    if given.interleaved:
        return values[:, 0::2], values[:, 1::2]
    return values[:, : given.inner], values[:, given.inner :]


def activate(given: Arguments, values: Tensor) -> Tensor:
    gate, up = gate_and_up(given, values)
    if given.activation == "swiglu" and up is not None:
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    gate = functional.gelu(gate) if given.activation == "gelu" else functional.silu(gate)
    return gate if up is None else gate * up


def experts(*flat: object) -> Tensor:
    given = Arguments._make(flat)
    order, stretches = routed(given)
    x = as_multiplied(given, given.x, given.a1_scale)
    total = torch.zeros_like(x)
    for index, stretch in stretches:
        pairs = order[stretch]
        tokens, weights = pairs // given.topk_ids.shape[1], given.topk_weight.flatten()[pairs, None].float()
        inner = x[tokens] @ expert_weights(given, index, torch.float32, is_first=True).T
        inner = inner * weights if given.weight_first else inner
        inner = activate(given, inner if given.bias1 is None else inner + given.bias1[index])
        y = (
            as_multiplied(given, inner, given.a2_scale)
            @ expert_weights(given, index, torch.float32, is_first=False).T
        )
        y = y if given.bias2 is None else y + given.bias2[index]
        total.index_add_(0, tokens, y if given.weight_first else y * weights)
    return total.to(given.x.dtype)


def kernel() -> CallableKernel:
    return CallableKernel(function=experts)


def space(problem: Problem, target: Target) -> Iterator[Parameters]:
    yield {}
