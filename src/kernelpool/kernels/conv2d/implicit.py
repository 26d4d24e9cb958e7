"""Implicit GEMM, for any convolution: output pixels by a group's filters, summed over taps and channels."""

from kernelpool.kernels import HOPPER
from kernelpool.kernels.common.describe import ints, launch
from kernelpool.kernels.common.matmul import cluster_sum
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.implicit_kernel import implicit_gemm
from kernelpool.kernels.conv2d.implicit_space import space
from kernelpool.kernels.conv2d.repack import after_repacking
from kernelpool.manifest import Arg, Manifest

__all__ = ["kernel", "space"]

_AREA = "rows.outputs * columns.outputs"
# What a binary may assume of the filter. Only "pointwise" can read a planar input in vectors.
_FORMS = {"any": (), "one_tap": describe.ONE_TAP, "pointwise": describe.POINTWISE}


def kernel(
    dtype: str,
    bm: int,
    bn: int,
    bk: int,
    warps: int,
    stages: int,
    split: int = 1,
    form: str = "any",
    planar: str = "",
    repack: str = "",
    xv: int = 8,
    wv: int = 8,
    yv: int = 8,
    bias: int = 0,
    wide: int = 0,
    ahead: int = 0,
    dependent: int = 0,
) -> Manifest:
    """A tile is `bm` pixels by `bn` filters, summed `bk` terms at a time by a cluster of `split` blocks.

    `xv`, `wv` and `yv` are vector widths: over channels, or over pixels where `planar` has "x" or "y".
    """
    is_pointwise, planar_x, planar_y = form == "pointwise", "x" in planar, "y" in planar
    packed_y = is_pointwise or planar_y or yv > 1  # any other kernel also takes an NCHW output
    if planar_x and form == "any":
        raise ValueError("only a filter of one tap can read a planar input")
    requires = [*describe.operands(dtype, bias), *_FORMS[form], *([] if wide else describe.NARROW)]
    requires += [f"cg % {wv} == 0", *describe.vectors("w", wv)]
    if form == "any" and not wide:
        requires += [f"(rows.taps * columns.taps * cg + {bk * split}) * max(cg, columns.taps) < 1 << 31"]
    if planar_x:
        requires += _planes("x", xv) if is_pointwise else []
    else:
        requires += [f"cg % {xv} == 0", *describe.vectors("x", xv)]
        requires += [describe.packed_pixels("x")] if is_pointwise else []
    if planar_y:
        requires += _planes("out", yv)
    else:
        requires += [f"kg % {yv} == 0", *describe.vectors("out", yv)]
        requires += [describe.packed_pixels("out")] if packed_y else []
    shape = (bn, bm) if planar_y else (bm, bn)
    if split > 1:
        if not cluster_sum.suits(*shape, warps) or shape[0] % split:
            raise ValueError("the tile is too small for a cluster")
        requires += [HOPPER]

    grid = [f"cdiv(pixels, {bm}) * g * cdiv(kg, {bn}) * {split}"]
    args = describe.arguments(dtype, bias, wide) + ints(area=_AREA, wide=bool(wide))
    divisors = {"cg": "cg", "taps": "columns.taps"}
    args += [Arg(f"reciprocals.{name}", "u32", f"(1 << 31) // {by} + 1") for name, by in divisors.items()]
    args += describe.prefetch_arguments(grid, 0 if "x" in repack else ahead)
    args += describe.prefetch_arguments(grid, 0 if "w" in repack else describe.ALL_AT_ONCE, "w", "w_ahead")
    tile = {"bm": bm, "bn": bn, "bk": bk, "split": split, "planar_x": planar_x, "planar_y": planar_y}
    tile |= {"one_tap": form != "any", "pointwise": is_pointwise, "packed_y": packed_y, "wide": bool(wide)}
    tile |= {"xv": xv, "wv": wv, "yv": yv}
    only = launch(
        implicit_gemm,
        grid,
        args,
        {f"tile.{name}": value for name, value in tile.items()},
        warps=warps,
        stages=stages,
        dependent=bool(dependent),
        cluster=[split] if split > 1 else (),
        shared=cluster_sum.shared_bytes(*shape) if split > 1 else 0,
    )
    return after_repacking(Manifest(requires=tuple(requires), launches=(only,)), dtype, repack)


def _planes(tensor: str, lanes: int) -> list[str]:
    """Conditions: each channel of an image is one run of pixels, which can be moved `lanes` at a time."""
    multiples = (_AREA, "pixels", f"{tensor}.stride0", f"{tensor}.stride3")
    return [
        f"{tensor}.size2 == 1 or {tensor}.stride2 == 1",
        f"{tensor}.size1 == 1 or {tensor}.stride1 == {tensor}.size2",
        f"{tensor}.align % {2 * lanes} == 0",
        *(f"{size} % {lanes} == 0" for size in multiples),
    ]
