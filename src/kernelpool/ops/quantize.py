"""Quantisation to the formats that the GEMMs take."""

import math
from typing import Any

import torch
from torch import Tensor

from kernelpool.dispatch import dispatcher
from kernelpool.formats import eight_bits, mxfp4
from kernelpool.kernels.quantize import eager
from kernelpool.ops.checks import FLOATS, require_among, require_dtype
from kernelpool.ops.matrices import as_batch, as_slice, is_sliced, is_transposed
from kernelpool.ops.peers import unprepared
from kernelpool.ops.schemas.gemm_a8w8_blockscale import blocks
from kernelpool.ops.schemas.gemm_a16w4 import GROUP
from kernelpool.ops.schemas.quantize import ROUNDINGS, SCHEMES, Quantize
from kernelpool.problem import dtype_name
from kernelpool.runtime.op import TORCH_DTYPES, Binding, Call, Data, Expected, Op, Rewrite, Spec
from kernelpool.runtime.settings import local


def quantize(
    x: Tensor, scheme: str, dtype: torch.dtype | None = None, *, rounding: str = "ocp"
) -> tuple[Tensor, Tensor]:
    """`(q, scale)` with x close to `q * scale`, for bf16, fp16 or fp32 x [..., K].

    "tensor", "row", "1x128" and "128x128" give fp32 scales of amax over the dtype's largest value. `dtype` is
    int8 or either e4m3, by default the device's own. A group of zeros has the scale 1.

    "mxfp4" gives data [..., K/2] and e8m0 scales [..., K/32], as uint8 or, for `torch.float4_e2m1fn_x2`, as
    torch's own dtypes. `rounding="ocp"` takes amax / 4 down to a power of two, which clips the largest values
    of some groups. `"up"` is AITER's rule: amax / 6 up to a power of two, which never clips.

    Values round to nearest, ties to even. A group with an infinity or a NaN has zeros under a NaN scale.
    """
    if dtype is None and isinstance(x, Tensor):
        dtype = torch.uint8 if scheme == "mxfp4" else _native_fp8(x.device)
    return _dispatch((x, None, None), (scheme, dtype, rounding))


def _native_fp8(place: torch.device) -> torch.dtype:
    return TORCH_DTYPES["fp8" if place.type == "meta" else local.settings.device_for(place).target.fp8]


# All that `torch.compiler.assume_constant_result` does, after seconds of importing the compiler and Triton.
_native_fp8._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _check(x: Tensor, values: Any, scale: Any, scheme: str, dtype: torch.dtype, rounding: str) -> list[Spec]:
    require_dtype("x", x, FLOATS)
    if scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {', '.join(SCHEMES)}, not {scheme!r}")
    if rounding not in (ROUNDINGS if scheme == "mxfp4" else ("ocp",)):
        raise ValueError(f'rounding must be "ocp", or for mxfp4 also "up", not {rounding!r}')
    require_among("dtype", dtype, mxfp4.DATA_DTYPES if scheme == "mxfp4" else eight_bits.LARGEST)
    if x.ndim < (least := 2 if scheme == "128x128" else 1):
        raise ValueError(f"x must have {least} or more dimensions for {scheme}, not {x.ndim}")
    *rows, k = x.shape
    if scheme == "mxfp4":
        if k % GROUP:
            raise ValueError(
                f"x must be [..., K] with K a multiple of {GROUP} for mxfp4, not {tuple(x.shape)}"
            )
        return [Spec((*rows, k // 2), dtype), Spec((*rows, k // GROUP), mxfp4.SCALE_DTYPE_OF[dtype])]
    if scheme == "128x128":
        rows[-1] = blocks(rows[-1])
    shape = (1,) if scheme == "tensor" else (*rows, 1 if scheme == "row" else blocks(k))
    return [Spec(x.shape, dtype), Spec(shape, torch.float32)]


def _bind(
    x: Tensor, values: Tensor, scale: Tensor, scheme: str, dtype: torch.dtype, rounding: str
) -> Binding | Rewrite:
    if x.numel() == 0:
        return lambda x, *_: (
            x.new_empty(values.shape, dtype=dtype),
            x.new_ones(scale.shape, dtype=scale.dtype),
        )
    batch = math.prod(x.shape[:-2]) if scheme == "128x128" else 1
    if (view := as_batch(x, batch)) is None or not (values.is_contiguous() and scale.is_contiguous()):
        return lambda x, *_: quantize(x.contiguous(), scheme, dtype, rounding=rounding)
    q = "fp8" if scheme == "mxfp4" else dtype_name(dtype)
    sliced = is_sliced(view) or is_transposed(view)
    _, m, k = view.shape
    return Binding(Quantize(m, k, scheme, batch, dtype_name(x.dtype), q, rounding, sliced), {"x": view})


def _example(problem: Quantize, data: Data) -> Call:
    shape = (problem.b, problem.m, problem.k)
    # Rows of unlike sizes, so that a scale taken from the wrong place shows.
    x = data.values(shape, problem.dtype).mul_(data.scales((*shape[:2], 1)) ** 4)
    if data.exact:  # each largest value comes last, where a kernel is likeliest to miss it
        x[..., -1] = 40
        x[:, -1, -1] = 96
    dtype = torch.uint8 if problem.scheme == "mxfp4" else TORCH_DTYPES[problem.q]
    return Call((as_slice(x) if problem.sliced else x, None, None), (problem.scheme, dtype, problem.rounding))


def _reference(*flat: Any) -> list[Expected]:
    """Quantising has one right answer, so there is no tolerance."""
    outputs = eager.encode(*flat)
    return [
        Expected((t.view(torch.uint8) if t.dtype in mxfp4.DATA_DTYPES else t).float(), 0.0) for t in outputs
    ]


OP = Op(
    problem=Quantize,
    inputs=("x",),
    outputs=("values", "scale"),
    options={"scheme": "str", "dtype": "ScalarType", "rounding": "str"},
    check=_check,
    bind=_bind,
    example=_example,
    reference=_reference,
    peers=lambda problem: {"torch": unprepared(eager.encode)},
    samples=(
        Quantize(m=37, k=1160, scheme="tensor"),
        Quantize(m=5, k=203, scheme="row", q="int8", dtype="fp16", sliced=True),
        Quantize(m=3, k=16392, scheme="row"),
        Quantize(m=19, k=328, scheme="1x128", q="fp8fnuz"),
        Quantize(m=131, k=136, scheme="128x128", b=2),
        Quantize(m=21, k=352, scheme="mxfp4", rounding="up"),
    ),
    is_exact=lambda problem: True,
)
_dispatch = dispatcher(OP)
