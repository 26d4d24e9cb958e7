"""NVIDIA's warp-level instructions, for Gluon kernels whose tensors hold one element for each thread.

Gluon's own views of shared memory start only at multiples of their size, so they cannot slide by a pixel.
Here a shared address is a number of bytes, and two 16-bit values travel in each int32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common.hopper import ptx


@gluon.constexpr_function
def typed(text: str, dtype: gl.dtype) -> str:
    return text.replace("HALF", "bf16" if dtype.is_bf16() else "f16")


@gluon.constexpr_function
def _transfer(template: str, first: int, count: int) -> str:
    registers = "{" + ", ".join(f"${first + place}" for place in range(count)) + "}"
    sized = template.replace("VECTOR", f"v{count}." if count > 1 else "").replace("COUNT", str(count))
    return f"{sized} [$1], {registers};" if first else f"{sized} {registers}, [${count}];"


@gluon.jit
def _read(OPCODE: gl.constexpr, address: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    text: gl.constexpr = _transfer(OPCODE, 0, COUNT)
    return gl.inline_asm_elementwise(text, "=r," * COUNT + "r", [address], (gl.int32,) * COUNT, False, 1)


@gluon.jit
def _write(OPCODE: gl.constexpr, address: gl.tensor, pairs: gl.tuple) -> None:
    text: gl.constexpr = _transfer(OPCODE, 2, len(pairs))
    ptx.run(text, "=r,r" + ",r" * len(pairs), (address,) + pairs)  # noqa: RUF005


@gluon.jit
def threads() -> gl.tensor:
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def own_shared(BYTES: gl.constexpr, ALIGNMENT: gl.constexpr) -> gl.tensor:
    """The start of what the launch adds above the compiler's shared memory: BYTES, and ALIGNMENT to spare."""
    return ptx.shared_start() + ptx.shared_size() - BYTES & -ALIGNMENT


@gluon.jit
def swizzled(chunk: gl.tensor, WIDTH: gl.constexpr, BEYOND: gl.constexpr = 0) -> gl.tensor:
    """The byte at which the 16-byte `chunk + BEYOND` of a matrix lies, from a start on a multiple of 1024.

    Rows are WIDTH chunks. This is the order of TMA and wgmma, which spreads any 8 adjacent rows over all the
    banks. It repeats every 8 rows, so constants BEYOND that differ by as much share their arithmetic.
    """
    near = chunk + BEYOND % (8 * WIDTH)
    return (near ^ (near >> 3 & WIDTH - 1)) * 16 + (BEYOND - BEYOND % (8 * WIDTH)) * 16


@gluon.jit
def copy_async(address: gl.tensor, pointer: gl.tensor, is_read: gl.tensor) -> None:
    """Start to fill 16 shared bytes: from global memory where `is_read`, and otherwise with zeros."""
    text: gl.constexpr = (
        "{ .reg .pred skip; not.pred skip, $3; cp.async.cg.shared.global [$1], [$2], 16, skip; }"
    )
    ptx.run(text, "=r,r,l,b", (address, pointer, is_read))


@gluon.jit
def copy_out(pointer: gl.tensor, address: gl.tensor, is_written: gl.tensor) -> None:
    """Move 16 bytes from shared to global memory."""
    text: gl.constexpr = """{ .reg .pred p; .reg .b32 a, b, c, d; setp.ne.b32 p, $3, 0;
        ld.shared.v4.b32 {a, b, c, d}, [$2]; @p st.global.v4.b32 [$1], {a, b, c, d}; }"""
    ptx.run(text, "=r,l,r,r", (pointer, address, is_written.to(gl.int32)))


@gluon.jit
def gather(pointer: gl.tensor, step: gl.tensor, is_read: gl.tensor) -> gl.tuple:
    """Eight values that lie `step` apart in global memory, or zeros, as four pairs."""
    halves = pointer.to(gl.pointer_type(gl.uint16))
    pairs: gl.tuple = ()
    for i in gl.static_range(0, 8, 2):
        low = gl.load(halves + i * step, is_read, other=0)
        high = gl.load(halves + (i + 1) * step, is_read, other=0)
        pairs += (low.to(gl.int32) | high.to(gl.int32) << 16,)
    return pairs


@gluon.jit
def scatter_out(pointer: gl.tensor, step: gl.tensor, address: gl.tensor, is_written: gl.tensor) -> None:
    """As `copy_out`, to eight values that lie `step` apart."""
    halves, pairs = pointer.to(gl.pointer_type(gl.int16)), read_pairs(address, 4)
    for i in gl.static_range(8):
        gl.store(halves + i * step, (pairs[i // 2] >> i % 2 * 16).to(gl.int16), is_written)


@gluon.jit
def finish_copies() -> None:
    """Wait for every thread's copies."""
    ptx.run("cp.async.wait_all; bar.sync 0;", "=r", ())


@gluon.jit
def synchronise() -> None:
    ptx.run("bar.sync 0;", "=r", ())


@gluon.jit
def converge() -> None:
    """Synchronise the warp alone."""
    ptx.run("bar.warp.sync -1;", "=r", ())


@gluon.jit
def read_half(address: gl.tensor) -> gl.tensor:
    return _read("ld.shared.u16", address, 1)[0]


@gluon.jit
def read_pairs(address: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    return _read("ld.shared.VECTORb32", address, COUNT)


@gluon.jit
def write_pairs(address: gl.tensor, pairs: gl.tuple) -> None:
    _write("st.shared.VECTORb32", address, pairs)


@gluon.jit
def rounded_pair(low: gl.tensor, high: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    text: gl.constexpr = typed("cvt.rn.HALFx2.f32 $0, $2, $1;", dtype)
    return gl.inline_asm_elementwise(text, "=r,f,f", [low, high], gl.int32, True, 1)


@gluon.jit
def read_matrix(address: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    """A [16, 4 * COUNT] left operand.

    Lane i gives the address of 8 values of row i % 16: the first 8 if i is under 16, or else the last.
    """
    return _read("ldmatrix.sync.aligned.m8n8.xCOUNT.shared.b16", address, COUNT)


@gluon.jit
def multiply(left: gl.tuple, right: gl.tuple, sums: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    """Add a [16, 8] product. `right` has an int32 for each 8 of depth: in lane i, column i // 4 at depths
    i % 4 * 2 and the next. Lane i's sums are rows i // 4 and i // 4 + 8, at columns i % 4 * 2 and the next.
    """
    SHAPE: gl.constexpr = (
        "k16.row.col.f32.HALF.HALF.f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}"
        if len(right) == 2
        else "k8.row.col.f32.HALF.HALF.f32 {$0, $1, $2, $3}, {$4, $5}, {$6}"
    )
    text: gl.constexpr = typed("mma.sync.aligned.m16n8" + SHAPE + ", {$0, $1, $2, $3};", dtype)
    constraints: gl.constexpr = "=f," * 4 + "r," * (3 * len(right)) + "0,1,2,3"
    return gl.inline_asm_elementwise(text, constraints, left + right + sums, (gl.float32,) * 4, False, 1)


@gluon.jit
def write_transposed(address: gl.tensor, pairs: gl.tuple) -> None:
    """Write four [8, 8] blocks of rounded sums. Lane i gives the address of column i % 8 of block i // 8."""
    _write("stmatrix.sync.aligned.m8n8.xCOUNT.trans.shared.b16", address, pairs)


@gluon.jit
def from_lane(value: gl.tensor, lane: gl.tensor) -> gl.tensor:
    return ptx.run("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", (value, lane))
