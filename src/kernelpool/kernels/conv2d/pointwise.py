"""A channels-last 1x1 convolution is a batch of GEMMs, and runs on Hopper's GEMM kernel.

With stride 1 each group is one GEMM. With a larger stride the pixels that are read are evenly spaced only
down a column, so each output column is one, and all share the weights.
"""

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

_RACED = 5


def _matrices(batches: str, m: str, **strides: tuple[str, str]) -> dict[str, str]:
    """The facts of a GEMM, given the strides between each tensor's matrices and between their rows."""
    meanings = {"b": batches, "m": m, "n": "kg", "k": "cg"}
    for tensor, shape in {"x": (m, "cg"), "w": ("kg", "cg"), "out": (m, "kg")}.items():
        meanings |= describe.tensor_facts(tensor, (batches, *shape), (*strides[tensor], f"{tensor}.stride3"))
    return meanings


_BY_GROUP = _matrices(
    "g", "pixels", x=("cg", "x.stride2"), w=("kg * w.stride0", "w.stride0"), out=("kg", "out.stride2")
)
_BY_COLUMN = _matrices(
    "columns.outputs",
    "(n * rows.outputs)",
    x=("columns.stride * x.stride2", "rows.stride * x.stride1"),
    w=("0", "w.stride0"),
    out=("out.stride2", "out.stride1"),
)


def kernel(dtype: str, bias: int = 0, strided: int = 0, **tiling: int) -> Manifest:
    gemm = restated(hopper.kernel(dtype=dtype, bias=bias, **tiling), _BY_COLUMN if strided else _BY_GROUP)
    requires = [describe.packed_pixels("out")]
    if strided:
        requires += [*describe.ONE_TAP, "n == 1 or x.stride0 == rows.outputs * rows.stride * x.stride1"]
    else:
        requires += [*describe.POINTWISE, describe.packed_pixels("x")]
    requires += ["g == 1"] if bias or strided else []  # a batched GEMM has one bias for all
    return dataclasses.replace(gemm, requires=(*requires, *gemm.requires))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    is_channels_last = problem.layout == "nhwc" and not problem.sliced
    if describe.has_one_tap(problem) and is_channels_last and min(problem.cg, problem.kg) >= 8:
        strided = not describe.is_pointwise(problem)
        batches, rows = (
            (problem.columns.outputs, problem.n * problem.rows.outputs)
            if strided
            else (problem.g, problem.pixels)
        )
        gemm = Gemm(rows, problem.kg, problem.cg, batches, problem.dtype, bias=problem.bias)
        for parameters in itertools.islice(hopper.space(gemm, target), _RACED):
            yield {name: value for name, value in parameters.items() if name != "out"} | {
                "strided": int(strided)
            }
