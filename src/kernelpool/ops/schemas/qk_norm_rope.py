"""The problem of per-head RMSNorm and RoPE on one stream of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.problem import DTYPE_BYTES, Problem


@dataclass(frozen=True)
class Heads(Problem):
    """What the problems of one stream and of two share."""

    elastic = "t"
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "style": ("neox", "interleaved"),
        "dtype": HALVES,
    }

    b: int
    t: int
    hq: int
    hk: int
    d: int
    style: str = "neox"
    dtype: str = "bf16"
    rotary: int = 0  # the width of cos_sin; 0 when it is `d`
    sliced: bool = False  # an address or stride is less aligned than in packed tensors of these sizes

    def __post_init__(self) -> None:
        if self.rotary == self.d:
            object.__setattr__(self, "rotary", 0)
        super().__post_init__()
        self.require(self.d % 2 == self.rotary % 2 == 0, "d and rotary are even")
        self.require(self.rotary < self.d, "rotary is at most d")

    @property
    def rotated(self) -> int:
        return self.rotary or self.d

    @property
    def tokens(self) -> int:
        return self.t

    @property
    def table_dtype(self) -> str:
        return "fp32"

    @property
    def flops(self) -> int:
        return self.b * self.tokens * (self.hq + self.hk) * (4 * self.d + 3 * self.rotated)

    @property
    def traffic(self) -> int:
        heads = self.b * (self.hq + self.hk) * self.d * DTYPE_BYTES[self.dtype]
        return self.tokens * (2 * heads + self.rotated * DTYPE_BYTES[self.table_dtype])

    @property
    def unit(self) -> str:
        return "fp32"


@dataclass(frozen=True)
class Rope(Heads):
    op = "rope"
    function = "qk_norm_rope"
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {**Heads.choices, "ids": ("", "int32", "int64")}

    ids: str = ""  # the dtype of the position ids, if there are any
