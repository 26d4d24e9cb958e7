"""The short path for a few tokens: two matrix-vector launches, the second of which also sums."""

import itertools
from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, launch, next_pow2, strided
from kernelpool.kernels.fused_moe.few_projection import first_projection, second_projection
from kernelpool.kernels.fused_moe.kind import Kind
from kernelpool.kernels.fused_moe.stages import (
    PAIRS,
    Projection,
    id_args,
    mask_args,
    pointer,
    routing_args,
)
from kernelpool.manifest import Manifest, Workspace
from kernelpool.ops.schemas.fused_moe import Moe
from kernelpool.target import Target

MOST_TOKENS = 4


def kernel(
    kind: str,
    slots: int,
    bn1: int,
    bk1: int,
    bn2: int,
    bk2: int,
    warps1: int = 4,
    warps2: int = 4,
) -> Manifest:
    """A block takes `bn` weight rows of one pair, and then of `slots` pairs."""
    parsed = Kind.parse(kind)
    first, second = Projection(parsed, is_first=True), Projection(parsed, is_first=False)

    experts, summed = pointer("experts", "int32", "experts"), strided("out", parsed.x_dtype, 2)
    shared = {**parsed.weight_constants, "SCALING": parsed.scaling}
    up = launch(
        first_projection,
        [first.strips(bn1), PAIRS],
        [*first.args("h"), *first.weights(), *id_args(), *mask_args(parsed), *experts],
        {**shared, **first.constants, "BN": bn1, "BK": bk1},
        warps=warps1,
        dependent=parsed.dependent,
    )
    late = [] if parsed.weight_first else routing_args()
    down = launch(
        second_projection,
        [second.strips(bn2), "t"],
        [*second.args(None), *second.weights(), *summed, *late, *experts],
        {**shared, "BN": bn2, "BK": bk2, "SLOTS": slots},
        warps=warps2,
        dependent=parsed.dependent,
    )
    return Manifest(
        requires=(*parsed.conditions, f"t <= {MOST_TOKENS}"),
        launches=(*first.preparation(), up, *second.preparation(), down),
        workspace=(*first.workspace(), *second.workspace(), Workspace("experts", f"4 * {PAIRS}")),
    )


def space(problem: Moe, target: Target) -> Iterator[Parameters]:
    kind, slots = Kind.of(problem, target), min(next_pow2(problem.top), 16)
    if problem.t > MOST_TOKENS:
        return
    shared = {"kind": str(kind), "slots": slots}
    if kind.layout != "packed":
        yield {**shared, "bn1": 32, "bk1": 128, "bn2": max(32 // slots, 8), "bk2": 128, "warps2": 8}
        return
    warp = min(int(512 / kind.w_bytes), 512)  # the values in one 16-byte load by each lane of a warp
    # Weight rows, the warps that lie side by side along K, and all warps; then rows of all slots, and warps.
    firsts, seconds = [(8, 4, 8), (4, 4, 4), (8, 1, 4)], [(16, 8), (32, 4), (16, 4)]
    turn = {2: 0, 1: 1}.get(int(kind.w_bytes), 2)  # the narrower the weights, the more work for each byte
    firsts, seconds = firsts[turn:] + firsts[:turn], [seconds.pop(min(turn, 1)), *seconds]
    if problem.pairs > 1.25 * problem.active:  # many pairs would read the same expert, so it seldom wins
        firsts, seconds = firsts[:1], seconds[:1]
    bk2 = min(max(next_pow2(problem.i), 128), warp)
    for (bn1, along, warps1), (rows2, warps2) in itertools.product(firsts, seconds):
        bk1 = min(max(next_pow2(problem.d), 128), along * warp)
        tiles = {"bn1": bn1, "bk1": bk1, "bn2": max(rows2 * warp // bk2 // slots, 1), "bk2": bk2}
        yield {**shared, **tiles, "warps1": warps1, "warps2": warps2}
