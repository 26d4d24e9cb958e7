"""The `persistent` family of `gemm_a16w4`, whose `space` reads the format of x from the problem."""

from kernelpool.kernels.gemm_a16w4.persistent import kernel, space

__all__ = ["kernel", "space"]
