"""An installed `aiter` package, as callables. It is imported only when one of them first runs."""

import functools
import importlib
import importlib.metadata
import importlib.util
from typing import Any

from kernelpool.manifest import CallableKernel, Kernel

ORIGIN, REPOSITORY = "AITER", "https://github.com/ROCm/aiter"
_PLAIN = ("vendor == 'amd'", "b == 1 and not transposed and not sliced", "x.stride1 == k and w.stride1 == k")
_NATIVE_FP8 = "q == ('fp8fnuz' if arch == 'gfx942' else 'fp8') and not wq"
_HALF_OUT = "out.dtype in ('bf16', 'fp16')"
_ROW_SCALES = "not per_tensor and x_scale.span == 4 * m and w_scale.span == 4 * n"


def kernels() -> list[Kernel]:
    try:
        if not importlib.util.find_spec("aiter"):
            return []
    except ValueError:  # something that stands in for the package
        return []
    installed = (
        each for name in ("amd-aiter", "aiter") for each in importlib.metadata.distributions(name=name)
    )
    version = next((each.version for each in installed), "")
    shuffled_mxfp4 = " and ".join(f"{name}_layout == 'shuffled'" for name in ("w", "x_scale", "w_scale"))
    table: dict[str, tuple[Any, ...]] = {
        "gemm.aiter": (_gemm, *_PLAIN, "dtype in ('bf16', 'fp16')"),
        "a8w8.aiter": (_a8w8, *_PLAIN, f"q == 'int8' or {_NATIVE_FP8}", _ROW_SCALES, _HALF_OUT),
        "a8w8.aiter_shuffled": (
            _a8w8,
            *_PLAIN,
            _NATIVE_FP8,
            _ROW_SCALES,
            _HALF_OUT,
            "w_layout == 'shuffled' and not bias",
        ),
        "blockscale.aiter": (_blockscale, *_PLAIN, _NATIVE_FP8, _HALF_OUT),
        "blockscale.aiter_shuffled": (_blockscale, *_PLAIN, _NATIVE_FP8, _HALF_OUT, "w_layout == 'shuffled'"),
        "a4w4.aiter": (
            _a4w4,
            "arch == 'gfx950'",
            "not sliced and 2 * x.stride0 == k",
            shuffled_mxfp4,
            _HALF_OUT,
        ),
    }
    return [
        CallableKernel(
            name=name,
            op=name.partition(".")[0],
            function=function,
            requires=tuple(requires),
            origin=ORIGIN,
            repository=REPOSITORY,
            version=version,
        )
        for name, (function, *requires) in table.items()
    ]


@functools.cache
def _module(name: str = "aiter") -> Any:
    return importlib.import_module(name)


def _rows(tensor: Any) -> Any:
    return tensor.reshape(-1, tensor.shape[-1])


def _weight(w: Any) -> tuple[Any, bool]:
    """AITER keeps a shuffled weight in its plain shape, and marks it."""
    from kernelpool.formats.layouts import weight_layout

    if not weight_layout(w):
        return _rows(w), False
    plain = w.view(-1, w.shape[-3] * w.shape[-1])
    plain.is_shuffled = True
    return plain, True


def _gemm(x: Any, w: Any, bias: Any, out: Any, out_dtype: Any) -> Any:
    result = _module("aiter.tuned_gemm").tgemm.mm(_rows(x), _rows(w), bias, otype=out_dtype or x.dtype)
    return result.view(*x.shape[:-1], -1)


def _a8w8(x: Any, w: Any, x_scale: Any, w_scale: Any, bias: Any, out: Any, out_dtype: Any) -> Any:
    weight, is_shuffled = _weight(w)
    function = _module().gemm_a8w8_bpreshuffle if is_shuffled else _module().gemm_a8w8
    result = function(_rows(x), weight, x_scale.reshape(-1, 1), w_scale.reshape(-1, 1), bias, out_dtype)
    return result.view(*x.shape[:-1], -1)


def _blockscale(x: Any, w: Any, x_scale: Any, w_scale: Any, out: Any, out_dtype: Any) -> Any:
    weight, is_shuffled = _weight(w)
    function = _module().gemm_a8w8_blockscale_bpreshuffle if is_shuffled else _module().gemm_a8w8_blockscale
    # The shuffled form reads x's scales column-major, from a tensor that says it is row-major.
    scales = _rows(x_scale)
    scales = scales.T.contiguous().view(scales.shape) if is_shuffled else scales.contiguous()
    return function(_rows(x), weight, scales, _rows(w_scale).contiguous(), out_dtype).view(*x.shape[:-1], -1)


def _a4w4(x: Any, w: Any, x_scale: Any, w_scale: Any, out: Any, out_dtype: Any) -> Any:
    import torch

    rows, data = _rows(x), torch.float4_e2m1fn_x2
    scales = (scale.view(torch.float8_e8m0fnu).view(32 * len(scale), -1) for scale in (x_scale, w_scale))
    result = _module().gemm_a4w4(rows.view(data), _weight(w)[0].view(data), *scales, dtype=out_dtype)
    return result[: len(rows)].reshape(*x.shape[:-1], -1)
