"""The blocks of a cluster that divide K add up their sums through each other's shared memory."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx, schedule
from kernelpool.kernels.gemm_a16w4.persistent_ring import x_tile

_WRITE = gl.constexpr("st.shared.v4.f32 [$1], {$2, $3, $4, $5};")
_READ = gl.constexpr("ld.shared::cluster.v4.f32 {$0, $1, $2, $3}, [$4];")


@gluon.jit
def own_share(sums: gl.tuple, thread: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The totals of this block's part of the tile's rows of x. `thread` counts among the consumers.

    Each thread leaves its sums where the ring was, and meets only its counterparts in the other blocks.
    """
    PITCH: gl.constexpr = 4 * 128 * G.consumers  # for each of a thread's values
    SHARE: gl.constexpr = len(sums) // G.split
    start = x_tile(0, G) + 16 * thread
    ptx.sync_threads(128 * G.consumers)
    for first in gl.static_range(0, len(sums), 4):
        ptx.run(_WRITE, "=r,r,f,f,f,f", (start + first * PITCH,) + sums[first : first + 4])  # noqa: RUF005
    schedule.await_partials(G, PUBLISH=True)
    start += schedule.part(G) * (SHARE * PITCH)
    totals: gl.tuple = ()
    for first in gl.static_range(0, SHARE, 4):
        a, b, c, d = _read(ptx.in_block(start, 0) + first * PITCH)
        for part in gl.static_range(1, G.split):
            more = _read(ptx.in_block(start, part) + first * PITCH)
            a, b, c, d = a + more[0], b + more[1], c + more[2], d + more[3]
        totals += (a, b, c, d)
    return totals


@gluon.jit
def _read(address: gl.tensor) -> gl.tuple:
    return gl.inline_asm_elementwise(_READ, "=f,=f,=f,=f,r", [address], (gl.float32,) * 4, False, 1)
