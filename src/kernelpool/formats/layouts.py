"""Weight and scale layouts.

A packed tensor is an ordinary tensor whose shape and dtype spell its layout, and that no plain weight can
have. So whatever keeps a tensor's values keeps its layout, and a new layout needs a new spelling.

    "shuffled" weight   [..., N/16, K/v, 16, v]    AITER's 16x16 pre-shuffle; v elements fill 16 bytes
    "shuffled" scale    [R/32, C/8, 4, 16, 2, 2]   AITER's e8m0 shuffle; R and C are the padded sizes
    "paired" weight     [..., N, K/32, 4], int32   MXFP4, each group in the order of NVIDIA's matrix units
"""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from kernelpool.ops.schemas.gemm_a16w4 import GROUP

SHUFFLED, PAIRED = "shuffled", "paired"
_SCALE_TILE = (4, 16, 2, 2)


def weight_layout(w: Tensor) -> str:
    if w.dtype == torch.int32 and w.ndim in (3, 4) and w.shape[-1] == 4:
        return PAIRED
    return SHUFFLED if w.ndim in (4, 5) and w.shape[-2] == 16 and w.shape[-1] in (2, 4, 8, 16) else ""


def scale_layout(scale: Tensor) -> str:
    return SHUFFLED if scale.itemsize == 1 and tuple(scale.shape[2:]) == _SCALE_TILE else ""


def as_marked(w: Tensor) -> Tensor:
    """AITER marks a shuffled weight with an attribute alone. This spells that in the shape."""
    return as_shuffled(w) if getattr(w, "is_shuffled", False) and not weight_layout(w) else w


def as_shuffled(w: Tensor) -> Tensor:
    """A view of a weight that is shuffled already, and still has its plain shape."""
    lanes = 16 // w.itemsize
    if w.ndim not in (2, 3) or w.shape[-2] % 16 or w.shape[-1] % lanes:
        raise ValueError(
            f"a shuffled w must be [N, K] or [B, N, K] in 16x{lanes} tiles, not {tuple(w.shape)}"
        )
    if not w.is_contiguous():
        raise ValueError("a shuffled w must be contiguous: a slice or transpose of one has lost its layout")
    return w.view(*w.shape[:-2], w.shape[-2] // 16, w.shape[-1] // lanes, 16, lanes)


def as_shuffled_scale(scale: Tensor) -> Tensor:
    """A view of e8m0 scales that are shuffled already, and still have their padded plain shape."""
    rows = math.prod(scale.shape[:-1])
    if scale.itemsize != 1 or scale.ndim < 2 or rows % 32 or scale.shape[-1] % 8 or not scale.is_contiguous():
        raise ValueError(f"a shuffled scale must be contiguous e8m0 in 32x8 tiles, not {tuple(scale.shape)}")
    return scale.view(torch.uint8).view(rows // 32, scale.shape[-1] // 8, *_SCALE_TILE)


def pack_weight(w: Tensor, layout: str) -> Tensor:
    w = _copyable(w)
    if layout == PAIRED:
        # Value 8j + 2c + h of a group goes to nibble 4h + j of its word c.
        nibbles = _nibbles(w.unflatten(-1, (w.shape[-1] // 16, 4, 4)))
        return _bytes(nibbles.movedim(-3, -1).unflatten(-1, (2, 2))).flatten(-3).view(torch.int32)
    if layout == SHUFFLED:
        return tiled(w, as_shuffled(w.contiguous()).shape[-1]).contiguous()
    return w


def tiled(w: Tensor, lanes: int) -> Tensor:
    """A view of a plain weight with the shape and the meaning of a shuffled one."""
    tiles = w.unflatten(-1, (w.shape[-1] // lanes, lanes)).unflatten(-3, (w.shape[-2] // 16, 16))
    return tiles.transpose(-2, -3)


def unpack_weight(w: Tensor) -> Tensor:
    if not (layout := weight_layout(w)):
        return w
    if layout == PAIRED:
        nibbles = _nibbles(w.contiguous().view(torch.uint8).unflatten(-1, (4, 2, 2)))
        return _bytes(nibbles.flatten(-2).movedim(-1, -3)).flatten(-3)
    return _copyable(w).transpose(-2, -3).reshape(_weight_shape(w)).view(w.dtype)


def pack_scale(scale: Tensor, layout: str) -> Tensor:
    if not layout:
        return scale
    flat = scale.view(torch.uint8).flatten(0, -2)
    padded = torch.nn.functional.pad(flat, (0, -flat.shape[1] % 8, 0, -flat.shape[0] % 256))
    tiles = padded.reshape(padded.shape[0] // 32, 2, 16, padded.shape[1] // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).contiguous()


def unpack_scale(scale: Tensor, data: Tensor) -> Tensor:
    """`data` is the plain MXFP4 tensor that the scales belong to, which tells their padding apart."""
    if not scale_layout(scale):
        return scale
    *rows, groups = _scale_shape(scale, data)
    padded = scale.view(torch.uint8).permute(0, 5, 3, 1, 4, 2).flatten(3).flatten(0, 2)
    return padded[: math.prod(rows), :groups].reshape(*rows, groups)


def layouts_of(tensors: Mapping[str, Tensor | None], weights: Collection[str]) -> dict[str, str]:
    """The layout of each packed tensor of a call. The scales of `name` are called `name_scale`."""
    found = {
        name: weight_layout(tensor) if name in weights else scale_layout(tensor)
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor) and (name in weights or name.endswith("_scale"))
    }
    return {name: layout for name, layout in found.items() if layout}


def unpacked(
    tensors: Mapping[str, Tensor | None], weights: Collection[str], *, values: bool = True
) -> list[Tensor | None]:
    """A call's tensors, all plain. Without `values`, packed ones become stand-ins that take no memory."""
    plain = dict(tensors)
    for name in sorted(layouts_of(tensors, weights), key=lambda name: name not in weights):
        tensor, data = plain[name], plain.get(name.removesuffix("_scale"))
        if tensor is None or data is None:
            raise TypeError(f"{name} is given without the tensor that it scales")
        if values:
            plain[name] = unpack_weight(tensor) if name in weights else unpack_scale(tensor, data)
        else:
            shape = _weight_shape(tensor) if name in weights else _scale_shape(tensor, data, name)
            dtype = torch.uint8 if tensor.dtype == torch.int32 else tensor.dtype
            plain[name] = tensor.new_empty((), dtype=dtype).expand(shape)
    return list(plain.values())


def _weight_shape(w: Tensor) -> Sequence[int]:
    if weight_layout(w) == PAIRED:
        return (*w.shape[:-2], w.shape[-2] * GROUP // 2)
    return (*w.shape[:-4], w.shape[-4] * w.shape[-2], w.shape[-3] * w.shape[-1])


def _scale_shape(scale: Tensor, data: Tensor, name: str = "scale") -> Sequence[int]:
    *rows, width = data.shape or (0,)
    groups, held = 2 * width // GROUP, (32 * scale.shape[0], 8 * scale.shape[1])
    if not (0 <= held[0] - math.prod(rows) < 256 and 0 <= held[1] - groups < 8):
        raise ValueError(f"{name} holds {held} shuffled scales, which is not {(*rows, groups)} padded")
    return (*rows, groups)


def _copyable(w: Tensor) -> Tensor:
    return w.view(torch.uint8) if w.dtype == torch.float4_e2m1fn_x2 else w


def _nibbles(data: Tensor) -> Tensor:
    return torch.stack((data & 15, data >> 4), -1)


def _bytes(nibbles: Tensor) -> Tensor:
    return (nibbles[..., 0] | nibbles[..., 1] << 4).contiguous()
