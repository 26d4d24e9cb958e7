"""A consumer's walk along K through the ring, for operands that wgmma takes as they are.

Each consumer has WAVES neighbouring pieces of a stage. Its sums go by wave and then by part. It has a PACE:

- "plain": a step ends before the next begins.
- "overlapped": two steps are in flight, for a consumer that must keep the matrix unit busy alone.
- "tight": see `tight.py`. It is for fp8, one part, and at least two consumers.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from kernelpool.kernels.common.hopper import ptx, tight
from kernelpool.kernels.common.hopper.ring import PIECE_ROWS, Ring, advance, await_loads, before, start


@gluon.jit
def first_cursor(ring: Ring, CONSUMER: gl.constexpr, PACE: gl.constexpr) -> gl.tuple:
    if PACE == "tight" and CONSUMER == 1:
        tight.end_turn(ring, CONSUMER)
    return start(False)


@gluon.jit
def summed(
    ring: Ring,
    cursor: gl.tuple,
    steps: gl.tensor,
    CONSUMER: gl.constexpr,
    WAVES: gl.constexpr,
    PACE: gl.constexpr,
    scales: gl.tuple,
    SCALE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """The sums of one or more steps, and the cursor after them.

    SCALE is None without block scales. With them, `SCALE(scales, step, like, PIECE)` gives a piece's factor
    for each part, laid out `like` its sums. `step` is the stage, the steps done, and whether it is the last.
    """
    sums = zeros(ring, WAVES)
    if not ring.lefts.dtype.is_fp8():
        return _sum_in_place(ring, cursor, steps, sums, CONSUMER * WAVES, PACE == "overlapped")
    elif PACE == "overlapped":
        return _sum_in_pairs(ring, cursor, steps, sums, CONSUMER, scales, SCALE)
    else:
        return _sum_promoting(ring, cursor, steps, sums, CONSUMER, PACE == "tight", scales, SCALE)


@gluon.constexpr_function
def piece_layout(width: int, bits: int) -> Any:
    """Of a piece's sums, for operands of so many bits."""
    return gl.NVMMADistributedLayout(
        version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, width, 256 // bits]
    )


@gluon.jit
def zeros(ring: Ring, WAVES: gl.constexpr) -> gl.tuple:
    sums: gl.tuple = ()
    for index in gl.static_range(WAVES * len(ring.rights)):
        sums += (_zeros_for(ring.rights[index % len(ring.rights)]),)
    return sums


@gluon.jit
def _zeros_for(part: gl.shared_memory_descriptor) -> gl.tensor:
    WIDTH: gl.constexpr = part.shape[1]
    DTYPE: gl.constexpr = gl.int32 if part.dtype.is_int() else gl.float32
    return gl.zeros([PIECE_ROWS, WIDTH], DTYPE, piece_layout(WIDTH, part.dtype.primitive_bitwidth))


