"""One binary for both styles and for every head size and alignment."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.qk_norm_rope import tiles, whole
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.qk_norm_rope import Rope
from kernelpool.target import Target


def kernel(dtype: str, ids: str = "") -> Manifest:
    return whole.described(dtype, ids, tiles.LOOPED)


def space(problem: Rope, target: Target) -> Iterator[Parameters]:
    yield {"dtype": problem.dtype, "ids": problem.ids}
