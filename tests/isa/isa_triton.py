"""Triton kernels whose binaries the workbench is tried on."""

import triton
import triton.language as tl


@triton.jit
def matmul(x, w, out, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n, k = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BN), tl.arange(0, BK)
    total = tl.zeros((BM, BN), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, K, BK):
        a = tl.load(x + m[:, None] * K + start + k[None, :])
        b = tl.load(w + n[None, :] * K + start + k[:, None])
        total = tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)
    tl.store(out + m[:, None] * BN + n[None, :], total)


@triton.jit
def softmax(x, w, out, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    columns = tl.arange(0, BM * BN)
    row = tl.load(x + tl.program_id(0) * K + columns, columns < K, -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.atomic_add(out + columns, weights / tl.sum(weights), columns < K)
