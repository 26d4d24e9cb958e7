"""Asking L2 for weights before they are needed, even while the kernel before is still running."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

# The run is widened to multiples of 16 bytes, as the instruction requires.
_PREFETCH = gl.constexpr("""{ .reg .pred p; .reg .b64 start; .reg .b32 size;
and.b64 start, $1, -16; cvt.u32.u64 size, $1; and.b32 size, size, 15;
add.s32 size, size, $2; add.s32 size, size, 15; and.b32 size, size, -16;
setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [start], size; }""")


@gluon.jit
def prefetch_rows(
    start: gl.tensor, stride: gl.tensor, rows: gl.tensor, length: gl.tensor, ROWS: gl.constexpr
) -> None:
    """The first `length` elements of each of at most ROWS rows. Lanes take turns, so all warps share them."""
    WARPS: gl.constexpr = gl.num_warps()
    thread = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    row = thread % 32 * WARPS + thread // 32
    size = gl.where(
        row < gl.minimum(rows, ROWS), length * (start.dtype.element_ty.primitive_bitwidth // 8), 0
    )
    gl.inline_asm_elementwise(
        _PREFETCH, "=r,l,r", [start + row * stride, size], gl.int32, is_pure=False, pack=1
    )
