"""How both Hopper kernels bring weights and scales to the threads that decode them.

A warp has 16 rows of w. Each quad of its lanes has two of them, eight apart, and each lane a quarter of every
group in those. Scalars here differ from thread to thread.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common import warp_ptx
from kernelpool.kernels.common.hopper import ptx

CHUNK = gl.constexpr(64)  # of K: one swizzle atom of x, and one `ldmatrix` of w


@gluon.jit
def of_quad(value: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """The value in that lane of this thread's quad."""
    return ptx.run("shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;", "=r,r,r", (value, lane))


@gluon.jit
def in_any_lane(value: gl.tensor) -> gl.tensor:
    """Whether it is other than zero anywhere in the warp."""
    text: gl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p; }"
    )
    return ptx.run(text, "=r,r", (value,)) != 0


@gluon.jit
def halves(pair: gl.tensor) -> gl.tuple:
    """Each half twice over, which a product's operand gets for free."""
    text: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; mov.b32 $0, {a, a}; mov.b32 $1, {b, b}; }"
    return gl.inline_asm_elementwise(text, "=r,=r,r", [pair], (gl.int32,) * 2, is_pure=False, pack=1)


@gluon.jit
def word_offset(warp_row: gl.tensor, ROW_BYTES: gl.constexpr, REPAIR: gl.constexpr) -> gl.tensor:
    """Where this thread starts to read a swizzled tile of w."""
    lane = ptx.thread() % 32
    start = (warp_row + (lane // 4 if REPAIR else lane % 16)) * ROW_BYTES
    group = 0 if REPAIR else lane // 16
    return (start + (group ^ (start // 128 % (ROW_BYTES // 16))) * 16).to(gl.int32)


@gluon.jit
def load_group(
    tile: gl.tensor, offset: gl.tensor, index: gl.tensor, ROW_BYTES: gl.constexpr, REPAIR: gl.constexpr
) -> gl.tuple:
    """What `codes_of` needs of a group in the thread's two rows."""
    address = tile + (offset ^ (16 * index))
    if REPAIR:
        return warp_ptx.read_pairs(address, 4) + warp_ptx.read_pairs(address + 8 * ROW_BYTES, 4)
    else:
        return warp_ptx.read_matrix(address, 2)


@gluon.jit
def _own_bytes(words: gl.tuple) -> gl.tuple:
    """Of each two words of a plain group, the bytes that wgmma takes from this lane, in a word's low half."""
    text: gl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    places = 0x40 + 0x11 * (ptx.thread() % 4)
    return (
        gl.inline_asm_elementwise(text, "=r,r,r,r", (words[0], words[1], places), gl.int32, True, 1),
        gl.inline_asm_elementwise(text, "=r,r,r,r", (words[2], words[3], places), gl.int32, True, 1),
    )


@gluon.jit
def codes_of(group: gl.tuple, REPAIR: gl.constexpr) -> gl.tuple:
    """The thread's eight codes of each row. REPAIR picks them from plain weights, in the order of x."""
    if REPAIR:
        return _own_bytes(group[:4]), _own_bytes(group[4:])
    else:
        return group


@gluon.jit
def load_codes(
    tile: gl.tensor, offset: gl.tensor, INDEX: gl.constexpr, ROW_BYTES: gl.constexpr, REPAIR: gl.constexpr
) -> gl.tuple:
    """The `codes_of` each of a chunk's two groups."""
    if REPAIR:
        first = load_group(tile, offset, 2 * INDEX, ROW_BYTES, True)
        second = load_group(tile, offset, 2 * INDEX + 1, ROW_BYTES, True)
        return codes_of(first, True), codes_of(second, True)
    else:
        words = warp_ptx.read_matrix(tile + (offset ^ (32 * INDEX)), 4)
        return words[:2], words[2:]


@gluon.jit
def own_rows(warp_row: gl.tensor, n: gl.tensor) -> gl.tuple:
    """The last row of the matrix stands in for those beyond it."""
    row = warp_row + (ptx.thread() % 32 // 4).to(gl.int32)
    return gl.minimum(row, n - 1), gl.minimum(row + 8, n - 1)


@gluon.jit
def scale_rows(w_scale: gl.tensor, stride: gl.tensor, warp_row: gl.tensor, n: gl.tensor) -> gl.tuple:
    upper, lower = own_rows(warp_row, n)
    return w_scale + upper * stride, w_scale + lower * stride


@gluon.jit
def load_scales(rows: gl.tuple, first_group: gl.tensor, groups: gl.tensor) -> gl.tuple:
    """Of four groups, one for each lane of a quad. Beyond K both operands are zero, and the last repeats."""
    text: gl.constexpr = "ld.global.L2::256B.u8 $0, [$1];"
    group = gl.minimum(first_group + (ptx.thread() % 4).to(gl.int32), groups - 1).to(gl.uint32)
    return ptx.run(text, "=r,l", (rows[0] + group,)), ptx.run(text, "=r,l", (rows[1] + group,))
