"""The vector ALU. `arithmetic.Row` explains the columns. Approximate functions are correctly rounded here."""

import numpy as np

from kernelpool.emulator.formats import DTYPES, flushed
from kernelpool.emulator.instructions import arithmetic as math
from kernelpool.emulator.instructions.arithmetic import Array, Function, Row, double, larger, smaller, wide

_INTEGERS = "u16 i16 u32 i32"
_NUMBERS = f"{_INTEGERS} f16 f32"
_CARRY_OUT, _CARRY_IN = "T mask = T T", "T mask = T T mask"
_TINY = np.finfo(np.float32).tiny


def _low24(a: Array) -> Array:
    return a << 8 >> 8


def _reversed(function: Function) -> Function:
    return lambda a, b: function(b, a)


def _approximated(function: Function) -> Function:
    """The transcendental unit flushes fp32 denormals whatever the mode; compilers scale around that."""
    return lambda a: flushed(function(double(flushed(a)))) if a.itemsize == 4 else function(double(a))


def _mad64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    product = a.astype(c.dtype) * b.astype(c.dtype)
    total = product + c
    if c.dtype.kind == "u":
        return total, total < c
    return total, np.where((product < 0) == (c < 0), c < 0, total < 0)


def _funnel(high: Array, low: Array, count: Array) -> Array:
    return (wide(high) << 32 | low) >> count


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    both, result = wide(high) << 32 | low, np.zeros((1, 1), np.int64)
    for place in range(0, 32, 8):
        selector = wide(selectors >> place & 255)
        byte = both >> 8 * (selector & 7) & 255
        if selector.max() > 7:
            sign = (both >> 16 * (selector & 3) + 15 & 1) * 255
            byte = np.where(selector < 8, byte, np.where(selector < 12, sign, (selector > 12) * 255))
        result = result | byte << place
    return result


def _float_class(a: Array, wanted: Array) -> Array:
    limits, size = np.finfo(a.dtype), np.abs(a)
    rank = (size > 0).astype(np.int64) + (size >= limits.tiny) + np.isinf(a)
    is_quiet = a.view(f"u{a.itemsize}") >> limits.nmant - 1 & 1
    kind = np.where(np.isnan(a), wide(is_quiet), np.where(np.signbit(a), 5 - rank, 6 + rank))
    return wanted >> kind & 1 != 0


def _exponent(a: Array) -> Array:
    return wide(a.view(np.uint32) >> 23 & 255)


