"""The short path for a few tokens: two matrix-vector launches, the second of which also sums."""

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
    slots_for,
)
from kernelpool.manifest import Manifest, Workspace
from kernelpool.ops.schemas.fused_moe import Moe
from kernelpool.target import Target

MOST_TOKENS = 16


def kernel(
    kind: str,
    slots: int,
    bn1: int,
    bk1: int,
    bn2: int,
    bk2: int,
    warps1: int = 4,
    warps2: int = 4,
    ahead: int = 0,
) -> Manifest:
    """A block takes `bn` weight rows of one pair, and then of `slots` pairs. `ahead` prefetches those."""
    parsed = Kind.parse(kind)
    first, second = Projection(parsed, is_first=True), Projection(parsed, is_first=False)

    experts, summed = pointer("experts", "int32", "experts"), strided("out", parsed.x_dtype, 2)
    shared = {"Q": parsed.q, "SCALING": parsed.scaling}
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
        [*second.args(None), *second.weights(), *summed, *late, *experts, *(id_args() if ahead else [])],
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
    kind, slots = Kind.of(problem, target), slots_for(problem.top)
    if problem.t > MOST_TOKENS or problem.pairs > max(2 * problem.active, problem.top):
        return  # each pair reads its expert, and too many would read the same
    shared = {"kind": str(kind), "slots": slots}
    if kind.layout != "packed":
        yield {**shared, "bn1": 32, "bk1": 128, "bn2": max(32 // slots, 8), "bk2": 128, "warps2": 8}
        return
    ahead = int(kind.dependent and not kind.masked and problem.t == 1)
    longest = min(int(2048 / kind.w_bytes), 2048)  # one 16-byte load for each thread of four warps
    bk1, bk2 = (min(max(next_pow2(k), 256), longest) for k in (problem.d, problem.i))
    fill = longest // bk2
    # Either a block's warps lie along K, or each has its own rows and walks along K.
    shapes = [(8, bk1, 16 * fill, bk2, 4), (4, bk1, 8 * fill, bk2, 4), (8, 2 * bk1, 16 * fill, bk2, 8)]
    shapes += [(32, longest // 2, 64, longest // 4, 8), (16, longest, 32, longest // 4, 8)]
    for bn1, bk1, rows2, bk2, warps in shapes:
        tiles = {"bn1": bn1, "bk1": bk1, "bn2": max(rows2 // slots, 1), "bk2": bk2}
        for early in sorted({ahead, 0}, reverse=True):
            yield {**shared, **tiles, "warps1": warps, "warps2": warps, "ahead": early}
