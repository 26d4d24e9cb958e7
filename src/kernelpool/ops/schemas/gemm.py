"""The dense GEMM problem."""

from dataclasses import dataclass

from kernelpool.problem import DTYPE_BYTES, Problem

FLOATS = ("bf16", "fp16", "fp32", "fp64")


@dataclass(frozen=True)
class Gemm(Problem):
    op = "gemm"
    function = "gemm"
    elastic = "m"
    choices = {
        "dtype": FLOATS,
        "out": ("", *FLOATS),
        "transposed": ("", "x", "w", "xw"),
        "w_layout": ("", "shuffled"),
    }

    m: int
    n: int
    k: int
    b: int = 1
    dtype: str = "bf16"
    out: str = ""  # empty when it is `dtype`
    bias: bool = False
    transposed: str = ""  # the operands that are packed along their rows, not along K
    sliced: bool = False  # an address or stride is less aligned than in packed tensors of these sizes
    w_layout: str = ""  # "shuffled" is AITER's 16x16 pre-shuffle

    def __post_init__(self) -> None:
        if self.out == self.dtype:
            object.__setattr__(self, "out", "")
        super().__post_init__()
        self.require(not self.out or (self.out == "fp32" and self.dtype != "fp64"), "out is dtype or fp32")
        is_tiled = self.n % 16 == self.k * DTYPE_BYTES[self.dtype] % 16 == 0 and "w" not in self.transposed
        self.require(is_tiled or not self.w_layout, "a shuffled w is whole tiles of 16 rows and 16 bytes")

    @property
    def out_dtype(self) -> str:
        return self.out or self.dtype

    @property
    def has_unaligned_inputs(self) -> bool:
        """Whether rows of x or w may start off a 16-byte boundary."""
        lengths = (
            rows if name in self.transposed else self.k for name, rows in (("x", self.m), ("w", self.n))
        )
        return self.sliced or any(length * DTYPE_BYTES[self.dtype] % 16 for length in lengths)

    @property
    def flops(self) -> int:
        return 2 * self.b * self.m * self.n * self.k

    @property
    def traffic(self) -> int:
        read = (self.m + self.n) * self.k * DTYPE_BYTES[self.dtype]
        return self.b * (read + self.m * self.n * DTYPE_BYTES[self.out_dtype])

    @property
    def unit(self) -> str:
        return "bf16" if DTYPE_BYTES[self.dtype] == 2 else "fp32"
