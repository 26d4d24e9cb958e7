"""Hopper's warpgroup products, over the shared addresses of `warp_ptx.py`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common import warp_ptx as warp
from kernelpool.kernels.common.hopper import ptx

# A descriptor's high word: rows of 128 bytes, swizzled, and 1024 bytes to each eight.
SWIZZLED = gl.constexpr(0x40000040)


@gluon.jit
def operand(address: gl.tensor) -> gl.tensor:
    """A shared address as the low word of a descriptor, which counts 16 bytes as one."""
    return address >> 4 & 0x3FFF


@gluon.constexpr_function
def _product(count: int, dtype: gl.dtype) -> str:
    descriptors = f"mov.b64 a, {{${count}, {SWIZZLED.value}}}; mov.b64 b, {{${count + 1}, {SWIZZLED.value}}};"
    sums = ", ".join(f"${place}" for place in range(count))
    product = (
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.HALF.HALF {{{sums}}}, a, b, 1, 1, 1, 0, 0;"
    )
    return warp.typed(f"{{ .reg .b64 a, b; {descriptors} {product} }}", dtype)


@gluon.constexpr_function
def in_place(count: int, others: str) -> str:
    """Constraints for so many sums. As arguments, they follow the others, which have a letter each."""
    return ",".join(["=f"] * count + list(others) + [str(index) for index in range(count)])


@gluon.jit
def begin_products() -> None:
    """Products may now read what has been copied to shared memory, and the sums as they stand."""
    ptx.run("fence.proxy.async.shared::cta; wgmma.fence.sync.aligned;", "=r", ())


@gluon.jit
def multiply(left: gl.tensor, right: gl.tensor, sums: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    """Start to add [64, 16] times [2 * len(sums), 16] transposed, given each `operand`.

    The swizzle is a function of the address alone, so an operand may start at any row of a 128-byte-wide one.
    Each warp has 16 rows of the sums, laid out for each 8 columns as in `warp.multiply`.
    """
    COUNT: gl.constexpr = len(sums)
    operands = (left, right) + sums  # noqa: RUF005
    return gl.inline_asm_elementwise(
        _product(COUNT, dtype), in_place(COUNT, "rr"), operands, (gl.float32,) * COUNT, False, 1
    )


@gluon.jit
def end_products() -> None:
    """Close a batch of products, and wait for the batch before it."""
    text: gl.constexpr = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;"
    ptx.run(text, "=r", ())


@gluon.jit
def settled(sums: gl.tuple) -> gl.tuple:
    """The sums after every product. They pass through the wait so that no use of them can move above it."""
    COUNT: gl.constexpr = len(sums)
    return gl.inline_asm_elementwise(
        "wgmma.wait_group.sync.aligned 0;", in_place(COUNT, ""), sums, (gl.float32,) * COUNT, False, 1
    )
