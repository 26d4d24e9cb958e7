"""Depthwise and grouped convolution on NVIDIA's matrix units, from a tile of the image in shared memory.

A block copies a tile and its halo once, and each warp computes 8 of its output channels. Channels move in
*chunks* of 8, which are 16 bytes. The device code starts in `halo_kernel.py`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kernelpool.kernels import HOPPER
from kernelpool.kernels.common.describe import Parameters, cdiv, ints, launch, next_pow2, tensor_map
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.halo_kernel import halo_mma
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.target import Target

MOST_WEIGHT_REGISTERS = 128
WIDEST_GROUP = 32
_LONGEST_BOX = 256
_SIZES = (4, 7, 8, 14, 16, 28, 32)  # few, so that images of many sizes share a binary


class Tile(NamedTuple):
    """The kernel's constants."""

    r: int  # these six are the problem's
    rw: int
    s: int
    sw: int
    cg: int
    kg: int
    th: int  # the height and width of the outputs
    tw: int
    fold: int  # the pixels in a matrix row
    ih: int  # the height and width of the inputs
    iw: int
    used: int  # the most chunks of a pixel that a block needs
    staged: int  # that, rounded up to a power of two
    chunks: int  # the most that a warp needs
    depth: int  # the chunks that a matrix row takes from each input row
    # A matrix's second 8 rows are this many pixels beside its first, or in a narrow tile so many rows lower.
    beside: int
    lower: int
    ow: int  # the pixels that the matrix spans
    # Bytes in shared memory, after the inputs.
    filters: int
    spare: int
    barrier: int
    end: int


