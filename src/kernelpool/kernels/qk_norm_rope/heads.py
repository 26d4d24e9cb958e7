"""The device code of every RoPE family. A row is one head of one token.

Tokens are taken ROWS at a time, and such a group has one block for each head of q and of k. Whatever the
head counts, its blocks are then full, each reads consecutive rows, and all run while the group's cosines
are in cache.
"""

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import prefetch, wait_for_inputs

_SECTOR = tl.constexpr(16)  # the values in 32 bytes


@triton.jit
def norm_rope(
    place: tl.tuple,
    sizes: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    out: tl.tuple,
    cos_sin: tl.tuple,
    positions: tl.tuple,
    tile: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The `slot`th ROWS rows of a group, in a stream whose tokens start at `first` in the output."""
    group, slot, heads, tokens, first = place
    d, half = sizes.d, sizes.half
    ROWS: tl.constexpr = tile.rows
    row = (slot * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.uint32)
    flat_token, head = group.to(tl.uint32) * ROWS + row // heads.to(tl.uint32), row % heads.to(tl.uint32)
    batch, token = flat_token // tokens.to(tl.uint32), flat_token % tokens.to(tl.uint32)
    live = batch < sizes.b.to(tl.uint32)
    source = x.at + (batch * x.step0 + token * x.step1 + head * x.step2)
    target = out.at + first * out.step1 + (batch * out.step0 + token * out.step1 + head * out.step2)
    if DEPENDENT and tl.program_id(0) < sizes.early_blocks:
        column = _SECTOR * tl.arange(0, 2 * tile.pairs // _SECTOR)[None, :]
        for start in tl.static_range(0, 2 * tile.pairs + tile.rest, 2 * tile.pairs):
            prefetch(source + column + start, live & (column + start < d))
        # Were every block to ask for the weights, the requests would queue at one slice of L2.
        prefetch(weight.at + column, (group == 0) & (slot == 0) & (column < d))
        if positions is None:
            angles = cos_sin.at + token * cos_sin.step0 + column // 2
            prefetch(angles, live & (head == 0) & (column < 2 * half))
            prefetch(angles + half, live & (head == 0) & (column < 2 * half))
    wait_for_inputs(DEPENDENT)
    if positions is None:
        position, turns = token, live
    else:
        position = tl.load(positions.at + (batch * positions.step0 + token * positions.step1), live, -1)
        turns = (position >= 0) & (position < positions.limit)
    rows = (source, target, cos_sin.at + position * cos_sin.step0, live, turns)
    if tile.style == "any":
        _looped(rows, weight.at, d, half, sizes.pair_step, sizes.eps, tile.pairs, tile.rounds_norm)
    else:
        _whole(rows, weight.at, d, half, sizes.eps, tile.pairs, tile.rest, tile.style, tile.rounds_norm)


@triton.jit
def _whole(
    rows: tl.tuple,
    weight: tl.tensor,
    d: tl.tensor,
    half: tl.tensor,
    eps: tl.tensor,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    STYLE: tl.constexpr,
    ROUND_NORM: tl.constexpr,
) -> None:
    """A head stays in registers: up to PAIRS pairs that turn, and up to REST values that do not."""
    x, out, angles, live, turns = rows
    pair = tl.arange(0, PAIRS)[None, :]
    a, b = _load_pairs(x, half, live, PAIRS, STYLE)
    a_weight, b_weight = _load_pairs(weight + tl.zeros(live.shape, tl.int32), half, live, PAIRS, STYLE)
    cos, sin = _load_angles(angles + pair, half, turns & (pair < half))
    # The rest comes in pieces as wide as the pairs' loads, so that a row stays with the same threads.
    PIECE: tl.constexpr = 2 * PAIRS if STYLE == "interleaved" else PAIRS
    column = 2 * half + tl.arange(0, PIECE)[None, :]
    squares, rest = tl.sum(a * a + b * b, 1, keep_dims=True), ()
    for start in tl.static_range(0, REST, PIECE):
        piece = tl.load(x + column + start, live & (column + start < d), 0.0).to(tl.float32)
        squares += tl.sum(piece * piece, 1, keep_dims=True)
        rest += (piece,)  # type: ignore[assignment]
    dtype: tl.constexpr = out.dtype.element_ty
    scale = tl.rsqrt(squares / d + eps)
    a, b = (
        _weighted(a * scale, a_weight, dtype, ROUND_NORM),
        _weighted(b * scale, b_weight, dtype, ROUND_NORM),
    )
    a, b = _turned(a, b, cos, sin)
    if STYLE == "interleaved":
        both = tl.arange(0, 2 * PAIRS)[None, :]
        tl.store(out + both, tl.interleave(a, b), live & (both < 2 * half))
    else:
        tl.store(out + pair, a, live & (pair < half))
        tl.store(out + half + pair, b, live & (pair < half))
    for start in tl.static_range(0, REST, PIECE):
        unit = rest[start // PIECE] * scale
        _store_unturned(out, weight, column + start, unit, live & (column + start < d), ROUND_NORM)


@triton.jit
def _looped(
    rows: tl.tuple,
    weight: tl.tensor,
    d: tl.tensor,
    half: tl.tensor,
    pair_step: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROUND_NORM: tl.constexpr,
) -> None:
    """A head of any size is read twice, WIDTH values at a time."""
    x, out, angles, live, turns = rows
    dtype: tl.constexpr = out.dtype.element_ty
    lanes = tl.arange(0, WIDTH)[None, :]
    squares = tl.zeros((live.shape[0], WIDTH), tl.float32)
    for start in range(0, d, WIDTH):
        values = tl.load(x + start + lanes, live & (start + lanes < d), 0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / d + eps)
    for start in range(0, half, WIDTH):
        pair = start + lanes
        first, inside = pair * pair_step, live & (pair < half)
        second = first + tl.where(pair_step == 1, half, 1)
        a = tl.load(x + first, inside).to(tl.float32) * scale
        b = tl.load(x + second, inside).to(tl.float32) * scale
        a = _weighted(a, tl.load(weight + first, pair < half), dtype, ROUND_NORM)
        b = _weighted(b, tl.load(weight + second, pair < half), dtype, ROUND_NORM)
        cos, sin = _load_angles(angles + pair, half, turns & inside)
        a, b = _turned(a, b, cos, sin)
        tl.store(out + first, a, inside)
        tl.store(out + second, b, inside)
    for start in range(2 * half, d, WIDTH):
        column = start + lanes
        rest = tl.load(x + column, live & (column < d)).to(tl.float32)
        _store_unturned(out, weight, column, rest * scale, live & (column < d), ROUND_NORM)


@triton.jit
def _load_pairs(
    rows: tl.tensor, half: tl.tensor, live: tl.tensor, PAIRS: tl.constexpr, STYLE: tl.constexpr
) -> tl.tuple:
    if STYLE == "interleaved":
        both = tl.arange(0, 2 * PAIRS)[None, :]
        a, b = tl.load(rows + both, live & (both < 2 * half), 0.0).reshape(live.shape[0], PAIRS, 2).split()
    else:
        pair = tl.arange(0, PAIRS)[None, :]
        a = tl.load(rows + pair, live & (pair < half), 0.0)
        b = tl.load(rows + half + pair, live & (pair < half), 0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _load_angles(cosines: tl.tensor, half: tl.tensor, inside: tl.tensor) -> tl.tuple:
    return tl.load(cosines, inside, 1.0).to(tl.float32), tl.load(cosines + half, inside, 0.0).to(tl.float32)


@triton.jit
def _weighted(unit: tl.tensor, weight: tl.tensor, dtype: tl.constexpr, ROUND_NORM: tl.constexpr) -> tl.tensor:
    if ROUND_NORM:
        unit = unit.to(dtype).to(tl.float32)
    return (unit * weight.to(tl.float32)).to(dtype).to(tl.float32)


@triton.jit
def _turned(a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def _store_unturned(
    out: tl.tensor,
    weight: tl.tensor,
    column: tl.tensor,
    unit: tl.tensor,
    inside: tl.tensor,
    ROUND_NORM: tl.constexpr,
) -> None:
    factor = tl.load(weight + column, inside)
    tl.store(out + column, _weighted(unit, factor, out.dtype.element_ty, ROUND_NORM), inside)
