"""GEMM with MXFP4 weights. Kernels see x as [M, K], w as uint8 [N, K/2], its scales, and out as [M, N].

These families also serve `gemm_a4w4`, where x is MXFP4 too: their parameter `x` says what it is.
"""

from kernelpool.kernels import ANY_GPU, ANYWHERE, HOPPER, NVIDIA

FAMILIES = {"skinny": NVIDIA, "hopper": HOPPER, "tiled": ANY_GPU, "dense": ANY_GPU, "decoded": ANYWHERE}
DEFAULTS = (
    ("skinny", "m <= 8 and n * k <= 2000000"),
    ("hopper", ANYWHERE),
    ("skinny", ANYWHERE),
    ("dense", "m >= 512 and arch != 'gfx950'"),
    ("tiled", ANYWHERE),
    ("decoded", ANYWHERE),
)
