"""Programmatic dependent launch: a kernel starts while the one before it in the stream is still running."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(DEPENDENT: tl.constexpr) -> None:
    """Every block calls this before it reads or writes global memory, weights included."""
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor, mask: tl.tensor) -> None:
    """Ask for the 128-byte lines at `addresses` to be brought into L2. NVIDIA only.

    This is safe before `wait_for_inputs`: a write by the earlier kernel goes through L2 as well.
    """
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [addresses, mask.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_rows(first: tl.tensor, row_stride: tl.tensor, rows: tl.tensor, length: tl.tensor) -> None:
    """As `prefetch`, for `length` elements of up to 256 rows, in whole, aligned units of 16 bytes."""
    row = tl.arange(0, 256)  # no fewer than the threads, or several would ask for the same row
    size = length * (first.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [first + row * row_stride, tl.where(row < rows, size, 0)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
