"""A channels-last 1x1 convolution of stride 1 is a GEMM for each group, and runs on Hopper's GEMM kernel."""

import dataclasses
import itertools
from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.common.restating import restated
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.gemm import hopper
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.target import Target

_RACED = 4


def _matrices(tensor: str, rows: str, columns: str, strides: tuple[str, str]) -> dict[str, str]:
    return describe.tensor_facts(tensor, ("g", rows, columns), (*strides, f"{tensor}.stride3"))


_AS_GEMM = {
    "b": "g",
    "m": "pixels",
    "n": "kg",
    "k": "cg",
    **_matrices("x", "pixels", "cg", ("cg", "x.stride2")),
    **_matrices("w", "kg", "cg", ("kg * w.stride0", "w.stride0")),
    **_matrices("out", "pixels", "kg", ("kg", "out.stride2")),
}


def kernel(dtype: str, bias: int = 0, **tiling: int) -> Manifest:
    gemm = restated(hopper.kernel(dtype=dtype, bias=bias, **tiling), _AS_GEMM)
    requires = [*describe.POINTWISE, describe.packed_pixels("x"), describe.packed_pixels("out")]
    requires += ["g == 1"] if bias else []  # a batched GEMM has one bias for all
    return dataclasses.replace(gemm, requires=(*requires, *gemm.requires))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    is_channels_last = problem.layout == "nhwc" and not problem.sliced
    if describe.is_pointwise(problem) and is_channels_last and min(problem.cg, problem.kg) >= 8:
        gemm = Gemm(problem.pixels, problem.kg, problem.cg, problem.g, problem.dtype, bias=problem.bias)
        for parameters in itertools.islice(hopper.space(gemm, target), _RACED):
            yield {name: value for name, value in parameters.items() if name != "out"}
