"""The problem of merging split attention partials."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from kernelpool.ops.schemas.dtypes import FLOATS, FP8
from kernelpool.problem import DTYPE_BYTES, Problem
from kernelpool.target import Target


@dataclass(frozen=True)
class Reduce(Problem):
    op = "reduce"
    function = "mla_reduce"
    elastic = "b"
    choices = {"dtype": FLOATS, "out": (*FLOATS, *FP8)}

    b: int  # tiles
    s: int  # entries of partial_map for each tile, rounded up; the true counts are on the device
    h: int
    d: int
    q: int = 1  # max_seqlen_q
    dtype: str = "fp32"
    out: str = "bf16"
    mapped: bool = False  # there is a final_map
    sliced: bool = False  # an address or stride is less aligned than in packed tensors of these sizes

    @property
    def flops(self) -> int:
        return 2 * self.b * self.q * self.s * self.h * self.d

    @property
    def traffic(self) -> int:
        read = self.s * (self.d * DTYPE_BYTES[self.dtype] + 4)
        return self.b * self.q * self.h * (read + self.d * DTYPE_BYTES[self.out] + 4)

    @property
    def unit(self) -> str:
        return "fp32"

    def native(self, target: Target) -> Self:
        return dataclasses.replace(self, out=target.fp8) if self.out == "fp8" else self