@gluon.jit
def along(vector: gl.tensor, like: gl.tensor, PIECE: gl.constexpr, IS_ROWS: gl.constexpr) -> gl.tensor:
    """From fp32 values in shared memory, those for the rows of a piece `like` this, or for its columns."""
    if IS_ROWS:
        rows = gl.arange(0, PIECE_ROWS, gl.SliceLayout(1, like.type.layout))
        return ptx.read(vector + 4 * PIECE_ROWS * PIECE + 4 * rows, 2, 1)[:, None]
    else:
        columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
        return ptx.read(vector + 4 * columns, like.shape[1] // 4, 2)[None, :]


@gluon.jit
def _settled(running: gl.tuple, OUTSTANDING: gl.constexpr) -> gl.tuple:
    if len(running) == 1:
        return (warpgroup_mma_wait(OUTSTANDING, deps=running),)
    else:
        return warpgroup_mma_wait(OUTSTANDING, deps=running)


@gluon.jit
def _sum_in_place(
    ring: Ring,
    cursor: gl.tuple,
    steps: gl.tensor,
    sums: gl.tuple,
    FIRST: gl.constexpr,
    OVERLAPS: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Where steps overlap, each stage is released a step late, which leaves the loads one fewer."""
    PARTS: gl.constexpr = len(ring.rights)
    for done in range(steps):
        stage = await_loads(cursor)
        running: gl.tuple = ()
        for index in gl.static_range(len(sums)):
            left, right = ring.left(stage, FIRST + index // PARTS), ring.right(stage, index % PARTS)
            running += (warpgroup_mma(left, right, sums[index], is_async=True),)
        sums = _settled(running, len(running) if OVERLAPS else 0)
        if not OVERLAPS:
            ring.release(stage)
        elif done > 0:
            ring.release(before(cursor, ring.stages))
        cursor = advance(cursor, ring.stages)
    if OVERLAPS:
        sums = _settled(sums, 0)
        ring.release(before(cursor, ring.stages))
    return sums, cursor


@gluon.jit
def _sum_promoting(
    ring: Ring,
    cursor: gl.tuple,
    steps: gl.tensor,
    sums: gl.tuple,
    CONSUMER: gl.constexpr,
    IS_TIGHT: gl.constexpr,
    scales: gl.tuple,
    SCALE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """The matrix unit keeps about 14 bits of an fp8 sum, so each step's sum is added to the total in fp32."""
    FIRST: gl.constexpr = CONSUMER * len(sums) // len(ring.rights)
    running = _products(ring, await_loads(cursor), FIRST, CONSUMER, IS_TIGHT)
    # The loop turns while a product is running, which hides its bookkeeping.
    for done in range(steps - 1):
        stage, cursor = cursor[0], advance(cursor, ring.stages)
        sums = _finish_step(
            ring, sums, running, (stage, done, False), CONSUMER, scales, SCALE, IS_TIGHT, cursor
        )
        running = _products(ring, cursor[0], FIRST, CONSUMER, IS_TIGHT)
    sums = _finish_step(ring, sums, running, (cursor[0], steps - 1, True), CONSUMER, scales, SCALE, IS_TIGHT)
    return sums, advance(cursor, ring.stages)


@gluon.jit
def _sum_in_pairs(
    ring: Ring,
    cursor: gl.tuple,
    steps: gl.tensor,
    sums: gl.tuple,
    PIECE: gl.constexpr,
    scales: gl.tuple,
    SCALE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """As `_sum_promoting`, for one wave, where no other consumer keeps the matrix unit busy while it adds."""
    for done in range(0, steps - 1, 2):
        following = advance(cursor, ring.stages)
        one = _products(ring, await_loads(cursor), PIECE)
        two = _products(ring, await_loads(following), PIECE)
        sums = _finish_step(ring, sums, one, (cursor[0], done, False), PIECE, scales, SCALE, LATER=len(two))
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
def _products(
    ring: Ring,
    stage: gl.tensor,
    PIECE: gl.constexpr,
    CONSUMER: gl.constexpr = 0,
    IS_TIGHT: gl.constexpr = False,
) -> gl.tuple:
    """Start a piece's product with each part."""
    running: gl.tuple = ()
    unused = zeros(ring, 1)
    if IS_TIGHT:
        tight.await_turn(ring, CONSUMER)
        running += (tight.product(ring, stage, PIECE, unused[0]),)
        tight.end_turn(ring, CONSUMER)
    else:
        for part in gl.static_range(len(unused)):
            left, right = ring.left(stage, PIECE), ring.right(stage, part)
            running += (warpgroup_mma(left, right, unused[part], use_acc=False, is_async=True),)
    return running


@gluon.jit
def _finish_step(
    ring: Ring,
    sums: gl.tuple,
    running: gl.tuple,
    step: gl.tuple,
    CONSUMER: gl.constexpr,
    scales: gl.tuple,
    SCALE: gl.constexpr,
    IS_TIGHT: gl.constexpr = False,
    following: gl.tuple = None,
    LATER: gl.constexpr = 0,
) -> gl.tuple:
    """The step whose first piece's products are `running`, with so many LATER ones behind them.

    Given the `following` cursor, it also awaits the loads there.
    """
    PARTS: gl.constexpr = len(running)
    WAVES: gl.constexpr = len(sums) // PARTS
    updated: gl.tuple = ()
    for wave in gl.static_range(WAVES):
        totals = sums[wave * PARTS : (wave + 1) * PARTS]
        if wave > 0:
            running = _products(ring, step[0], CONSUMER * WAVES + wave, CONSUMER, IS_TIGHT)
        if SCALE is not None:
            factors = SCALE(scales, step, totals, CONSUMER * WAVES + wave)
        if IS_TIGHT and following is not None and wave == WAVES - 1:
            landed = tight.has_landed(following)
        products = (tight.settled(running[0]),) if IS_TIGHT else _settled(running, LATER)
        if wave == WAVES - 1:
            ring.release(step[0])
        # Without a branch ptxas moves these sums behind the next product, and then spills.
        if WAVES == 1 or ptx.opaque_true():
            added: gl.tuple = ()
            for part in gl.static_range(PARTS):
                product = products[part] if SCALE is None else products[part] * factors[part]
                added += (ptx.in_order(totals[part] + product),)
            totals = added
        updated += totals
    if following is not None and IS_TIGHT:
        tight.await_loads_unless(landed, following)
    elif following is not None:
        await_loads(following)
    return updated
