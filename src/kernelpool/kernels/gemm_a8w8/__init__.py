"""8-bit GEMM with row scales.

Kernels see x as [B, M, K], w as [B, N, K] and out as [B, M, N]. The scales are [B, M, 1] and [B, N, 1], with
strides of 0 where one is shared.
"""

from kernelpool.kernels import ANY_GPU, ANYWHERE, CPU, HOPPER

FAMILIES = {"hopper": HOPPER, "skinny": ANY_GPU, "tiled": ANY_GPU, "vendor": ANY_GPU, "widened": CPU}
DEFAULTS = (
    # cuBLAS has tiles of many more sizes for these, and on an H100 it was never more than 4% behind.
    ("vendor", f"{HOPPER} and per_tensor == 'xw' and m > 128 and k >= 1024 and m * n * k >= 1000000000"),
    ("hopper", ANYWHERE),
    ("skinny", "m <= 128"),
    ("tiled", ANYWHERE),
    ("widened", ANYWHERE),
)
