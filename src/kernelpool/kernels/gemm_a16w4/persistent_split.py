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
    ptx.wait(landed, 0)
    # Every block adds in the order of K. Where tiles overlap, two blocks must store the same bits.
    totals: gl.tuple = ()
    for first in gl.static_range(0, SHARE, 4):
        for part in gl.static_range(G.split):
            place = gl.maximum(part - (own <= part).to(gl.int32), 0)
            received, kept = _read(start + (place * SHARE + first) * PITCH), sums[part * SHARE + first :]
            terms = _either(own == part, kept[:4], received)
            if part == 0:
                a, b, c, d = terms
            else:
                a, b, c, d = a + terms[0], b + terms[1], c + terms[2], d + terms[3]
        totals += (a, b, c, d)
    return totals


@gluon.jit
def _either(is_first: gl.tensor, first: gl.tuple, second: gl.tuple) -> gl.tuple:
    chosen: gl.tuple = ()
    for index in gl.static_range(len(first)):
        chosen += (gl.where(is_first, first[index], second[index]),)
    return chosen


@gluon.jit
def _read(address: gl.tensor) -> gl.tuple:
    return gl.inline_asm_elementwise(_READ, "=f,=f,=f,=f,r", [address], (gl.float32,) * 4, False, 1)
