"""What a *tight* ring's consumers do so that the matrix unit never waits for their next fp8 product.

They add each product to their sums before they can start another, so all that comes between counts.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx, wgmma
from kernelpool.kernels.common.hopper.ring import Ring, full

_FIRST_TURN_BARRIER = gl.constexpr(13)  # and the next; `ptx.sync_threads` has the last


@gluon.jit
def await_turn(ring: Ring, CONSUMER: gl.constexpr) -> None:
    """Two consumers start products by turns. Left alone they interleave, and then both add at once."""
    if ring.consumers == 2:
        ptx.run("bar.sync $1, 256;", "=r,r", (_FIRST_TURN_BARRIER + CONSUMER,))


@gluon.jit
def end_turn(ring: Ring, CONSUMER: gl.constexpr) -> None:
    if ring.consumers == 2:
        ptx.run("bar.arrive $1, 256;", "=r,r", (_FIRST_TURN_BARRIER + 1 - CONSUMER,))


@gluon.jit
def has_landed(cursor: gl.tuple) -> gl.tensor:
    """Without waiting. Asked while a product runs, this spares `await_loads_unless` its latency."""
    text: gl.constexpr = """{ .reg .pred p;
        mbarrier.test_wait.parity.shared::cta.b64 p, [$1], $2; selp.b32 $0, 1, 0, p; }"""
    return ptx.run(text, "=r,r,r", (full(cursor[0]), cursor[1]))


@gluon.jit
def await_loads_unless(landed: gl.tensor, cursor: gl.tuple) -> None:
    text: gl.constexpr = """{ .reg .pred p; setp.ne.b32 p, $3, 0; @p bra.uni over;
        again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;
        @!p bra.uni again; over: }"""
    ptx.run(text, "=r,r,r,r", (full(cursor[0]), cursor[1], landed))


@gluon.constexpr_function
def _product_text(count: int) -> str:
    sums = ", ".join([f"${index}" for index in range(count)])
    text = "{ .reg .b64 a, b; .reg .b32 low; wgmma.fence.sync.aligned;"
    for part in range(4):  # of 32 bytes
        for name, operand in (("a", count), ("b", 2 * count)):
            text += f"add.s32 low, ${operand}, {2 * part}; mov.b64 {name}, {{low, {wgmma.SWIZZLED.value}}};"
        text += f"wgmma.mma_async.sync.aligned.m64n{2 * count}k32.f32.e4m3.e4m3 "
        text += f"{{{sums}}}, a, b, {int(part > 0)}, 1, 1;"
    return text + "wgmma.commit_group.sync.aligned; }"


@gluon.jit
def product(ring: Ring, stage: gl.tensor, PIECE: gl.constexpr, like: gl.tensor) -> gl.tensor:
    """As an asynchronous `warpgroup_mma`, which takes five dependent instructions to each descriptor."""
    COUNT: gl.constexpr = like.shape[1] // 2
    origin, spread = wgmma.operand(ptx.shared_start()), gl.full_like(like, 0, dtype=gl.int32)
    left, right = origin + ring.left_offset(stage, PIECE, 16), origin + ring.right_offset(stage, 16)
    return gl.inline_asm_elementwise(
        _product_text(COUNT),
        "=f," * COUNT + "r," * (2 * COUNT - 1) + "r",
        [left + spread, right + spread],
        gl.float32,
        False,
        COUNT,
    )


@gluon.jit
def settled(running: gl.tensor) -> gl.tensor:
    COUNT: gl.constexpr = running.shape[1] // 2
    text: gl.constexpr = "wgmma.wait_group.sync.aligned 0;"
    return gl.inline_asm_elementwise(text, wgmma.in_place(COUNT, ""), [running], gl.float32, False, COUNT)
