"""What a kernel bakes in about the operands, and the conditions and arguments that follow from it."""

import dataclasses
from dataclasses import dataclass

from kernelpool.kernels.common.describe import Parameters, ints, pointers, vectorisable
from kernelpool.manifest import Arg
from kernelpool.ops.schemas.gemm_a16w4 import GROUP, Mxfp4Gemm

MXFP4 = "mxfp4"


@dataclass(frozen=True)
class Operands:
    """Every family takes these as parameters, next to those of its tiling."""

    x: str = "bf16"  # or "fp16" or "mxfp4"
    out: str = "bf16"
    bias: int = 0
    layout: str = ""  # of w

    @classmethod
    def of(cls, problem: Mxfp4Gemm) -> "Operands":
        values = problem.values
        x = values.get("dtype", MXFP4)
        return cls(x, values.get("out", x), int(values.get("bias", 0)), problem.w_layout)

    @property
    def parameters(self) -> Parameters:
        return dataclasses.asdict(self)

    @property
    def x_element(self) -> str:
        return "uint8" if self.x == MXFP4 else self.x

    @property
    def can_repair(self) -> bool:
        """Whether x may be read in place, with plain weights decoded in its order."""
        return self.x != MXFP4 and not self.layout

    @property
    def conditions(self) -> list[str]:
        own = [] if self.x == MXFP4 else [f"bias == {self.bias}"]
        dtypes = [f"x.dtype == '{self.x_element}'", f"out.dtype == '{self.out}'"]
        return [*dtypes, *own, f"w_layout == '{self.layout}'", "max(m, n, k) < 1 << 30"]

    def output_args(self) -> list[Arg]:
        bias = [*pointers(bias=self.out), *strides("bias", 0)] if self.bias else []
        return [*pointers(out=self.out), *strides("out", 0, 1), *bias]


def size_args() -> list[Arg]:
    return ints("m", "n", groups=f"k // {GROUP}")


def strides(tensor: str, *axes: int) -> list[Arg]:
    return ints(wide=True, **{f"{tensor}_stride{axis}": f"{tensor}.stride{axis}" for axis in axes})


def word_args(name: str) -> list[Arg]:
    """MXFP4 data as 32-bit words. It needs `in_words`."""
    return [*pointers(**{name: "int32"}), *ints(wide=True, **{f"{name}_stride0": f"{name}.stride0 // 4"})]


def in_words(name: str) -> list[str]:
    return [*vectorisable(name, "uint8", 2), f"{name}.stride0 // 4 % 4 == 0"]


def streamable(name: str) -> list[str]:
    """Conditions: each row of MXFP4 data is one aligned run of memory, and its scales are one run too."""
    return [*in_words(name), f"{name}_scale.stride1 == 1"]
