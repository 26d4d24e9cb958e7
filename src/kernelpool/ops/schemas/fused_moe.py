"""The mixture-of-experts problem."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

from kernelpool.ops.schemas.dtypes import EIGHT_BITS, FP8, HALVES
from kernelpool.ops.schemas.gemm_a16w4 import GROUP
from kernelpool.problem import DTYPE_BYTES, Problem
from kernelpool.target import Target

ACTIVATIONS = ("silu", "gelu", "swiglu")


@dataclass(frozen=True)
class Moe(Problem):
    op = "moe"
    function = "fused_moe"
    elastic = "t"
    choices = {
        "q": (*HALVES, *EIGHT_BITS, "mxfp4"),
        "dtype": ("", *HALVES),
        "scale": ("row", "tensor", "block"),
        "a": ("", "fp8", "fp4"),
        "act": ACTIVATIONS,
        "w1_layout": ("", "shuffled"),
        "w2_layout": ("", "shuffled"),
    }

    t: int  # tokens
    d: int  # the model's width
    i: int  # an expert's inner width
    e: int  # the experts whose weights are here
    top: int
    q: str = "bf16"  # the weights' format
    dtype: str = ""  # of x and the output; empty when it is `q` for 16-bit weights, and bf16 for others
    scale: str = "row"  # what shares a scale in 8-bit weights; activations are quantised to match
    a: str = ""  # with MXFP4 weights, the format of activations (in groups of 32); empty for 16 bits
    act: str = "silu"
    gated: bool = True
    interleaved: bool = False  # gate and up rows alternate
    bias: bool = False
    weight_first: bool = False  # routing weights multiply the first GEMM's result, not the second's
    static: bool = False  # the caller gives the activations' scales
    mask: int = 0  # the entries of `expert_mask`, one for each expert of the whole model
    transposed: bool = False  # w1 and w2 are packed along their rows, not along K
    sliced: bool = False  # an address or stride is less aligned than in packed tensors of these sizes
    w1_layout: str = ""  # "shuffled" is AITER's 16x16 pre-shuffle
    w2_layout: str = ""

    def __post_init__(self) -> None:
        if self.dtype == self._usual_dtype:
            object.__setattr__(self, "dtype", "")
        super().__post_init__()
        eight_bits = self.q in EIGHT_BITS
        self.require(not self.dtype or self.q not in HALVES, "16-bit weights have the dtype of x")
        self.require(self.scale == "row" or eight_bits, "scale is for 8-bit weights")
        self.require(self.scale != "block" or self.q in FP8, "block scales are for fp8 weights")
        self.require(not self.a or self.q == "mxfp4", "a is for MXFP4 weights")
        self.require(
            not self.static or (eight_bits and self.scale != "block"),
            "static scales are for 8-bit weights with tensor or row scales",
        )
        self.require(not self.transposed or self.q != "mxfp4", "MXFP4 is packed along K")
        self.require(self.w1_layout == self.w2_layout, "both weights have one layout")
        is_tiled = self.d % 16 == self.i % 16 == 0 and not (self.transposed or self.sliced)
        self.require(is_tiled or not self.w1_layout, "shuffled weights are whole tiles, beside a packed x")
        self.require(self.gated or not self.interleaved, "only gated experts are interleaved")
        self.require(self.gated or self.act != "swiglu", "swiglu is gated")
        self.require(
            self.q != "mxfp4" or self.d % GROUP == self.i % GROUP == 0,
            f"{GROUP} divides d and i for MXFP4",
        )

    @property
    def _usual_dtype(self) -> str:
        return self.q if self.q in HALVES else "bf16"

    @property
    def x_dtype(self) -> str:
        return self.dtype or self._usual_dtype

    @property
    def w1_rows(self) -> int:
        return self.i * (1 + self.gated)

    @property
    def pairs(self) -> int:
        """The (token, expert) pairs that reach the experts here, under uniform routing."""
        return max(1, self.t * self.top * self.e // max(self.e, self.mask))

    @property
    def active(self) -> float:
        """The experts that can expect at least one token, under uniform routing."""
        return self.e * (1 - (1 - min(1, self.top / max(self.e, self.mask))) ** self.t)

    @property
    def crowd(self) -> int:
        """The pairs that few experts exceed, under uniform routing."""
        mean = self.pairs / self.e
        return min(self.t, math.ceil(mean + 2.5 * math.sqrt(mean)))

    @property
    def flops(self) -> int:
        return 2 * self.pairs * self.d * (self.w1_rows + self.i)

    @property
    def expert_bytes(self) -> float:
        width = 1 / 2 + 1 / GROUP if self.q == "mxfp4" else DTYPE_BYTES[self.q]
        return self.d * (self.w1_rows + self.i) * width

    @property
    def traffic(self) -> int:
        return round(self.active * self.expert_bytes) + 4 * self.t * self.d

    @property
    def unit(self) -> str:
        return "fp8" if self.q in EIGHT_BITS else "bf16"

    def native(self, target: Target) -> Self:
        return dataclasses.replace(self, q=target.fp8) if self.q in FP8 else self
