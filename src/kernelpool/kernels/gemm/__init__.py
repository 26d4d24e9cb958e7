"""Dense GEMM. Kernels see x as [B, M, K], w as [B, N, K] and out as [B, M, N]."""

from kernelpool.kernels import ANY_GPU, ANYWHERE, CPU

FAMILIES = {"tiled": ANY_GPU, "vendor": ANYWHERE, "widened": CPU}
DEFAULTS = (("vendor", ANYWHERE),)
