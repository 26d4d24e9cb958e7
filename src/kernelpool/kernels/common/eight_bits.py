"""A shared main loop as a family of an 8-bit op: `gemm_a8w8` with row scales, or the block-scaled one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kernelpool.kernels.common import fp8
from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.common.matmul.manifest import Operands
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.gemm_a8w8 import EightBitGemm
from kernelpool.target import Target


@dataclass(frozen=True)
class Family:
    scales: str  # "row" or "block"
    tiling: Callable[..., Any]
    manifest: Callable[[Operands, Any, list[str]], Manifest]
    tilings: Callable[[Any, Operands, Target], Iterator[Parameters]]

    def kernel(
        self,
        q: str = "fp8",
        wq: str = "",
        out: str = "bf16",
        bias: str = "",
        decode: int = 0,
        **tiling: int | str,
    ) -> Manifest:
        requires = [f"x.dtype == '{q}'", f"w.dtype == '{wq or q}'", f"out.dtype == '{out}'"]
        if self.scales == "row":
            requires += ["bias", f"bias.dtype == '{bias}'"] if bias else ["not bias"]
        operands = Operands(q, wq or q, out, bias, self.scales, bool(decode))
        return self.manifest(operands, self.tiling(**tiling), requires)

    def space(self, problem: EightBitGemm, target: Target) -> Iterator[Parameters]:
        decode = fp8.must_decode(target, problem.q, problem.w_dtype)
        operands = Operands(problem.q, problem.w_dtype, problem.out, problem.bias_type, self.scales, decode)
        types = {
            "q": problem.q,
            "wq": problem.wq,
            "out": problem.out,
            "bias": operands.bias,
            "decode": int(decode),
        }
        yield from (types | tiling for tiling in self.tilings(problem, operands, target))
