"""The launch before `hopper`'s, which writes x to a workspace as the bf16 matrix that wgmma can take."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from kernelpool.kernels.common import mxfp4
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import ints, launch, pointers
from kernelpool.kernels.gemm_a16w4.operands import Operands, strides
from kernelpool.manifest import Launch

_GROUPS = 32  # for each block


@triton.jit
def arrange_x(
    x: tl.tensor,
    x_scale: tl.tensor,
    arranged: tl.tensor,
    groups: tl.tensor,
    x_stride0: tl.tensor,
    x_stride1: tl.tensor,
    x_scale_stride0: tl.tensor,
    x_scale_stride1: tl.tensor,
    GROUPS: tl.constexpr,
    REORDER: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """REORDER puts each group in the order in which plain weights are decoded. An fp16 row becomes two."""
    blocks = tl.cdiv(groups, GROUPS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    group = tl.program_id(0) % blocks * GROUPS + tl.arange(0, GROUPS)[:, None]
    WIDTH: tl.constexpr = 32 if x_scale is None else 16
    # Before the wait, so that the main launch prefetches weights while the kernel ahead of this one ends.
    gdc_launch_dependents()
    wait_for_inputs(DEPENDENT)
    values = tl.load(x + row * x_stride0 + (group * WIDTH + tl.arange(0, WIDTH)) * x_stride1, group < groups)
    if x_scale is not None:
        scales = tl.load(x_scale + row * x_scale_stride0 + group * x_scale_stride1, group < groups)
        values = mxfp4.decode(values, scales, REORDER)
    elif REORDER:
        values = values.reshape(GROUPS, 4, 2, 4).permute(0, 3, 1, 2).reshape(GROUPS, 32)
    if values.dtype == tl.float16:
        values, low = mxfp4.split_fp16(values)
        row *= 2
        tl.store(arranged + ((row + 1) * groups + group) * 32 + tl.arange(0, 32), low, group < groups)
    tl.store(arranged + (row * groups + group) * 32 + tl.arange(0, 32), values, group < groups)


def arranging(operands: Operands) -> Launch:
    args = [*pointers(x=operands.x_element, arranged="bf16"), *strides("x", 0, 1), *operands.x_scale_args()]
    constants = {"GROUPS": _GROUPS, "REORDER": operands.layout != "paired"}
    grid = [f"m * cdiv(k, {32 * _GROUPS})"]
    return launch(arrange_x, grid, [*args, *ints(groups="k // 32")], constants, warps=1, dependent=True)
