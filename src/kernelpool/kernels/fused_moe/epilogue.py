"""What follows a projection's sum of products. Triton and Gluon kernels share it, so it makes no layout.

Each of these named tuples is None in a kernel that does not need it:

- `scales`: the pointers `a` and `w`, and the strides of the latter, `expert`, `row` and `group`;
- `bias`: the pointer `at`, its `kind` and the stride `expert`;
- `routing`: the pointer `at` to the routing weights, and its `kind`.
"""

import triton
import triton.language as tl

FLOAT_KINDS = ("fp32", "bf16", "fp16")  # the numbers by which `load_float` knows them
SWIGLU_LIMIT = tl.constexpr(7.0)
SWIGLU_SLOPE = tl.constexpr(1.702)


@triton.jit
def load_float(source: tl.tuple, offsets: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The type of these few values is a launch argument, so that it does not multiply the binaries."""
    values = tl.load(
        source.at.to(tl.pointer_type(tl.float32)) + offsets, live & (source.kind == 0), other=0.0
    )
    halves = tl.load(
        source.at.to(tl.pointer_type(tl.bfloat16)) + offsets, live & (source.kind != 0), other=0.0
    )
    values += tl.where(
        source.kind == 1, halves.to(tl.float32), halves.to(tl.float16, bitcast=True).to(tl.float32)
    )
    return values


@triton.jit
def pair_factors(
    scales: tl.tuple,
    routing: tl.tuple,
    pairs: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    SCALING: tl.constexpr,
) -> tl.tensor:
    """What multiplies all sums of a pair whose activations are in `rows`."""
    factors = tl.load(scales.a + rows, live, other=0.0) if SCALING == "row" else tl.where(live, 1.0, 1.0)
    if routing is not None:
        factors *= load_float(routing, pairs, live)
    return factors


@triton.jit
def row_terms(
    scales: tl.tuple, bias: tl.tuple, expert: tl.tensor, rows: tl.tensor, SCALING: tl.constexpr
) -> tuple:
    """The scale and the bias of weight rows that are all in range. Asked for early, they arrive in time."""
    scale = tl.load(scales.w + expert * scales.expert + rows * scales.row) if SCALING == "row" else 1.0
    addend = 0.0 if bias is None else load_float(bias, expert * bias.expert + rows, rows >= 0)
    return scale, addend


@triton.jit
def finish(sums: tl.tensor, factors: tl.tensor, terms: tl.tuple) -> tl.tensor:
    return sums.to(tl.float32) * terms[0] * factors + terms[1]


@triton.jit
def group_scales(
    scales: tl.tuple, expert: tl.tensor, rows: tl.tensor, groups: tl.tensor, SCALING: tl.constexpr
) -> tl.tensor:
    """Pointers to the scales that vary along K: MXFP4's, or those of 128 x 128 blocks."""
    return (
        scales.w
        + expert * scales.expert
        + (rows if SCALING == "mx" else rows // 128) * scales.row
        + groups * scales.group
    )


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """`up` is None for plain experts."""
    if ACT == "swiglu":
        # Written as selections, because a minimum would swallow NaN.
        gate = tl.where(gate > SWIGLU_LIMIT, SWIGLU_LIMIT, gate)
        up = tl.where(up > SWIGLU_LIMIT, SWIGLU_LIMIT, tl.where(up < -SWIGLU_LIMIT, -SWIGLU_LIMIT, up)) + 1
        values = gate / (1 + tl.exp(-SWIGLU_SLOPE * gate))
    elif ACT == "gelu":
        values = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476))
    else:
        values = gate / (1 + tl.exp(-gate))
    if up is not None:
        values *= up
    return values


@triton.jit
def by_turns(lanes: tl.tensor) -> tuple:
    """The column and the half of each row of a tile in which gate and up rows alternate in eights.

    A lane of the matrix unit holds rows 8 apart, so `gate_and_up` then moves nothing.
    """
    return lanes // 16 * 8 + lanes % 8, lanes // 8 % 2


@triton.jit
def gate_and_up(values: tl.tensor) -> tuple:
    ROWS: tl.constexpr = values.shape[0]
    PAIRS: tl.constexpr = values.shape[1]
    return values.reshape(ROWS // 16, 2, 8, PAIRS).permute(0, 2, 3, 1).reshape(ROWS // 2, PAIRS, 2).split()


@triton.jit
def weight_rows(columns: tl.tensor, half: tl.tensor, n: tl.tensor, GATING: tl.constexpr) -> tl.tensor:
    """The weights' rows behind output columns: the gate's for `half` 0, the other for 1."""
    if GATING == "interleaved":
        columns = 2 * columns + half
    elif GATING == "halves":
        columns += half * n
    return columns
