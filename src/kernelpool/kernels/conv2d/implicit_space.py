"""Which implicit GEMMs are worth racing: each way to reach the tensors, with the tiles that promise most."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kernelpool.kernels.common.describe import Parameters, cdiv, next_pow2
from kernelpool.kernels.conv2d import describe
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.target import Target

_RACED = 8
_CLUSTERED_SMS = 120  # of an H100, in clusters of 4 or 8


@dataclass(frozen=True)
class Tile:
    bm: int
    bn: int
    bk: int
    warps: int
    stages: int
    split: int = 1


@dataclass(frozen=True)
class Access:
    """The kernel's parameters that say how it reaches the tensors."""

    form: str
    planar: str
    xv: int
    wv: int
    yv: int
    repack: str = ""

    @property
    def has_vectors(self) -> bool:
        """Of 8 bytes or more. With less, each thread has many addresses to keep."""
        return min(self.xv, self.wv) >= 4


_HOPPER_TILES = (
    *(Tile(64, 64, 64, 4, 4, split) for split in (1, 2, 4, 8)),
    Tile(64, 128, 64, 4, 4),
    Tile(128, 64, 64, 4, 3),
    Tile(128, 64, 32, 4, 3),
    Tile(128, 128, 64, 8, 3),
    Tile(128, 128, 32, 4, 4),
)
_HOPPER_TILES_WITHOUT_VECTORS = (
    *(Tile(64, 64, 64, 4, 3, split) for split in (1, 2, 4, 8)),
    Tile(32, 64, 128, 4, 3),
    Tile(64, 128, 64, 8, 3),
    Tile(64, 128, 32, 4, 3),
    Tile(128, 64, 64, 8, 3),
)
_PORTABLE_TILES = (
    Tile(128, 128, 64, 8, 2),
    Tile(128, 64, 64, 4, 2),
    Tile(64, 64, 64, 4, 2),
    Tile(64, 32, 64, 4, 2),
)


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    if problem.dtype not in HALVES:
        return
    common = describe.operand_class(problem) | {"wide": describe.is_wide(problem)}
    writes_most = problem.kg > problem.cg and problem.traffic > 16 << 20
    (start,) = describe.launch_classes(problem, target, 3 if writes_most else describe.ALL_AT_ONCE)
    # Where another family is made for the problem, this one is only its safety net.
    choices = _ranked(problem, target, _accesses(problem, target))[: _RACED if problem.cg >= 16 else 1]
    if all(access.form == "pointwise" and "x" not in access.repack for access, _ in choices):
        choices += _ranked(problem, target, [_direct(problem, has_gaps=True)])[:1]
    for access, tile in choices:
        yield common | vars(access) | vars(tile) | start


def _ranked(problem: Conv, target: Target, accesses: list[Access]) -> list[tuple[Access, Tile]]:
    choices = [(access, tile) for access in accesses for tile in _tiles(problem, target, access)]
    return sorted(choices, key=lambda choice: _score(problem, target, *choice))


def _accesses(problem: Conv, target: Target) -> list[Access]:
    direct = _direct(problem, has_gaps=problem.sliced)
    repack = "xw" if problem.cg % 8 else describe.planar(problem).removesuffix("y")
    if not repack:
        # Every block reads the same few weights. Narrower copies stay in L1, which spares those lines of L2.
        are_few = problem.terms <= 56 or (problem.terms % 16 and problem.terms <= 128)
        is_crowded = are_few and target.arch == "sm_90" and problem.pixels >= 64 * target.cus
        return [dataclasses.replace(direct, wv=4) if is_crowded else direct]
    if problem.cg < 8 or describe.is_wide(problem) or direct.has_vectors:
        return [direct]
    form = "pointwise" if describe.is_pointwise(problem) else "any"
    repacked = Access(form, direct.planar.removeprefix("x"), 8, 8, direct.yv, repack)
    # Each tap and each tile of filters reads x again.
    is_reread = problem.layout == "nhwc" and problem.kg > max(4 * problem.cg, 256) and problem.pixels > 8192
    return (
        [repacked] if is_reread or problem.sliced or not describe.has_one_tap(problem) else [direct, repacked]
    )


