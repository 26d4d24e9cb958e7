"""RMSNorm and RoPE on two streams, by the device code of `qk_norm_rope`."""

from kernelpool.kernels.qk_norm_rope import DEFAULTS, FAMILIES

__all__ = ["DEFAULTS", "FAMILIES"]
