"""Depthwise and grouped convolution on NVIDIA's matrix units, from a tile of the image in shared memory.

A block copies a tile and its halo once, and each warp computes 8 of its output channels. Channels move in
*chunks* of 8, which are 16 bytes. The device code is in `halo_kernel.py` and `halo_sums.py`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kernelpool.kernels.common.describe import Parameters, cdiv, ints, launch
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.halo_kernel import halo_mma
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.target import Target

MOST_WEIGHT_REGISTERS = 128
WIDEST_GROUP = 32


class Tile(NamedTuple):
    """The kernel's constants."""

    r: int
    rw: int
    s: int
    sw: int
    cg: int
    kg: int
    th: int  # outputs
    tw: int
    fold: int  # the pixels in a matrix row
    ih: int  # inputs
    iw: int
    staged: int  # the most chunks of a pixel that a block needs
    chunks: int  # and that a warp does
    depth: int  # the chunks that a matrix row takes from each input row
    # A matrix's second 8 rows are this many pixels beside its first, or in a narrow tile so many rows lower.
    beside: int
    lower: int
    ow: int  # the pixels that the matrix spans
    # In shared memory, the bytes from one matrix row to the next, and from one output to the next.
    pitch: int
    out_pitch: int
    filters: int  # where the weights start, after the inputs
    spare: int
    end: int


def _tile(
    r: int, rw: int, s: int, sw: int, cg: int, kg: int, th: int, tw: int, warps: int, fold: int
) -> Tile:
    # Where groups start within chunks repeats after this many warps.
    firsts = [8 * index // kg * cg // 8 for index in range(8 * kg * warps)]
    chunks = max(cdiv(((8 * index + 7) // kg + 1) * cg, 8) - first for index, first in enumerate(firsts))
    staged = chunks + max(b - a for a, b in zip(firsts[::warps], firsts[warps - 1 :: warps], strict=True))
    window = cdiv(rw + (fold - 1) * sw, fold)
    ih, iw = (th - 1) * s + r, (tw - fold) * sw + window * fold
    beside, lower = (8 * fold, 0) if tw > 8 * fold else (0, th // 2)
    ow = 8 * fold + beside
    # An odd number of chunks spreads 8 rows over all the banks.
    pitch, out_pitch = (fold * staged | 1) * 16, (warps | 1) * 16
    filters = cdiv(ih * iw, 8 * fold) * 8 * pitch
    spare = filters + warps * r * rw * cg * 16
    end = max(spare + 32 * 16, cdiv(th * ow, 32) * 32 * out_pitch)
    sizes = (r, rw, s, sw, cg, kg, th, tw, fold, ih, iw, staged, chunks, window * chunks)
    return Tile(*sizes, beside, lower, ow, pitch, out_pitch, filters, spare, end)


def kernel(
    dtype: str,
    r: int,
    rw: int,
    s: int,
    sw: int,
    cg: int,
    kg: int,
    th: int,
    tw: int,
    warps: int,
    fold: int = 1,
    planar: str = "",
    bias: int = 0,
    registers: int = 0,
    ahead: int = 0,
    dependent: int = 0,
) -> Manifest:
    if (
        tw > 16 * fold
        or tw % fold
        or (tw <= 8 * fold and th % 2)
        or fold not in (1, 2 if cg == kg == 1 else 1)
    ):
        raise ValueError("the tile does not fit the matrices")
    requires = [
        *describe.operands(dtype, bias),
        *describe.geometry(r, rw, s, sw),
        f"cg == {cg} and kg == {kg}",
    ]
    requires += [
        "c % 8 == 0",
        "k % 8 == 0",
        "w.align % 16 == 0",
        "w.span < 1 << 31",
        f"w.stride0 == {r * rw * cg}",
    ]
    steps = (rw, 1, r * rw) if "w" in planar else (rw * cg, cg, 1)
    requires += [f"w.size{axis} < 2 or w.stride{axis} == {step}" for axis, step in enumerate(steps, 1)]
    for letter, tensor in (("x", "x"), ("y", "out")):
        requires += describe.vectors(tensor, 1 if letter in planar else 8)
        requires += [f"{tensor}.span - 2 * (n - 1) * {tensor}.stride0 < 1 << 31"]  # one image
    tile = _tile(r, rw, s, sw, cg, kg, th, tw, warps, fold)
    constants = {f"tile.{name}": value for name, value in tile._asdict().items()}
    constants |= {f"PLANAR_{letter.upper()}": letter in planar for letter in "xwy"}
    grid = [f"cdiv(k, {8 * warps})", f"cdiv(rows.outputs, {th}) * cdiv(columns.outputs, {tw})", "n"]
    args = describe.arguments(dtype, bias) + describe.ahead_arguments(grid, ahead) + ints("c")
    shared = tile.end + 16
    limit = {"maxnreg": registers} if registers else {}
    only = launch(
        halo_mma, grid, args, constants, warps=warps, shared=shared, dependent=bool(dependent), **limit
    )
    return Manifest(requires=tuple(requires), launches=(only,))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    rows, columns = problem.rows, problem.columns
    if problem.dtype not in describe.HALVES or rows.dilation * columns.dilation > 1:
        return
    if problem.c % 8 or problem.k % 8 or max(problem.cg, problem.kg // 8) > WIDEST_GROUP:
        return
    shape = describe.filter_class(problem) | {"cg": problem.cg, "kg": problem.kg}
    common = describe.operand_class(problem) | shape | {"planar": describe.planar(problem)}
    for th, tw, warps, fold in _tiles(problem):
        th, tw = describe.balanced(rows.outputs, th), describe.balanced(columns.outputs, tw)
        tw += tw % fold
        sizes = {"th": th + th % 2 * (tw <= 8 * fold), "tw": tw, "warps": warps, "fold": fold}
        tile = _tile(**shape, **sizes)
        if tile.r * tile.depth <= MOST_WEIGHT_REGISTERS and tile.end <= target.shared_bytes // 3:
            for start in describe.launch_classes(problem, target, 4, 0, 8, 64):
                yield common | sizes | start
                if fold == 2 and th <= 14 and tw <= 16:
                    yield common | sizes | start | {"registers": 80 if rows.taps > 5 else 64}


def _tiles(problem: Conv) -> list[tuple[int, int, int, int]]:
    is_depthwise = problem.c == problem.k == problem.g
    if problem.layout == "nchw" or problem.sliced:
        return [(7, 32, 4, 2), (14, 32, 2, 2)] if is_depthwise else [(7, 16, 4, 1), (14, 16, 4, 1)]
    if is_depthwise and problem.columns.taps > 3:
        return [
            (14, 16, 4, 2),
            (14, 16, 8, 2),
            (14, 32, 4, 2),
            (28, 16, 4, 2),
            (14, 16, 4, 1),
            (14, 16, 8, 1),
            (28, 8, 4, 1),
        ]
    return [(14, 16, 8, 1), (7, 16, 8, 1), (14, 16, 4, 1), (7, 16, 4, 1)]
