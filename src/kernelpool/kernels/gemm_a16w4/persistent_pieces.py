"""From a helper's sums to the tile's owner; see `persistent_jobs.py`.

A helper leaves them in the workspace, and counts them. After the owner's last step, its loader passes them
through the ring, a slot for each consumer, so that they arrive while it still multiplies.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common import warp_ptx
from kernelpool.kernels.common.hopper import ptx, ring
from kernelpool.kernels.common.hopper.schedule import Sizes
from kernelpool.kernels.gemm_a16w4 import persistent_ring as stages
from kernelpool.kernels.gemm_a16w4.persistent_jobs import Pieces, job_of, jobs

_WRITE = gl.constexpr("st.global.cg.v4.f32 [$1], {$2, $3, $4, $5};")
_COUNT = gl.constexpr("red.release.gpu.global.add.s32 [$1], 1;")
_AWAIT = gl.constexpr("""{ .reg .pred p; .reg .b32 count;
    again: ld.acquire.gpu.global.b32 count, [$1]; setp.ne.b32 p, count, $2; @p bra.uni again;
    bar.warp.sync -1; st.relaxed.gpu.global.b32 [$1], 0; fence.proxy.async.global; }""")
_LOAD = gl.constexpr(
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4];"
)


@gluon.jit
def _part(pieces: Pieces, piece: gl.tensor, consumer: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return pieces.partials + (piece * G.consumers + consumer) * (G.bm * ring.PIECE_ROWS)


@gluon.jit
def leave_piece(
    sums: gl.tuple, piece: gl.tensor, consumer: gl.tensor, pieces: Pieces, G: gl.constexpr
) -> None:
    start = (_part(pieces, piece, consumer, G) + ptx.thread() % 128 * 4).to(gl.int64)
    for first in gl.static_range(0, len(sums), 4):
        ptx.run(_WRITE, "=r,l,f,f,f,f", (start + 512 * first,) + sums[first : first + 4])  # noqa: RUF005
    ptx.sync_threads(128 * G.consumers + 32)


@gluon.jit
def count_pieces(sizes: Sizes, pieces: Pieces, G: gl.constexpr) -> None:
    """In a spare warp, so that no consumer waits for its sums to reach L2."""
    number, stop = jobs(sizes, pieces, G)
    while number < stop:
        job = job_of(number, sizes, pieces, G)
        if number >= sizes.tiles:
            ptx.sync_threads(128 * G.consumers + 32)
            ptx.run(ptx.elected(_COUNT), "=r,l", (pieces.counters + (job.tile - pieces.first),))
        number = job.following


@gluon.jit
def load_pieces(cursor: gl.tuple, tile: gl.tensor, pieces: Pieces, G: gl.constexpr) -> gl.tuple:
    BYTES: gl.constexpr = 4 * G.bm * ring.PIECE_ROWS
    ptx.run(_AWAIT, "=r,l,r", (pieces.counters + (tile - pieces.first), G.pieces))
    for index in range(G.pieces * G.consumers):
        slot, parity = cursor
        full = ring.full(ring.await_room((2 * slot, parity)))
        ptx.expect(ring.full(ring.await_room((2 * slot + 1, parity))), 0)
        ptx.expect(full, BYTES)
        source = _part(pieces, (tile - pieces.first) * G.pieces, index, G)
        ptx.run(ptx.elected(_LOAD), "=r,r,l,r,r", (stages.x_tile(slot, 0, G), source, BYTES, full))
        cursor = ring.advance(cursor, G.stages // 2)
    return cursor


@gluon.jit
def with_pieces(sums: gl.tuple, cursor: gl.tuple, consumer: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """In the order of K."""
    for index in range(G.pieces * G.consumers):
        slot, parity = cursor
        ptx.wait(stages.full(slot, 0), parity)
        if index % G.consumers == consumer:
            start = stages.x_tile(slot, 0, G) + (ptx.thread() % 128 * 16).to(gl.int32)
            added: gl.tuple = ()
            for first in gl.static_range(0, len(sums), 4):
                if first % 16 == 0:
                    warp_ptx.converge()
                terms = warp_ptx.read_pairs(start + 512 * first, 4)
                for place in gl.static_range(4):
                    added += (sums[first + place] + terms[place].to(gl.float32, bitcast=True),)
            sums = added
            warp_ptx.converge()
        stages.release(slot, 0, True, G)
        stages.release(slot, 1, True, G)
        cursor = ring.advance(cursor, G.stages // 2)
    return sums
