"""The arguments and conditions that all convolution kernels share."""

import math
from collections.abc import Sequence

from kernelpool.kernels.common.describe import has_dependent_launch, ints, pointers, under_2gib
from kernelpool.manifest import Arg
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.target import Target

WIDEST_VECTOR = 8
LETTERS = {"x": "x", "w": "w", "y": "out"}
LARGEST_SHARE = 1 << 16
ALL_AT_ONCE = 64  # a distance for `fetch_ahead` at which each block of a small grid asks for its own share
ONE_TAP = ("rows.taps == 1 and columns.taps == 1", "rows.before == 0 and columns.before == 0")
POINTWISE = (*ONE_TAP, "rows.stride == 1 and columns.stride == 1")
NARROW = under_2gib("x", "w", "out")
_AXIS = ("size", "taps", "stride", "dilation", "before", "outputs")


def arguments(dtype: str, bias: int, wide: int = 0) -> list[Arg]:
    """The tensors, and the tuples `xs`, `ws` and `ys` of their strides, `rows`, `columns` and `sizes`."""
    values = {f"{axis}.{field}": f"{axis}.{field}" for axis in ("rows", "columns") for field in _AXIS}
    values |= {f"sizes.{size}": size for size in ("n", "k", "cg", "kg", "pixels")}
    for name, tensor, axes in (("xs", "x", "nhwc"), ("ws", "w", "khwc"), ("ys", "out", "nhwc")):
        values |= {f"{name}.{axis}": f"{tensor}.stride{place}" for place, axis in enumerate(axes)}
    tensors = pointers(x=dtype, w=dtype, bias=dtype if bias else None, out=dtype)
    return tensors + ints(wide=bool(wide), **values)


def prefetch_arguments(grid: Sequence[str], ahead: int, tensor: str = "x", name: str = "ahead") -> list[Arg]:
    """For `fetch_ahead`, in blocks for each SM. With 0, or a tensor that has gaps, nothing is fetched."""
    span, elements = f"{tensor}.span", " * ".join(f"{tensor}.size{axis}" for axis in range(4))
    share = f"cdiv({span}, 16 * ({') * ('.join(grid)})) * 16"
    is_packed = f"{tensor}.align % 16 == 0 and {span} == 2 * {elements} and {span} < 1 << 30"
    # Behind a condition, neither number gives the compiler a hint, so all distances share a binary.
    applies = f"{ahead} > 0 and {is_packed} and {share} <= {LARGEST_SHARE}"
    sizes = {"share": share, "blocks": f"{ahead} * cus", "bytes": f"{span} // 16 * 16"}
    return [Arg(f"{name}.{field}", "i32", f"{size} if {applies} else 0") for field, size in sizes.items()]


def operands(dtype: str, bias: int) -> list[str]:
    return [f"dtype == '{dtype}'", "bias and bias.stride0 == 1" if bias else "not bias"]


def vectors(tensor: str, lanes: int) -> list[str]:
    """Conditions: the channels can be moved `lanes` at a time."""
    if lanes == 1:
        return []
    steps = (f"{tensor}.stride{axis} % {lanes} == 0" for axis in range(3))
    return [f"{tensor}.align % {2 * lanes} == 0", f"{tensor}.stride3 == 1", *steps]


def packed_pixels(tensor: str) -> str:
    """Condition: one stride leads from each pixel to the next, across rows and images."""
    return " and ".join(
        f"{tensor}.stride{i} == {tensor}.size{i + 1} * {tensor}.stride{i + 1}" for i in (0, 1)
    )


def geometry(r: int, rw: int, s: int, sw: int, undilated: bool = True) -> list[str]:
    """Conditions for a kernel that bakes in the filter."""
    baked = {"taps": (r, rw), "stride": (s, sw)} | ({"dilation": (1, 1)} if undilated else {})
    return [f"rows.{name} == {down} and columns.{name} == {across}" for name, (down, across) in baked.items()]


def operand_class(problem: Conv) -> dict[str, str | int]:
    return {"dtype": problem.dtype, "bias": int(problem.bias)}


def launch_classes(problem: Conv, target: Target, *aheads: int) -> list[dict[str, int]]:
    """Dependent launch where the chip has it, with each distance for `fetch_ahead`."""
    if not has_dependent_launch(target):
        return [{}]
    reads_all = all(axis.stride <= axis.taps for axis in (problem.rows, problem.columns))
    return [{"ahead": ahead, "dependent": 1} for ahead in (aheads if reads_all else (0,))]


def filter_class(problem: Conv) -> dict[str, int]:
    return {"r": problem.r, "rw": problem.columns.taps, "s": problem.s, "sw": problem.columns.stride}


def has_one_tap(problem: Conv) -> bool:
    """A 1x1 filter and no padding."""
    return all(axis.taps == 1 and axis.before == 0 for axis in (problem.rows, problem.columns))


def is_pointwise(problem: Conv) -> bool:
    return has_one_tap(problem) and problem.s == problem.columns.stride == 1


def input_lanes(problem: Conv, run: int) -> int:
    """The widest vector over runs of `run` input channels."""
    return math.gcd(run, WIDEST_VECTOR) if problem.layout == "nhwc" and not problem.sliced else 1


def output_lanes(problem: Conv, run: int) -> int:
    return math.gcd(run, WIDEST_VECTOR) if problem.layout == "nhwc" or problem.mixed else 1


def planar(problem: Conv) -> str:
    """The LETTERS of the tensors whose channels cannot be moved 8 at a time, where there are that many."""
    has_planar_weights = (problem.layout == "nchw") != problem.mixed and 1 < problem.cg < problem.terms
    return (
        "x" * (input_lanes(problem, 8) == 1)
        + "w" * has_planar_weights
        + "y" * (output_lanes(problem, 8) == 1)
    )


def is_wide(problem: Conv) -> int:
    """Whether offsets or quotients may need 64 bits. The margin is for a slice of a larger input."""
    image = problem.n * problem.c * problem.h * problem.columns.size
    divided = problem.terms * max(problem.cg, problem.columns.taps)
    return int(max(image, problem.pixels * problem.k, problem.terms * problem.k, divided >> 2) >= 1 << 28)
