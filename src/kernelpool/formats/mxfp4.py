"""MXFP4: two e2m1 values in a byte, the even one low, and an e8m0 scale for each 32 along the last axis."""

import torch
from torch import Tensor

from kernelpool.ops.schemas.gemm_a16w4 import GROUP

DATA_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
SCALE_DTYPE_OF = dict(zip(DATA_DTYPES, SCALE_DTYPES, strict=True))
NAN_SCALE = 255


def decode(data: Tensor, scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[..., K/2] and [..., K/32] to [..., K]. It is exact in bf16 and wider, up to their largest value."""
    data = data.view(torch.uint8)
    codes = torch.stack((data & 15, data >> 4), -1).flatten(-2)
    steps = (codes & 7).to(dtype)
    magnitudes = torch.maximum(steps / 2, torch.maximum(steps - 2, 2 * steps - 8))
    values = torch.where(codes > 7, -magnitudes, magnitudes)
    return (values.unflatten(-1, (scale.shape[-1], GROUP)) * _factors(scale).to(dtype)[..., None]).flatten(-2)


def encode(x: Tensor, rounding: str = "ocp") -> tuple[Tensor, Tensor]:
    """The data and scales of x, as uint8. See `kernelpool.quantize` for the rules."""
    groups = x.float().unflatten(-1, (x.shape[-1] // GROUP, GROUP))
    amax = groups.abs().amax(-1)
    fraction, exponent = torch.frexp(amax)
    exponent = exponent - 3 + (fraction > 0.75 if rounding == "up" else 0)
    scale = torch.where(amax == 0, 0, (exponent + 127).clamp(min=0))
    scale = torch.where(amax.isfinite(), scale, NAN_SCALE).to(torch.uint8)
    scaled = (groups / _factors(scale)[..., None]).nan_to_num(0.0)
    size = scaled.abs()
    steps = torch.where(
        size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    )
    codes = (steps.clamp(max=7) + 8 * scaled.signbit()).to(torch.uint8).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scale


def _factors(scale: Tensor) -> Tensor:
    exponent = scale.view(torch.uint8).int()
    powers = (exponent << 23).clamp(min=1 << 22).view(torch.float32)  # 2^-127 is subnormal
    return powers.masked_fill(exponent == NAN_SCALE, torch.nan)
