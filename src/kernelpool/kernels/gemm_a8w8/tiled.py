"""A block for each large tile of the output, on any strides."""

from kernelpool.kernels.common.eight_bits import Family
from kernelpool.kernels.common.matmul.manifest import Tiling, manifest
from kernelpool.kernels.common.matmul.space import tiled

_family = Family("row", Tiling, manifest, tiled)
kernel, space = _family.kernel, _family.space
