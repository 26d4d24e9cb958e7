"""Quantisation. Kernels see x and the values as [B, M, K]; B is 1 except for 128x128 blocks."""

from kernelpool.kernels import ANY_GPU, ANYWHERE, HOPPER

FAMILIES = {"tiles": ANY_GPU, "cluster": HOPPER, "two_pass": ANY_GPU, "eager": ANYWHERE}
DEFAULTS = (("cluster", ANYWHERE), ("tiles", ANYWHERE), ("two_pass", ANYWHERE), ("eager", ANYWHERE))
