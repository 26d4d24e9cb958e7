"""One binary for both styles and for every head size and alignment."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.qk_norm_rope import tiles
from kernelpool.kernels.qk_norm_rope_2way import whole
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.qk_norm_rope_2way import Rope2Way
from kernelpool.target import Target


def kernel(dtype: str, table: str = "") -> Manifest:
    return whole.described(dtype, table, tiles.LOOPED)


def space(problem: Rope2Way, target: Target) -> Iterator[Parameters]:
    yield {"dtype": problem.dtype, "table": problem.table}
