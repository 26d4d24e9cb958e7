"""Asking L2 for weights before they are needed, even while the kernel before is still running."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.dependent import prefetch


@gluon.jit
def lines(start: gl.tensor, ROWS: gl.constexpr, ACROSS: gl.constexpr) -> gl.tuple:
    """The row and the first element of each cache line in a tile that is ACROSS lines wide."""
    index = gl.arange(0, ROWS * ACROSS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    return index // ACROSS, index % ACROSS * (1024 // start.dtype.element_ty.primitive_bitwidth)


@gluon.jit
def prefetch_rows(
    start: gl.tensor, stride: gl.tensor, rows: gl.tensor, width: gl.tensor, ROWS: gl.constexpr
) -> None:
    """The first `width` elements of each of at most ROWS rows."""
    ACROSS: gl.constexpr = max(32 * gl.num_warps() // ROWS, 1)
    row, column = lines(start, ROWS, ACROSS)
    for first in range(0, width, ACROSS * 1024 // start.dtype.element_ty.primitive_bitwidth):
        prefetch(start + row * stride + (first + column), (row < rows) & (first + column < width))
