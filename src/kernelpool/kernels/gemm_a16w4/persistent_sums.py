"""A warpgroup's sums, [64 rows of w, bm rows of x], as a tuple of each thread's own values.

Gluon's tensors come only in powers of two, and filling the last wave of tiles takes the widths between. Of
each four values, the first two are of the thread's upper row of w and the others of its lower.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx
from kernelpool.kernels.gemm_a16w4.hopper_weights import thread

# The high word of a wgmma descriptor: rows of 128 bytes, swizzled, with 1024 bytes to each eight.
_SWIZZLED = gl.constexpr(1 << 30 | 64)
_STORE_BOX = gl.constexpr(
    "@$5 cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [$1, {$2, $3, 0}], [$4];"
)


@gluon.constexpr_function
def _in_place(count: int, inputs: str = "") -> str:
    return ",".join(["=f"] * count + [str(index) for index in range(count)] + list(inputs))


@gluon.constexpr_function
def _multiply_text(count: int, is_fp16: bool) -> str:
    def registers(first: int, number: int) -> str:
        return "{" + ", ".join([f"${first + index}" for index in range(number)]) + "}"

    kind = "f16" if is_fp16 else "bf16"
    product = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} {registers(0, count)}"
    lines = ["{ .reg .b32 low; .reg .b64 x;", "wgmma.fence.sync.aligned;"]
    for half in range(2):
        lines += [f"add.s32 low, ${2 * count + 8}, {2 * half}; mov.b64 x, {{low, {_SWIZZLED.value}}};"]
        lines += [f"{product}, {registers(2 * count + 4 * half, 4)}, x, 1, 1, 1, 0;"]
    return " ".join([*lines, "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1; }"])


@gluon.jit
def zeros(ROWS: gl.constexpr) -> gl.tuple:
    return (gl.to_tensor(0.0),) * (ROWS // 2)


@gluon.jit
def multiply(sums: gl.tuple, pairs: gl.tuple, x: gl.tensor, FP16: gl.constexpr) -> gl.tuple:
    """Start to add a group's products, and wait for those of the group before."""
    text: gl.constexpr = _multiply_text(len(sums), FP16)
    constraints: gl.constexpr = _in_place(len(sums), "rrrrrrrrr")
    args = sums + pairs + (x,)
    return gl.inline_asm_elementwise(text, constraints, args, (gl.float32,) * len(sums), False, 1)


@gluon.jit
def settled(sums: gl.tuple) -> gl.tuple:
    text: gl.constexpr = "wgmma.wait_group.sync.aligned 0;"
    return gl.inline_asm_elementwise(text, _in_place(len(sums)), sums, (gl.float32,) * len(sums), False, 1)


@gluon.jit
def scaled(sums: gl.tuple, factors: gl.tuple) -> gl.tuple:
    """By a factor for each of the thread's rows of w."""
    result: gl.tuple = ()
    for index in gl.static_range(len(sums)):
        result += (sums[index] * factors[index // 2 % 2],)
    return result


@gluon.jit
def shifted(sums: gl.tuple, terms: gl.tuple) -> gl.tuple:
    result: gl.tuple = ()
    for index in gl.static_range(len(sums)):
        result += (sums[index] + terms[index // 2 % 2],)
    return result


@gluon.constexpr_function
def _write_text(is_fp16: bool, swap: bool) -> str:
    kind = "f16x2" if is_fp16 else "bf16x2"
    pairs = " ".join([f"cvt.rn.{kind}.f32 pair{i}, ${3 + 2 * i}, ${2 + 2 * i};" for i in range(4)])
    write = f"stmatrix.sync.aligned.m8n8.x4{'' if swap else '.trans'}.shared.b16"
    return f"{{ .reg .b32 pair<4>; {pairs} {write} [$1], {{pair0, pair1, pair2, pair3}}; }}"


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

    The buffer is one box of [rows of x, 64 rows of w], or with SWAP, boxes of [64 rows of w, 64 rows of x].
    """
    await_stores()
    ptx.run("bar.sync $1, 128;", "=r,r", (barrier,))
    for block in gl.static_range(len(sums) // 8):
        args = (buffer + _place(block, SWAP),) + sums[8 * block : 8 * block + 8]  # noqa: RUF005
        ptx.run(_write_text(FP16, SWAP), "=r,r,f,f,f,f,f,f,f,f", args)
    ptx.run("fence.proxy.async.shared::cta; bar.sync $1, 128;", "=r,r", (barrier,))
    w_row, x_row = corner
    for box in gl.static_range(len(sums) // 32 if SWAP else 1):
        column, row = (x_row + 64 * box, w_row) if SWAP else (w_row, x_row)
        ptx.run(_STORE_BOX, "=r,l,r,r,r,b", (out_map, column, row, buffer + 8192 * box, thread() % 128 == 0))
    ptx.run("cp.async.bulk.commit_group;", "=r", ())


@gluon.jit
def _place(BLOCK: gl.constexpr, SWAP: gl.constexpr) -> gl.tensor:
    """The 16 bytes of the swizzled buffer that this lane names to `stmatrix`, for a block of 16 rows of x."""
    lane, warp = (thread() % 32).to(gl.int32), (thread() // 32 % 4).to(gl.int32)
    if SWAP:
        row, column = BLOCK // 4 * 64 + 16 * warp + lane % 16, BLOCK % 4 * 2 + lane // 16
    else:
        row, column = 16 * BLOCK + lane // 16 * 8 + lane % 8, 2 * warp + lane // 8 % 2
    return 128 * row + 16 * (column ^ (lane % 8))


@gluon.jit
def await_stores() -> None:
    """Until TMA has read the buffer."""
    ptx.run("cp.async.bulk.wait_group.read 0;", "=r", ())
