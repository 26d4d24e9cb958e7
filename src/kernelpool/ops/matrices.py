"""What all GEMM ops share: x [..., K] against w [N, K], or x [B, M, K] against w [B, N, K]."""

import math

from torch import Tensor

from kernelpool.runtime.site import alignment, strides


def product_shape(x: Tensor, w: Tensor, x_packing: int = 1, w_packing: int = 1) -> tuple[int, ...]:
    """The output's shape. A packing is the number of values in each stored element."""
    if w.ndim not in (2, 3):
        raise ValueError(f"w must be [N, K] or [B, N, K], not {tuple(w.shape)}")
    if w.ndim == 3 and (x.ndim != 3 or x.shape[0] != w.shape[0]):
        raise ValueError(f"x must be [{w.shape[0]}, M, K] for a batched w, not {tuple(x.shape)}")
    if x.ndim == 0 or x.shape[-1] * x_packing != w.shape[-1] * w_packing:
        raise ValueError(f"x {tuple(x.shape)} and w {tuple(w.shape)} differ in K")
    return (*x.shape[:-1], w.shape[-2])


def as_batch(tensor: Tensor, batch: int) -> Tensor | None:
    """A view as [batch, rows, columns], or None where the leading dimensions cannot be merged."""
    try:
        return tensor.view(batch, math.prod(tensor.shape[:-1]) // batch, tensor.shape[-1])
    except RuntimeError:
        return None


def is_transposed(view: Tensor) -> bool:
    return strides(view)[-1] != 1 and view.stride(-2) == 1


def is_sliced(view: Tensor) -> bool:
    """Whether the view is less aligned than a packed tensor of its shape."""
    view = view.mT if is_transposed(view) else view
    *rows, column = strides(view)
    packed_row = math.gcd(view.shape[-1] * view.itemsize, 16)
    return column != 1 or alignment(view) < 16 or any(row * view.itemsize % packed_row for row in rows)


def as_slice(tensor: Tensor) -> Tensor:
    """The same values in a view of which `is_sliced` holds."""
    wider = tensor.new_zeros((*tensor.shape[:-1], tensor.shape[-1] + 1))
    return wider[..., 1:].copy_(tensor)
