"""The scalar ALU. `arithmetic.Row` explains the columns."""

import numpy as np

from kernelpool.emulator.instructions import arithmetic as math
from kernelpool.emulator.instructions.arithmetic import Array, Function, Row, wide

_FLAGGED = "T b32@scc = T T"


def _nonzero(function: Function) -> Function:
    """Also sets SCC to whether the result is not zero."""
    return lambda *sources: (result := function(*sources), result != 0)


def _overflowing(total: Array) -> tuple[Array, Array]:
    return total, total != total.astype(np.int32)


def _saving_exec(function: Function) -> Function:
    return lambda a, mask: (mask, result := function(a, mask), result != 0)


def _bit(a: Array, index: Array) -> Array:
    return math.shift_left(np.ones_like(a), index)


_ROWS: list[Row] = [
    ("mov", "b32 b64", "", math.same),
    ("movk", "i32", "T = i16", math.same),
    ("cmov", "b32 b64", "T = T T@0 b32@scc", lambda a, old, scc: np.where(scc, a, old)),
    ("cselect", "b32 b64", "T = T T b32@scc", lambda a, b, scc: np.where(scc, a, b)),
    ("add", "u32", _FLAGGED, lambda a, b: math.carried(wide(a) + b)),
    ("sub", "u32", _FLAGGED, lambda a, b: math.carried(wide(a) - b)),
    ("addc", "u32", f"{_FLAGGED} b32@scc", lambda a, b, carry: math.carried(wide(a) + b + carry)),
    ("subb", "u32", f"{_FLAGGED} b32@scc", lambda a, b, borrow: math.carried(wide(a) - b - borrow)),
    ("add", "i32", _FLAGGED, lambda a, b: _overflowing(wide(a) + b)),
    ("sub", "i32", _FLAGGED, lambda a, b: _overflowing(wide(a) - b)),
    ("addk", "i32", "T b32@scc = i16 T@0", lambda a, b: _overflowing(wide(a) + b)),
    *(
        (f"lshl{n}_add", "u32", _FLAGGED, lambda a, b, n=n: math.carried((wide(a) << n) + b))
        for n in range(1, 5)
    ),
    ("add", "u64", "", np.add),
    ("sub", "u64", "", np.subtract),
    ("mul", "i32 u64", "", np.multiply),
    ("mulk", "i32", "T = i16 T@0", np.multiply),
    ("mul_hi", "u32 i32", "", math.high_product),
    ("min", "u32 i32", _FLAGGED, lambda a, b: (np.minimum(a, b), a < b)),
    ("max", "u32 i32", _FLAGGED, lambda a, b: (np.maximum(a, b), a >= b)),
    ("abs", "i32", "T b32@scc = T", _nonzero(np.abs)),
    ("absdiff", "i32", _FLAGGED, _nonzero(lambda a, b: np.abs(a - b))),
    ("not", "b32 b64", "T b32@scc = T", _nonzero(np.invert)),
    *((name, "b32 b64", _FLAGGED, _nonzero(function)) for name, function in math.BITWISE.items()),
    *(
        (f"{name}_saveexec", "b32 b64", "T T@exec b32@scc = T T@exec", _saving_exec(function))
        for name, function in math.BITWISE.items()
    ),
    ("lshl", "b32 b64", "T b32@scc = T u32", _nonzero(math.shift_left)),
    ("lshr", "b32 b64", "T b32@scc = T u32", _nonzero(math.shift_right)),
    ("ashr", "i32 i64", "T b32@scc = T u32", _nonzero(math.shift_right)),
    ("bfe", "u32 i32 u64 i64", "T b32@scc = T u32", _nonzero(lambda a, b: math.extract(a, b, b >> 16 & 127))),
    ("bfm", "b32", "", lambda width, first: math.shift_left(_bit(width, width) - 1, first)),
    ("brev", "b32 b64", "", math.reverse_bits),
    ("bcnt1_i32", "b32 b64", "i32 b32@scc = T", _nonzero(math.count_ones)),
    ("bcnt0_i32", "b32 b64", "i32 b32@scc = T", _nonzero(lambda a: math.count_ones(~a))),
    ("ff1_i32 ctz_i32", "b32 b64", "i32 = T", math.trailing_zeros),
    ("flbit_i32 clz_i32", "b32 b64 u32 u64", "i32 = T", math.leading_zeros),
    ("flbit cls flbit_i32 cls_i32", "i32 i64", "i32 = T", math.leading_signs),
    ("sext_i32", "i8", "i32 = b32", lambda a: a.astype(np.int8)),
    ("sext_i32", "i16", "i32 = T", math.same),
    ("bitset0", "b32 b64", "T = u32 T@0", lambda index, a: a & ~_bit(a, index)),
    ("bitset1", "b32 b64", "T = u32 T@0", lambda index, a: a | _bit(a, index)),
    ("bitcmp0", "b32 b64", "b32@scc = T u32", lambda a, index: a & _bit(a, index) == 0),
    ("bitcmp1", "b32 b64", "b32@scc = T u32", lambda a, index: a & _bit(a, index) != 0),
    ("pack_ll_b32", "b16", "b32 = b32 b32", lambda a, b: a & 0xFFFF | b << 16),
    ("pack_lh_b32", "b16", "b32 = b32 b32", lambda a, b: a & 0xFFFF | b >> 16 << 16),
    ("pack_hl_b32", "b16", "b32 = b32 b32", lambda a, b: a >> 16 | b << 16),
    ("pack_hh_b32", "b16", "b32 = b32 b32", lambda a, b: a >> 16 | b >> 16 << 16),
    *(
        (f"cmp_{name}", "i32 u32 u64 f16 f32", "b32@scc = T T", test)
        for name, test in math.COMPARISONS.items()
    ),
    *((f"cmpk_{name}", "i32", "b32@scc = T i16", test) for name, test in math.COMPARISONS.items()),
    *((f"cmpk_{name}", "u32", "b32@scc = T u16", test) for name, test in math.COMPARISONS.items()),
    *math.FLOAT_ROWS,
    ("cvt_hi_f32", "f16", "f32 = b32", lambda a: (a >> 16).astype(np.uint16).view(np.float16)),
]
SCALAR = math.table("s", _ROWS)
