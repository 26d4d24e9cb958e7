"""The functions that the scalar and vector tables share, and the form of those tables."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray
Function = Callable[..., Any]
# Stems, type suffixes, signature, function. A signature is `results = sources`, in the order of the operands;
# T stands for the suffix, and `type@place` is an operand that the text leaves out: a special register, or
# the operand at that position again. With no signature, every operand has the suffix's type.
Row = tuple[str, str, str, Function]


class Operation(NamedTuple):
    signature: str
    function: Function


def table(prefix: str, rows: Iterable[Row]) -> dict[str, Operation]:
    return {
        f"{prefix}_{stem}_{suffix}": Operation(signature.replace("T", suffix) or suffix, function)
        for stems, suffixes, signature, function in rows
        for stem in stems.split()
        for suffix in suffixes.split()
    }


def same(a: Array) -> Array:
    return a


def wide(a: Array) -> Array:
    return a.astype(np.int64)


def double(a: Array) -> Array:
    return a.astype(np.float64)


def fma(a: Array, b: Array, c: Array) -> Array:
    """The product of two fp32 values is exact in fp64."""
    return double(a) * double(b) + double(c)


def larger(a: Array, b: Array) -> Array:
    """A NaN loses to a number, and -0 to +0."""
    if a.dtype.kind in "iu":
        return np.maximum(a, b)
    return np.where(a == b, np.where(np.signbit(a), b, a), np.fmax(a, b))


def smaller(a: Array, b: Array) -> Array:
    return np.minimum(a, b) if a.dtype.kind in "iu" else -larger(-a, -b)


def median(a: Array, b: Array, c: Array) -> Array:
    middle = larger(smaller(a, b), smaller(larger(a, b), c))
    return np.where((a != a) | (b != b) | (c != c), smaller(smaller(a, b), c), middle)


def shift_left(a: Array, count: Array) -> Array:
    return a << (count & 8 * a.itemsize - 1).astype(a.dtype)


def shift_right(a: Array, count: Array) -> Array:
    return a >> (count & 8 * a.itemsize - 1).astype(a.dtype)


def high_product(a: Array, b: Array) -> Array:
    return wide(a) * wide(b) >> 32


def carried(total: Array) -> tuple[Array, Array]:
    """An exact sum or difference of unsigned words, and whether it left 32 bits."""
    return total, total >> 32 != 0


def extract(a: Array, first: Array, width: Array) -> Array:
    """A bit field, sign-extended where `a` is signed."""
    size = 8 * a.itemsize
    spare = (size - np.clip(wide(width), 1, size)).astype(a.dtype)
    return np.where(width == 0, 0, shift_right(a, first) << spare >> spare).astype(a.dtype)


def bit_rows(a: Array) -> Array:
    """One more axis, with the bits from the lowest up."""
    return np.unpackbits(np.ascontiguousarray(a)[..., None].view(np.uint8), axis=-1, bitorder="little")


def count_ones(a: Array) -> Array:
    return bit_rows(a).sum(axis=-1, dtype=np.uint32)


def reverse_bits(a: Array) -> Array:
    octets = np.packbits(bit_rows(a)[..., ::-1], axis=-1, bitorder="little")
    return np.ascontiguousarray(octets).view(a.dtype)[..., 0]


def trailing_zeros(a: Array) -> Array:
    return np.where(a == 0, -1, bit_rows(a).argmax(axis=-1))


def leading_zeros(a: Array) -> Array:
    return trailing_zeros(reverse_bits(a))


def leading_signs(a: Array) -> Array:
    return leading_zeros(np.where(a < 0, ~a, a))


def to_integer(dtype: type[np.integer[Any]]) -> Function:
    """Truncates and saturates; NaN gives 0."""
    limits = np.iinfo(dtype)
    return lambda a: wide(np.clip(np.nan_to_num(double(a)), limits.min, limits.max))


def pair(low: Array, high: Array) -> Array:
    """Two 16-bit values in one word."""
    return low.view(np.uint16).astype(np.uint32) | high.view(np.uint16).astype(np.uint32) << 16


def half_toward_zero(a: Array) -> Array:
    nearest = a.astype(np.float16)
    return nearest.view(np.uint16) - (np.abs(nearest.astype(np.float32)) > np.abs(a)).astype(np.uint16)


_ORDERED: dict[str, Function] = {
    "lt": np.less,
    "eq": np.equal,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lg": lambda a, b: (a < b) | (a > b),
}
COMPARISONS: dict[str, Function] = {
    **_ORDERED,
    **{f"n{name}": lambda a, b, test=test: ~test(a, b) for name, test in _ORDERED.items()},
    "ne": np.not_equal,
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}
BITWISE: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn1": lambda a, b: ~a | b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
# GFX12's scalar unit has these under the same names as the vector unit.
FLOAT_ROWS: list[Row] = [
    ("add", "f16 f32 f64", "", np.add),
    ("sub", "f16 f32", "", np.subtract),
    ("mul", "f16 f32 f64", "", np.multiply),
    ("min", "f16 f32 f64", "", smaller),
    ("max", "f16 f32 f64", "", larger),
    ("minimum", "f16 f32 f64", "", np.minimum),
    ("maximum", "f16 f32 f64", "", np.maximum),
    ("fmac", "f16 f32", "T = T T T@0", fma),
    ("fmaak fmamk", "f16 f32", "", fma),
    ("floor", "f16 f32 f64", "", np.floor),
    ("ceil", "f16 f32 f64", "", np.ceil),
    ("trunc", "f16 f32 f64", "", np.trunc),
    ("rndne", "f16 f32 f64", "", np.rint),
    ("cvt_f32", "i32 u32 f16 bf16 f64", "f32 = T", same),
    ("cvt_f16", "f32 i16 u16", "f16 = T", same),
    ("cvt_i32", "f32 f64", "i32 = T", to_integer(np.int32)),
    ("cvt_u32", "f32 f64", "u32 = T", to_integer(np.uint32)),
    ("cvt_pkrtz_f16 cvt_pk_rtz_f16", "f32", "b32 = T T", lambda a, b: pair(*map(half_toward_zero, (a, b)))),
]
