"""The entry point, which lays out shared memory and gives each warp its job."""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma

from kernelpool.kernels.common.hopper import schedule
from kernelpool.kernels.common.hopper.consumers import consume
from kernelpool.kernels.common.hopper.epilogue import Output
from kernelpool.kernels.common.hopper.geometry import Geometry
from kernelpool.kernels.common.hopper.producers import Scales, load_factors, load_tiles, prefetch_tiles
from kernelpool.kernels.common.hopper.schedule import Sizes

# Triton 3.6 has this under a private name.
_reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)


@gluon.constexpr_function
def _geometry(text: str) -> Geometry:
    return Geometry(*[gl.constexpr(int(word)) for word in text.split()])


@gluon.jit
def view(
    arena: gl.shared_memory_descriptor,
    DTYPE: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    RANK: gl.constexpr,
) -> Any:
    """The whole arena as an array of swizzled matrices."""
    bits: gl.constexpr = DTYPE.primitive_bitwidth
    count: gl.constexpr = arena.shape[0] * 8192 // (ROWS * COLUMNS * bits)
    if RANK == 2:
        return _reinterpret(arena, DTYPE, [count, ROWS, COLUMNS], gl.NVMMASharedLayout(128, bits, 2))
    else:
        return _reinterpret(arena, DTYPE, [count, 1, ROWS, COLUMNS], gl.NVMMASharedLayout(128, bits, 3))


@gluon.jit
def hopper_gemm(
    # `ptx.tensor_map` finds these three by their position and this function's name.
    x_map: tma.tensor_descriptor,  # [B, M, K]
    w_map: tma.tensor_descriptor,  # [B, N, K]
    out_map: tma.tensor_descriptor,  # [B, M, N]
    out: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    tiles_m: gl.tensor,
    tiles_n: gl.tensor,
    tiles: gl.tensor,
    band: gl.tensor,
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
    G: gl.constexpr = _geometry(GEOMETRY)
    # As the only allocation it starts at `ptx.shared_start()`, by which the loads address it.
    arena = gl.allocate_shared_memory(
        gl.int8, [G.arena_bytes // 1024, 8, 128], gl.NVMMASharedLayout(128, 8, 2)
    )
    rings = view(arena, x_map.dtype, 64, G.bk, 2), view(arena, x_map.dtype, G.width, G.bk, 2)
    box: gl.constexpr = out_map.block_shape
    chunks, boxes = (
        view(arena, out_map.dtype, box[1], box[2], 2),
        view(arena, out_map.dtype, box[1], box[2], 3),
    )
    output = Output(out_map, chunks, boxes, out, out_stride0, out_stride1)
    sizes = Sizes(m, n, steps, tiles_m, tiles_n, tiles, band)
    of_x = Scales(x_scale, x_scale_stride0, x_scale_stride1, x_scale_stride2)
    of_w = Scales(w_scale, w_scale_stride0, w_scale_stride1, w_scale_stride2)
    schedule.init_barriers(G)
    # The producers make up one whole warpgroup, because a cluster's barrier would wait for an idle warp too.
    gl.warp_specialize(
        [
            (consume, (sizes, rings, output, 0, G)),
            (load_factors, (sizes, of_x, of_w, Scales(bias, 0, bias_stride0, 0), G)),
            (load_tiles, (sizes, early, once, G)),
            (prefetch_tiles, (sizes, ahead, G)),
            (consume, (sizes, rings, output, G.waves, G)),
            (consume, (sizes, rings, output, 2 * G.waves, G)),
        ][: 3 + G.consumers],
        _warps(G),
        _registers(G),
    )


@gluon.constexpr_function
def _warps(G: Geometry) -> list[int]:
    return [2, 1, 1] + [4] * int(G.consumers - 1)


@gluon.constexpr_function
def _registers(G: Geometry) -> list[int]:
    return [G.producer_registers] * 3 + [G.consumer_registers] * int(G.consumers - 1)
