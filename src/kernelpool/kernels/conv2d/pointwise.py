"""A channels-last 1x1 convolution is a batch of GEMMs, and runs on Hopper's GEMM kernel.

With stride 1 each group is one GEMM. With a larger stride the pixels that are read are evenly spaced only
down a column, so each output column is one, and all share the weights.
"""

import dataclasses
from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.common.restating import restated
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.as_gemm import Strides, gemm_facts, gemm_tilings
from kernelpool.kernels.gemm import hopper
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.target import Target

_RACED = 5
_BY_GROUP = gemm_facts(
    "g",
    "pixels",
    x=Strides("cg", "x.stride2"),
    w=Strides("kg * w.stride0", "w.stride0"),
    out=Strides("kg", "out.stride2"),
)
_BY_COLUMN = gemm_facts(
    "columns.outputs",
    "(n * rows.outputs)",
    x=Strides("columns.stride * x.stride2", "rows.stride * x.stride1"),
    w=Strides("0", "w.stride0"),
    out=Strides("out.stride2", "out.stride1"),
)


def kernel(dtype: str, bias: int = 0, strided: int = 0, **tiling: int) -> Manifest:
    gemm = restated(hopper.kernel(dtype, out="", bias=bias, **tiling), _BY_COLUMN if strided else _BY_GROUP)
    requires = [describe.packed_pixels("out")]
    if strided:
        requires += [*describe.ONE_TAP, "n == 1 or x.stride0 == rows.outputs * rows.stride * x.stride1"]
    else:
        requires += [*describe.POINTWISE, describe.packed_pixels("x")]
    requires += ["g == 1"] if bias or strided else []  # a batched GEMM has one bias for all
    return dataclasses.replace(gemm, requires=(*requires, *gemm.requires))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    is_channels_last = problem.layout == "nhwc" and not problem.sliced
    if not describe.has_one_tap(problem) or not is_channels_last or min(problem.cg, problem.kg) < 8:
        return
    strided = not describe.is_pointwise(problem)
    if strided and problem.g > 1:
        return
    tilings = gemm_tilings(problem, target, problem.columns.outputs if strided else problem.g, problem.cg)
    if problem.cg % 16 and problem.pixels > 64 * target.cus:
        # Rows that straddle sectors cost L2 more requests, and blocks that share their loads make fewer.
        tilings.sort(key=lambda tiling: not tiling.keys() & {"share_x", "share_w"})
    yield from (tiling | {"strided": int(strided)} for tiling in tilings[:_RACED])