def _tile(
    r: int, rw: int, s: int, sw: int, cg: int, kg: int, th: int, tw: int, warps: int, fold: int
) -> Tile:
    # Where groups start within chunks repeats after this many warps.
    firsts = [8 * index // kg * cg // 8 for index in range(8 * kg * warps)]
    chunks = max(cdiv(((8 * index + 7) // kg + 1) * cg, 8) - first for index, first in enumerate(firsts))
    used = chunks + max(b - a for a, b in zip(firsts[::warps], firsts[warps - 1 :: warps], strict=True))
    window = cdiv(rw + (fold - 1) * sw, fold)
    ih, iw = (th - 1) * s + r, (tw - fold) * sw + window * fold
    beside, lower = (8 * fold, 0) if tw > 8 * fold else (0, th // 2)
    ow = 8 * fold + beside
    staged = next_pow2(used)
    filters = cdiv(ih * iw, 16) * 16 * staged * 16
    spare = filters + warps * r * rw * cg * 16
    barrier = max(spare + 32 * 16, (th * tw + 32) * warps * 16)
    sizes = (r, rw, s, sw, cg, kg, th, tw, fold, ih, iw, used, staged, chunks, window * chunks)
    return Tile(*sizes, beside, lower, ow, filters, spare, barrier, barrier + 16)


def _fits(tile: Tile, warps: int) -> bool:
    fills_matrices = tile.tw <= 16 * tile.fold and tile.tw % tile.fold == 0 and 2 * tile.lower in (0, tile.th)
    can_fold = tile.fold == 1 or (tile.fold, tile.cg, tile.kg) == (2, 1, 1)
    return fills_matrices and can_fold and tile.th > 1 and 2 <= warps <= 8 >= tile.fold * tile.staged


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
    tma: int = 0,
    ahead: int = 0,
    dependent: int = 0,
) -> Manifest:
    """The sizes are a `Tile`'s. `planar` is as `describe.planar` gives it, and `tma` moves tiles by TMA."""
    tile = _tile(r, rw, s, sw, cg, kg, th, tw, warps, fold)
    if not _fits(tile, warps):
        raise ValueError("the tile does not fit the matrices")
    requires = [*describe.operands(dtype, bias), *describe.geometry(r, rw, s, sw)]
    requires += [f"cg == {cg} and kg == {kg}", "c % 8 == 0", "k % 8 == 0"]
    requires += ["w.align % 16 == 0", "w.span < 1 << 31", f"w.stride0 == {r * rw * cg}"]
    steps = (rw, 1, r * rw) if "w" in planar else (rw * cg, cg, 1)
    requires += [f"w.size{axis} < 2 or w.stride{axis} == {step}" for axis, step in enumerate(steps, 1)]
    for letter, tensor in (("x", "x"), ("y", "out")):
        requires += describe.vectors(tensor, 1 if letter in planar else 8)
        requires += [f"{tensor}.span - 2 * (n - 1) * {tensor}.stride0 < 1 << 31"]  # one image
    constants = {f"tile.{name}": value for name, value in tile._asdict().items()}
    constants |= {f"tile.planar_{letter}": letter in planar for letter in describe.LETTERS}
    wide = f"cdiv(columns.outputs, {tw})"
    grid = [f"cdiv(k, {8 * warps})", f"cdiv(rows.outputs, {th}) * {wide}", "n"]
    args = describe.arguments(dtype, bias) + describe.prefetch_arguments(grid, ahead)
    args += ints("c") + ints(per_row=f"(1 << 32) // {wide} + 1", wide=True)
    if tma:
        requires += [HOPPER, *describe.vectors("x", 8), *describe.vectors("out", 8)]
        requires += ["min(x.stride0, x.stride1, x.stride2) > 0"]
        for tensor, box, chunks in (("x", (tile.ih, tile.iw), tile.staged), ("out", (th, tw), warps)):
            swizzle = 16 * chunks if chunks > 1 else 0
            args += [tensor_map(f"{tensor}_map", tensor, dtype, (1, *box, 8 * chunks), swizzle)]
    shared = tile.end + 1024
    only = launch(halo_mma, grid, args, constants, warps=warps, shared=shared, dependent=bool(dependent))
    return Manifest(requires=tuple(requires), launches=(only,))


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    rows, columns = problem.rows, problem.columns
    if problem.dtype not in HALVES or rows.dilation * columns.dilation > 1:
        return
    if problem.c % 8 or problem.k % 8 or max(problem.cg, problem.kg // 8) > WIDEST_GROUP:
        return
    planar = describe.planar(problem)
    shape = describe.filter_class(problem) | {"cg": problem.cg, "kg": problem.kg}
    common = describe.operand_class(problem) | shape | {"planar": planar}
    has_tma = target.arch == "sm_90" and planar in ("", "w")
    tiles = (_fitted(problem, *most) for most in _tiles(problem))
    fitting = [sizes for sizes in tiles if _is_practical(_tile(**shape, **sizes), sizes["warps"], target)]
    # A dense 1x1 filter has no halo, and other families are made for it.
    for rank, sizes in enumerate(fitting[: 1 if problem.g == 1 and describe.has_one_tap(problem) else None]):
        if has_tma:
            aheads = (0, describe.ALL_AT_ONCE) if rank < 2 else (0,)
            yield from (
                common | sizes | {"tma": 1} | start
                for start in describe.launch_classes(problem, target, *aheads)
            )
        # In a kernel of a few microseconds, threads start their copies sooner than TMA does.
        if not has_tma or problem.traffic < 16 << 20:
            yield from (
                common | sizes | start
                for start in describe.launch_classes(problem, target, describe.ALL_AT_ONCE)
            )


def _is_practical(tile: Tile, warps: int, target: Target) -> bool:
    is_small = tile.end <= target.shared_bytes // 3 and max(tile.ih, tile.iw) <= _LONGEST_BOX
    return _fits(tile, warps) and is_small and tile.r * tile.depth <= MOST_WEIGHT_REGISTERS


def _fitted(problem: Conv, high: int, wide: int, warps: int, fold: int) -> dict[str, int]:
    """The smallest tile that covers the image in as few steps as one of `high` by `wide`."""
    rows, columns = problem.rows.outputs, problem.columns.outputs
    needed = cdiv(rows, cdiv(rows, high)), max(cdiv(columns, cdiv(columns, wide)), 7)
    th, tw = (next(size for size in _SIZES if size >= least) for least in needed)
    tw += tw % fold
    return {"th": th + th % 2 * (tw <= 8 * fold), "tw": tw, "warps": warps, "fold": fold}


def _tiles(problem: Conv) -> list[tuple[int, int, int, int]]:
    is_depthwise, is_planar = problem.c == problem.k == problem.g, problem.layout == "nchw" or problem.sliced
    short, tall = (7, 16, 4, 1), (14, 16, 4, 1)
    if is_depthwise and (is_planar or problem.columns.taps > 3):
        folded = [(7, 32, 4, 2), (14, 32, 2, 2) if is_planar else (14, 16, 4, 2)]
        return [*folded, short, tall] if problem.columns.outputs > 8 and problem.s == 1 else [short, *folded]
    plain = [tall, short] if problem.kg > problem.cg else [short, tall]
    return plain if is_planar else [*plain, (7, 16, 8, 1), (14, 16, 8, 1)]