def _div_scale(a: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    """Scales an operand of a division away from the denormals, and says if the quotient needs scaling."""
    is_huge = _exponent(numerator) - _exponent(denominator) >= 96
    tiny_inverse = np.abs(1 / double(denominator)) < _TINY
    tiny_quotient = np.abs(double(numerator) / denominator) < _TINY
    cases = [
        (is_huge, 64 * (a == denominator), True),
        (np.abs(denominator) < _TINY, 64, False),
        (tiny_inverse & tiny_quotient, -64 * (a == denominator), True),
        (tiny_inverse, -64, False),
        (tiny_quotient, 64 * (a == numerator), True),
        (_exponent(numerator) <= 23, 64, False),
    ]
    conditions, shifts, flags = zip(*cases, strict=True)
    is_zero = (numerator == 0) | (denominator == 0)
    scaled = np.ldexp(double(a), np.select(conditions, shifts, 0))
    return np.where(is_zero, np.nan, scaled), np.select(conditions, flags, False) & ~is_zero


def _div_fmas(a: Array, b: Array, c: Array, scale: Array) -> Array:
    return np.ldexp(math.fma(a, b, c), scale * np.where(np.abs(c) >= 1, 64, -64))


def _div_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    exact = (double(numerator) / denominator).astype(quotient.dtype)
    return np.where(np.isfinite(exact) & (exact != 0), np.copysign(quotient, exact), exact)


def _parts(a: Array, kind: str) -> Array:
    return np.ascontiguousarray(a)[..., None].view(DTYPES[kind])


def dot(first: str, second: str) -> Function:
    widen = double if "f" in first else wide
    return lambda a, b, c: (widen(_parts(a, first)) * widen(_parts(b, second))).sum(axis=-1) + widen(c)


def _packed(kind: str) -> Function:
    return lambda a, b: math.pair(a.astype(DTYPES[kind]), b.astype(DTYPES[kind]))


def _clipped_pair(kind: str) -> Function:
    limits = np.iinfo(DTYPES[kind])
    return lambda a, b: _packed(kind)(*(np.clip(wide(x), limits.min, limits.max) for x in (a, b)))


def _shifted_bytes(low: int, high: int) -> Function:
    def pack(a: Array, b: Array, count: Array) -> Array:
        first, second = (np.clip(math.shift_right(x, count), low, high) & 255 for x in (a, b))
        return first | second << 8

    return pack


def _widening_rows(t: str) -> list[Row]:
    """`t` is "u" or "i"."""
    return [
        (f"mul_{t}32", f"{t}24", f"{t}32", lambda a, b: _low24(a) * _low24(b)),
        (f"mul_hi_{t}32", f"{t}24", f"{t}32", lambda a, b: math.high_product(_low24(a), _low24(b))),
        (f"mad_{t}32", f"{t}24", f"{t}32", lambda a, b, c: _low24(a) * _low24(b) + c),
        (f"mad_{t}32", f"{t}16", f"{t}32 = T T {t}32", lambda a, b, c: wide(a) * b + c),
        (f"mad_{t}64", f"{t}32", f"{t}64 mask = T T {t}64", _mad64),
        (f"cvt_{t}32", f"{t}16", f"{t}32 = T", math.same),
        (f"cvt_{t}16", "f16", f"{t}16 = T", math.to_integer(DTYPES[f"{t}16"].type)),
        (f"cvt_pk_{t}16", f"{t}32", "b32 = T T", _clipped_pair(f"{t}16")),
        (f"dot4_{t}32", f"{t}8", f"{t}32 = b32 b32 {t}32", dot(f"{t}8", f"{t}8")),
        (f"dot2_{t}32", f"{t}16", f"{t}32 = b32 b32 {t}32", dot(f"{t}16", f"{t}16")),
    ]


def _dot_rows(t: str) -> list[Row]:
    return [
        ("dot2_f32", t, "f32 = Tx2 Tx2 f32", dot(t, t)),
        ("dot2c_f32 dot2acc_f32", t, "f32 = Tx2 Tx2 f32@0", dot(t, t)),
        (f"dot2_{t}", t, "T = Tx2 Tx2 T", dot(t, t)),
    ]


_ROWS: list[Row] = [
    ("mov accvgpr_read accvgpr_write accvgpr_mov", "b16 b32 b64", "", math.same),
    ("swap", "b16 b32", "T T = T@1 T@0", lambda a, b: (a, b)),
    ("cndmask", "b16 b32", "T = T T mask", lambda a, b, mask: np.where(mask, b, a)),
    ("add", _INTEGERS, "", np.add),
    ("sub", _INTEGERS, "", np.subtract),
    ("subrev", _NUMBERS, "", _reversed(np.subtract)),
    ("add_co", "u32", _CARRY_OUT, lambda a, b: math.carried(wide(a) + b)),
    ("sub_co", "u32", _CARRY_OUT, lambda a, b: math.carried(wide(a) - b)),
    ("subrev_co", "u32", _CARRY_OUT, lambda a, b: math.carried(wide(b) - a)),
    ("addc_co", "u32", _CARRY_IN, lambda a, b, carry: math.carried(wide(a) + b + carry)),
    ("subb_co", "u32", _CARRY_IN, lambda a, b, borrow: math.carried(wide(a) - b - borrow)),
    ("subbrev_co", "u32", _CARRY_IN, lambda a, b, borrow: math.carried(wide(b) - a - borrow)),
    ("add3", "u32", "", lambda a, b, c: a + b + c),
    ("xad", "u32", "", lambda a, b, c: (a ^ b) + c),
    ("sad", "u32", "", lambda a, b, c: np.abs(wide(a) - b) + c),
    ("mul_lo", "u16 u32", "", np.multiply),
    ("mul_hi", "u32 i32", "", math.high_product),
    ("mad mad_legacy", "u16 i16", "", lambda a, b, c: a * b + c),
    *_widening_rows("u"),
    *_widening_rows("i"),
    ("min", _INTEGERS, "", np.minimum),
    ("max", _INTEGERS, "", np.maximum),
    ("min3", _NUMBERS, "", lambda a, b, c: smaller(smaller(a, b), c)),
    ("max3", _NUMBERS, "", lambda a, b, c: larger(larger(a, b), c)),
    ("minmax", _NUMBERS, "", lambda a, b, c: larger(smaller(a, b), c)),
    ("maxmin", _NUMBERS, "", lambda a, b, c: smaller(larger(a, b), c)),
    ("med3", _NUMBERS, "", math.median),
    ("minimum3", "f16 f32", "", lambda a, b, c: np.minimum(np.minimum(a, b), c)),
    ("maximum3", "f16 f32", "", lambda a, b, c: np.maximum(np.maximum(a, b), c)),
    ("minimummaximum", "f16 f32", "", lambda a, b, c: np.maximum(np.minimum(a, b), c)),
    ("maximumminimum", "f16 f32", "", lambda a, b, c: np.minimum(np.maximum(a, b), c)),
    *((name, "b16 b32", "", math.BITWISE[name]) for name in ("and", "or", "xor", "xnor")),
    ("not", "b16 b32", "", np.invert),
    ("or3", "b32", "", lambda a, b, c: a | b | c),
    ("xor3", "b32", "", lambda a, b, c: a ^ b ^ c),
    ("and_or", "b32", "", lambda a, b, c: a & b | c),
    ("bfi", "b32", "", lambda mask, a, b: mask & a | ~mask & b),
    ("bfe", "u32 i32", "", lambda a, first, width: math.extract(a, first, width & 31)),
    ("bfm", "b32", "", lambda width, first: (1 << (width & 31)) - 1 << (first & 31)),
    ("lshlrev", "b16 b32", "", _reversed(math.shift_left)),
    ("lshrrev", "b16 b32", "", _reversed(math.shift_right)),
    ("ashrrev", "i16 i32", "", _reversed(math.shift_right)),
    ("lshlrev", "b64", "T = u32 T", _reversed(math.shift_left)),
    ("lshrrev ashrrev", "b64 i64", "T = u32 T", _reversed(math.shift_right)),
    ("lshl_add", "u32", "", lambda a, count, c: math.shift_left(a, count) + c),
    ("lshl_add", "u64", "T = T u32 T", lambda a, count, c: math.shift_left(a, count & 7) + c),
    ("add_lshl", "u32", "", lambda a, b, count: math.shift_left(a + b, count)),
    ("lshl_or", "b32", "", lambda a, count, c: math.shift_left(a, count) | c),
    ("alignbit", "b32", "", lambda high, low, count: _funnel(high, low, count & 31)),
    ("alignbyte", "b32", "", lambda high, low, count: _funnel(high, low, 8 * (count & 3))),
    ("perm", "b32", "", _permute_bytes),
    ("bfrev", "b32", "", math.reverse_bits),
    ("bcnt_u32", "b32", "", lambda a, b: math.count_ones(a) + b),
    ("ffbh clz_i32", "u32", "", math.leading_zeros),
    ("ffbl ctz_i32", "b32", "", math.trailing_zeros),
    ("ffbh cls", "i32", "", math.leading_signs),
    ("ashr_pk_i8", "i32", "b16 = T T T", _shifted_bytes(-128, 127)),
    ("ashr_pk_u8", "i32", "b16 = T T T", _shifted_bytes(0, 255)),
    *math.FLOAT_ROWS,
    ("fma fma_legacy", "f16 f32", "", math.fma),
    ("mad madak madmk", "f16 f32", "", lambda a, b, c: a * b + c),
    ("mac", "f16 f32", "T = T T T@0", lambda a, b, c: a * b + c),
    ("mul_legacy mul_dx9_zero", "f32", "", lambda a, b: np.where((a == 0) | (b == 0), 0, a * b)),
    ("fract", "f16 f32", "", lambda a: np.minimum(a - np.floor(a), np.nextafter(a.dtype.type(1), a * 0))),
    ("ldexp", "f32 f64", "T = T i32", np.ldexp),
    ("ldexp", "f16", "T = T i16", np.ldexp),
    ("frexp_mant", "f16 f32 f64", "", lambda a: np.frexp(a)[0]),
    ("frexp_exp_i32", "f32 f64", "i32 = T", lambda a: np.where(np.isfinite(a), np.frexp(a)[1], 0)),
    ("rcp rcp_iflag", "f16 f32", "", _approximated(np.reciprocal)),
    ("sqrt", "f16 f32", "", _approximated(np.sqrt)),
    ("rsq", "f16 f32", "", _approximated(lambda a: 1 / np.sqrt(a))),
    ("exp", "f16 f32", "", _approximated(np.exp2)),
    ("log", "f16 f32", "", _approximated(np.log2)),
    ("sin", "f16 f32", "", lambda turns: np.sin(2 * np.pi * double(turns))),
    ("cos", "f16 f32", "", lambda turns: np.cos(2 * np.pi * double(turns))),
    ("div_scale", "f32", "T mask = T T T", _div_scale),
    ("div_fmas", "f32", "T = T T T mask@vcc", _div_fmas),
    ("div_fixup", "f16 f32", "", _div_fixup),
    ("cvt_f64", "i32 u32 f32", "f64 = T", math.same),
    *(("cvt_f32", f"ubyte{n}", "f32 = b32", lambda a, n=n: a >> 8 * n & 255) for n in range(4)),
    ("cvt_flr_i32 cvt_floor_i32", "f32", "i32 = T", lambda a: math.to_integer(np.int32)(np.floor(a))),
    ("cvt_pk_f16", "f32", "b32 = T T", _packed("f16")),
    ("cvt_pk_bf16", "f32", "b32 = T T", _packed("bf16")),
    ("pack_b32", "f16", "b32 = T T", math.pair),
    *_dot_rows("f16"),
    *_dot_rows("bf16"),
    ("dot4c_i32", "i8", "i32 = b32 b32 i32@0", dot("i8", "i8")),
    *(
        (f"cmp_{name}", f"{_NUMBERS} u64 i64 f64", "mask = T T", test)
        for name, test in math.COMPARISONS.items()
    ),
    ("cmp_class", "f32 f64", "mask = T u32", _float_class),
    ("cmp_class", "f16", "mask = T u16", _float_class),
]
VECTOR = math.table("v", _ROWS)
