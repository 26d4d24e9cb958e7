"""Each head is read once, with 16-byte loads, and stays in registers."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from kernelpool.kernels.common.describe import Parameters
from kernelpool.kernels.qk_norm_rope import tiles
from kernelpool.kernels.qk_norm_rope.heads import norm_rope
from kernelpool.manifest import Arg, Manifest
from kernelpool.ops.schemas.qk_norm_rope_2way import Rope2Way
from kernelpool.target import Target


@triton.jit
def rope_2way(
    q0: tl.tuple,
    k0: tl.tuple,
    q1: tl.tuple,
    k1: tl.tuple,
    q_weight0: tl.tuple,
    k_weight0: tl.tuple,
    q_weight1: tl.tuple,
    k_weight1: tl.tuple,
    cos_sin0: tl.tuple,
    cos_sin1: tl.tuple,
    out_q: tl.tuple,
    out_k: tl.tuple,
    sizes: tl.tuple,
    tile: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    group, slot = tl.program_id(0) // (sizes.hq + sizes.hk), tl.program_id(0) % (sizes.hq + sizes.hk)
    first_groups = (sizes.b * sizes.t - 1) // tile.rows + 1
    if group < first_groups:
        if slot < sizes.hq:
            place = (group, slot, sizes.hq, sizes.t, 0)
            norm_rope(place, sizes, q0, q_weight0, out_q, cos_sin0, None, tile, DEPENDENT)
        else:
            place = (group, slot - sizes.hq, sizes.hk, sizes.t, 0)
            norm_rope(place, sizes, k0, k_weight0, out_k, cos_sin0, None, tile, DEPENDENT)
    elif slot < sizes.hq:
        later = (group - first_groups, slot, sizes.hq, sizes.t1, sizes.t)
        norm_rope(later, sizes, q1, q_weight1, out_q, cos_sin1, None, tile, DEPENDENT)
    else:
        later = (group - first_groups, slot - sizes.hq, sizes.hk, sizes.t1, sizes.t)
        norm_rope(later, sizes, k1, k_weight1, out_k, cos_sin1, None, tile, DEPENDENT)


def described(dtype: str, table: str, tile: tiles.Tile) -> Manifest:
    inputs = (f"{name}{stream}" for name in ("q", "k", "q_weight", "k_weight") for stream in range(2))
    dtypes = dict.fromkeys((*inputs, "out_q", "out_k"), dtype)
    dtypes |= dict.fromkeys(("cos_sin0", "cos_sin1"), table or dtype)
    groups = f"cdiv(b * t, {tile.rows}) + cdiv(b * t1, {tile.rows})"
    return tiles.manifest(
        rope_2way,
        tile,
        groups,
        dtypes,
        [Arg("sizes.t1", "i32", "t1")],
        ["b * (t + t1) < 1 << 31"],
        rounds_norm=False,
    )


def kernel(dtype: str, table: str = "", **tile: Any) -> Manifest:
    return described(dtype, table, tiles.Tile(**tile))


def space(problem: Rope2Way, target: Target) -> Iterator[Parameters]:
    for tile in tiles.whole_tiles(problem, target):
        yield tile | {"dtype": problem.dtype, "table": problem.table}
