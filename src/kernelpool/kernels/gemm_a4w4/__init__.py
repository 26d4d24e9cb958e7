"""GEMM on two MXFP4 operands. It has the families of `gemm_a16w4`, with x decoded as the weights are."""

from kernelpool.kernels.gemm_a16w4 import DEFAULTS, FAMILIES

__all__ = ["DEFAULTS", "FAMILIES"]
