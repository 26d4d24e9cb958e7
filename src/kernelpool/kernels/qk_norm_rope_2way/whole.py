"""Each head is read once, with 16-byte loads, and stays in registers."""

from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common.describe import Parameters, ints
from kernelpool.kernels.qk_norm_rope import tiles
from kernelpool.kernels.qk_norm_rope.heads import norm_rope
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.qk_norm_rope_2way import Rope2Way
from kernelpool.target import Target


# fmt: off
@triton.jit
def rope_2way(  # type: ignore[no-untyped-def]
    q0, q0_step0, q0_step1, q0_step2, k0, k0_step0, k0_step1, k0_step2,
    q1, q1_step0, q1_step1, q1_step2, k1, k1_step0, k1_step1, k1_step2,
    out_q, out_q_step0, out_q_step1, out_q_step2, out_k, out_k_step0, out_k_step1, out_k_step2,
    q_weight0, k_weight0, q_weight1, k_weight1, cos_sin0, cos_sin0_step0, cos_sin1, cos_sin1_step0,
    b, t, t1, hq, hk, d, half, pair_step, eps, early_blocks,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr, STYLE: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    group, slot = tl.program_id(0) // (hq + hk), tl.program_id(0) % (hq + hk)
    sizes, first_groups = (b, d, half, pair_step, eps, early_blocks), (b * t - 1) // ROWS + 1
    if group < first_groups:
        _stream(
            (group, slot, hq, hk, t), sizes,
            (q0, q0_step0, q0_step1, q0_step2), (out_q, out_q_step0, out_q_step1, out_q_step2), q_weight0,
            (k0, k0_step0, k0_step1, k0_step2), (out_k, out_k_step0, out_k_step1, out_k_step2), k_weight0,
            (cos_sin0, t, cos_sin0_step0), ROWS, PAIRS, REST, STYLE, DEPENDENT,
        )
    else:
        _stream(
            (group - first_groups, slot, hq, hk, t1), sizes,
            (q1, q1_step0, q1_step1, q1_step2),
            (out_q + t * out_q_step1, out_q_step0, out_q_step1, out_q_step2), q_weight1,
            (k1, k1_step0, k1_step1, k1_step2),
            (out_k + t * out_k_step1, out_k_step0, out_k_step1, out_k_step2), k_weight1,
            (cos_sin1, t1, cos_sin1_step0), ROWS, PAIRS, REST, STYLE, DEPENDENT,
        )


@triton.jit
def _stream(  # type: ignore[no-untyped-def]
    place, sizes, q, out_q, q_weight, k, out_k, k_weight, table,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr, STYLE: tl.constexpr, DEPENDENT: tl.constexpr,
):
    group, slot, hq, hk, tokens = place
    if slot < hq:
        norm_rope(
            (group, slot, hq, tokens), sizes, q, out_q, q_weight, table, None, (0, 0),
            ROWS, PAIRS, REST, STYLE, False, DEPENDENT,
        )
    else:
        norm_rope(
            (group, slot - hq, hk, tokens), sizes, k, out_k, k_weight, table, None, (0, 0),
            ROWS, PAIRS, REST, STYLE, False, DEPENDENT,
        )
# fmt: on


def described(dtype: str, table: str, tile: tiles.Tile) -> Manifest:
    inputs = (f"{name}{stream}" for name in ("q", "k", "q_weight", "k_weight") for stream in range(2))
    dtypes = dict.fromkeys((*inputs, "out_q", "out_k"), dtype)
    dtypes |= dict.fromkeys(("cos_sin0", "cos_sin1"), table or dtype)
    groups = f"cdiv(b * t, {tile.rows}) + cdiv(b * t1, {tile.rows})"
    return tiles.manifest(rope_2way, tile, groups, dtypes, ints("t1"), ["b * (t + t1) < 1 << 31"])


def kernel(
    dtype: str,
    style: str,
    pairs: int,
    rows: int,
    warps: int,
    rest: int = 0,
    table: str = "",
    dependent: int = 0,
) -> Manifest:
    return described(dtype, table, tiles.Tile(rows, pairs, rest, style, warps, dependent))


def space(problem: Rope2Way, target: Target) -> Iterator[Parameters]:
    for tile in tiles.whole_tiles(problem, target):
        yield tile | {"dtype": problem.dtype, "table": problem.table}
