"""Any filter of one group on Hopper's GEMM kernel. TMA gathers the pixels under each tap."""

import dataclasses
import itertools
from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, cdiv, ints, members, pointers
from kernelpool.kernels.common.hopper.schedule import Sizes
from kernelpool.kernels.common.restating import restated
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.im2col_kernel import im2col_gemm
from kernelpool.kernels.conv2d.repack import after_repacking
from kernelpool.kernels.gemm import hopper
from kernelpool.manifest import Arg, Manifest, TensorMap
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.target import Target

_RACED = 6
_AXES = ("rows", "columns")
_TAP_STEPS = "cdiv(cg, 64)"
_AS_GEMM = {
    "b": "1",
    "m": "pixels",
    "n": "k",
    "k": f"(rows.taps * columns.taps * {_TAP_STEPS} * 64)",
    **describe.tensor_facts("x", ("1", "pixels", "cg"), ("x.stride0", "x.stride2", "x.stride3")),
    **describe.tensor_facts(
        "w", ("rows.taps * columns.taps", "k", "cg"), ("w.stride2", "w.stride0", "w.stride3")
    ),
    **describe.tensor_facts(
        "out", ("1", "pixels", "k"), ("pixels * out.stride2", "out.stride2", "out.stride3")
    ),
}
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
    *(
        f"{axis}.stride <= 8 and max({axis}.after, ({axis}.taps - 1) * {axis}.dilation) < 128"
        for axis in _AXES
    ),
)


def kernel(dtype: str, bias: int = 0, repack: str = "", ahead: int = 0, **tiling: int) -> Manifest:
    gemm = restated(hopper.kernel(dtype=dtype, bias=bias, **tiling), _AS_GEMM)
    (run,) = gemm.launches
    given = {arg.name: arg for arg in run.args}
    shape, strides = (tuple(f"x.{kind}{axis}" for axis in range(4)) for kind in ("size", "stride"))
    box = (1, 1, tiling["bm"] // tiling.get("share_x", 1) // (1 + tiling.get("halves", 0)), 64)
    args = [
        Arg("x_map", "tensormap", "x", tensor_map=TensorMap(dtype, shape, strides[:3], box, 128, _WINDOWS)),
        *(given[name] for name in ("w_map", "out_map", "out", "out_stride1")),
        *pointers(x=dtype, w=dtype, bias=dtype if bias else None),
        *members("sizes", (given[name] for name in Sizes._fields)),
        *(arg for arg in describe.arguments(dtype, bias) if arg.name.startswith(_AXES)),
        *ints(tap_steps=_TAP_STEPS),
        *describe.prefetch_arguments(run.grid, ahead),
        *describe.prefetch_arguments(run.grid, ahead, "w", "w_ahead"),
    ]
    source = dataclasses.replace(run.source, path=im2col_gemm.fn.__module__, entry=im2col_gemm.fn.__name__)
    requires = (*describe.operands(dtype, bias), *_REQUIRES, *gemm.requires)
    manifest = Manifest(
        requires=requires, launches=(dataclasses.replace(run, source=source, args=tuple(args)),)
    )
    return after_repacking(manifest, dtype, repack)


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    is_channels_last = "y" not in describe.planar(problem)
    if problem.g > 1 or problem.c < 32 or not is_channels_last or describe.is_pointwise(problem):
        return
    repack = "xw" if problem.c % 8 else describe.planar(problem)
    terms = problem.terms // problem.c * cdiv(problem.c, 64) * 64
    gemm = Gemm(problem.pixels, problem.k, terms, dtype=problem.dtype, bias=problem.bias)
    for parameters in itertools.islice(hopper.space(gemm, target), _RACED):
        tiling = {name: value for name, value in parameters.items() if name not in ("out", "early", "once")}
        yield tiling | {"repack": repack, "ahead": describe.ALL_AT_ONCE}
