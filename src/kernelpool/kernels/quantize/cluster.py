"""One pass over a long row: a cluster's blocks each hold a piece, and share their largest magnitudes."""

from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import Parameters, cdiv, ints, launch, next_pow2
from kernelpool.kernels.common.quantizing import amax, scale_of
from kernelpool.kernels.quantize import describe
from kernelpool.kernels.quantize.tiles import LONGEST_ROW, load_tile, store_converted
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.quantize import Quantize
from kernelpool.target import Target

_MOST_BLOCKS = 8  # in a cluster, on every chip that has them

# A block's shared memory may be written only once it has started, which its first arrival shows.
_JOIN = tl.constexpr("barrier.cluster.arrive.relaxed; mov.b32 $0, 0;")
# Thread i sends the block's value to block i. Once all have, each lane reads one of those that came.
_LARGEST = tl.constexpr("""{
    .shared .align 4 .b32 found[8]; .reg .b32 slots, rank, blocks, index, place; .reg .pred sends;
    mov.u32 slots, found; mov.u32 rank, %cluster_ctarank; mov.u32 blocks, %cluster_nctarank;
    mov.u32 index, %tid.x; setp.lt.u32 sends, index, blocks; mad.lo.u32 place, rank, 4, slots;
    barrier.cluster.wait;
    @sends mapa.shared::cluster.u32 place, place, index;
    @sends st.shared::cluster.b32 [place], $1;
    barrier.cluster.arrive; barrier.cluster.wait;
    mov.u32 index, %laneid; sub.u32 blocks, blocks, 1; min.u32 index, index, blocks;
    mad.lo.u32 place, index, 4, slots; ld.shared.b32 $0, [place]; redux.sync.max.s32 $0, $0, -1;
}""")


@triton.jit
def quantize_in_cluster(
    x: tl.tuple,
    values: tl.tensor,
    scale: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    blocks: tl.tensor,
    BK: tl.constexpr,
    Q: tl.constexpr,
    NATIVE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    row, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BK
    tl.inline_asm_elementwise(_JOIN, "=r", [], tl.int32, False, 1)
    wait_for_inputs(DEPENDENT)
    piece = load_tile(x, 0, row, first + tl.arange(0, BK)[None, :], m, k)
    largest = tl.inline_asm_elementwise(_LARGEST, "=r,r", [amax(piece, None)], tl.int32, False, 1)
    common = scale_of(largest, Q)
    tl.store(scale + row, common, first == 0)
    store_converted(values, piece, common, row, first, m, k, Q, NATIVE)


def kernel(
    bk: int, blocks: int, warps: int, dtype: str = "bf16", q: str = "fp8", native: int = 0
) -> Manifest:
    needs = (*describe.conditions("row", dtype, q, aligned=1), f"k <= {blocks * bk}")
    args = [*describe.arguments(dtype, "fp32"), *ints(blocks=blocks)]
    constants: Parameters = {"BK": bk, "Q": q, "NATIVE": bool(native)}
    run = launch(
        quantize_in_cluster, [f"m * {blocks}"], args, constants, warps=warps, dependent=True, cluster=[blocks]
    )
    return Manifest(requires=needs, launches=(run,))


def space(problem: Quantize, target: Target) -> Iterator[Parameters]:
    common = describe.parameters(problem, target)
    is_long = LONGEST_ROW // 2 < problem.k <= _MOST_BLOCKS * LONGEST_ROW
    if problem.scheme == "row" and common["aligned"] and is_long:
        kind = {name: common[name] for name in ("dtype", "q", "native")}
        # Small pieces let an SM load one while it stores another, and give a few rows more threads.
        is_small = problem.m * problem.k < 8192 * target.cus
        bk = max(next_pow2(cdiv(problem.k, _MOST_BLOCKS)), 4096 if is_small else 8192)
        for share in (32,) if is_small else (64, 32):
            yield {"bk": bk, "blocks": cdiv(problem.k, bk), "warps": bk // share // 32, **kind}
