"""All that an MoE binary bakes in beside its tiles, as one word of the kernel's name."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from kernelpool.kernels.common import fp8
from kernelpool.kernels.common.describe import has_dependent_launch, next_pow2, vectorisable
from kernelpool.kernels.common.quantizing import converts_natively
from kernelpool.manifest.model import Constant
from kernelpool.ops.schemas.dtypes import EIGHT_BITS, HALVES
from kernelpool.ops.schemas.fused_moe import Moe
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target

_AS_IN_THE_PROBLEM = ("q", "dtype", "a", "act", "gated", "interleaved", "bias", "weight_first", "static")


@dataclass(frozen=True)
class Kind:
    q: str = "bf16"
    dtype: str = ""
    a: str = ""
    act: str = "silu"
    gated: bool = True
    interleaved: bool = False
    bias: bool = False
    weight_first: bool = False
    static: bool = False
    block: bool = False
    masked: bool = False
    layout: str = "packed"  # or "transposed", "shuffled" or "any"
    x_span: int = 0  # the columns of x, and of the first projection's result, that are quantised at a time
    h_span: int = 0
    reordered: bool = False  # activations are copied `in_decoded_order`, with rows padded to 256
    decode: bool = False  # the chip's matrix unit lacks this fp8
    native: bool = False  # the chip has an instruction that rounds to it, or ones that scale MXFP4
    dependent: bool = False

    @classmethod
    def of(cls, problem: Moe, target: Target, *, reordered: bool = False) -> Self:
        meets_bf16 = bool(problem.a) or problem.x_dtype == "bf16"
        scales_natively = problem.q == "mxfp4" and target.arch == "gfx950" and meets_bf16
        kind = cls(
            **{name: getattr(problem, name) for name in _AS_IN_THE_PROBLEM},
            block=problem.scale == "block",
            masked=problem.mask > 0,
            reordered=reordered,
            decode=fp8.must_decode(target, problem.q),
            native=scales_natively or converts_natively(problem.q, target),
            dependent=has_dependent_launch(target),
        )
        is_ragged = problem.sliced or problem.d % kind.lanes or problem.i % kind.lanes
        x_span, h_span = (min(max(next_pow2(k), 256), 8192) * kind.quantises for k in (problem.d, problem.i))
        layout = "any" if is_ragged else "transposed" if problem.transposed else problem.w1_layout or "packed"
        return dataclasses.replace(kind, layout=layout, x_span=x_span, h_span=h_span)

    def __str__(self) -> str:
        """Such as `q.fp8-bias.1`: the first field, and those not at their default."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return "-".join(
            f"{field.name}.{value if isinstance(value, str) else int(value)}"
            for field, value in values
            if value != field.default or field.name == "q"
        )

    @classmethod
    def parse(cls, word: str) -> Self:
        texts = dict(part.split(".") for part in word.split("-"))
        types = {field.name: field.type for field in dataclasses.fields(cls)}
        values: dict[str, Any] = {
            name: text if types[name] is str else type(getattr(cls, name))(int(text))
            for name, text in texts.items()
        }
        return cls(**values)

    @property
    def x_dtype(self) -> str:
        return self.dtype or (self.q if self.q in HALVES else "bf16")

    @property
    def w_dtype(self) -> str:
        """What the weights' pointers point to."""
        return "uint8" if self.q == "mxfp4" else fp8.pointee(self.q, self.decode)

    @property
    def a_dtype(self) -> str:
        """What the pointers to a projection's activations point to."""
        return self.w_dtype if self.q in EIGHT_BITS else "bf16" if self.a else self.x_dtype

    @property
    def w_bytes(self) -> float:
        return 0.5 if self.q == "mxfp4" else DTYPE_BYTES[self.q]

    @property
    def lanes(self) -> int:
        return 16 // DTYPE_BYTES[self.w_dtype]

    @property
    def weight_constants(self) -> dict[str, Constant]:
        return {"Q": self.q, "SHUFFLE": self.lanes if self.layout == "shuffled" else 0}

    @property
    def quantises(self) -> bool:
        return self.q in EIGHT_BITS or bool(self.a) or self.reordered

    @property
    def scaling(self) -> str:
        return "mx" if self.q == "mxfp4" else "block" if self.block else "row" if self.q in EIGHT_BITS else ""

    @property
    def gating(self) -> str | None:
        return "interleaved" if self.interleaved else "halves" if self.gated else None

    @property
    def conditions(self) -> list[str]:
        found = [f"{name} == {getattr(self, name)!r}" for name in _AS_IN_THE_PROBLEM]
        found += [f"(scale == 'block') == {self.block}", f"(mask > 0) == {self.masked}"]
        found += ["w1_layout == w2_layout == 'shuffled'"] * (self.layout == "shuffled")
        found += fp8.conditions(self.q, self.decode)
        found += ["arch == 'gfx950'"] * (self.native and self.q == "mxfp4")
        if self.layout == "any":
            return found
        found += [f"d % {self.lanes} == 0", f"i % {self.lanes} == 0"]
        found += [*vectorisable("x", self.x_dtype, 2), *vectorisable("out", self.x_dtype, 2)]
        packed, rows = (1, 2) if self.layout == "transposed" else (2, 1)
        for w in ("w1", "w2"):
            found += [f"{w}.align % 16 == 0", f"{w}.stride{packed} == 1"]
            found += [f"{w}.stride{axis} % {self.lanes} == 0" for axis in (0, rows)]
        return found
