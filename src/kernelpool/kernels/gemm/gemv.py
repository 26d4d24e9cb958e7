"""One row of x, on the vector lanes. A block reads whole rows of w, so no sum spans two blocks."""

from collections.abc import Iterator

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import prefetch_rows, wait_for_inputs
from kernelpool.kernels.common.describe import (
    Parameters,
    cdiv,
    has_dependent_launch,
    ints,
    lanes_of,
    launch,
    next_pow2,
    pointers,
    vectorisable,
)
from kernelpool.kernels.gemm.describe import type_conditions, types_of
from kernelpool.manifest import Manifest
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.target import Target


@triton.jit
def gemv(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ahead: tl.tensor,
    x_batch: tl.tensor,
    w_batch: tl.tensor,
    w_row: tl.tensor,
    bias_step: tl.tensor,
    out_batch: tl.tensor,
    out_step: tl.tensor,
    BN: tl.constexpr,
    BK: tl.constexpr,
    VECTOR: tl.constexpr,  # the adjacent values of a row that a thread loads at once, and keeps one sum for
    DEPENDENT: tl.constexpr = False,
) -> None:
    first, batch = tl.program_id(0) * BN, tl.program_id(1)
    x += batch * x_batch
    w += batch * w_batch
    if DEPENDENT and VECTOR > 1:
        prefetch_rows(w + first * w_row, w_row, tl.minimum(n - first, BN), ahead)
    wait_for_inputs(DEPENDENT)
    rows, ks = first + tl.arange(0, BN), tl.arange(0, BK)[None, :]
    addend = 0.0 if bias is None else tl.load(bias + rows * bias_step, rows < n).to(tl.float32)
    w += tl.minimum(rows, n - 1)[:, None] * w_row
    sums = tl.zeros((BN, BK // VECTOR), tl.float32)
    for start in range(0, k, BK):
        weights = tl.load(w + start + ks, ks < k - start, 0.0, eviction_policy="evict_first").to(tl.float32)
        values = tl.load(x + start + ks, ks < k - start, 0.0).to(tl.float32)
        sums += tl.sum((weights * values).reshape(BN, BK // VECTOR, VECTOR), 2)
    tl.store(out + batch * out_batch + rows * out_step, tl.sum(sums, 1) + addend, rows < n)


def kernel(
    dtype: str = "bf16",
    out: str = "",
    bias: int = 0,
    *,
    bn: int,
    bk: int,
    warps: int,
    ahead: int = 0,
    unaligned: int = 0,
) -> Manifest:
    """With `ahead`, the launch is dependent, and prefetches that many MiB of w."""
    strides = {"x_batch": "x.stride0", "w_batch": "w.stride0", "w_row": "w.stride1"}
    strides |= {"out_batch": "out.stride0", "out_step": "out.stride2"} | (
        {"bias_step": "bias.stride0"} if bias else {}
    )
    args = [
        *pointers(x=dtype, w=dtype, bias=dtype if bias else None, out=out or dtype),
        *ints("n", "k", ahead=f"min(k, {ahead << 19} // (b * min(n, {8 * bn} * cus)) // 64 * 64)"),
        *ints(wide=True, **strides),
    ]
    conditions = ["m == 1", "max(n, k) < 1 << 30", *type_conditions(dtype, out, bias)]
    if unaligned:
        conditions += ["x.stride2 == 1", "w.stride2 == 1"]
    else:
        conditions += ["k % 8 == 0", *vectorisable("x", dtype, 3), *vectorisable("w", dtype, 3)]
    constants = {"BN": bn, "BK": bk, "VECTOR": 1 if unaligned else 8}
    run = launch(gemv, (f"cdiv(n, {bn})", "b"), args, constants, warps=warps, dependent=ahead > 0)
    return Manifest(requires=tuple(conditions), launches=(run,))


def space(problem: Gemm, target: Target) -> Iterator[Parameters]:
    if problem.m > 1 or problem.dtype not in HALVES:
        return
    ahead, one_load = 8 * has_dependent_launch(target), 8 * lanes_of(target)
    if problem.has_unaligned_inputs:
        unaligned = types_of(problem) | {"warps": 4, "ahead": ahead, "unaligned": 1}
        yield from (unaligned | {"bn": bn, "bk": bk} for bn, bk in ((2, 1024), (4, 1024), (8, 256)))
        return
    most_rows = next_pow2(cdiv(problem.b * problem.n, 8 * target.cus))
    # The longest step that leaves little of the last one empty, and rows to make up 16 KB in flight.
    lengths = {max(min(next_pow2(problem.k), most), one_load) for most in (4096, 2048, 1024)}
    for bk in sorted(lengths, key=lambda bk: (-problem.k % bk > problem.k // 7, -bk)):
        rows = min(8192 // bk, most_rows * (1 if bk > 512 else 2))
        for bn in dict.fromkeys([rows, max(rows // 2, 1)]):
            tiling = types_of(problem) | {"bn": bn, "bk": bk, "warps": min(bk // one_load, 4)}
            yield from (tiling | {"ahead": mib} for mib in dict.fromkeys([ahead // 2, ahead // 8, ahead]))
