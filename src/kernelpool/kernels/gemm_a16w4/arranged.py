"""A launch that writes an operand to a workspace as a packed bf16 matrix, for a later launch to multiply."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from kernelpool.kernels.common import mxfp4
from kernelpool.kernels.common.dependent import prefetch, wait_for_inputs
from kernelpool.kernels.common.describe import ints, launch, members
from kernelpool.manifest import Arg, Launch, Workspace

_GROUPS = 32  # for each block


@triton.jit
def arrange(
    source: tl.tuple,
    scale: tl.tuple,
    arranged: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
    REORDER: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """An fp16 row becomes two that sum to it.

    REORDER takes nibbles j and j + 4 of each word as neighbours. That puts paired weights in the order of K,
    and x in the order in which `mxfp4_ptx` decodes plain weights.
    """
    blocks = tl.cdiv(groups, GROUPS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    group = tl.program_id(0) % blocks * GROUPS + tl.arange(0, GROUPS)[:, None]
    WIDTH: tl.constexpr = 32 if scale is None else 16
    start = source.at + row * source.step0 + group * WIDTH * source.step1
    if DEPENDENT:  # before the wait, so that the next launch prefetches while the one ahead of this ends
        gdc_launch_dependents()
        prefetch(start, group < groups)
    wait_for_inputs(DEPENDENT)
    values = tl.load(start + tl.arange(0, WIDTH) * source.step1, group < groups)
    if scale is not None:
        scales = tl.load(scale.at + row * scale.step0 + group * scale.step1, group < groups)
        values = mxfp4.decode(values, scales, REORDER)
    elif REORDER:
        values = values.reshape(GROUPS, 4, 2, 4).permute(0, 3, 1, 2).reshape(GROUPS, 32)
    if values.dtype == tl.float16:
        values, low = mxfp4.split_fp16(values)
        row *= 2
        tl.store(arranged + ((row + 1) * groups + group) * 32 + tl.arange(0, 32), low, group < groups)
    tl.store(arranged + (row * groups + group) * 32 + tl.arange(0, 32), values, group < groups)


def arranged_workspace(name: str, rows: str) -> Workspace:
    return Workspace(f"arranged_{name}", f"2 * {rows} * k")


def arranging(name: str, dtype: str, *, reorder: bool, dependent: bool = False) -> Launch:
    """For x or w, into its `arranged_workspace`."""
    args = [*_matrix("source", name, dtype), Arg("arranged", "*bf16", f"arranged_{name}")]
    if dtype == "uint8":
        args += _matrix("scale", f"{name}_scale", dtype)
    grid, constants = [f"{name}.size0 * cdiv(k, {32 * _GROUPS})"], {"GROUPS": _GROUPS, "REORDER": reorder}
    args += ints(groups="k // 32")
    return launch(arrange, grid, args, constants, warps=2, dependent=dependent)


def _matrix(parameter: str, tensor: str, dtype: str) -> list[Arg]:
    steps = ints(wide=True, step0=f"{tensor}.stride0", step1=f"{tensor}.stride1")
    return members(parameter, [Arg("at", f"*{dtype}", tensor), *steps])
