"""Single instructions that Gluon 3.6 lacks: multicast, barriers across a cluster, reads of another block.

Addresses in shared memory are plain integers. Triton does not see these accesses, so it adds no block-wide
barrier around them.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon


@gluon.jit
def run(TEXT: gl.constexpr, CONSTRAINTS: gl.constexpr, args: gl.tuple, PACK: gl.constexpr = 1) -> gl.tensor:
    """Triton wants a result even of an instruction that has none, so inputs start at $PACK."""
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, args, gl.int32, is_pure=False, pack=PACK)


@gluon.jit
def value_of(TEXT: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _wide_value(TEXT: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, "=l", [], gl.int64, is_pure=True, pack=1)


@gluon.jit
def shared_start() -> gl.tensor:
    return value_of("mov.u32 $0, global_smem;")


@gluon.jit
def shared_size() -> gl.tensor:
    return value_of("mov.u32 $0, %dynamic_smem_size;")


@gluon.jit
def opaque_true() -> gl.tensor:
    """A condition that neither compiler can fold."""
    return shared_size() != 0


@gluon.jit
def thread() -> gl.tensor:
    return value_of("mov.u32 $0, %tid.x;").to(gl.uint32)


@gluon.jit
def end() -> None:
    """At once, without the barriers of Triton's loop over partitions."""
    run("exit;", "=r", ())


@gluon.constexpr_function
def _parameter_address(kernel: str, index: int) -> str:
    return f"mov.u64 $0, {kernel}_param_{index}; cvta.param.u64 $0, $0;"


@gluon.jit
def tensor_map(KERNEL: gl.constexpr, INDEX: gl.constexpr) -> gl.tensor:
    """The address of the INDEX-th tensor map of the kernel so named, whose parameters begin with them.

    They have three dimensions, so Triton follows each with six integers.
    """
    return _wide_value(_parameter_address(KERNEL, 7 * INDEX))


@gluon.jit
def warp() -> gl.tensor:
    """The shuffle tells ptxas that it is the same in every lane.

    Asked in a loop, or in a worker partition, it would cost the whole kernel its uniform registers.
    """
    return run("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", (value_of("mov.u32 $0, %tid.x;") >> 5,))


@gluon.constexpr_function
def elected(instruction: str) -> str:
    """In one thread of the warp. A branch would cost the whole kernel its uniform registers."""
    return f"{{ .reg .pred p; elect.sync _|p, -1; @p {instruction} }}"


@gluon.jit
def init_barrier(barrier: gl.tensor, COUNT: gl.constexpr) -> None:
    """Lanes that each name their own barrier take turns, with a fence for each. One thread is much faster."""
    run("mbarrier.init.shared::cta.b64 [$1], $2;", "=r,r,r", (barrier, COUNT))


@gluon.jit
def publish_barriers() -> None:
    run("fence.mbarrier_init.release.cluster;", "=r", ())


@gluon.jit
def wait(barrier: gl.tensor, parity: gl.tensor) -> None:
    """Until the phase of that parity is complete. A new barrier counts as having completed parity 1."""
    text: gl.constexpr = """{ .reg .pred p;
        again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;
        @!p bra.uni again; }"""
    run(text, "=r,r,r", (barrier, parity))


@gluon.jit
def expect(barrier: gl.tensor, BYTES: gl.constexpr) -> None:
    run(elected("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;"), "=r,r,r", (barrier, BYTES))


@gluon.jit
def arrive(barrier: gl.tensor) -> None:
    """Once for each thread."""
    run("mbarrier.arrive.shared::cta.b64 _, [$1];", "=r,r", (barrier,))


@gluon.jit
def arrive_as_warp(barrier: gl.tensor, first_block: gl.tensor, BLOCKS: gl.constexpr) -> None:
    """Once for each warp, in each of BLOCKS blocks of the cluster, or else in the warp's own block."""
    lane = value_of("mov.u32 $0, %laneid;")
    if BLOCKS == 1:
        run("@$2 mbarrier.arrive.shared::cta.b64 _, [$1];", "=r,r,b", (barrier, lane == 0))
    else:
        remote = in_block(barrier, first_block + (lane & (BLOCKS - 1)))
        run("@$2 mbarrier.arrive.shared::cluster.b64 _, [$1];", "=r,r,b", (remote, lane < BLOCKS))


@gluon.jit
def in_block(address: gl.tensor, rank: gl.tensor) -> gl.tensor:
    """The same place in another block of the cluster."""
    text: gl.constexpr = "mapa.shared::cluster.u32 $0, $1, $2;"
    return gl.inline_asm_elementwise(text, "=r,r,r", [address, rank], gl.int32, is_pure=True, pack=1)


@gluon.jit
def sync_cluster(PUBLISH: gl.constexpr = False) -> None:
    """Every thread of the cluster must come here. PUBLISH makes its writes to shared memory visible."""
    if PUBLISH:
        run("fence.release.sync_restrict::shared::cta.cluster;", "=r", ())
    run("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", "=r", ())


@gluon.jit
def sync_threads(THREADS: gl.constexpr) -> None:
    """Among several partitions. Triton numbers its own barriers from 0 up."""
    run("bar.sync 15, $1;", "=r,r", (THREADS,))


@gluon.jit
def wait_for_inputs_after(natural: gl.tensor) -> None:
    """`gdc_wait`, once this value is known, which is never negative. The compilers would compute it later."""
    run("{ .reg .pred p; setp.ge.s32 p, $1, 0; @p griddepcontrol.wait; }", "=r,r", (natural,))


