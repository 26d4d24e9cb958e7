"""The shared memory of `persistent_kernel.py`: stages of one chunk of K, and then buffers for the output.

A narrow row costs TMA as much as a wide one, so every second stage of a tile has w for the next stage too.
All this lies just below the barriers of `ring`, and Triton sees none of its use.
"""

from dataclasses import dataclass

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx, ring
from kernelpool.kernels.gemm_a16w4.hopper_weights import CHUNK, thread

X_BYTES = gl.constexpr(2 * CHUNK)  # of a row in a stage
W_BYTES = gl.constexpr(CHUNK)  # two chunks
ALIGNMENT = gl.constexpr(1024)  # of a swizzled tile


@dataclass(frozen=True)
class Geometry:
    """All that the kernel bakes in. It reaches the compiler as text, which the binary's cache key covers."""

    bm: int
    bn: int
    share_x: int
    split: int
    repair: int
    swap: int  # the output is [rows of w, rows of x]
    fp16: int  # x is, and so are the decoded weights
    buffers: int  # as in `schedule`: with none, each cluster has only one tile
    consumers: int
    stages: int
    stage_bytes: int
    arena_bytes: int
    consumer_registers: int
    producer_registers: int
    # What `schedule` asks of any geometry.
    share_w: int = 1
    slots: int = 0
    halves: int = 0
    block_scales: int = 0


@gluon.jit
def x_tile(stage: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return ((ring.full(0) - G.arena_bytes) & -ALIGNMENT) + stage * G.stage_bytes


@gluon.jit
def w_tile(stage: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return x_tile(stage, G) + G.bm * X_BYTES


@gluon.jit
def buffer(consumer: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return x_tile(G.stages, G) + consumer * (2 * G.bm * ring.PIECE_ROWS)


@gluon.jit
def has_landed(cursor: gl.tuple) -> gl.tensor:
    text: gl.constexpr = "mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], $2;"
    return gl.inline_asm_elementwise(text, "=b,r,r", (ring.full(cursor[0]), cursor[1]), gl.int1, False, 1)


@gluon.jit
def await_unless(is_ready: gl.tensor, cursor: gl.tuple) -> None:
    """After an earlier `has_landed`, this spares the warp the round trip to the barrier."""
    text: gl.constexpr = """{ .reg .pred p; @$3 bra.uni done;
        again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;
        @!p bra.uni again; done: }"""
    ptx.run(text, "=r,r,r,b", (ring.full(cursor[0]), cursor[1], is_ready))


@gluon.jit
def release_previous(cursor: gl.tuple, is_due: gl.tensor, G: gl.constexpr) -> None:
    """`ptx.arrive_as_warp` under a predicate. A branch would keep ptxas from overlapping it with decoding."""
    barrier, lane = ring.empty(ring.before(cursor, G.stages)), (thread() % 32).to(gl.int32)
    if G.share_x == 1:
        ptx.run("@$2 mbarrier.arrive.shared::cta.b64 _, [$1];", "=r,r,b", (barrier, (lane == 0) & is_due))
    else:
        remote = ptx.in_block(barrier, lane & 1)
        ptx.run("@$2 mbarrier.arrive.shared::cluster.b64 _, [$1];", "=r,r,b", (remote, (lane < 2) & is_due))
