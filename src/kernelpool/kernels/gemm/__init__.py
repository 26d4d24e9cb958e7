"""Dense GEMM. Kernels see x as [B, M, K], w as [B, N, K] and out as [B, M, N]."""

from kernelpool.kernels import ANYWHERE, CPU

FAMILIES = {"vendor": ANYWHERE, "widened": CPU}
DEFAULTS = (("vendor", ANYWHERE),)
