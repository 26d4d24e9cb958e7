"""Implicit GEMM, for any convolution: output pixels by a group's filters, summed over taps and channels."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernelpool.kernels import HOPPER
from kernelpool.kernels.common.describe import Parameters, cdiv, ints, launch, next_pow2
from kernelpool.kernels.common.matmul import cluster_sum
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.implicit_kernel import implicit_gemm
from kernelpool.kernels.conv2d.repack import after_repacking
from kernelpool.manifest import Arg, Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.target import Target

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
    tile["lanes"] = max(wv, xv)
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


class Tile(NamedTuple):
    bm: int
    bn: int
    bk: int
    warps: int
    stages: int
    split: int = 1


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    if problem.dtype not in HALVES:
        return
    for access in _accesses(problem):
        tiles = _tiles(problem, target, access)
        # Where another family is made for the problem, this one is only its safety net.
        for tile in tiles[: None if problem.cg >= 16 else 1]:
            ahead = 3 if problem.kg > problem.cg and problem.traffic > 16 << 20 else describe.ALL_AT_ONCE
            for start in describe.launch_classes(problem, target, ahead):
                yield describe.operand_class(problem) | access | tile._asdict() | start


def _accesses(problem: Conv) -> list[Parameters]:
    """The ways to reach the tensors: as they are, or after repacking those that have no vectors."""
    planar, wide = describe.planar(problem), describe.is_wide(problem)
    pixel_lanes = math.gcd(problem.rows.outputs * problem.columns.outputs, describe.WIDEST_VECTOR)
    channel_lanes = math.gcd(problem.cg, describe.WIDEST_VECTOR)
    is_pointwise, one_tap = describe.is_pointwise(problem), describe.has_one_tap(problem)
    output = (
        {"planar": "y", "yv": pixel_lanes}
        if "y" in planar
        else {"planar": "", "yv": describe.output_lanes(problem, problem.kg)}
    )
    direct = output | {"xv": describe.input_lanes(problem, problem.cg), "wide": wide}
    direct["wv"] = 1 if "w" in planar else channel_lanes
    direct["form"] = "pointwise" if is_pointwise and not problem.sliced else "one_tap" if one_tap else "any"
    if direct["form"] == "one_tap" and direct["xv"] == 8:
        direct["form"] = "any"
    if problem.layout == "nchw" and one_tap:
        direct |= {
            "planar": f"x{output['planar']}",
            "xv": pixel_lanes if direct["form"] == "pointwise" else 1,
        }
    repack = "xw" if channel_lanes < 8 else planar.removesuffix("y")
    if not repack or wide or problem.cg < 8:
        is_narrow = problem.k * problem.terms <= 64 << 10 and problem.pixels >= 64 * 132 and direct["wv"] == 8
        return [direct, direct | {"wv": 4}] if is_narrow and problem.layout == "nhwc" else [direct]
    repacked = output | {"repack": repack, "form": "pointwise" if is_pointwise else "any"}
    if not one_tap:
        return [repacked]
    return [direct] if min(direct["xv"], direct["wv"]) >= 4 else [direct, repacked]


def _tiles(problem: Conv, target: Target, access: Parameters) -> list[Tile]:
    lanes = min(access.get("xv", 8), access.get("wv", 8))
    widest = max(next_pow2(problem.kg), 16)
    deepest = max(next_pow2(problem.terms), 16)
    if target.arch != "sm_90":
        if lanes < 4:  # each element has an address of its own, in registers
            return [Tile(64, min(widest, 64), min(deepest, 32), 4, 2)]
        bk = min(deepest, 32 if target.shared_bytes < 128 << 10 else 64)
        shapes = dict.fromkeys(
            (bm, min(bn, widest)) for bm, bn in ((128, 128), (128, 64), (64, 64), (64, 32))
        )
        tiles = [Tile(bm, bn, bk, 8 if bm * bn > 128 * 64 else 4, 2) for bm, bn in shapes]
        return sorted(tiles, key=lambda tile: _loads(problem, target, tile))
    found = []
    if lanes < 4:
        shapes = [
            (64, 64, 32, 4, 4),
            (64, 64, 128, 8, 3),
            (64, 128, 64, 8, 3),
            (128, 64, 64, 8, 3),
            (128, 128, 32, 8, 3),
            (32, 64, 128, 4, 3) if "y" in access["planar"] else (64, 32, 64, 4, 3),
        ]
    else:
        shapes = [
            (64, 64, 64, 4, 4),
            (64, 64, 128, 4, 4),
            (128, 64, 64, 4, 3),
            (64, 128, 64, 4, 4),
            (128, 128, 64, 8, 3),
            (128, 128, 64, 8, 5),
            (128, 128, 32, 4, 4),
            (128, 256, 64, 8, 4),
        ]
        if problem.terms <= 256 and problem.pixels >= 64 * 132:
            shapes += [(256, 64, 32, 8, 3), (128, 64, 128, 4, 3), (128, 64, 32, 4, 3)]
    for (bm, bn, bk, warps, stages), split in itertools.product(shapes, (1, 2, 4, 8)):
        bn, bk = min(bn, max(widest, 32)), min(bk, max(deepest, 32))
        steps, blocks = (
            cdiv(problem.terms, bk * split),
            cdiv(problem.pixels, bm) * cdiv(problem.kg, bn) * problem.g,
        )
        if split > 1 and (
            blocks * split > 2 * target.cus
            or problem.terms < bk * split
            or stages == 5
            or bn > 128
            or (bk == 32)
        ):
            continue
        if split in (2, 4) and blocks * split * 4 <= target.cus and problem.terms >= 2 * bk * split:
            continue
        if (bm * bn > 128 * 64 and blocks * split < target.cus // 3) or (bn == 256 and problem.terms < 512):
            continue
        if bm * bn <= 64 * 64 and bk == 128 and blocks > 4 * target.cus and steps > 1:
            continue
        stages = min(steps + 1, min(stages, 3) if bk == 128 and blocks * split > target.cus else stages)
        found.append(Tile(bm, bn, bk, 4 if bm * bn <= 64 * 32 else warps, stages, split))
    return sorted(dict.fromkeys(found), key=lambda tile: _loads(problem, target, tile))[
        : 6 if access.get("repack") and access["form"] != "any" else 9
    ]


def _loads(problem: Conv, target: Target, tile: Tile) -> int:
    """What the busiest CU loads."""
    blocks = cdiv(problem.pixels, tile.bm) * cdiv(problem.kg, tile.bn) * problem.g * tile.split
    return (
        cdiv(blocks, target.cus)
        * (tile.bm + tile.bn)
        * (cdiv(problem.terms, tile.bk * tile.split) * tile.bk + 192 * (tile.split > 1))
    )
