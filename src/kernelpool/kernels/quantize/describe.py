"""The conditions, arguments and parameters that the quantising kernels share."""

from kernelpool.kernels.common.describe import (
    Parameters,
    has_dependent_launch,
    ints,
    pointers,
    strided,
    vectorisable,
)
from kernelpool.kernels.common.quantizing import converts_natively
from kernelpool.manifest import Arg
from kernelpool.ops.schemas.quantize import Quantize
from kernelpool.target import Target

LANES = 8  # the values that a thread loads at once, when it can


def conditions(scheme: str, dtype: str, q: str, aligned: int) -> list[str]:
    needs = [
        f"scheme == '{scheme}'",
        f"dtype == '{dtype}'",
        f"q == '{q}'",
        "max(m, k) < (1 << 31) - (1 << 24)",
    ]
    vectors = [*vectorisable("x", dtype, 3), f"k % {LANES} == 0"] if aligned else []
    return [*needs, *vectors, "values.align % 16 == 0"]


def arguments(dtype: str, scale_dtype: str) -> list[Arg]:
    """The outputs are the op's own allocations, so they are packed."""
    return [*strided("x", dtype, 3), *pointers(values="uint8", scale=scale_dtype), *ints("m", "k")]


def parameters(problem: Quantize, target: Target) -> Parameters:
    return {
        "scheme": problem.scheme,
        "dtype": problem.dtype,
        "q": problem.q,
        "aligned": int(not problem.sliced and problem.k % LANES == 0),
        "native": int(problem.scheme != "mxfp4" and converts_natively(problem.q, target)),
        "dependent": int(has_dependent_launch(target)),
    }
