"""The weighted sum of each token's experts, in fp32 and in a fixed order.

Given `bands`, it runs beside the second projection, which then works through the output a band of columns at
a time. Each band is summed while it is still in L2. `bands.done` counts, for each band, the columns that
the projection has finished over all its tiles, and a band is `bands.strips` strips of weight rows,
which is `bands.width` columns.

Waiting cannot deadlock. A dependent launch starts only once every block of the projection is running, and
those never wait for this kernel.
"""

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs


@triton.jit
def combine(
    y: tl.tensor,
    tables: tl.tuple,
    out: tl.tuple,
    bands: tl.tuple,
    t: int,
    d: int,
    top: int,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
    BD: tl.constexpr,
    DISCARD: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    if bands is None:
        wait_for_inputs(DEPENDENT)
        _sum(y, tables, out, tl.program_id(0), tl.program_id(1) * BD, t, d, top, TOKENS, SLOTS, BD, DISCARD)
    else:
        listed, groups = tl.load(tables.tiles, volatile=True), tl.cdiv(t, TOKENS)
        for band in range(tl.cdiv(d, bands.width)):
            first = band * (bands.width // BD)
            strips = tl.minimum(bands.width // BD, d // BD - first)
            _await(bands.done + band, listed * strips * BD)
            for unit in range(tl.program_id(0), groups * strips, tl.num_programs(0)):
                _prefetch_pairs(tables, (unit + tl.num_programs(0)) % groups * TOKENS * top, t * top)
                column = (first + unit // groups) * BD
                _sum(y, tables, out, unit % groups, column, t, d, top, TOKENS, SLOTS, BD, DISCARD)
        wait_for_inputs(DEPENDENT)  # so that this launch cannot end before the projection


@triton.jit
def _sum(
    y: tl.tensor,
    tables: tl.tuple,
    out: tl.tuple,
    group: tl.tensor,
    column: tl.tensor,
    t: tl.tensor,
    d: tl.tensor,
    top: tl.tensor,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
    BD: tl.constexpr,
    DISCARD: tl.constexpr,
) -> None:
    """BD columns of a group of TOKENS tokens, with the loads of SLOTS pairs in flight at a time."""
    tokens, columns = group * TOKENS + tl.arange(0, TOKENS)[:, None], column + tl.arange(0, BD)[None, :]
    inside, total = (tokens < t) & (columns < d), tl.zeros([TOKENS, BD], tl.float32)
    for start in range(0, top, SLOTS):
        pairs = tokens * top + start
        places: tl.tuple = ()
        for slot in tl.static_range(SLOTS):
            places += (tl.load(tables.places + pairs + slot, (tokens < t) & (start + slot < top), other=-1),)
        for slot in tl.static_range(SLOTS):
            row, live = y + columns + places[slot].to(tl.int64) * d, inside & (places[slot] >= 0)
            values = tl.load(row, live, other=0.0, eviction_policy="evict_first").to(tl.float32)
            total += values * tl.load(tables.shares + pairs + slot, places[slot] >= 0, other=0.0)
    tl.store(out.at + tokens * out.step0 + columns * out.step1, total, inside)
    if DISCARD:
        _discard(y, tables.places, group * TOKENS, column, t, d, top, TOKENS, BD)


@triton.jit
def _await(counter: tl.tensor, count: tl.tensor) -> None:
    while tl.load(counter, volatile=True) < count:
        tl.inline_asm_elementwise("nanosleep.u32 200;", "=r", [], tl.int32, is_pure=False, pack=1)
    # Only the last read acquires, as that empties the L1 cache that the projection is using too.
    tl.inline_asm_elementwise(
        "ld.acquire.gpu.b32 $0, [$1];", "=r,l", [counter], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def _prefetch_pairs(tables: tl.tuple, first: tl.tensor, pairs: tl.tensor) -> None:
    """With one block on the SM, nothing else would hide the wait for the next unit's places."""
    some = tl.minimum(first + tl.arange(0, 128), pairs - 1)
    text: tl.constexpr = "prefetch.global.L1 [$1]; prefetch.global.L1 [$2];"
    addresses = [(tables.places + some).to(tl.int64), (tables.shares + some).to(tl.int64)]
    tl.inline_asm_elementwise(text, "=r,l,l", addresses, tl.int32, is_pure=False, pack=1)


@triton.jit
def _discard(
    y: tl.tensor,
    places: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    t: tl.tensor,
    d: tl.tensor,
    top: tl.tensor,
    TOKENS: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """Spare L2 from writing back lines that have had their only read. Rows must be whole 128-byte lines."""
    tl.debug_barrier()
    LINES: tl.constexpr = BD // 64
    lanes = tl.arange(0, TOKENS * LINES * 8)
    tokens, columns = token + lanes // (8 * LINES), column + lanes % LINES * 64
    for start in range(0, top, 8):
        slots = start + lanes // LINES % 8
        place = tl.load(places + tokens * top + slots, (tokens < t) & (slots < top) & (columns < d), other=-1)
        lines = (y + columns + place.to(tl.int64) * d).to(tl.int64)
        text: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p discard.global.L2 [$1], 128; }"
        is_line = ((place >= 0) & (lines % 128 == 0)).to(tl.int32)
        tl.inline_asm_elementwise(text, "=r,l,r", [lines, is_line], tl.int32, is_pure=False, pack=1)
