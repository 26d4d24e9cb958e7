"""out[i, j] = sum over k of a[i, k] * b[j, k]. The two sides are alike, so either may be the weights."""

import triton
import triton.language as tl

from kernelpool.kernels.common import split_k
from kernelpool.kernels.common.dependent import prefetch_rows, wait_for_inputs
from kernelpool.kernels.common.matmul import cluster_sum
from kernelpool.kernels.common.matmul.loop import SCALE_BLOCK, Side, sum_along_k


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    a_rows: tl.tensor,
    b_rows: tl.tensor,
    k: tl.tensor,
    a_tiles: tl.tensor,
    b_tiles: tl.tensor,
    split: tl.tensor,
    part_steps: tl.tensor,
    a_ahead: tl.tensor,  # steps to prefetch while the launch before this one finishes
    b_ahead: tl.tensor,
    bias_length: tl.tensor,  # 0 without a bias, which then needs no binary of its own
    a_stride0: tl.tensor,
    a_stride1: tl.tensor,
    a_stride2: tl.tensor,
    b_stride0: tl.tensor,
    b_stride1: tl.tensor,
    b_stride2: tl.tensor,
    out_stride0: tl.tensor,
    out_stride1: tl.tensor,
    out_stride2: tl.tensor,
    a_scale_stride0: tl.tensor,
    a_scale_stride1: tl.tensor,
    a_scale_stride2: tl.tensor,
    b_scale_stride0: tl.tensor,
    b_scale_stride1: tl.tensor,
    b_scale_stride2: tl.tensor,
    bias_stride: tl.tensor,
    BA: tl.constexpr,
    BB: tl.constexpr,
    BK: tl.constexpr,
    A_DTYPE: tl.constexpr,
    B_DTYPE: tl.constexpr,
    A_IS_W: tl.constexpr,
    SCALES: tl.constexpr,  # "", "row" or "block"
    WHOLE_K: tl.constexpr,
    AT_ONCE: tl.constexpr,  # partial sums that the last block loads together
    CLUSTER: tl.constexpr,  # blocks that divide K and sum through shared memory, or 0
    XCDS: tl.constexpr,
    SHUFFLE: tl.constexpr = 0,  # the values in 16 bytes, if w is in AITER's pre-shuffle
    DEPENDENT: tl.constexpr = False,
) -> None:
    if CLUSTER:
        barrier = cluster_sum.join(BA * BB)
        tile, part = tl.program_id(0) // CLUSTER, tl.program_id(0) % CLUSTER
    elif partials is not None:
        tile, part = tl.program_id(0) // split, tl.program_id(0) % split
    else:
        tile, part = side_by_side_on_dies(tl.program_id(0), XCDS), 0
    batch = tl.program_id(1)
    a_tile, b_tile = banded(tile, a_tiles, b_tiles)
    a_first, b_first, k_first = a_tile * BA, b_tile * BB, part * part_steps * BK
    length = tl.minimum(k - k_first, part_steps * BK)
    a += batch * a_stride0 + a_first * a_stride1 + k_first * a_stride2
    b += batch * b_stride0 + b_first * b_stride1 + k_first * b_stride2
    # Of the blocks that share rows, one asks for them.
    if a_ahead is not None and b_tile == 0:
        prefetch_rows(a, a_stride1, tl.minimum(a_rows - a_first, BA), tl.minimum(length, a_ahead * BK))
    if b_ahead is not None and a_tile == 0:
        prefetch_rows(b, b_stride1, tl.minimum(b_rows - b_first, BB), tl.minimum(length, b_ahead * BK))
    wait_for_inputs(DEPENDENT)

    # What the epilogue needs is asked for first, so that it arrives during the loop.
    share: tl.constexpr = BA // CLUSTER if CLUSTER else BA
    i = (a_first + (part * share if CLUSTER else 0) + tl.arange(0, share))[:, None]
    j = (b_first + tl.arange(0, BB))[None, :]
    channel = i if A_IS_W else j
    addend = tl.load(bias + channel * bias_stride, channel < bias_length, 0.0)
    if a_scale is not None:
        a_scale += batch * a_scale_stride0
        b_scale += batch * b_scale_stride0
    if SCALES == "row":
        a_factor = tl.load(a_scale + i * a_scale_stride1, i < a_rows, 0.0)
        b_factor = tl.load(b_scale + j * b_scale_stride1, j < b_rows, 0.0)

    a_row, b_row, ks = tl.arange(0, BA), tl.arange(0, BB), tl.arange(0, BK)
    a_mask, b_mask = a_row < a_rows - a_first, b_row < b_rows - b_first
    a_offsets = tile_offsets(a_row[:, None], ks[None, :], a_stride1, a_stride2, SHUFFLE if A_IS_W else 0)
    b_offsets = tile_offsets(b_row[:, None], ks[None, :], b_stride1, b_stride2, 0 if A_IS_W else SHUFFLE)
    a_blocks, b_blocks = None, None
    if SCALES == "block":
        a_blocks = a_scale + (a_first + a_row) // (SCALE_BLOCK if A_IS_W else 1) * a_scale_stride1
        b_blocks = b_scale + (b_first + b_row) // (1 if A_IS_W else SCALE_BLOCK) * b_scale_stride1
    left = Side(a, a_offsets, a_stride2, a_mask, a_blocks, a_scale_stride2)
    right = Side(b, b_offsets, b_stride2, b_mask, b_blocks, b_scale_stride2)
    sums = sum_along_k(left, right, k_first, length, A_DTYPE, B_DTYPE, WHOLE_K)

    inside = (i < a_rows) & (j < b_rows)
    is_last = True
    if CLUSTER:
        sums = cluster_sum.total(sums, barrier, part, CLUSTER)
    elif partials is not None:
        tile += batch * a_tiles * b_tiles
        is_last, sums = split_k.sum_by_last(sums, inside, partials, counters, tile, part, split, AT_ONCE)
    if is_last:
        result = sums.to(tl.float32)
        if SCALES == "row":
            result *= a_factor * b_factor
        result += addend.to(tl.float32)
        tl.store(out + batch * out_stride0 + i * out_stride1 + j * out_stride2, result, inside)


@triton.jit
def tile_offsets(
    row: tl.tensor, k: tl.tensor, row_step: tl.tensor, k_step: tl.tensor, SHUFFLE: tl.constexpr
) -> tl.tensor:
    if SHUFFLE:  # 16 bytes of each of 16 rows lie together
        offsets = (
            row // 16 * 16 * row_step + row % 16 * SHUFFLE + (k // SHUFFLE * SHUFFLE * k_step + k % SHUFFLE)
        )
    else:
        offsets = row * row_step + k * k_step
    return offsets


@triton.jit
def banded(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column. Tiles that run together form a patch, whose operands stay in L2."""
    first_row = tile // (8 * column_tiles) * 8
    height = tl.minimum(row_tiles - first_row, 8)
    within = tile - first_row * column_tiles
    return first_row + within % height, within // height


@triton.jit
def side_by_side_on_dies(block: tl.tensor, XCDS: tl.constexpr) -> tl.tensor:
    """Instinct cards deal blocks to their dies in turn. This gives each die, and its L2, a run of tiles."""
    if XCDS > 1:
        each, spare, die = tl.num_programs(0) // XCDS, tl.num_programs(0) % XCDS, block % XCDS
        block = die * each + tl.minimum(die, spare) + block // XCDS
    return block