@gluon.jit
def prefetch_maps(KERNEL: gl.constexpr, COUNT: gl.constexpr) -> None:
    """As a kernel's first act, in its second warp, while another sets up the barriers."""
    if warp() == 1:
        for index in gl.static_range(COUNT):
            run(elected("prefetch.tensormap [$1];"), "=r,l", (tensor_map(KERNEL, index),))


@gluon.jit
def prefetch_box(tensor_map: gl.tensor, batch: gl.tensor, row: gl.tensor, column: gl.tensor) -> None:
    text: gl.constexpr = "cp.async.bulk.prefetch.tensor.3d.L2.global [$1, {$2, $3, $4}];"
    run(elected(text), "=r,l,r,r,r", (tensor_map, column, row, batch))


@gluon.constexpr_function
def _load_text(blocks: int) -> str:
    modifier, mask = (".multicast::cluster", " $7,") if blocks > 1 else ("", "")
    instruction = f"cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes{modifier}"
    return f"{instruction}.L2::cache_hint [$1], [$2, {{$3, $4, $5}}], [$6],{mask} $8;"


@gluon.jit
def load_box(
    to: gl.tensor,
    tensor_map: gl.tensor,
    place: gl.tuple,
    evict_first: gl.tensor,
    barrier: gl.tensor,
    first_block: gl.tensor,
    BLOCKS: gl.constexpr,
) -> None:
    """Into BLOCKS blocks of the cluster, or else the thread's own. Each one's barrier counts the bytes."""
    column, row, batch = place
    mask = (((1 << BLOCKS) - 1) << first_block).to(gl.int16)
    first = _wide_value("createpolicy.fractional.L2::evict_first.b64 $0;")
    policy = gl.where(evict_first, first, 1 << 60)  # a load's own policy; `evict_normal` measured slower
    args = to, tensor_map, column, row, batch, barrier, mask, policy
    run(elected(_load_text(BLOCKS)), "=r,r,l,r,r,r,r,h,l", args)


@gluon.jit
def copy_word(to: gl.tensor, pointer: gl.tensor, mask: gl.tensor) -> None:
    run("@$3 cp.async.ca.shared.global [$1], [$2], 4;", "=r,r,l,b", (to, pointer, mask))


@gluon.jit
def arrive_after_copies(barrier: gl.tensor) -> None:
    """Once for each thread, when its `copy_word`s have landed."""
    run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", "=r,r", (barrier,))


@gluon.jit
def finish_copies() -> None:
    run("cp.async.wait_all;", "=r", ())


@gluon.jit
def write(address: gl.tensor, value: gl.tensor, mask: gl.tensor) -> None:
    run("@$3 st.shared.f32 [$1], $2;", "=r,r,f,b", (address, value, mask))


@gluon.constexpr_function
def _write_text(count: int, row_bytes: int, column_bytes: int) -> str:
    lines = []
    for i in range(0, count, 2):
        offset, value = 8 * (i // 2 % 2 * row_bytes + i // 4 * column_bytes), 2 * count + i
        if column_bytes == 4:
            lines += [f"st.shared.v2.b32 [${count} + {offset}], {{${value}, ${value + 1}}};"]
        else:
            lines += [
                f"st.shared.b32 [${count} + {offset + j * column_bytes}], ${value + j};" for j in (0, 1)
            ]
    return " ".join(lines)


@gluon.jit
def write_piece(
    start: gl.tensor, piece: gl.tensor, ROW_BYTES: gl.constexpr, COLUMN_BYTES: gl.constexpr
) -> None:
    """A wgmma's accumulator. As in `read`, only the address of each thread's first value is used."""
    count: gl.constexpr = piece.shape[1] // 2
    layout: gl.constexpr = piece.type.layout
    rows = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, piece.shape[1], gl.SliceLayout(0, layout))[None, :]
    args = start + rows * ROW_BYTES + columns * COLUMN_BYTES, piece.to(gl.int32, bitcast=True)
    run(_write_text(count, ROW_BYTES, COLUMN_BYTES), _words(count, 2), args, count)


@gluon.constexpr_function
def _read_text(count: int, run: int) -> str:
    targets = [f"${i}" if run == 1 else f"{{${i}, ${i + 1}}}" for i in range(0, count, run)]
    kind = "b32" if run == 1 else "v2.b32"
    return " ".join(
        [f"ld.shared.{kind} {target}, [${count} + {32 * i}];" for i, target in enumerate(targets)]
    )


@gluon.constexpr_function
def _words(count: int, inputs: int) -> str:
    return ",".join(["=r"] * count + ["r"] * count * inputs)


@gluon.jit
def read(address: gl.tensor, COUNT: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    """A thread's COUNT values, which lie in runs 8 values apart, as an accumulator's rows and columns do.

    Only its first address is used, so that the others take no registers.
    """
    return run(_read_text(COUNT, RUN), _words(COUNT, 1), (address,), COUNT).to(gl.float32, bitcast=True)


@gluon.jit
def in_order(value: gl.tensor) -> gl.tensor:
    """Keeps LLVM from putting off the value's computation, or from doing it on both sides of a branch."""
    return gl.inline_asm_elementwise("", "=f,0", [value], gl.float32, is_pure=False, pack=1)


@gluon.jit
def read_quads(address: gl.tensor, IS_REMOTE: gl.constexpr) -> gl.tensor:
    if IS_REMOTE:
        quads = run("ld.shared::cluster.v4.b32 {$0, $1, $2, $3}, [$4];", _words(4, 1), (address,), 4)
    else:
        quads = run("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", _words(4, 1), (address,), 4)
    return quads.to(gl.float32, bitcast=True)
