"""The entry point, which lays out shared memory and gives each warp its job."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma

from kernelpool.kernels.common.hopper import ptx, schedule
from kernelpool.kernels.common.hopper.consumers import consume
from kernelpool.kernels.common.hopper.epilogue import Output
from kernelpool.kernels.common.hopper.geometry import Geometry
from kernelpool.kernels.common.hopper.producers import Scales, load_factors, load_tiles, prefetch_tiles
from kernelpool.kernels.common.hopper.ring import matrices, new_ring


@gluon.constexpr_function
def parse_geometry(text: str) -> Geometry:
    return Geometry(*[gl.constexpr(int(word)) for word in text.split()])


@gluon.jit
def allocate(DTYPE: gl.constexpr, out_map: tma.tensor_descriptor, G: gl.constexpr) -> tuple:
    """The ring, for operands of DTYPE; and the buffers that stage the output's boxes, if there are any."""
    MATES: gl.constexpr = schedule.mates(G)
    BOX: gl.constexpr = out_map.block_shape
    ring = new_ring(
        DTYPE, DTYPE, G.width, G.bk, G.stages, G.consumers, G.waves, MATES, MATES * G.split, G.arena_bytes
    )
    return ring, matrices(out_map.dtype, G.consumers * G.buffers, BOX[1], BOX[2]) if G.buffers else ()


@gluon.jit
def hopper_gemm(
    # `ptx.tensor_map` finds these three by their position and this function's name.
    x_map: tma.tensor_descriptor,  # [B, M, K]
    w_map: tma.tensor_descriptor,  # [B, N, K]
    out_map: tma.tensor_descriptor,  # [B, M, N]
    out: gl.tensor,
    sizes: gl.tuple,  # the fields of `schedule.Sizes`
    ahead: gl.tensor,
    early: gl.tensor,
    once: gl.tensor,
    out_stride0: gl.tensor,
    out_stride1: gl.tensor,
    GEOMETRY: gl.constexpr,
    DEPENDENT: gl.constexpr,
    x_scale: gl.tensor = 0,
    w_scale: gl.tensor = 0,
    bias: gl.tensor = 0,
    x_scale_stride0: gl.tensor = 0,
    x_scale_stride1: gl.tensor = 0,
    x_scale_stride2: gl.tensor = 0,
    w_scale_stride0: gl.tensor = 0,
    w_scale_stride1: gl.tensor = 0,
    w_scale_stride2: gl.tensor = 0,
    bias_stride0: gl.tensor = 0,
) -> None:
    G: gl.constexpr = parse_geometry(GEOMETRY)
    ring, staging = allocate(x_map.dtype, out_map, G)
    output = Output(out_map, staging, out, out_stride0, out_stride1)
    of_x = Scales(x_scale, x_scale_stride0, x_scale_stride1, x_scale_stride2)
    of_w = Scales(w_scale, w_scale_stride0, w_scale_stride1, w_scale_stride2)
    ptx.prefetch_maps("hopper_gemm", 3 if G.buffers else 2)
    schedule.init_barriers(G)
    # The producers make up one whole warpgroup, because a cluster's barrier would wait for an idle warp too.
    gl.warp_specialize(
        [
            (consume, (sizes, ring, output, 0, G)),
            (load_factors, (sizes, of_x, of_w, Scales(bias, 0, bias_stride0, 0), G)),
            (load_tiles, (sizes, ring, early, once, G)),
            (prefetch_tiles, (sizes, ahead, G)),
            (consume, (sizes, ring, output, 1, G)),
            (consume, (sizes, ring, output, 2, G)),
        ][: 3 + G.consumers],
        worker_warps(G),
        worker_registers(G),
    )
    if G.tight:  # Triton sees no use of the arena
        ring.lefts._keep_alive()


@gluon.constexpr_function
def worker_warps(G: Geometry) -> list[int]:
    return [2, 1, 1] + [4] * int(G.consumers - 1)


@gluon.constexpr_function
def worker_registers(G: Geometry) -> list[int]:
    return [G.producer_registers] * 3 + [G.consumer_registers] * int(G.consumers - 1)
