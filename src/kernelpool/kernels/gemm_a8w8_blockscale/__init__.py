"""fp8 GEMM with block scales.

Kernels see x as [B, M, K], w as [B, N, K] and out as [B, M, N]. The scales are [B, M, K/128] and
[B, N/128, K/128], rounded up, with any strides.
"""

from kernelpool.kernels import ANY_GPU, ANYWHERE, CPU, HOPPER

FAMILIES = {"hopper": HOPPER, "skinny": ANY_GPU, "tiled": ANY_GPU, "vendor": HOPPER, "widened": CPU}
DEFAULTS = (("hopper", ANYWHERE), ("skinny", "m <= 128"), ("tiled", ANYWHERE), ("widened", ANYWHERE))
