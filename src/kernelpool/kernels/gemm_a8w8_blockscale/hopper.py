"""Hopper's warp-specialised kernel."""

from kernelpool.kernels.common.eight_bits import Family
from kernelpool.kernels.common.hopper.geometry import Tiling
from kernelpool.kernels.common.hopper.manifest import manifest
from kernelpool.kernels.common.hopper.space import tilings

_family = Family("block", Tiling, manifest, tilings)
kernel, space = _family.kernel, _family.space
