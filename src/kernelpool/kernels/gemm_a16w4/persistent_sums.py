"""A warpgroup's sums, [64 rows of w, bm rows of x], as a tuple of each thread's own values.

Gluon's tensors come only in powers of two, and filling the last wave of tiles takes the widths between. Of
each four values, the first two are of the thread's upper row of w and the others of its lower.
"""

import math

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx, wgmma

_STORE_BOX = gl.constexpr(
    "@$5 cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [$1, {$2, $3, 0}], [$4];"
)


@gluon.constexpr_function
def _multiply_text(count: int, is_fp16: bool) -> str:
    def registers(first: int, number: int) -> str:
        return "{" + ", ".join([f"${first + index}" for index in range(number)]) + "}"

    kind = "f16" if is_fp16 else "bf16"
    product = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} {registers(0, count)}"
    lines = ["{ .reg .b32 low; .reg .b64 x;", "wgmma.fence.sync.aligned;"]
    for half in range(2):
        lines += [f"add.s32 low, ${count + 8}, {2 * half}; mov.b64 x, {{low, {wgmma.SWIZZLED.value}}};"]
        lines += [f"{product}, {registers(count + 4 * half, 4)}, x, 1, 1, 1, 0;"]
    return " ".join([*lines, "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1; }"])


@gluon.jit
def zeros(ROWS: gl.constexpr) -> gl.tuple:
    return (gl.to_tensor(0.0),) * (ROWS // 2)


@gluon.jit
def multiply(sums: gl.tuple, pairs: gl.tuple, x: gl.tensor, FP16: gl.constexpr) -> gl.tuple:
    """Start to add a group's products, and wait for those of the group before."""
    text: gl.constexpr = _multiply_text(len(sums), FP16)
    constraints: gl.constexpr = wgmma.in_place(len(sums), "rrrrrrrrr")
    args = pairs + (x,) + sums  # noqa: RUF005
    return gl.inline_asm_elementwise(text, constraints, args, (gl.float32,) * len(sums), False, 1)


@gluon.jit
def scaled(sums: gl.tuple, FACTOR: gl.constexpr) -> gl.tuple:
    result: gl.tuple = ()
    for index in gl.static_range(len(sums)):
        result += (sums[index] * FACTOR,)
    return result


@gluon.jit
def shifted(sums: gl.tuple, terms: gl.tuple) -> gl.tuple:
    """By a term for each of the thread's rows of w."""
    result: gl.tuple = ()
    for index in gl.static_range(len(sums)):
        result += (sums[index] + terms[index // 2 % 2],)
    return result


@gluon.constexpr_function
def _write_text(count: int, is_fp16: bool, swap: bool) -> str:
    kind, names = "f16x2" if is_fp16 else "bf16x2", [f"pair{index}" for index in range(count // 2)]
    pairs = " ".join([f"cvt.rn.{kind}.f32 pair{i}, ${3 + 2 * i}, ${2 + 2 * i};" for i in range(count // 2)])
    write = f"stmatrix.sync.aligned.m8n8.x{count // 2}{'' if swap else '.trans'}.shared.b16"
    return f"{{ .reg .b32 pair<4>; {pairs} {write} [$1], {{{', '.join(names)}}}; }}"


@gluon.constexpr_function
def swapped_box(rows: int) -> int:
    """Of so many rows of x, those in one box of the output, whose own rows a swizzle must span."""
    return math.gcd(int(rows), 64)


@gluon.jit
def store(
    sums: gl.tuple,
    buffer: gl.tensor,
    out_map: gl.tensor,
    corner: gl.tuple,
    barrier: gl.tensor,
    FP16: gl.constexpr,
    SWAP: gl.constexpr,
) -> None:
    """Into the warpgroup's buffer, from which TMA drains them while the next tile is summed.

    The buffer is one box of [rows of x, 64 rows of w], or with SWAP, boxes of [64 rows of w, `swapped_box`].
    """
    WIDTH: gl.constexpr = swapped_box(2 * len(sums)) if SWAP else 64
    await_stores()
    ptx.run("bar.sync $1, 128;", "=r,r", (barrier,))
    for block in gl.static_range((len(sums) + 7) // 8):
        _write(buffer + _place(block, WIDTH, SWAP), sums[8 * block : 8 * block + 8], FP16, SWAP)
    ptx.run("fence.proxy.async.shared::cta; bar.sync $1, 128;", "=r,r", (barrier,))
    w_row, x_row = corner
    for box in gl.static_range(2 * len(sums) // WIDTH if SWAP else 1):
        column, row = (x_row + WIDTH * box, w_row) if SWAP else (w_row, x_row)
        ptx.run(
            _STORE_BOX,
            "=r,l,r,r,r,b",
            (out_map, column, row, buffer + 128 * WIDTH * box, ptx.thread() % 128 == 0),
        )
    ptx.run("cp.async.bulk.commit_group;", "=r", ())


@gluon.jit
def _write(address: gl.tensor, sums: gl.tuple, FP16: gl.constexpr, SWAP: gl.constexpr) -> None:
    ptx.run(_write_text(len(sums), FP16, SWAP), "=r,r" + ",f" * len(sums), (address,) + sums)  # noqa: RUF005


@gluon.jit
def _place(BLOCK: gl.constexpr, WIDTH: gl.constexpr, SWAP: gl.constexpr) -> gl.tensor:
    """The 16 bytes of the swizzled buffer that this lane names to `stmatrix`, for a block of 16 rows of x."""
    lane, warp = (ptx.thread() % 32).to(gl.int32), (ptx.thread() // 32 % 4).to(gl.int32)
    if SWAP:
        row, column = 16 * BLOCK // WIDTH * 64 + 16 * warp + lane % 16, 2 * BLOCK % (WIDTH // 8) + lane // 16
    else:
        row, column = 16 * BLOCK + lane // 16 * 8 + lane % 8, 2 * warp + lane // 8 % 2
    return 2 * WIDTH * row + 16 * (column ^ (lane % 8 * WIDTH // 64))


@gluon.jit
def await_stores() -> None:
    """Until TMA has read the buffer."""
    ptx.run("cp.async.bulk.wait_group.read 0;", "=r", ())
