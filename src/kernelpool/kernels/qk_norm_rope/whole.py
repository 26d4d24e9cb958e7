"""Each head is read once, with 16-byte loads, and stays in registers."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from kernelpool.kernels.common.describe import Parameters, strided
from kernelpool.kernels.qk_norm_rope import tiles
from kernelpool.kernels.qk_norm_rope.heads import norm_rope
from kernelpool.manifest import Arg, Manifest
from kernelpool.ops.schemas.qk_norm_rope import Rope
from kernelpool.target import Target


@triton.jit
def rope(
    q: tl.tuple,
    k: tl.tuple,
    q_weight: tl.tuple,
    k_weight: tl.tuple,
    cos_sin: tl.tuple,
    positions: tl.tuple,
    out_q: tl.tuple,
    out_k: tl.tuple,
    sizes: tl.tuple,
    tile: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    group, slot = tl.program_id(0) // (sizes.hq + sizes.hk), tl.program_id(0) % (sizes.hq + sizes.hk)
    if slot < sizes.hq:
        place = (group, slot, sizes.hq, sizes.t, 0)
        norm_rope(place, sizes, q, q_weight, out_q, cos_sin, positions, tile, DEPENDENT)
    else:
        place = (group, slot - sizes.hq, sizes.hk, sizes.t, 0)
        norm_rope(place, sizes, k, k_weight, out_k, cos_sin, positions, tile, DEPENDENT)


def described(dtype: str, ids: str, tile: tiles.Tile) -> Manifest:
    dtypes = dict.fromkeys(("q", "k", "out_q", "out_k", "q_weight", "k_weight"), dtype) | {"cos_sin": "fp32"}
    args = [*strided("positions", ids, 2), Arg("positions.limit", "i64", "cos_sin.size0")] if ids else []
    requires = [f"ids == '{ids}'", "b * t < 1 << 31"]
    return tiles.manifest(rope, tile, f"cdiv(b * t, {tile.rows})", dtypes, args, requires, rounds_norm=True)


def kernel(dtype: str, ids: str = "", **tile: Any) -> Manifest:
    return described(dtype, ids, tiles.Tile(**tile))


def space(problem: Rope, target: Target) -> Iterator[Parameters]:
    for tile in tiles.whole_tiles(problem, target):
        yield tile | {"dtype": problem.dtype, "ids": problem.ids}
