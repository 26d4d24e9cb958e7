"""What the families' manifests share: band shapes, their conditions, and the arguments of `splits`."""

from collections.abc import Iterator

from kernelpool.kernels.common import describe
from kernelpool.kernels.common.describe import Parameters, cdiv, next_pow2
from kernelpool.manifest import Arg
from kernelpool.ops.schemas.dtypes import FP8
from kernelpool.ops.schemas.mla_reduce import Reduce
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target

_MOST_VECTORS = 2048  # in one band


def vector_of(dtype: str) -> int:
    return 16 // DTYPE_BYTES[dtype]


def arguments(dtype: str, out: str, mapped: int) -> list[Arg]:
    lengths = {"rows": "partial_out.size0", "entries": "partial_map.size0", "out_rows": "out.size0"}
    sizes = describe.ints("b", "s", "h", "d", "q", "keep_out", "keep_lse", wide=False, **lengths)
    return [
        *describe.strided("partial_out", dtype, 3),
        *describe.strided("partial_lse", "fp32", 2),
        *describe.pointers(indptr="int32", partial_map="int32", final_map="int32" if mapped else None),
        *describe.strided("out", "uint8" if out in FP8 else out, 3),
        *describe.strided("lse_out", "fp32", 2),
        *describe.members("sizes", sizes),
    ]


def conditions(dtype: str, out: str, mapped: int, packed: int) -> list[str]:
    found = [f"dtype == '{dtype}'", f"out == '{out}'", f"mapped == {bool(mapped)}"]
    # The margins keep a position plus a band's length within 32 bits.
    found += ["partial_map.size0 < 1 << 30", "out.size0 < 1 << 30"]
    if packed:
        found += [*describe.vectorisable("partial_out", dtype, 3), *describe.vectorisable("out", out, 3)]
        found += [f"d % {max(vector_of(dtype), vector_of(out))} == 0"]
    return found


def shapes(problem: Reduce, target: Target) -> Iterator[Parameters]:
    """Many rows take wide bands. Few take all their splits in one round, in bands that give every CU work."""
    vector = vector_of(problem.dtype)
    if problem.sliced or problem.d % max(vector, vector_of(problem.out)):
        return
    line, rows = 8 * vector, problem.b * problem.q * problem.h
    if problem.s > 128 and rows * cdiv(problem.d, 2 * line) <= target.cus:
        splits = min(next_pow2(problem.s), 512)  # a CU has one block, so that block takes all its registers
        yield {"splits": splits, "width": 2 * line, "warps": splits // describe.lanes_of(target)}
    splits = min(max(next_pow2(problem.s), 4), 8 if rows > 4 * target.cus else 128)
    width = min(max(next_pow2(problem.d), line), 512, _MOST_VECTORS * vector // splits)
    while width > line and rows * cdiv(problem.d, width) < 0.9 * target.cus:
        width //= 2
    for band in (width, max(width // 2, line)):
        is_one_wave = rows * cdiv(problem.d, band) <= target.cus
        for loads in (8, 16) if is_one_wave else (16, 8):
            warps = splits * band // (vector * describe.lanes_of(target) * loads)
            yield {"splits": splits, "width": band, "warps": max(warps, 1)}
