"""Streams w through small tiles for a few rows of x, and splits K within the one launch."""

from kernelpool.kernels.common.eight_bits import Family
from kernelpool.kernels.common.matmul.manifest import Tiling, manifest
from kernelpool.kernels.common.matmul.space import skinny

_family = Family("block", Tiling, manifest, skinny)
kernel, space = _family.kernel, _family.space
