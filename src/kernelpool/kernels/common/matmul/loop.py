"""The walk along K on any GPU, for 16-bit and 8-bit operands, however their rows are found."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernelpool.kernels.common import fp8

SCALE_BLOCK = tl.constexpr(128)


class Side(NamedTuple):
    """One operand's rows, from where the walk starts."""

    at: Any
    offsets: Any  # of the first step's tile, [rows, BK]
    k_stride: Any
    live: Any  # [rows]
    scales: Any  # with block scales, [rows] pointers to the first of all K; else None
    scale_stride: Any


@triton.jit
def sum_along_k(
    a: Side,
    b: Side,
    first: tl.tensor,
    length: tl.tensor,
    A_DTYPE: tl.constexpr,
    B_DTYPE: tl.constexpr,
    WHOLE_STEPS: tl.constexpr = False,
) -> tl.tensor:
    """a @ b.T over `length` columns, which start at column `first` of the whole."""
    BK: tl.constexpr = a.offsets.shape[1]
    a_at, b_at = a.at, b.at
    sums = tl.zeros((a.offsets.shape[0], b.offsets.shape[0]), tl.int32 if A_DTYPE == "int8" else tl.float32)
    for done in range(0, length, BK):
        in_k = True if WHOLE_STEPS else (tl.arange(0, BK) < length - done)[None, :]
        left = fp8.operand(tl.load(a_at + a.offsets, a.live[:, None] & in_k, 0.0), A_DTYPE)
        right = fp8.operand(tl.load(b_at + b.offsets, b.live[:, None] & in_k, 0.0), B_DTYPE).T
        if a.scales is not None:
            tl.static_assert(SCALE_BLOCK % BK == 0)
            block = (first + done) // SCALE_BLOCK
            of_a = tl.load(a.scales + block * a.scale_stride, a.live, 0.0)
            of_b = tl.load(b.scales + block * b.scale_stride, b.live, 0.0)
            sums += tl.dot(left, right) * (of_a[:, None] * of_b[None, :])
        elif left.dtype.is_fp8():  # Hopper's fp8 unit keeps about 14 bits, so its sums are carried over often
            sums = tl.dot(left, right, sums, max_num_imprecise_acc=min(BK, 128))
        else:
            sums = tl.dot(left, right, sums, out_dtype=sums.dtype)
        a_at += BK * a.k_stride
        b_at += BK * b.k_stride
    return sums
