"""What the manifests of both RoPE ops share: tile shapes, their conditions, and the arguments of `heads`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelpool.kernels.common import describe
from kernelpool.kernels.common.describe import Parameters, cdiv, next_pow2
from kernelpool.manifest import Arg, Manifest
from kernelpool.ops.schemas.qk_norm_rope import Heads
from kernelpool.target import Target

HALF = "((rotary if rotary else d) // 2)"
WIDEST_WHOLE_HEAD = 1024
_RESIDENT_WARPS = 64  # on one SM; blocks of later waves start after their inputs are ready


@dataclass(frozen=True)
class Tile:
    rows: int
    pairs: int
    rest: int = 0
    style: str = "any"  # "any" loops over a head of any size and alignment
    warps: int = 4
    dependent: int = 0


LOOPED = Tile(rows=16, pairs=32)


def manifest(
    function: Any,
    tile: Tile,
    groups: str,
    dtypes: Mapping[str, str],
    more_args: Sequence[Arg],
    requires: Sequence[str],
    *,
    rounds_norm: bool,
) -> Manifest:
    """`dtypes` has each tensor's, by name. `groups` counts the groups of `tile.rows` tokens."""
    sizes = {"half": HALF, "pair_step": "2 if style == 'interleaved' else 1"}
    sizes["early_blocks"] = f"cus * {min(_RESIDENT_WARPS // tile.warps, 32)}"
    members = [*describe.ints("b", "t", "hq", "hk", "d", wide=False, **sizes), Arg("eps", "fp32", "eps")]
    args = [*describe.members("sizes", members), *more_args]
    conditions = [*requires]
    for name, dtype in dtypes.items():
        rank = 1 if "weight" in name else 2 if name.startswith("cos_sin") else 4
        args += describe.strided(name, dtype, rank - 1)
        conditions += [f"{name}.dtype == '{dtype}'"]
        conditions += describe.vectorisable(name, dtype, rank) if tile.style != "any" else []
    if tile.style != "any":
        conditions += [f"style == '{tile.style}'", f"{HALF} % 8 == 0", f"{HALF} <= {tile.pairs}"]
        conditions += ["d % 8 == 0", f"d - {HALF} * 2 <= {tile.rest}"]
    constants = {f"tile.{name}": getattr(tile, name) for name in ("rows", "pairs", "rest", "style")}
    constants["tile.rounds_norm"] = rounds_norm
    grid = [f"({groups}) * (hq + hk)"]
    launch = describe.launch(
        function, grid, args, constants, warps=tile.warps, dependent=bool(tile.dependent)
    )
    return Manifest(requires=tuple(conditions), launches=(launch,))


def whole_tiles(problem: Heads, target: Target) -> Iterator[Parameters]:
    if problem.sliced or problem.rotated % 16 or problem.d % 8 or problem.d > WIDEST_WHOLE_HEAD:
        return
    size = next_pow2(problem.d)
    # A narrow rotation still takes a wide tile, so that the rest of the head is only a few such pieces.
    pairs = max(next_pow2(problem.rotated // 2), size // 4)
    shape: Parameters = {"style": problem.style, "pairs": pairs}
    shape |= {"rest": cdiv(problem.d - problem.rotated, pairs) * pairs} if problem.rotary else {}
    shape |= {"dependent": 1} if describe.has_dependent_launch(target) else {}
    # Few values want many threads. Many want 32 in flight for each thread, and few blocks to launch.
    is_small = problem.b * problem.tokens * (problem.hq + problem.hk) * size < target.cus * 2048
    few, many = [(16, 1), (8, 4)], [(32, 2), (32, 1), (16, 2), (32, 4)]
    for values_per_thread, warps in few + many[:3] if is_small else many:
        threads = warps * describe.lanes_of(target)
        # Fewer rows than give each thread a vector of a load would leave threads repeating each other.
        least = threads * 8 // (pairs * (2 if problem.style == "interleaved" else 1))
        yield shape | {
            "rows": max(cdiv(values_per_thread * threads, size), least if problem.rotary else 1),
            "warps": warps,
        }
