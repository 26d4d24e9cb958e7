"""A consumer's walk along K through the ring, for operands that wgmma takes as they are.

The consumer has WAVES of each stage's pieces, from the FIRST on. Its sums go by wave and then by part.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.common.hopper.ring import PIECE_ROWS, Ring, advance, await_loads, before


@gluon.constexpr_function
def piece_layout(width: int, bits: int) -> Any:
    """Of a piece's sums, for operands of so many bits."""
    shape = [16, width, 256 // bits]
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=shape)


@gluon.jit
def zeros(ring: Ring, WAVES: gl.constexpr) -> gl.tuple:
    sums: gl.tuple = ()
    for _ in gl.static_range(WAVES):
        for part in gl.static_range(len(ring.rights)):
            sums += (_zero(ring.rights[part].shape[1], ring.rights[part].dtype),)
    return sums


@gluon.jit
def _zero(WIDTH: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    SUM: gl.constexpr = gl.int32 if DTYPE.is_int() else gl.float32
    return gl.zeros([PIECE_ROWS, WIDTH], SUM, piece_layout(WIDTH, DTYPE.primitive_bitwidth))


@gluon.jit
def along(vector: gl.tensor, like: gl.tensor, PIECE: gl.constexpr, IS_ROWS: gl.constexpr) -> gl.tensor:
    """From fp32 values in shared memory, those for the rows of a piece `like` this, or else for its columns."""
    if IS_ROWS:
        rows = gl.arange(0, PIECE_ROWS, gl.SliceLayout(1, like.type.layout))
        return ptx.read(vector + 4 * PIECE_ROWS * PIECE + 4 * rows, 2, 1)[:, None]
    else:
        columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
        return ptx.read(vector + 4 * columns, like.shape[1] // 4, 2)[None, :]


@gluon.jit
def summed(
    ring: Ring,
    cursor: gl.tuple,
    steps: gl.tensor,
    FIRST: gl.constexpr,
    WAVES: gl.constexpr,
    scales: gl.tuple,
    SCALE: gl.constexpr,
    PAIRED: gl.constexpr = False,
) -> tuple[gl.tuple, gl.tuple]:
    """The sums of one or more steps, and the cursor after them.

    For block scales, `SCALE(scales, ring, step, PIECE)` gives each part's factor. It is called while the
    products run, and `step` is the stage, the steps done, and whether this is the last. Else SCALE is None.
    """
    X: gl.constexpr = ring.x
    if not ring.lefts.dtype.is_fp8():
        return _sum_in_place(ring, cursor, steps, FIRST, WAVES, X)
    elif PAIRED:
        return _sum_in_pairs(ring, cursor, steps, FIRST, scales, SCALE)
    elif X & 8:
        return _sum_halves(ring, cursor, steps, FIRST, scales, SCALE, X)
    elif X & 16:
        sums = zeros(ring, WAVES)
        for done in range(steps):
            running = _products(ring, await_loads(cursor), FIRST, X)
            sums = _finish_step(
                ring, sums, running, (cursor[0], done, done == steps - 1), FIRST, scales, SCALE, 0, X
            )
            cursor = advance(cursor, ring.stages)
        return sums, cursor
    else:
        return _sum_promoting(ring, cursor, steps, FIRST, WAVES, scales, SCALE, X)


@gluon.jit
def _settled(running: gl.tuple, OUTSTANDING: gl.constexpr) -> gl.tuple:
    if len(running) == 1:
        return (warpgroup_mma_wait(OUTSTANDING, deps=running),)
    else:
        return warpgroup_mma_wait(OUTSTANDING, deps=running)


@gluon.jit
def _sum_in_place(
    ring: Ring, cursor: gl.tuple, steps: gl.tensor, FIRST: gl.constexpr, WAVES: gl.constexpr, X: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """One step stays in flight while the next is issued, so each stage is released a step late."""
    PARTS: gl.constexpr = len(ring.rights)
    sums = zeros(ring, WAVES)
    for done in range(steps):
        stage = await_loads(cursor)
        running: gl.tuple = ()
        for index in gl.static_range(WAVES * PARTS):
            operands = ring.left(stage, FIRST + index // PARTS), ring.right(stage, index % PARTS)
            running += (warpgroup_mma(operands[0], operands[1], sums[index], is_async=True),)
        if X & 16:
            sums = _settled(running, 0)
            ring.release(stage)
        else:
            sums = _settled(running, WAVES * PARTS)
            if done > 0:
                ring.release(before(cursor, ring.stages))
        cursor = advance(cursor, ring.stages)
    if not X & 16:
        sums = _settled(sums, 0)
        ring.release(before(cursor, ring.stages))
    return sums, cursor


@gluon.jit
def _sum_promoting(
    ring: Ring,
    cursor: gl.tuple,
    steps: gl.tensor,
    FIRST: gl.constexpr,
    WAVES: gl.constexpr,
    scales: gl.tuple,
    SCALE: gl.constexpr,
    X: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """The matrix unit keeps about 14 bits of an fp8 sum, so each step's sum is added to the total in fp32."""
    sums, last = zeros(ring, WAVES), steps - 1
    running = _products(ring, await_loads(cursor), FIRST, X)
    # The loop turns while a product is running, which hides its bookkeeping.
    for done in range(last):
        following = advance(cursor, ring.stages)
        if X & 1:
            sums = _finish_step(
                ring, sums, running, (cursor[0], done, False), FIRST, scales, SCALE, 0, X, following
            )
        else:
            sums = _finish_step(ring, sums, running, (cursor[0], done, False), FIRST, scales, SCALE, 0, X)
            await_loads(following)
        cursor = following
        running = _products(ring, cursor[0], FIRST, X)
    sums = _finish_step(ring, sums, running, (cursor[0], last, True), FIRST, scales, SCALE, 0, X)
    return sums, advance(cursor, ring.stages)


@gluon.jit
def _sum_in_pairs(
    ring: Ring, cursor: gl.tuple, steps: gl.tensor, PIECE: gl.constexpr, scales: gl.tuple, SCALE: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """As `_sum_promoting`, where no other consumer keeps the matrix unit busy while this one adds."""
    sums = zeros(ring, 1)
    for done in range(0, steps - 1, 2):
        following = advance(cursor, ring.stages)
        one = _products(ring, await_loads(cursor), PIECE)
        two = _products(ring, await_loads(following), PIECE)
        sums = _finish_step(ring, sums, one, (cursor[0], done, False), PIECE, scales, SCALE, len(two))
        sums = _finish_step(
            ring, sums, two, (following[0], done + 1, done + 2 == steps), PIECE, scales, SCALE
        )
        cursor = advance(following, ring.stages)
    if steps % 2:
        odd = _products(ring, await_loads(cursor), PIECE)
        sums = _finish_step(ring, sums, odd, (cursor[0], steps - 1, True), PIECE, scales, SCALE)
        cursor = advance(cursor, ring.stages)
    return sums, cursor


@gluon.jit
def _products(ring: Ring, stage: gl.tensor, PIECE: gl.constexpr, X: gl.constexpr = 0) -> gl.tuple:
    """Start a piece's product with each part."""
    running: gl.tuple = ()
    unused = zeros(ring, 1)
    if X & 2:
        ptx.turn_wait(PIECE * 2 // ring.pieces)
    for part in gl.static_range(len(unused)):
        operands = ring.left(stage, PIECE), ring.right(stage, part)
        running += (warpgroup_mma(operands[0], operands[1], unused[part], use_acc=False, is_async=True),)
    if X & 2:
        ptx.turn_give(1 - PIECE * 2 // ring.pieces)
    return running


@gluon.jit
def _finish_step(
    ring: Ring,
    sums: gl.tuple,
    running: gl.tuple,
    step: gl.tuple,
    FIRST: gl.constexpr,
    scales: gl.tuple,
    SCALE: gl.constexpr,
    LATER: gl.constexpr = 0,
    X: gl.constexpr = 0,
    following: gl.tuple = None,
) -> gl.tuple:
    """The step whose first piece's products are `running`, with so many LATER ones behind them."""
    PARTS: gl.constexpr = len(running)
    WAVES: gl.constexpr = len(sums) // PARTS
    updated: gl.tuple = ()
    for wave in gl.static_range(WAVES):
        if wave > 0:
            running = _products(ring, step[0], FIRST + wave, X)
        if SCALE is not None:
            factors = SCALE(scales, step, sums[:PARTS], FIRST + wave)
        if wave == WAVES - 1 and following is not None:
            await_loads(following)
        products = _settled(running, LATER)
        if wave == WAVES - 1:
            ring.release(step[0])
        totals = sums[wave * PARTS : (wave + 1) * PARTS]
        # Without a branch ptxas moves these sums behind the next product, and then spills.
        if WAVES == 1 or ptx.opaque_true():
            added: gl.tuple = ()
            for part in gl.static_range(PARTS):
                product = products[part] if SCALE is None else products[part] * factors[part]
                added += (ptx.in_order(totals[part] + product),)
            totals = added
        updated += totals
    return updated


@gluon.jit
def _held(ring, cursor, PIECE: gl.constexpr):
    return ring.left(await_loads(cursor), PIECE).load(gl.DotOperandLayout(0, piece_layout(128, 8), 4))


@gluon.jit
def _half(ring, held, stage, PIECE: gl.constexpr, HALF: gl.constexpr, X: gl.constexpr):
    if X & 2:
        ptx.turn_wait(PIECE)
    running = warpgroup_mma(
        held, ring.right(2 * stage + HALF, 0), zeros(ring, 1)[0], use_acc=False, is_async=True
    )
    if X & 2:
        ptx.turn_give(1 - PIECE)
    return running


@gluon.jit
def _sum_halves(ring, cursor, steps, PIECE: gl.constexpr, scales, SCALE: gl.constexpr, X: gl.constexpr):
    low, high, product = zeros(ring, 3)
    if SCALE is not None:
        late = gl.zeros([64], gl.float32, gl.SliceLayout(1, low.type.layout))[:, None]
    for done in range(steps):
        stage = cursor[0]
        held = _held(ring, cursor, PIECE)
        if ptx.opaque_true():
            high = ptx.in_order(high + (product if SCALE is None else product * late))
        running = _half(ring, held, stage, PIECE, 0, X)
        if SCALE is not None:
            factor, late = SCALE(scales, (stage, done, done == steps - 1), (low,), PIECE)
        product = warpgroup_mma_wait(0, deps=(running,))
        if ptx.opaque_true():
            low = ptx.in_order(low + (product if SCALE is None else product * factor))
        running = _half(ring, held, stage, PIECE, 1, X)
        cursor = advance(cursor, ring.stages)
        product = warpgroup_mma_wait(0, deps=(running,))
        ring.release(stage)
    high = high + (product if SCALE is None else product * late)
    return (low, high), cursor
