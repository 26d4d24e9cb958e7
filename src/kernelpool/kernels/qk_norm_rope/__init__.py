"""RMSNorm and RoPE. Kernels see heads as [B, T, H, D] with D packed, and positions as [B, T]."""

from kernelpool.kernels import ANY_GPU, ANYWHERE, CPU

FAMILIES = {"whole": ANY_GPU, "looped": ANY_GPU, "plain": CPU}
DEFAULTS = (("whole", ANY_GPU), ("looped", ANY_GPU), ("plain", ANYWHERE))
