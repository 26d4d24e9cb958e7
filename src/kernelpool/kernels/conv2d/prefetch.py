"""Brings a tensor into L2 ahead of the blocks that read it. sm_90 and later.

Blocks run in about the order of the tensor's memory. So each is given an equal share of it, and asks for the
share of a block that starts later, in one long request in place of that block's many short ones.
"""

import triton
import triton.language as tl


@triton.jit
def fetch_ahead(x: tl.tensor, ahead: tl.tuple, DEPENDENT: tl.constexpr) -> None:
    """This is safe before `wait_for_inputs`, so the first blocks also ask for their own share."""
    if DEPENDENT:
        line = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
        block = line * tl.num_programs(0) + tl.program_id(0)
        _fetch(x, ahead, block, block < ahead.blocks)
        _fetch(x, ahead, block + ahead.blocks, True)


@triton.jit
def _fetch(x: tl.tensor, ahead: tl.tuple, block: tl.tensor, is_wanted: tl.tensor) -> None:
    start = block * ahead.share
    size = tl.where(is_wanted, tl.minimum(ahead.share, ahead.bytes - start), 0)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.s32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r",
        [x + start // 2, size],
        tl.int32,
        False,
        1,
    )
