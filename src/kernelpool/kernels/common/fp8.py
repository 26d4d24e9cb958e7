"""Either e4m3 flavour on any chip: as it is where the matrix unit takes it, else widened to fp16.

A family has a parameter `decode`, set by `must_decode`. It points at `pointee(dtype, decode)`, requires
`conditions(dtype, decode)`, and passes each tile that it loads through `operand`.
"""

import triton
import triton.language as tl

from kernelpool.kernels import HAS_FP8_UNIT
from kernelpool.kernels.common.describe import holds_on
from kernelpool.target import Target


def must_decode(target: Target, *dtypes: str) -> bool:
    """Whether the target's matrix unit lacks an e4m3 flavour among the operands' dtypes."""
    return not all(holds_on(target, HAS_FP8_UNIT[dtype]) for dtype in dtypes if dtype in HAS_FP8_UNIT)


def pointee(dtype: str, decode: bool) -> str:
    return "uint8" if decode and dtype in HAS_FP8_UNIT else dtype


def conditions(dtype: str, decode: bool) -> list[str]:
    return [HAS_FP8_UNIT[dtype]] if dtype in HAS_FP8_UNIT and not decode else []


@triton.jit
def operand(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A tile loaded through `pointee(DTYPE, ...)`, ready for `tl.dot`. Mask such a load with `other=0.0`."""
    if tile.dtype == tl.uint8:
        tile = widen(tile, DTYPE)
    return tile


@triton.jit
def widen(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The exact fp16 value of each byte of "fp8" (e4m3fn) or "fp8fnuz", NaN included."""
    wide = codes.to(tl.uint16)
    # The fields move into fp16's, subnormals too, and the product makes up the difference in bias.
    bits = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
    is_nan = codes == 0x80 if DTYPE == "fp8fnuz" else (codes & 0x7F) == 0x7F
    bits = tl.where(is_nan, 0x7E00, bits).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True) * (128.0 if DTYPE == "fp8fnuz" else 256.0)
