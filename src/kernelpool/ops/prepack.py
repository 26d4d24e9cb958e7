"""The one-off re-layout of weights, and the way to say that they are laid out already."""

import torch
from torch import Tensor

from kernelpool.formats import layouts, mxfp4
from kernelpool.ops.checks import require_dtype, require_shape
from kernelpool.ops.schemas.gemm_a16w4 import GROUP

PLAIN = "plain"


def prepack(
    w: Tensor,
    scale: Tensor | None = None,
    *,
    layout: str | None = None,
    scale_layout: str | None = None,
    already: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The weight, or with `scale` the pair of both, laid out for the fastest kernels. Pass them as usual.

    `layout` is "plain", "shuffled" (AITER's 16x16 pre-shuffle) or "paired" (MXFP4 for NVIDIA), and
    `scale_layout` is "plain" or "shuffled" (AITER's, for e8m0 scales). With `already=True` nothing is
    moved: the tensors are declared to be in the layouts named.

    The results are ordinary tensors whose shape and dtype spell the layout: it survives `.to()` and saving.
    """
    for name, tensor in (("w", w), ("scale", w if scale is None else scale)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if layout not in (None, PLAIN, layouts.SHUFFLED, layouts.PAIRED):
        raise ValueError(f'layout must be "plain", "shuffled" or "paired", not {layout!r}')
    if scale_layout not in (None, PLAIN, layouts.SHUFFLED) or (scale_layout and scale is None):
        raise ValueError(f'scale_layout must be "plain" or "shuffled", with a scale, not {scale_layout!r}')
    w = layouts.as_marked(w)
    if already:
        w, scale = _declared(w, scale, layout, scale_layout)
    else:
        w, scale = _moved(w, scale, layout, scale_layout)
    return w if scale is None else (w, scale)


def _declared(
    w: Tensor, scale: Tensor | None, layout: str | None, scale_layout: str | None
) -> tuple[Tensor, Tensor | None]:
    if not (layout or scale_layout):
        raise ValueError("already=True needs the layout or scale_layout that the tensors are in")
    found = layouts.weight_layout(w) or PLAIN
    if layout == layouts.SHUFFLED and found == PLAIN:
        w = layouts.as_shuffled(w)
    elif layout not in (None, found):
        raise ValueError(f"w is {found}, and cannot be declared {layout}")
    if scale is not None and scale_layout == layouts.SHUFFLED and not layouts.scale_layout(scale):
        scale = layouts.as_shuffled_scale(scale)
    layouts.unpacked({"w": w, "w_scale": scale}, ["w"], values=False)  # refuses scales of another size
    return w, scale


def _moved(
    w: Tensor, scale: Tensor | None, layout: str | None, scale_layout: str | None
) -> tuple[Tensor, Tensor | None]:
    w = layouts.unpack_weight(w)
    if w.ndim not in (2, 3):
        raise ValueError(f"w must be [N, K] or [B, N, K], not {tuple(w.shape)}")
    is_mxfp4 = w.dtype in mxfp4.DATA_DTYPES and 2 * w.shape[-1] % GROUP == 0
    if layout is None:
        # Elsewhere the built-in kernels are as fast on plain weights.
        layout = layouts.PAIRED if is_mxfp4 and w.ndim == 2 and not torch.version.hip else PLAIN
    if layout == layouts.PAIRED and not is_mxfp4:
        raise ValueError(f"a paired w must be MXFP4 in groups of {GROUP}, not {w.dtype} {tuple(w.shape)}")
    if scale is not None:
        scale = layouts.unpack_scale(scale, w)
        if is_mxfp4 or scale_layout == layouts.SHUFFLED:
            require_dtype("scale", scale, mxfp4.SCALE_DTYPES)
            require_shape("scale", scale, (*w.shape[:-1], 2 * w.shape[-1] // GROUP))
        is_shuffled = scale_layout == layouts.SHUFFLED
        scale = layouts.pack_scale(scale, layouts.SHUFFLED) if is_shuffled else scale.contiguous()
    return layouts.pack_weight(w, layout).contiguous(), scale
