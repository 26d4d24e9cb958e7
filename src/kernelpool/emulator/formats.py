"""Number formats, by the names that mnemonics give them."""

from functools import cache

import ml_dtypes
import numpy as np

DTYPES: dict[str, np.dtype] = {
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "ui" for bits in (8, 16, 32, 64)},
    **{f"b{bits}": np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
FLOATS = ("f16", "bf16", "f32", "f64")
_OCP = {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2, "fp4": ml_dtypes.float4_e2m1fn}
_FNUZ = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}
SCALES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float64)


def narrow_dtype(name: str, arch: str) -> np.dtype:
    return np.dtype((_FNUZ if arch == "gfx942" else _OCP)[name])


def bits_of(name: str) -> int:
    return 4 if name == "fp4" else 8 if name in _OCP else 8 * DTYPES[name].itemsize


@cache
def values_of(name: str, arch: str) -> np.ndarray:
    """The fp32 value of every bit pattern of a format of up to 16 bits."""
    dtype = DTYPES[name] if name in DTYPES else narrow_dtype(name, arch)
    return np.arange(1 << bits_of(name), dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float32)


def nibbles(octets: np.ndarray) -> np.ndarray:
    """Doubles the last axis, low halves first."""
    return np.stack([octets & 15, octets >> 4], axis=-1).reshape(*octets.shape[:-1], -1)


def flushed(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * 0, values)
