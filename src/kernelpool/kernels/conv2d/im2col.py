"""Any filter of one group on Hopper's GEMM kernel. TMA gathers the pixels under each tap."""

import dataclasses
from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, cdiv, ints, pointers
from kernelpool.kernels.common.restating import restated
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.as_gemm import Strides, gemm_facts, gemm_tilings, without
from kernelpool.kernels.conv2d.im2col_kernel import im2col_gemm
from kernelpool.kernels.conv2d.repack import after_repacking
from kernelpool.kernels.gemm import hopper
from kernelpool.manifest import Arg, Manifest, TensorMap
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.target import Target

_RACED = 6
_AXES = ("rows", "columns")
_TAP_STEPS = "cdiv(cg, 64)"
_TAPS = "(rows.taps * columns.taps)"
# The map of w has a matrix for each tap. That of x is replaced, so only the conditions on it remain.
_AS_GEMM = gemm_facts(
    "1",
    "pixels",
    x=Strides("x.stride0", "x.stride2"),
    w=Strides("w.stride2", "w.stride0"),
    out=Strides("pixels * out.stride2", "out.stride2"),
) | {"k": f"({_TAPS} * {_TAP_STEPS} * 64)", "w.size0": _TAPS}
# The corners of the box in which windows start, from the image's own, and then the strides.
_WINDOWS = (
    *(f"-{axis}.before" for axis in _AXES),
    *(f"{axis}.after - ({axis}.taps - 1) * {axis}.dilation" for axis in _AXES),
    *(f"{axis}.stride" for axis in _AXES),
)
_REQUIRES = (
    "g == 1",
    "cg % 8 == 0",
    *describe.vectors("x", 8),
    "x.stride1 > 0",
    "w.stride1 == columns.taps * w.stride2",
    describe.packed_pixels("out"),
    # The limits of a tensor map.
    *(f"{axis}.stride <= 8" for axis in _AXES),
    *(f"max({axis}.after, ({axis}.taps - 1) * {axis}.dilation) < 128" for axis in _AXES),
)


def kernel(dtype: str, bias: int = 0, repack: str = "", **tiling: int) -> Manifest:
    gemm = restated(hopper.kernel(dtype, out="", bias=bias, **tiling), _AS_GEMM)
    (run,) = gemm.launches
    given = {arg.name: arg for arg in run.args}
    shape, strides = (tuple(f"x.{kind}{axis}" for axis in range(4)) for kind in ("size", "stride"))
    box = (1, 1, tiling["bm"] // tiling.get("share_x", 1) // (1 + tiling.get("halves", 0)), 64)
    args = [
        Arg("x_map", "tensormap", "x", tensor_map=TensorMap(dtype, shape, strides[:3], box, 128, _WINDOWS)),
        *(given[name] for name in ("w_map", "out_map", "out", "out_stride1")),
        *pointers(x=dtype, w=dtype, bias=dtype if bias else None),
        *(arg for arg in run.args if arg.name.startswith("sizes.")),
        *(arg for arg in describe.arguments(dtype, bias) if arg.name.startswith(_AXES)),
        *ints(tap_steps=_TAP_STEPS),
        *describe.prefetch_arguments(run.grid, describe.ALL_AT_ONCE),
        *describe.prefetch_arguments(run.grid, describe.ALL_AT_ONCE, "w", "w_ahead"),
    ]
    source = dataclasses.replace(run.source, path=im2col_gemm.fn.__module__, entry=im2col_gemm.fn.__name__)
    requires = (*describe.operands(dtype, bias), *_REQUIRES, *gemm.requires)
    only = dataclasses.replace(run, source=source, args=tuple(args))
    return after_repacking(Manifest(requires=requires, launches=(only,)), dtype, repack)


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    is_channels_last = "y" not in describe.planar(problem)
    if problem.g > 1 or problem.c < 32 or not is_channels_last or describe.is_pointwise(problem):
        return
    repack = "xw" if problem.c % 8 else describe.planar(problem)
    terms = problem.terms // problem.c * cdiv(problem.c, 64) * 64
    for tiling in gemm_tilings(problem, target, 1, terms)[:_RACED]:
        yield without(tiling, "box", "ahead", "early", "once") | {"repack": repack}
