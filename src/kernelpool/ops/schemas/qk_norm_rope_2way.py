"""The problem of per-head RMSNorm and RoPE on two streams of tokens that are then joined."""

from dataclasses import dataclass

from kernelpool.ops.schemas.qk_norm_rope import Heads


@dataclass(frozen=True, kw_only=True)
class Rope2Way(Heads):
    """`t` counts the tokens of the first stream."""

    op = "rope_2way"
    function = "qk_norm_rope_2way"
    elastic = "t1"
    choices = {**Heads.choices, "table": ("", "fp32")}

    t1: int
    table: str = ""  # the dtype of cos_sin; empty when it is `dtype`

    @property
    def tokens(self) -> int:
        return self.t + self.t1

    @property
    def table_dtype(self) -> str:
        return self.table or self.dtype
