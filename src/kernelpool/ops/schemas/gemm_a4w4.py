"""The problem of a GEMM whose activations and weights are both MXFP4."""

from dataclasses import dataclass

from kernelpool.ops.schemas.dtypes import FLOATS
from kernelpool.ops.schemas.gemm_a16w4 import SHUFFLED, WEIGHT_LAYOUTS, Mxfp4Gemm, mxfp4_bytes
from kernelpool.problem import DTYPE_BYTES


@dataclass(frozen=True)
class GemmA4W4(Mxfp4Gemm):
    op = "a4w4"
    function = "gemm_a4w4"
    choices = {"out": FLOATS, "x_scale_layout": SHUFFLED, **WEIGHT_LAYOUTS}

    x_scale_layout: str = ""
    out: str = "bf16"

    @property
    def traffic(self) -> int:
        return mxfp4_bytes(self.m + self.n, self.k) + self.m * self.n * DTYPE_BYTES[self.out]
