"""The blocks of a Hopper cluster that divide K add up their sums through each other's shared memory.

The buffer and its barrier are the end of dynamic shared memory, beyond what Triton uses.
"""

import triton
import triton.language as tl

_ROW_PADDING = tl.constexpr(8)  # words, so that the rows which a warp writes fall in different banks
_BARRIER_BYTES = tl.constexpr(16)

_JOIN = tl.constexpr("""{
    .reg .b32 size, thread; .reg .pred first;
    mov.u32 $0, global_smem; mov.u32 size, %dynamic_smem_size; add.u32 $0, $0, size; sub.u32 $0, $0, $2;
    mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
    @first mbarrier.init.shared::cta.b64 [$0], 1;
    @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed;
}""")
# Two each of addresses, blocks, values and barriers. The matrix units' layouts make the addresses
# adjacent, but Triton does not promise which layout it uses.
_SEND_PAIR = tl.constexpr("""{
    .reg .b32 a, b, done, gap; .reg .pred adjacent;
    mapa.shared::cluster.u32 a, $2, $4; mapa.shared::cluster.u32 done, $8, $4;
    sub.u32 gap, $3, $2; setp.eq.u32 adjacent, gap, 4;
    @adjacent st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [a], {$6, $7}, [done];
    @adjacent bra sent;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [a], $6, [done];
    mapa.shared::cluster.u32 b, $3, $5; mapa.shared::cluster.u32 done, $9, $5;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [b], $7, [done];
    sent: mov.b32 $0, 0; mov.b32 $1, 0;
}""")
_RECEIVE = tl.constexpr("""{
    .reg .pred done;
    again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], 0;
    @!done bra again;
    mov.b32 $0, 0;
}""")


def shared_bytes(rows: int, columns: int) -> int:
    """The `shared` that the launch adds."""
    return int(4 * rows * (columns + _ROW_PADDING.value) + _BARRIER_BYTES.value)


def suits(rows: int, columns: int, warps: int) -> bool:
    """The barrier counts bytes, so no two warps may hold the same sums, as they do in a smaller tile."""
    return rows * columns >= 16 * 8 * warps


@triton.jit
def join(ELEMENTS: tl.constexpr) -> tl.tensor:
    """Call this once, early, with the size of the sums. It gives the barrier for `total`."""
    sizes = [tl.full((), 4 * ELEMENTS, tl.int32), tl.full((), _BARRIER_BYTES, tl.int32)]
    return tl.inline_asm_elementwise(_JOIN, "=r,r,r", sizes, tl.int32, False, 1)


@triton.jit
def total(sums: tl.tensor, barrier: tl.tensor, part: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """The total over the cluster of this block's share of the rows, the `part`th of BLOCKS."""
    share: tl.constexpr = sums.shape[0] // BLOCKS
    pitch: tl.constexpr = 4 * (sums.shape[1] + _ROW_PADDING)
    columns = barrier - sums.shape[0] * pitch + 4 * tl.arange(0, sums.shape[1])[None, :]
    rows = tl.arange(0, sums.shape[0])[:, None]
    tl.inline_asm_elementwise("barrier.cluster.wait; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
    places = columns + (part * share + rows % share) * pitch
    sent = [places, rows // share, sums.to(tl.int32, bitcast=True), barrier]
    tl.inline_asm_elementwise(_SEND_PAIR, "=r,=r,r,r,r,r,r,r,r,r", sent, tl.int32, False, 2)
    tl.inline_asm_elementwise(_RECEIVE, "=r,r", [barrier], tl.int32, False, 1)
    own = columns + tl.arange(0, share)[:, None] * pitch
    result = tl.zeros(own.shape, sums.dtype)
    for other in tl.static_range(BLOCKS):
        place = own + other * share * pitch
        word = tl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [place], tl.int32, False, 1)
        result += word.to(sums.dtype, bitcast=True)
    return result
