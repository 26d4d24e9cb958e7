"""The quantisation problem."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from kernelpool.ops.schemas.dtypes import EIGHT_BITS, FLOATS, FP8
from kernelpool.ops.schemas.gemm_a8w8_blockscale import blocks
from kernelpool.ops.schemas.gemm_a16w4 import GROUP, mxfp4_bytes
from kernelpool.problem import DTYPE_BYTES, Problem
from kernelpool.target import Target

SCHEMES = ("tensor", "row", "1x128", "128x128", "mxfp4")
ROUNDINGS = ("ocp", "up")


@dataclass(frozen=True)
class Quantize(Problem):
    op = "quantize"
    function = "quantize"
    elastic = "m"
    choices = {
        "scheme": SCHEMES,
        "dtype": FLOATS,
        "q": EIGHT_BITS,
        "rounding": ROUNDINGS,
    }

    m: int
    k: int
    scheme: str
    b: int = 1  # matrices, for 128x128 blocks; other schemes count every row in m
    dtype: str = "bf16"
    q: str = "fp8"  # the output of the 8-bit schemes
    rounding: str = "ocp"  # of MXFP4 scales
    sliced: bool = False  # an address or stride is less aligned than in a packed tensor of these sizes

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.b == 1 or self.scheme == "128x128", "b is for 128x128 blocks")
        if self.scheme == "mxfp4":
            self.require(self.k % GROUP == 0, f"{GROUP} divides k")
            self.require(self.q == "fp8", "q is for the 8-bit schemes")
        else:
            self.require(self.rounding == "ocp", "rounding is for mxfp4")

    @property
    def flops(self) -> int:
        return 2 * self.b * self.m * self.k

    @property
    def traffic(self) -> int:
        read = self.b * self.m * self.k * DTYPE_BYTES[self.dtype]
        if self.scheme == "mxfp4":
            return read + mxfp4_bytes(self.m, self.k)
        rows = {"tensor": 1, "128x128": blocks(self.m)}.get(self.scheme, self.m)
        columns = 1 if self.scheme in ("tensor", "row") else blocks(self.k)
        return read + self.b * (self.m * self.k + 4 * rows * columns)

    @property
    def unit(self) -> str:
        return "fp32"

    def native(self, target: Target) -> Self:
        return dataclasses.replace(self, q=target.fp8) if self.q in FP8 and self.scheme != "mxfp4" else self
