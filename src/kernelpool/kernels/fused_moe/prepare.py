"""The launches ahead of a projection: the sort, and the quantising of activations."""

import triton
import triton.language as tl

from kernelpool.kernels.common import fp8, mxfp4
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.quantizing import amax, divide, largest, scale_of, to_eight_bits, to_mxfp4
from kernelpool.kernels.fused_moe.routing import sort_expert


@triton.jit
def prepare(
    ids: tl.tuple,
    mask: tl.tuple,
    routing: tl.tuple,
    tables: tl.tuple,
    source: tl.tensor,
    given_scale: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    count: int,
    width: int,
    source_row: int,
    source_column: int,
    BM: tl.constexpr,
    DEPTH: tl.constexpr,
    Q: tl.constexpr,
    SCALING: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    REORDER: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Sorts if it has `ids` and quantises if it has `source`. The blocks that sort come first."""
    wait_for_inputs(DEPENDENT)
    block = tl.program_id(0)
    if ids is not None:
        if block <= ids.listed:
            sort_expert(block, ids, mask, routing, tables, BM, DEPTH)
            return
        block -= ids.listed + 1
    if source is not None:
        rows = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        source += rows * source_row
        if SCALING == "row":
            scale = _row_scales(source, source_column, rows < count, width, given_scale, Q, SPAN)
            tl.store(scales + rows, scale, rows < count)
        for start in range(0, width, SPAN):
            columns = start + tl.arange(0, SPAN)[None, :]
            live = (rows < count) & (columns < width)
            x = tl.load(source + columns * source_column, live, other=0.0).to(tl.float32)
            if SCALING == "row":
                if given_scale is not None:  # it may be too small, and `divide` needs a finite quotient
                    x = tl.minimum(tl.maximum(x, -2 * largest(Q) * scale), 2 * largest(Q) * scale)
                result = to_eight_bits(divide(x, scale), Q, NATIVE)
            elif SCALING == "block":
                x = x.reshape(ROWS, SPAN // 128, 128)
                group_scales = scale_of(amax(x, 2), Q)
                groups, in_row = start // 128 + tl.arange(0, SPAN // 128)[None, :], tl.cdiv(width, 128)
                tl.store(scales + rows * in_row + groups, group_scales, (rows < count) & (groups < in_row))
                result = to_eight_bits(divide(x, group_scales[:, :, None]), Q, NATIVE).reshape(ROWS, SPAN)
            else:
                result = x.to(tl.bfloat16) if Q == "mxfp4" else _microscaled(x, Q)
            pitch = tl.cdiv(width, 256) * 256 if REORDER else width
            result = in_decoded_order(result) if REORDER else result
            tl.store(target + rows * pitch + columns, result, (rows < count) & (columns < pitch))


@triton.jit
def in_decoded_order(values: tl.tensor) -> tl.tensor:
    """Each 256 columns in the order in which wgmma meets MXFP4 weights that are decoded where they lie.

    The axes are a quad's lane, its group, the group's word, the word's half, and the nibble in that half.
    """
    return values.reshape(values.numel // 256, 4, 2, 4, 2, 4).permute(0, 2, 3, 5, 1, 4).reshape(values.shape)


@triton.jit
def _row_scales(
    rows: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    given: tl.tensor,
    Q: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """NaN for a row that is not finite, even under a given scale: int8 has no other way to say so."""
    bits = tl.zeros([rows.shape[0]], tl.int32)
    for start in range(0, width, SPAN):
        columns = start + tl.arange(0, SPAN)[None, :]
        x = tl.load(rows + columns * step, live & (columns < width), other=0.0)
        bits = tl.maximum(bits, amax(x.to(tl.float32), 1))
    scale = scale_of(bits, Q)
    if given is not None:
        scale = tl.where(scale == scale, tl.load(given), scale)
    return scale[:, None]


@triton.jit
def _microscaled(x: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    """The values of x in MXFP4 or MXFP8 with scales rounded up, as bf16, which holds them exactly."""
    if Q == "fp4":
        data, scales = to_mxfp4(x, True)
        values = mxfp4.decode(data, scales)
    else:
        groups = x.reshape(x.shape[0], x.shape[1] // 32, 32)
        bits = amax(groups, 2)[:, :, None]
        # 448 is 1.75 * 2^8, so rounding amax / 448 up carries from any fraction above three quarters.
        exponent = tl.maximum(((tl.minimum(bits, 0x7F800000) + 0x1FFFFF) >> 23) - 8, 1)
        # Not by the native instruction: ptxas 12.8 miscompiles integer arithmetic on its result.
        codes = to_eight_bits(groups * mxfp4.scale_factors(254 - exponent), Q, False)
        factors = mxfp4.scale_factors(tl.where(bits < 0x7F800000, exponent, 255))
        values = (fp8.widen(codes, Q).to(tl.float32) * factors).to(tl.bfloat16).reshape(x.shape)
    return values
