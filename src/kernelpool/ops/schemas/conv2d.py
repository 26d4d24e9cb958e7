"""The 2-D convolution problem."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from kernelpool.ops.schemas.gemm import FLOATS
from kernelpool.problem import DTYPE_BYTES, Problem

Pair = tuple[int, int]  # height, width
UNSET = -1


class Axis(NamedTuple):
    """How the filter moves along the height or the width."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int  # the padding on each side
    after: int

    @classmethod
    def padded(cls, size: int, taps: int, stride: int, dilation: int, padding: int, same: bool) -> Self:
        reach = dilation * (taps - 1)
        sides = (reach // 2, reach - reach // 2) if same else (padding, padding)
        return cls(size, taps, stride, dilation, *sides)

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def outputs(self) -> int:
        return (self.size + self.before + self.after - self.reach) // self.stride + 1


@dataclass(frozen=True)
class Conv(Problem):
    """Fields that end in `w` are for the width, and are left out where they equal the height's."""

    op = "conv"
    function = "conv2d"
    elastic = "n"
    choices = {"dtype": FLOATS, "layout": ("nhwc", "nchw")}

    n: int
    c: int  # input channels, over all groups
    h: int
    k: int  # output channels, over all groups
    r: int  # filter height
    s: int = 1  # stride
    g: int = 1  # groups
    pad: int = UNSET  # by default r // 2
    d: int = 1  # dilation
    w: int = 0
    rw: int = 0
    sw: int = 0
    padw: int = UNSET  # by default `pad` where that is given, and otherwise rw // 2
    dw: int = 0
    same: bool = False  # torch's "same" padding, where it needs one more row or column after than before
    dtype: str = "bf16"
    layout: str = "nhwc"  # of the input
    mixed: bool = False  # the weights have the other layout, so the output is channels-last either way
    bias: bool = False
    sliced: bool = False  # an address or stride of the input is less aligned than in a packed tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.c % self.g == self.k % self.g == 0, "g divides c and k")
        rows, columns = self.rows, self.columns
        self.require(not self.same or rows.stride == columns.stride == 1, "same padding has stride 1")
        self.require(min(rows.outputs, columns.outputs) > 0, "the filter fits in the padded image")
        # Each problem has one spelling, since its text keys the winners.
        same = rows.before != rows.after or columns.before != columns.after
        pad = UNSET if same or rows.before == self.r // 2 else rows.before
        implied = columns.taps // 2 if pad == UNSET else pad
        has_one_weight_layout = self.c == self.g or self.r == columns.taps == 1
        spelling = {
            "same": same,
            "pad": pad,
            "padw": UNSET if same or columns.before == implied else columns.before,
            "mixed": self.mixed and not (self.layout == "nhwc" and has_one_weight_layout),
            "w": 0 if self.w == self.h else self.w,
            "rw": 0 if self.rw == self.r else self.rw,
            "sw": 0 if self.sw == self.s else self.sw,
            "dw": 0 if self.dw == self.d else self.dw,
        }
        for name, value in spelling.items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(
        cls,
        *,
        image: Pair,
        taps: Pair,
        stride: Pair = (1, 1),
        padding: Pair = (0, 0),
        dilation: Pair = (1, 1),
        **others: Any,
    ) -> Self:
        """From (height, width) pairs as torch has them, and the other fields: n, c, k, g, dtype and so on."""
        pairs = {"h w": image, "r rw": taps, "s sw": stride, "pad padw": padding, "d dw": dilation}
        sizes = {
            name: size
            for names, pair in pairs.items()
            for name, size in zip(names.split(), pair, strict=True)
        }
        return cls(**{**sizes, **others})

    @property
    def rows(self) -> Axis:
        padding = self.r // 2 if self.pad == UNSET else self.pad
        return Axis.padded(self.h, self.r, self.s, self.d, padding, self.same)

    @property
    def columns(self) -> Axis:
        taps = self.rw or self.r
        padding = next(size for size in (self.padw, self.pad, taps // 2) if size != UNSET)
        return Axis.padded(self.w or self.h, taps, self.sw or self.s, self.dw or self.d, padding, self.same)

    @property
    def cg(self) -> int:
        """Input channels in each group."""
        return self.c // self.g

    @property
    def kg(self) -> int:
        return self.k // self.g

    @property
    def pixels(self) -> int:
        """Of the output, over the batch."""
        return self.n * self.rows.outputs * self.columns.outputs

    @property
    def terms(self) -> int:
        """The products that each output sums."""
        return self.cg * self.r * self.columns.taps

    @property
    def derived(self) -> dict[str, int]:
        """The facts that kernels have beside the fields."""
        facts = {"cg": self.cg, "kg": self.kg, "pixels": self.pixels}
        for name, axis in (("rows", self.rows), ("columns", self.columns)):
            facts |= {f"{name}.{fact}": getattr(axis, fact) for fact in (*Axis._fields, "outputs")}
        return facts

    @property
    def flops(self) -> int:
        return 2 * self.pixels * self.k * self.terms

    @property
    def traffic(self) -> int:
        # A stride wider than the filter skips part of the input.
        rows, columns = (min(axis.size, axis.outputs * axis.taps) for axis in (self.rows, self.columns))
        return (self.n * self.c * rows * columns + self.k * (self.terms + self.pixels)) * DTYPE_BYTES[
            self.dtype
        ]

    @property
    def unit(self) -> str:
        return "bf16" if DTYPE_BYTES[self.dtype] == 2 and self.c > self.g else "fp32"
