"""Device functions that the convolution kernels share. Gluon kernels can call them too."""

import triton
import triton.language as tl


@triton.jit
def locate(pixel: tl.tensor, rows: tl.tuple, columns: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An output pixel's image, row and column."""
    line = pixel // columns.outputs
    return line // rows.outputs, line % rows.outputs, pixel % columns.outputs


@triton.jit
def source(output: tl.tensor, tap: tl.tensor, axis: tl.tuple) -> tl.tensor:
    """The input row or column that a tap reads for an output."""
    return output * axis.stride - axis.before + tap * axis.dilation


@triton.jit
def inside(position: tl.tensor, axis: tl.tuple) -> tl.tensor:
    tl.assume(axis.size > 0)  # so that one unsigned comparison does
    return (position >= 0) & (position < axis.size)


@triton.jit
def offset(steps: tl.tuple, outer: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return outer * steps[0] + row * steps.h + column * steps.w


@triton.jit
def store_sums(
    sums: tl.tensor,
    bias: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    is_channel: tl.tensor,
    is_pixel: tl.tensor,
    ys: tl.tuple,
) -> None:
    """Write a [pixels, channels] tile, given the address of each pixel."""
    if bias is not None:
        sums += tl.load(bias + channel, is_channel).to(tl.float32)[None, :]
    rounded = sums.to(pixel.dtype.element_ty)
    tl.store(pixel[:, None] + channel[None, :] * ys.c, rounded, is_pixel[:, None] & is_channel[None, :])


@triton.jit
def store_one_by_one(
    call: tl.tuple, image: tl.tensor, row: tl.tensor, column: tl.tensor, channel: tl.tensor, mask: tl.tensor
) -> None:
    """Compute and write outputs a product at a time. `call` is the arguments that all kernels share.

    A matrix tile that holds several groups keeps them apart with zero weights, and zero times an infinity is
    NaN. Such a kernel does a tile again in this slow way where it finds a sum that is not finite.
    """
    x, w, bias, out, xs, ws, ys, rows, columns, sizes = call
    image, channel = image.to(tl.int64), channel.to(tl.int64)
    total = (channel * 0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, mask).to(tl.float32)
    for term in range(rows.taps * columns.taps * sizes.cg):
        tap, member = term // sizes.cg, term % sizes.cg
        down, across = tap // columns.taps, tap % columns.taps
        at_row, at_column = source(row, down, rows), source(column, across, columns)
        at = offset(xs, image, at_row, at_column) + (channel // sizes.kg * sizes.cg + member) * xs.c
        value = tl.load(x + at, mask & inside(at_row, rows) & inside(at_column, columns), other=0.0)
        weight = tl.load(w + offset(ws, channel, down, across) + member * ws.c, mask)
        total += value.to(tl.float32) * weight.to(tl.float32)
    tl.store(out + offset(ys, image, row, column) + channel * ys.c, total.to(out.dtype.element_ty), mask)