def _direct(problem: Conv, has_gaps: bool) -> Access:
    """`has_gaps` allows for a cropped input, which has the same Problem as a whole one."""
    planar, xv = describe.planar(problem), describe.input_lanes(problem, problem.cg)
    area = problem.rows.outputs * problem.columns.outputs
    # A lone channel has no stride to show that its planes are aligned.
    pixel_lanes = math.gcd(area, describe.WIDEST_VECTOR) if min(problem.c, problem.k) > 1 else 1
    wv = 1 if "w" in planar else math.gcd(problem.cg, describe.WIDEST_VECTOR)
    yv = pixel_lanes if "y" in planar else describe.output_lanes(problem, problem.kg)
    planar_y = "y" if "y" in planar else ""
    if describe.is_pointwise(problem) and not has_gaps:
        if problem.layout == "nchw":
            return Access("pointwise", f"x{planar_y}", pixel_lanes, wv, yv)
        return Access("pointwise", planar_y, xv, wv, yv)
    if describe.has_one_tap(problem) and problem.layout == "nchw":
        return Access("one_tap", f"x{planar_y}", 1, wv, yv)
    return Access("any", planar_y, xv, wv, yv)


def _tiles(problem: Conv, target: Target, access: Access) -> list[Tile]:
    if target.arch == "sm_90":
        return _hopper_tiles(problem, target, access)
    if not access.has_vectors:  # each element has an address of its own, in registers
        return _fitted([Tile(64, 64, 32, 4, 2)], problem, least=16)
    return _fitted(_PORTABLE_TILES, problem, least=16, deepest=32 if target.shared_bytes < 128 << 10 else 64)


def _hopper_tiles(problem: Conv, target: Target, access: Access) -> list[Tile]:
    # Shallow steps read half lines, which pays only where they spare a short sum its padding.
    vectorised = [tile for tile in _HOPPER_TILES if tile.bk > 32 or problem.terms <= 128]
    tiles = _fitted(vectorised if access.has_vectors else _HOPPER_TILES_WITHOUT_VECTORS, problem, least=32)
    if access.has_vectors and problem.terms <= 64 < problem.kg and problem.pixels > 16384:
        # Writing is what takes the time, and goes best in long runs from blocks of few warps.
        return [tile for tile in tiles if tile.bn == 128 and tile.warps == 4]
    if access.xv == 2 and problem.kg > 32 and problem.terms > 128:
        # Issuing such copies is what takes the time, so a full chip needs the tiles that make fewest.
        tiles = [
            tile for tile in tiles if tile.bm + tile.bn > 128 or _blocks(problem, tile) <= 2 * target.cus
        ]
    return [tile for tile in tiles if tile.split == 1 or _can_split(problem, target, tile)]


def _fitted(tiles: Iterable[Tile], problem: Conv, least: int, deepest: int = 128) -> list[Tile]:
    """Cut down to the problem, but to no side under `least`."""
    fitted = []
    for tile in tiles:
        bn = min(tile.bn, max(next_pow2(problem.kg), least))
        bk = min(tile.bk, max(next_pow2(problem.terms), least), deepest)
        warps = tile.warps if (bn, bk) == (tile.bn, tile.bk) else 4
        stages = min(tile.stages, cdiv(problem.terms, bk * tile.split) + 1)
        fitted.append(Tile(tile.bm, bn, bk, warps, stages, tile.split))
    return list(dict.fromkeys(fitted))


def _can_split(problem: Conv, target: Target, tile: Tile) -> bool:
    return _blocks(problem, tile) <= 3 * target.cus and problem.terms >= tile.bk * tile.split


def _blocks(problem: Conv, tile: Tile) -> int:
    return cdiv(problem.pixels, tile.bm) * cdiv(problem.kg, tile.bn) * problem.g * tile.split


def _score(problem: Conv, target: Target, access: Access, tile: Tile) -> float:
    """For ranking, fitted to an H100's microseconds. It is never shown as a time."""
    steps, outputs = cdiv(problem.terms, tile.bk * tile.split), tile.bm * tile.bn
    loaded = (tile.bm + tile.bn) * tile.bk
    turns = cdiv(_blocks(problem, tile), target.cus if tile.split < 4 else _CLUSTERED_SMS)
    shared = 2 * tile.stages * loaded + 4 * outputs * (tile.split > 1) + 1024
    resident = max(min(target.shared_bytes // shared, (64 << 10) // (2048 * tile.warps + outputs)), 1)

    operands = ((tile.bm, access.xv), (tile.bn, access.wv))
    narrow_loads = sum(rows * tile.bk // lanes for rows, lanes in operands if lanes < 4)
    moving = turns * (steps * (2.3e-5 * loaded + 4.9e-5 * narrow_loads) + 7.8e-5 * outputs + 0.08)
    waiting = cdiv(turns, resident) * steps * (0.54 if 1 in (access.xv, access.wv) else 0.16)
    sizes = {"x": problem.n * problem.c * problem.h * problem.columns.size, "w": problem.k * problem.terms}
    repacking = 1.7 + 1.3e-6 * sum(map(sizes.__getitem__, access.repack)) if access.repack else 0
    return math.hypot(moving, waiting) + 1.15 * (tile.split > 1) + repacking
