"""The stages of shared memory that TMA fills for `teams_kernel.py`. Each team of warps has its own.

The tiles of x are Triton's only allocation, so they start its shared memory. The tiles of w follow, and the
barriers are at the very end. Triton sees none of their use, so it never makes the warps wait for each other.
`G` is the kernel's `Geometry`. Scalars here may differ from thread to thread.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx, ring
from kernelpool.kernels.gemm_a16w4.hopper_weights import CHUNK


@gluon.jit
def w_tile(stage: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return ptx.shared_start() + G.stages * G.parts * G.bm * G.bk * 2 + stage * (G.bn * G.bk // 2)


@gluon.jit
def fill(
    maps: gl.tuple, corner: gl.tuple, once: gl.tensor, stage: gl.tensor, step: gl.tensor, G: gl.constexpr
) -> None:
    """One warp loads a step's w, and its block's share of the rows of x into every block of the cluster."""
    w_row, x_row = corner
    barrier, zero = ring.full(stage), gl.to_tensor(0)
    ptx.expect(barrier, G.bk * (2 * G.bm + G.bn // 2))
    ptx.load_box(w_tile(stage, G), maps[0], (step * (G.bk // 8), w_row, zero), once, barrier, zero, 1)
    own = gl.program_id(0) % G.share_x * (G.bm // G.share_x)
    for chunk in gl.static_range(G.bk // CHUNK):
        to = ptx.shared_start() + ((stage * (G.bk // CHUNK) + chunk) * G.bm + own) * (2 * CHUNK)
        ptx.load_box(
            to, maps[1], (step * G.bk + chunk * CHUNK, x_row + own, zero), False, barrier, zero, G.share_x
        )
