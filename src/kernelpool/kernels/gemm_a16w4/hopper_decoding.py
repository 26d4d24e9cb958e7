"""`arranged.py` for aligned MXFP4 on Hopper, where the portable decoding is slower than memory."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kernelpool.kernels.common import mxfp4_ptx
from kernelpool.kernels.common.dependent import prefetch
from kernelpool.kernels.common.describe import ints, launch
from kernelpool.kernels.common.hopper import ptx
from kernelpool.manifest import Arg, Launch

_WARPS = gl.constexpr(4)
_ROWS = gl.constexpr(4)  # for each warp
_GROUPS = gl.constexpr(8)  # for each warp: one to a quad


@gluon.jit
def _load_codes(group: gl.tensor, quarter: gl.tensor, REORDER: gl.constexpr) -> gl.tuple:
    """A quarter of a group as four pairs, each at the foot of a word's halves with other bits above it."""
    if REORDER:
        text: gl.constexpr = "ld.global.v4.b32 {$0, $1, $2, $3}, [$4];"
        words = gl.inline_asm_elementwise(text, "=r,=r,=r,=r,l", [group], (gl.int32,) * 4, False, 1)
    else:
        word = gl.load(group + quarter)
    pairs: gl.tuple = ()
    for index in gl.static_range(4):
        pairs += (words[index] >> 4 * quarter if REORDER else (word >> 8 * index & 255) * 0x1001,)
    return pairs


@gluon.jit
def decode_rows(
    data: gl.tensor,
    scales: gl.tensor,
    arranged: gl.tensor,
    rows: gl.tensor,
    groups: gl.tensor,
    data_stride: gl.tensor,
    scale_stride0: gl.tensor,
    scale_stride1: gl.tensor,
    REORDER: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """Scalars here differ from thread to thread. Beyond the matrix, its last row or group is read again."""
    gdc_launch_dependents()  # before the wait, so that the next launch prefetches while the one ahead ends
    across, lane = gl.cdiv(groups, _GROUPS), (ptx.thread() % 32).to(gl.int32)
    first_row = (gl.program_id(0) // across * _WARPS + (ptx.thread() // 32).to(gl.int32)) * _ROWS
    group = gl.program_id(0) % across * _GROUPS + lane // 4
    own = gl.minimum(group, groups - 1)
    row = gl.minimum(first_row, rows - 1)
    data, scales = data + row * data_stride + 4 * own, scales + row * scale_stride0 + own * scale_stride1
    to = arranged + (first_row.to(gl.int64) * groups + group) * 32 + lane % 4 * 8
    ahead = gl.minimum(row + lane % 4, rows - 1) - row
    prefetch(data + ahead * data_stride, lane < 4)
    prefetch(scales + ahead * scale_stride0, lane < 4)
    gdc_wait()
    loaded: gl.tuple = ()
    for index in gl.static_range(_ROWS):
        loaded += ((_load_codes(data, lane % 4, REORDER), gl.load(scales)),)
        if row + index + 1 < rows:
            data, scales = data + data_stride, scales + scale_stride0
    for index in gl.static_range(_ROWS):
        codes, scale = loaded[index]
        args: gl.tuple = (
            to + index * 32 * groups.to(gl.int64),
            (group < groups) & (first_row + index < rows),
        )
        for pair in gl.static_range(4):
            spread = (codes[pair] & 0x000F000F) * 0x1040 & -0x7E3F7E40  # the bits 0x81C081C0
            args += (mxfp4_ptx.times(mxfp4_ptx.lift(spread), mxfp4_ptx.factors_of(scale)),)
        ptx.run("@$2 st.global.v4.b32 [$1], {$3, $4, $5, $6};", "=r,l,b,r,r,r,r", args)


def decoding(name: str, *, reorder: bool) -> Launch:
    """As `arranging`, for x or w that meets `in_words`."""
    rows, scale = f"{name}.size0", f"{name}_scale"
    args = [
        Arg("data", "*int32", name),
        Arg("scales", "*uint8", scale),
        Arg("arranged", "*bf16", f"arranged_{name}"),
        *ints(rows=rows, groups="k // 32"),
        *ints(wide=True, data_stride=f"{name}.stride0 // 4"),
        *ints(wide=True, scale_stride0=f"{scale}.stride0", scale_stride1=f"{scale}.stride1"),
    ]
    grid = [f"cdiv({rows}, {_WARPS.value * _ROWS.value}) * cdiv(k, {32 * _GROUPS.value})"]
    return launch(decode_rows, grid, args, {"REORDER": reorder}, warps=_WARPS.value, dependent=True)
