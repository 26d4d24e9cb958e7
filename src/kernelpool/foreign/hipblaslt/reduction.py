"""The second launch of a split-K kernel that leaves each split's sums in the workspace."""

import triton
import triton.language as tl


@triton.jit
def sum_splits(
    partials: tl.tensor, out: tl.tensor, count: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    # partials: [SPLITS, count] fp32; out: [count]
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in range(SPLITS):
        total += tl.load(partials + split * count + place, place < count, 0.0)
    tl.store(out + place, total, place < count)
