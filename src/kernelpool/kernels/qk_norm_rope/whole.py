"""Each head is read once, with 16-byte loads, and stays in registers."""

from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common.describe import Parameters, ints, pointers
from kernelpool.kernels.qk_norm_rope import tiles
from kernelpool.kernels.qk_norm_rope.heads import norm_rope
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.qk_norm_rope import Rope
from kernelpool.target import Target


# fmt: off
@triton.jit
def rope(  # type: ignore[no-untyped-def]
    q, q_step0, q_step1, q_step2, k, k_step0, k_step1, k_step2,
    out_q, out_q_step0, out_q_step1, out_q_step2, out_k, out_k_step0, out_k_step1, out_k_step2,
    q_weight, k_weight, cos_sin, cos_sin_step0, table_rows, positions, positions_step0, positions_step1,
    b, t, hq, hk, d, half, pair_step, eps, early_blocks,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr, STYLE: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    group, slot = tl.program_id(0) // (hq + hk), tl.program_id(0) % (hq + hk)
    sizes = (b, d, half, pair_step, eps, early_blocks)
    table, steps = (cos_sin, table_rows, cos_sin_step0), (positions_step0, positions_step1)
    if slot < hq:
        norm_rope(
            (group, slot, hq, t), sizes, (q, q_step0, q_step1, q_step2),
            (out_q, out_q_step0, out_q_step1, out_q_step2), q_weight, table, positions, steps,
            ROWS, PAIRS, REST, STYLE, True, DEPENDENT,
        )
    else:
        norm_rope(
            (group, slot - hq, hk, t), sizes, (k, k_step0, k_step1, k_step2),
            (out_k, out_k_step0, out_k_step1, out_k_step2), k_weight, table, positions, steps,
            ROWS, PAIRS, REST, STYLE, True, DEPENDENT,
        )
# fmt: on


def described(dtype: str, ids: str, tile: tiles.Tile) -> Manifest:
    dtypes = dict.fromkeys(("q", "k", "out_q", "out_k", "q_weight", "k_weight"), dtype) | {"cos_sin": "fp32"}
    steps = {f"positions_step{axis}": f"positions.stride{axis}" if ids else 0 for axis in range(2)}
    args = [*pointers(positions=ids), *ints(wide=True, table_rows="cos_sin.size0", **steps)]
    return tiles.manifest(
        rope, tile, f"cdiv(b * t, {tile.rows})", dtypes, args, [f"ids == '{ids}'", "b * t < 1 << 31"]
    )


def kernel(
    dtype: str,
    style: str,
    pairs: int,
    rows: int,
    warps: int,
    rest: int = 0,
    ids: str = "",
    dependent: int = 0,
) -> Manifest:
    return described(dtype, ids, tiles.Tile(rows, pairs, rest, style, warps, dependent))


def space(problem: Rope, target: Target) -> Iterator[Parameters]:
    for tile in tiles.whole_tiles(problem, target):
        yield tile | {"dtype": problem.dtype, "ids": problem.ids}
