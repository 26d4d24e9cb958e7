"""The problem of a GEMM with MXFP4 weights and 16-bit x, and what it shares with the all-MXFP4 one."""

from dataclasses import dataclass

from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.problem import Problem

GROUP = 32  # the values along K that share an e8m0 scale
SHUFFLED = ("", "shuffled")
WEIGHT_LAYOUTS = {"w_layout": (*SHUFFLED, "paired"), "w_scale_layout": SHUFFLED}


def mxfp4_bytes(rows: int, k: int) -> int:
    return rows * (k // 2 + k // GROUP)


@dataclass(frozen=True)
class Mxfp4Gemm(Problem):
    elastic = "m"

    m: int
    n: int
    k: int  # in values, not bytes
    sliced: bool = False  # an address or stride is less aligned than in packed tensors of these sizes
    w_layout: str = ""
    w_scale_layout: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.k % GROUP == 0, f"{GROUP} divides k")
        self.require(self.w_layout != "shuffled" or self.n % 16 == 0, "16 divides n for a shuffled w")

    @property
    def is_streamable(self) -> bool:
        """Whether each row of each operand is one aligned run of memory."""
        return not self.sliced and "shuffled" not in self.values.values()

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k


@dataclass(frozen=True)
class GemmA16W4(Mxfp4Gemm):
    op = "a16w4"
    function = "gemm_a16w4"
    choices = {"dtype": HALVES, **WEIGHT_LAYOUTS}

    dtype: str = "bf16"  # of x, the bias and the output
    bias: bool = False

    @property
    def traffic(self) -> int:
        return mxfp4_bytes(self.n, self.k) + 2 * self.m * (self.k + self.n)
