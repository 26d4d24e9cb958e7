"""The problem of an 8-bit GEMM with a scale for each row, and what it shares with the block-scaled one."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from kernelpool.ops.schemas.dtypes import EIGHT_BITS, FLOATS, FP8
from kernelpool.problem import DTYPE_BYTES, Problem
from kernelpool.target import Target

MOST_INT8_K = (1 << 17) - 1  # beyond it, a sum of products may not fit 32 bits
OPERANDS = ("", "x", "w", "xw")
CHOICES = {"q": FP8, "wq": ("", *FP8), "out": FLOATS, "transposed": OPERANDS, "w_layout": ("", "shuffled")}


@dataclass(frozen=True)
class EightBitGemm(Problem):
    elastic = "m"

    m: int
    n: int
    k: int
    b: int = 1
    q: str = "fp8"  # the dtype of x
    wq: str = ""  # the dtype of w, when it is the other e4m3 flavour
    out: str = "bf16"
    transposed: str = ""  # the operands that are packed along their rows, not along K
    sliced: bool = False  # an address or stride is less aligned than in packed tensors of these sizes
    w_layout: str = ""  # "shuffled" is AITER's 16x16 pre-shuffle

    def __post_init__(self) -> None:
        if self.wq == self.q:
            object.__setattr__(self, "wq", "")
        super().__post_init__()
        self.require(not self.wq or self.q in FP8, "int8 is not mixed with fp8")
        is_whole = self.n % 16 == 0 and self.k % 32 == 0 and "w" not in self.transposed
        self.require(is_whole or not self.w_layout, "a shuffled w is packed, with n % 16 and k % 32 zero")

    @property
    def w_dtype(self) -> str:
        return self.wq or self.q

    @property
    def bias_type(self) -> str:
        """The dtype of the bias, and empty without one."""
        return ""

    @property
    def flops(self) -> int:
        return 2 * self.b * self.m * self.n * self.k

    @property
    def scale_count(self) -> int:
        raise NotImplementedError

    @property
    def traffic(self) -> int:
        read = (self.m + self.n) * self.k + 4 * self.scale_count
        return self.b * (read + self.m * self.n * DTYPE_BYTES[self.out])

    @property
    def unit(self) -> str:
        return "fp8"

    def native(self, target: Target) -> Self:
        # A mix of flavours comes only from a call that was made so.
        return dataclasses.replace(self, q=target.fp8) if self.q in FP8 and not self.wq else self


@dataclass(frozen=True)
class GemmA8W8(EightBitGemm):
    op = "a8w8"
    function = "gemm_a8w8"
    choices = CHOICES | {"q": EIGHT_BITS, "per_tensor": OPERANDS, "bias_dtype": ("", *FLOATS)}

    per_tensor: str = ""  # the operands that have one scale, not one for each row
    bias: bool = False
    bias_dtype: str = ""  # empty when it is `out`

    def __post_init__(self) -> None:
        if self.bias_dtype == self.out:
            object.__setattr__(self, "bias_dtype", "")
        super().__post_init__()
        self.require(self.bias or not self.bias_dtype, "bias_dtype needs bias=1")
        self.require(self.q != "int8" or self.k <= MOST_INT8_K, f"k is at most {MOST_INT8_K} for int8")

    @property
    def bias_type(self) -> str:
        return (self.bias_dtype or self.out) if self.bias else ""

    @property
    def scale_count(self) -> int:
        return (1 if "x" in self.per_tensor else self.m) + (1 if "w" in self.per_tensor else self.n)
