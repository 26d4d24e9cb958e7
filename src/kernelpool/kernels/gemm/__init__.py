"""Dense GEMM. Kernels see x as [B, M, K], w as [B, N, K] and out as [B, M, N]."""

from kernelpool.kernels import ANY_GPU, ANYWHERE, CPU, HOPPER

FAMILIES = {
    "gemv": ANY_GPU,
    "hopper": HOPPER,
    "skinny": ANY_GPU,
    "tiled": ANY_GPU,
    "vendor": ANYWHERE,
    "widened": CPU,
}
_IS_PLAIN = "not (sliced or transposed) and k % 8 == 0"
DEFAULTS = (
    ("gemv", _IS_PLAIN),
    ("skinny", f"{_IS_PLAIN} and m <= (128 if arch == 'sm_90' else 16)"),
    ("vendor", ANYWHERE),
)
