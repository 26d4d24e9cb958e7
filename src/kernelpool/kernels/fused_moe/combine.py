"""The weighted sum of each token's experts, in fp32 and in a fixed order."""

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.fused_moe.epilogue import load_float


@triton.jit
def combine(
    y: tl.tensor,
    places: tl.tensor,
    routing: tl.tuple,
    out: tl.tensor,
    d: int,
    top: int,
    out_row: int,
    out_column: int,
    SLOTS: tl.constexpr,
    BD: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    strips = tl.cdiv(d, BD)
    token = tl.program_id(0) // strips
    columns = tl.program_id(0) % strips * BD + tl.arange(0, BD)
    total = tl.zeros([BD], tl.float32)
    for start in range(0, top, SLOTS):
        slots = start + tl.arange(0, SLOTS)[:, None]
        place = tl.load(places + token * top + slots, slots < top, other=-1)
        live = (place >= 0) & (columns < d)[None, :]
        values = tl.load(y + place.to(tl.int64) * d + columns[None, :], live, other=0.0).to(tl.float32)
        if routing is not None:
            values *= load_float(routing, token * top + slots, place >= 0)
        total += tl.sum(values, 0)
    tl.store(out + token * out_row + columns * out_column, total, columns < d)
