"""From `topk_ids` to tiles of rows that share an expert.

A *pair* is one entry of `topk_ids`, numbered token * top + slot. The sort gives each pair that has an expert
here a *place*; an expert's places are consecutive. It writes these tables:

- `order[place]` is the pair;
- `places[pair]` is the place, or -1;
- `shares[pair]` is what the sum multiplies it by: its routing weight in fp32, or 1 if that came first;
- `tiles` holds the number of tiles, and then each tile's expert, first place and number of places.

The named tuple `ids` has the pointer `at`, whether it is `wide` (int64), the number of `pairs`, and how many
experts are `listed` in the model and are here (`e`). `mask` points `at` its first entry's low byte.
"""

import triton
import triton.language as tl

from kernelpool.kernels.common.matmul.kernel import banded
from kernelpool.kernels.fused_moe.epilogue import load_float

TILE_WORDS = tl.constexpr(3)
MOST_BANDS = tl.constexpr(128)  # see `combine`; the sort clears their counters
_LANES = tl.constexpr(256)  # of the sort; each takes DEPTH pairs at a time, and has its own run of places
_CHUNK = tl.constexpr(512)  # experts looked at together


@triton.jit
def load_ids(ids: tl.tuple, pairs: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Ids out of range, and dead lanes, become `ids.listed`."""
    if ids.wide:
        long = tl.load(ids.at.to(tl.pointer_type(tl.uint64)) + pairs, live, other=ids.listed)
        found = tl.minimum(long, ids.listed.to(tl.uint64)).to(tl.int32)
    else:
        short = tl.load(ids.at.to(tl.pointer_type(tl.uint32)) + pairs, live, other=ids.listed)
        found = tl.minimum(short, ids.listed.to(tl.uint32)).to(tl.int32)
    return found


@triton.jit
def local_expert(id: tl.tensor, ids: tl.tuple, mask: tl.tuple) -> tl.tensor:
    """The index into the weights of the model's expert `id`, or -1."""
    local = id
    if mask is not None:
        before = tl.zeros([_CHUNK], tl.int32)
        for start in range(0, id, _CHUNK):
            others = start + tl.arange(0, _CHUNK)
            before += (tl.load(mask.at + others * mask.step, others < id, other=0) != 0).to(tl.int32)
        local = tl.where(
            tl.load(mask.at + id * mask.step, id < ids.listed, other=0) != 0, tl.sum(before), ids.e
        )
    return tl.where(local < ids.e, local, -1)


@triton.jit
def sort_expert(
    id: tl.tensor,
    ids: tl.tuple,
    mask: tl.tuple,
    routing: tl.tuple,
    tables: tl.tuple,
    BM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One block for each id up to `listed` itself, which stands for all that are out of range.

    Each block reads every id twice. That needs no word from the other blocks, so the sort is one launch.
    """
    order, places, spans, arrived, tiles, done, shares = tables
    expert, pairs, listed = local_expert(id, ids, mask), ids.pairs, ids.listed
    lanes, depth = tl.arange(0, _LANES), tl.arange(0, DEPTH)[:, None]
    own, lower = tl.zeros([_LANES], tl.int32), tl.zeros([_LANES], tl.int32)
    for start in range(0, pairs, DEPTH * _LANES):
        seen = start + lanes[None, :] + depth * _LANES
        found = load_ids(ids, seen, seen < pairs)
        own += tl.sum((found == id).to(tl.int32), 0)
        lower += tl.sum((found < id).to(tl.int32), 0)
    first = tl.sum(lower)
    tl.store(spans + id * TILE_WORDS, expert)
    tl.store(spans + id * TILE_WORDS + 1, first)
    tl.store(spans + id * TILE_WORDS + 2, tl.where(expert >= 0, tl.sum(own), 0))
    tl.debug_barrier()
    is_last = tl.atomic_add(arrived, 1, sem="acq_rel") == listed

    cursors = first + tl.cumsum(own, 0) - own
    for start in range(0, pairs, DEPTH * _LANES):
        seen = start + lanes[None, :] + depth * _LANES
        mine = (load_ids(ids, seen, seen < pairs) == id) & (seen < pairs)
        # Few pairs are this expert's, so it is cheaper to visit the set bits than to test them all.
        bits = tl.sum(tl.where(mine, 1 << depth, 0), 0)
        for _ in range(tl.max(tl.sum(mine.to(tl.int32), 0))):
            lowest = (bits & -bits).to(tl.float32).to(tl.int32, bitcast=True)
            pair = start + lanes + ((lowest >> 23 & 255) - 127) * _LANES
            tl.store(order + cursors, pair, (bits != 0) & (expert >= 0))
            tl.store(places + pair, tl.where(expert >= 0, cursors, -1), bits != 0)
            cursors += (bits != 0).to(tl.int32)
            bits &= bits - 1

    if is_last:
        tl.store(arrived, 0)
        tl.store(done + tl.arange(0, MOST_BANDS), 0)
        _list_tiles(spans, listed, tiles, BM)
    for start in range(id * _CHUNK, pairs, (listed + 1) * _CHUNK):
        some = start + tl.arange(0, _CHUNK)
        tl.store(
            shares + some, 1.0 if routing is None else load_float(routing, some, some < pairs), some < pairs
        )


@triton.jit
def _list_tiles(spans: tl.tensor, listed: tl.tensor, tiles: tl.tensor, BM: tl.constexpr) -> None:
    total = 0
    for start in range(0, listed, _CHUNK):
        ids = start + tl.arange(0, _CHUNK)
        expert = tl.load(spans + ids * TILE_WORDS, ids < listed, other=0, volatile=True)
        first = tl.load(spans + ids * TILE_WORDS + 1, ids < listed, other=0, volatile=True)
        count = tl.load(spans + ids * TILE_WORDS + 2, ids < listed, other=0, volatile=True)
        needed = tl.cdiv(count, BM)
        entries = tiles + 1 + (total + tl.cumsum(needed, 0) - needed) * TILE_WORDS
        for tile in range(tl.max(needed)):
            entry = entries + tile * TILE_WORDS
            tl.store(entry, expert, tile < needed)
            tl.store(entry + 1, first + tile * BM, tile < needed)
            tl.store(entry + 2, tl.minimum(count - tile * BM, BM), tile < needed)
        total += tl.sum(needed)
    tl.store(tiles, total)


@triton.jit
def locate(work: tl.tensor, tiles: tl.tensor, total: tl.tensor, strips: tl.tensor, bands: tl.tuple) -> tuple:
    """The expert, first place, number of places and strip of weight rows of one of total * strips works."""
    if bands is None:
        tile, strip = banded(work, total, strips)
    else:
        first = work // (total * bands.strips) * bands.strips
        within, width = work - first * total, tl.minimum(bands.strips, strips - first)
        tile, strip = within // width, first + within % width
    entry = tiles + 1 + tile * TILE_WORDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), strip


@triton.jit
def rows_at(order: tl.tensor, top: tl.tensor, places: tl.tensor, live: tl.tensor) -> tuple:
    """The pairs at some places, and their rows of activations. Without `order`, rows are in sorted order."""
    pairs, rows = places, places
    if order is not None:
        pairs = tl.load(order + places, live, other=0)
        rows = pairs // top
    return pairs, rows
