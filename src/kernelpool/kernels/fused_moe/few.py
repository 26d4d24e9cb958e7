"""The short path for a few tokens: two matrix-vector launches, the second of which also sums."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, ints, launch, next_pow2
from kernelpool.kernels.fused_moe.few_projection import few_projection
from kernelpool.kernels.fused_moe.kind import Kind
from kernelpool.kernels.fused_moe.stages import PAIRS, Projection, id_args, pointer, slots_for
from kernelpool.manifest import Launch, Manifest, Workspace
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

    def project(projection: Projection, out: str, steps: tuple[str, str], warps: int, **tiles: int) -> Launch:
        is_last = not projection.is_first
        return launch(
            few_projection,
            [projection.strips(tiles["BN"]), projection.pick(PAIRS, "t")],
            [
                *projection.args(out),
                *projection.strided_args(),
                *id_args(parsed),
                *pointer("experts", "int32", "experts"),
                *pointer("late_routing", "fp32", "topk_weight", when=is_last and not parsed.weight_first),
                *ints(wide=True, out_row=steps[0], out_column=steps[1]),
            ],
            {**projection.constants, **tiles, "Q": parsed.q},
            warps=warps,
            dependent=parsed.dependent,
        )

    return Manifest(
        requires=(*parsed.conditions, f"t <= {MOST_TOKENS}"),
        launches=(
            *first.preparation(),
            project(first, "h", ("i", "1"), warps1, BN=bn1, BK=bk1),
            *second.preparation(),
            project(
                second,
                "out",
                ("out.stride0", "out.stride1"),
                warps2,
                BN=bn2,
                BK=bk2,
                SLOTS=slots,
                AHEAD=ahead,
            ),
        ),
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
    for bn1, rows2, warps in ((8, 16, 4), (4, 8, 4), (16, 32, 8)):
        tiles = {"bn1": bn1, "bk1": bk1, "bn2": max(rows2 * fill // slots, 1), "bk2": bk2}
        for early in sorted({ahead, 0}, reverse=True):
            yield {**shared, **tiles, "warps1": warps, "warps2": warps, "ahead": early}
