"""What the ops with MXFP4 operands share: their checks, their examples and their reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernelpool.formats import mxfp4
from kernelpool.ops.checks import require_dtype, require_shape, sum_of_products
from kernelpool.ops.matrices import as_batch, as_slice, is_sliced, is_transposed
from kernelpool.ops.schemas.gemm_a16w4 import GROUP
from kernelpool.runtime.op import Data, Expected


def require_mxfp4(name: str, data: Tensor, scale: Tensor) -> None:
    require_dtype(name, data, mxfp4.DATA_DTYPES)
    require_dtype(f"{name}_scale", scale, mxfp4.SCALE_DTYPES)
    if data.ndim == 0 or 2 * data.shape[-1] % GROUP:
        raise ValueError(f"{name} must be [rows, K/2] with K a multiple of {GROUP}, not {tuple(data.shape)}")
    require_shape(f"{name}_scale", scale, (*data.shape[:-1], 2 * data.shape[-1] // GROUP))


def require_mxfp4_weight(w: Tensor, w_scale: Tensor) -> None:
    if w is not None and w.ndim != 2:
        raise ValueError(f"w must be [N, K/2], not {tuple(w.shape)}")
    require_mxfp4("w", w, w_scale)


def as_matrices(**tensors: Tensor) -> dict[str, Tensor] | None:
    """Views as [rows, columns], with MXFP4 as uint8. None where leading dimensions cannot be merged."""
    views = {}
    for name, tensor in tensors.items():
        if (view := as_batch(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, 1)) is None:
            return None
        views[name] = view[0]
    return views


def any_sliced(views: dict[str, Tensor]) -> bool:
    """Scales do not count: every kernel takes them with any strides."""
    return any(is_sliced(views[name]) or is_transposed(views[name]) for name in ("x", "w", "out"))


def example_operand(
    data: Data, shape: Sequence[int], *, terms: int = 1, sliced: bool = False
) -> tuple[Tensor, Tensor]:
    """Data and scales for values of that shape, as `Data.values` makes them for other formats."""
    *rows, k = shape
    if data.exact:
        packed, scale = exact_operand(data, data.values(shape, "int8", terms=terms))
    else:
        packed = data.values((*rows, k // 2), "uint8")
        scale = data.integers((*rows, k // GROUP), 121, 125, "uint8")
    return (as_slice(packed), as_slice(scale)) if sliced else (packed, scale)


def exact_operand(data: Data, signs: Tensor, exponent: int = 0) -> tuple[Tensor, Tensor]:
    """Data and scales for `signs * 2**exponent`, where the signs are -1, 0 and 1. The scales differ."""
    lift = data.integers((*signs.shape[:-1], signs.shape[-1] // GROUP), 0, 4, "uint8")
    one = (2 * lift).clamp(min=1).repeat_interleave(GROUP, -1)  # under the scales 2, 1, 1/2 and 1/4
    codes = one * (signs != 0) + 8 * (signs < 0).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, 128 + exponent - lift


def expected_product(
    x: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Expected:
    left, right = x.double(), mxfp4.decode(w, w_scale, torch.bfloat16).double().T
    value, magnitude = left @ right, left.abs() @ right.abs_()
    if bias is not None:
        value, magnitude = value + bias, magnitude + bias.abs()
    return sum_of_products(value, magnitude, x.shape[-1], dtype)
