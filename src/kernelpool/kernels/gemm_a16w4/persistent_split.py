"""The blocks of a cluster that divide K add up their sums through each other's shared memory."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx, ring, schedule
from kernelpool.kernels.gemm_a16w4 import persistent_ring as stages

_SEND = gl.constexpr(
    "@$7 st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$1], {$2, $3, $4, $5}, [$6];"
)
_READ = gl.constexpr("ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];")


@gluon.jit
def own_share(sums: gl.tuple, thread: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The totals of this block's part of the tile's rows of x. `thread` counts among the consumers.

    Each thread sends the other parts to its counterparts, into where their rings were. A block awaits all
    that is sent to it, so none ends too soon.
    """
    PITCH: gl.constexpr = 4 * 128 * G.consumers  # for each of a thread's values
    SHARE: gl.constexpr = len(sums) // G.split
    own, start, landed = schedule.part(G), stages.start(G) + 16 * thread, ring.full(G.stages)
    if thread < 32:
        ptx.expect(landed, (G.split - 1) * SHARE * PITCH)
    schedule.await_partials(G)
    for part in gl.static_range(G.split):
        to = ptx.in_block(start, part) + (own - (own > part).to(gl.int32)) * (SHARE * PITCH)
        signal = ptx.in_block(landed, part), own != part
        for first in gl.static_range(0, SHARE, 4):
            values = sums[part * SHARE + first : part * SHARE + first + 4]
            ptx.run(_SEND, "=r,r,f,f,f,f,r,b", (to + first * PITCH,) + values + signal)  # noqa: RUF005
    kept = _part_of(sums, own, G.split)
    ptx.wait(landed, 0)
    totals: gl.tuple = ()
    for first in gl.static_range(0, SHARE, 4):
        a, b, c, d = kept[first : first + 4]
        for other in gl.static_range(G.split - 1):
            more = _read(start + (other * SHARE + first) * PITCH)
            a, b, c, d = a + more[0], b + more[1], c + more[2], d + more[3]
        totals += (a, b, c, d)
    return totals


@gluon.jit
def _part_of(sums: gl.tuple, part: gl.tensor, PARTS: gl.constexpr) -> gl.tuple:
    """Registers cannot be indexed at run time."""
    SHARE: gl.constexpr = len(sums) // PARTS
    chosen: gl.tuple = ()
    for index in gl.static_range(SHARE):
        value = sums[index]
        for other in gl.static_range(1, PARTS):
            value = gl.where(part == other, sums[other * SHARE + index], value)
        chosen += (value,)
    return chosen


@gluon.jit
def _read(address: gl.tensor) -> gl.tuple:
    return gl.inline_asm_elementwise(_READ, "=f,=f,=f,=f,r", [address], (gl.float32,) * 4, False, 1)
