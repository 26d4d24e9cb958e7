"""The shared memory of `persistent_kernel.py`: slots of two chunks of K, and then buffers for the output.

Each half of a slot is a stage of `ring`, with a chunk of x. A narrow row costs TMA as much as a wide one,
so the first has w for both. After an odd number of chunks, a tile's last stage is passed on empty.
All this lies just below the barriers of `ring`, and Triton sees none of its use.
"""

from dataclasses import dataclass

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx, ring, wgmma
from kernelpool.kernels.gemm_a16w4 import hopper_weights as weights
from kernelpool.kernels.gemm_a16w4.hopper_weights import CHUNK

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
    pieces: int  # of each helped tile
    repair: int
    swap: int  # the output is [rows of w, rows of x]
    fp16: int  # x is, and so are the decoded weights
    buffers: int  # as in `schedule`: with none, each cluster has only one tile
    consumers: int
    stages: int
    arena_bytes: int
    consumer_registers: int
    producer_registers: int
    # What `schedule` asks of any geometry.
    share_w: int = 1
    slots: int = 0
    halves: int = 0
    block_scales: int = 0


@gluon.constexpr_function
def slot_bytes(bm: int, bn: int) -> int:
    return int(2 * X_BYTES.value * bm + W_BYTES.value * bn)


@gluon.jit
def start(G: gl.constexpr) -> gl.tensor:
    return (ring.full(0) - G.arena_bytes) & -ALIGNMENT


@gluon.jit
def x_tile(slot: gl.tensor, half: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return start(G) + slot * slot_bytes(G.bm, G.bn) + half * G.bm * X_BYTES


@gluon.jit
def w_tile(slot: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return x_tile(slot, 2, G)


@gluon.jit
def load_group(slot: gl.tensor, offset: gl.tensor, group: gl.tensor, G: gl.constexpr) -> gl.tuple:
    return weights.load_group(w_tile(slot, G), offset, group, W_BYTES, G.repair)


@gluon.jit
def x_operand(slot: gl.tensor, GROUP: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """The `wgmma.operand` of one of the slot's four groups."""
    within: gl.constexpr = GROUP // 2 * G.bm * X_BYTES + GROUP % 2 * X_BYTES // 2
    return wgmma.operand(start(G)) + slot * (slot_bytes(G.bm, G.bn) // 16) + within // 16


@gluon.jit
def full(slot: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    return ring.full(2 * slot + HALF)


@gluon.jit
def buffer(consumer: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return x_tile(G.stages // 2, 0, G) + consumer * (2 * G.bm * ring.PIECE_ROWS)


@gluon.jit
def release(slot: gl.tensor, HALF: gl.constexpr, is_due: gl.tensor, G: gl.constexpr) -> None:
    """`ptx.arrive_as_warp` under a predicate. A branch would keep ptxas from overlapping it with decoding."""
    barrier, lane = ring.empty(2 * slot + HALF), (ptx.thread() % 32).to(gl.int32)
    if G.share_x == 1:
        ptx.run("@$2 mbarrier.arrive.shared::cta.b64 _, [$1];", "=r,r,b", (barrier, (lane == 0) & is_due))
    else:
        remote = ptx.in_block(barrier, lane & 1)
        ptx.run("@$2 mbarrier.arrive.shared::cluster.b64 _, [$1];", "=r,r,b", (remote, (lane < 2) & is_due))


@gluon.jit
def release_last(cursor: gl.tuple, steps: gl.tensor, G: gl.constexpr) -> None:
    """What a tile of so many steps still holds, once its products are done."""
    slot = ring.before(cursor, G.stages // 2)
    release(slot, 0, steps & 1 == 1, G)
    release(slot, 1, True, G)
