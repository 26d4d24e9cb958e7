"""What follows a projection's sum of products. Triton and Gluon kernels share it, so it makes no layout."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

FLOAT_KINDS = ("fp32", "bf16", "fp16")  # the numbers by which `load_float` knows them
SWIGLU_LIMIT = tl.constexpr(7.0)
SWIGLU_SLOPE = tl.constexpr(1.702)


class Terms(NamedTuple):
    """A projection's scales, bias and early routing weights. A pointer that it lacks is None."""

    a_scale: Any
    w_scale: Any
    scale_expert: Any  # strides, as are the next two
    scale_row: Any
    scale_group: Any
    bias: Any
    bias_expert: Any
    bias_kind: Any
    routing: Any
    routing_kind: Any


@triton.jit
def load_float(base: tl.tensor, offsets: tl.tensor, live: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """The type of these few values is a launch argument, so that it does not multiply the binaries."""
    if kind == 0:
        values = tl.load(base.to(tl.pointer_type(tl.float32)) + offsets, live, other=0.0)
    elif kind == 1:
        values = tl.load(base.to(tl.pointer_type(tl.bfloat16)) + offsets, live, other=0.0).to(tl.float32)
    else:
        values = tl.load(base.to(tl.pointer_type(tl.float16)) + offsets, live, other=0.0).to(tl.float32)
    return values


@triton.jit
def pair_factors(
    terms: Terms, pairs: tl.tensor, rows: tl.tensor, live: tl.tensor, ROW_SCALED: tl.constexpr
) -> tl.tensor:
    """What multiplies all sums of a pair whose activations are in `rows`."""
    factors = tl.load(terms.a_scale + rows, live, other=0.0) if ROW_SCALED else live.to(tl.float32) * 0 + 1
    if terms.routing is not None:
        factors *= load_float(terms.routing, pairs, live, terms.routing_kind)
    return factors


@triton.jit
def finish(
    sums: tl.tensor,
    factors: tl.tensor,
    terms: Terms,
    expert: tl.tensor,
    rows: tl.tensor,
    ROW_SCALED: tl.constexpr,
) -> tl.tensor:
    """Scale sums and add the bias. `factors`, `expert` and the weights' `rows`, all in range, broadcast."""
    values = sums.to(tl.float32)
    if ROW_SCALED:
        values *= tl.load(terms.w_scale + expert * terms.scale_expert + rows * terms.scale_row)
    if ROW_SCALED or terms.routing is not None:
        values *= factors
    if terms.bias is not None:
        values += load_float(terms.bias, expert * terms.bias_expert + rows, rows >= 0, terms.bias_kind)
    return values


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
def weight_rows(columns: tl.tensor, half: tl.tensor, n: tl.tensor, GATING: tl.constexpr) -> tl.tensor:
    """The weights' rows behind output columns: the gate's for `half` 0, the other for 1."""
    if GATING == "interleaved":
        columns = 2 * columns + half
    elif GATING == "halves":
        columns += half * n
    return columns
