"""The blocks that divide K add up their sums through the workspace, in one launch and a fixed order."""

import triton
import triton.language as tl

from kernelpool.manifest import Workspace


def counter_workspace(tiles: str, split: int | str, tile_elements: int) -> tuple[Workspace, Workspace]:
    """The `partials` and `counters` of `sum_by_last`."""
    partials = Workspace("partials", f"({tiles}) * ({split}) * {4 * tile_elements}")
    return partials, Workspace("counters", f"4 * ({tiles})", "kept_zero")


@triton.jit
def sum_by_last(
    sums: tl.tensor,
    mask: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    tile: tl.tensor,
    part: tl.tensor,
    split: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether this block was the last of its tile to finish, and if so the total of every part's 2-D `sums`.

    No block waits for another, so this holds whatever order the blocks run in.
    """
    places = tl.arange(0, sums.shape[0])[:, None] * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    return sum_at(places, sums, tl.zeros_like(sums), mask, partials, counters, tile, part, split, AT_ONCE)


@triton.jit
def sum_at(
    places: tl.tensor,
    sums: tl.tensor,
    total: tl.tensor,
    mask: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    tile: tl.tensor,
    part: tl.tensor,
    split: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`sum_by_last`, given each sum's place in its part and a `total` of zeros. Gluon can call this too."""
    size: tl.constexpr = sums.numel
    first = partials + tile.to(tl.int64) * split * size
    tl.store(first + part * size + places, sums, mask)
    tl.debug_barrier()  # one thread counts for the whole block
    is_last = tl.atomic_add(counters + tile, 1, sem="acq_rel", scope="gpu") == split - 1
    if is_last:
        tl.store(counters + tile, 0)
        for start in range(0, split, AT_ONCE):
            for step in tl.static_range(AT_ONCE):
                other = start + step
                total += tl.load(
                    first + other * size + places, mask & (other < split), 0, cache_modifier=".cg"
                )
    return is_last, total
