"""int8 and fp8 with fp32 scales, each shared by a tensor, a row or a block."""

import torch
from torch import Tensor

from kernelpool.ops.schemas.gemm_a8w8_blockscale import BLOCK, blocks

LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 240}


def encode(x: Tensor, scheme: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The values and scales of a non-empty x. See `kernelpool.quantize` for the rules."""
    x = x.float()
    amax = _amax(x.abs(), scheme)
    # The divisor is a tensor because torch multiplies by the reciprocal of a number, which rounds twice.
    scale = (amax / torch.full_like(amax, LARGEST[dtype])).clamp(min=torch.finfo(torch.float32).tiny)
    scale = scale.masked_fill(amax == 0, 1).masked_fill(~amax.isfinite(), torch.nan)
    scaled = (x / spread(scale, scheme, x.shape)).nan_to_num(0.0)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scale


def spread(scale: Tensor, scheme: str, shape: torch.Size) -> Tensor:
    """The scales, repeated so that they broadcast against values of that shape."""
    if scheme == "128x128":
        scale = scale.repeat_interleave(BLOCK, -2)[..., : shape[-2], :]
    return scale.repeat_interleave(BLOCK, -1)[..., : shape[-1]] if scheme.endswith("x128") else scale


def _amax(sizes: Tensor, scheme: str) -> Tensor:
    match scheme:
        case "tensor":
            return sizes.amax().view(1)
        case "row":
            return sizes.amax(-1, keepdim=True)
        case "128x128":
            return _amax(_amax(sizes, "1x128").mT, "1x128").mT.contiguous()
    padded = torch.nn.functional.pad(sizes, (0, -sizes.shape[-1] % BLOCK))
    return padded.unflatten(-1, (blocks(sizes.shape[-1]), BLOCK)).amax(-1)
