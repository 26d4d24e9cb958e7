"""From a consumer's sums to the output."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.language import debug_barrier

from kernelpool.kernels.common.hopper import ptx, schedule
from kernelpool.kernels.common.hopper.loops import along, piece_layout
from kernelpool.kernels.common.hopper.ring import as_box
from kernelpool.kernels.common.hopper.schedule import Sizes

# Triton 3.6 has this under another name.
_async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


class Output(NamedTuple):
    descriptor: Any
    staging: Any  # buffers in the shape of the descriptor's box, if there are any
    pointer: Any
    batch_stride: Any
    row_stride: Any


@gluon.jit
def apply_factors(pieces: gl.tuple, turn: gl.tensor, CONSUMER: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    """The row scales and the bias. Only the first part of a split adds the bias."""
    FIRST: gl.constexpr = CONSUMER * len(pieces)
    if G.block_scales or not G.slot_bytes:
        return pieces
    else:
        schedule.await_factors(turn, G)
        slot = schedule.slot_of(turn, G)[0]
        finished: gl.tuple = ()
        for wave in gl.static_range(len(pieces)):
            piece = pieces[wave].to(gl.float32)
            if G.row_scales:
                piece *= along(slot, piece, FIRST + wave, not G.swap)
                piece *= along(slot + 4 * G.bm, piece, FIRST + wave, G.swap)
            if G.has_bias:
                bias = along(slot + G.slot_bytes - 4 * G.bn, piece, FIRST + wave, G.swap)
                piece += gl.where(schedule.part(G) == 0, bias, 0.0)
            finished += (piece,)
        schedule.release_factors(turn, G)
        return finished


@gluon.jit
def _cut(piece: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """Chunks of columns, in order. No value leaves its register."""
    half: gl.constexpr = piece.shape[1] // 2
    if half < G.chunk:
        return (gl.convert_layout(piece, piece_layout(G.chunk, 1024 // G.bk), assert_trivial=True),)
    else:
        left, right = piece.reshape([64, 2, half]).permute([0, 2, 1]).split()
        return _cut(left, G) + _cut(right, G)


@gluon.jit
def store_by_tma(
    pieces: gl.tuple, corner: gl.tuple, output: Output, CONSUMER: gl.constexpr, G: gl.constexpr
) -> None:
    """The stores drain while the next tile is summed."""
    batch, x_row, w_row = corner
    first: gl.constexpr = CONSUMER * G.buffers
    chunks: gl.tuple = ()
    for wave in gl.static_range(len(pieces)):
        chunks += _cut(pieces[wave], G)
    # With a buffer for every chunk, one wait and one fence serve them all.
    group: gl.constexpr = G.buffers if G.buffers == len(chunks) else 1
    for start in gl.static_range(0, len(chunks), group):
        tma.store_wait(G.buffers - group)
        debug_barrier()
        for index in gl.static_range(start, start + group):
            buffer = output.staging.index(first + index % G.buffers)
            (buffer.permute((1, 0)) if G.swap else buffer).store(chunks[index].to(buffer.dtype))
        fence_async_shared()
        debug_barrier()
        for index in gl.static_range(start, start + group):
            row = 64 * (CONSUMER * len(pieces) + index * G.chunk // G.width)
            column = index * G.chunk % G.width
            place = [batch, x_row + (column if G.swap else row), w_row + (row if G.swap else column)]
            _async_store(output.descriptor, place, as_box(output.staging.index(first + index % G.buffers)))


@gluon.jit
def sum_and_store(
    pieces: gl.tuple,
    corner: gl.tuple,
    repeated: gl.tuple,
    sizes: Sizes,
    output: Output,
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
) -> None:
    """Each part leaves its sums where its ring was. All then share out the tile and add them up."""
    row_bytes: gl.constexpr = 4 if G.swap else 4 * G.pitch
    column_bytes: gl.constexpr = 4 * G.pitch if G.swap else 4
    ptx.sync_threads(128 * G.consumers)
    for wave in gl.static_range(G.waves):
        start = ptx.shared_start() + 64 * (CONSUMER * G.waves + wave) * row_bytes
        ptx.write_piece(start, pieces[wave], row_bytes, column_bytes)
    if G.split == 1:
        ptx.sync_threads(128 * G.consumers)
    schedule.await_partials(G, PUBLISH=True)

    batch, x_row, w_row = corner
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [32, 1], [4, 1], [1, 0])
    group: gl.constexpr = _quads_in_flight(G)
    lanes = gl.arange(0, 4, gl.SliceLayout(0, layout))[None, :]
    quads = gl.minimum(G.bm, sizes.m - x_row) * (G.bn // 4)
    out = output.pointer + batch.to(gl.int64) * output.batch_stride
    turn = schedule.part(G) * G.consumers + CONSUMER
    for first in range(turn * group, quads, G.split * G.consumers * group):
        quad = first + gl.arange(0, group, gl.SliceLayout(1, layout))[:, None]
        within = gl.minimum(quad, quads - 1)
        row, column = within // (G.bn // 4), within % (G.bn // 4) * 4
        address = ptx.shared_start() + 4 * (row * G.pitch + column + lanes)
        total = ptx.read_quads(address, False)
        # Each block starts with its own neighbour, so that all do not ask the same one at once.
        for other in gl.static_range(1, G.split):
            rank = (schedule.part(G) + other) % G.split * schedule.mates(G) + schedule.mate(G)
            total += ptx.read_quads(ptx.in_block(address, rank), True)
        # A neighbour adds the parts of a repeated result in another order.
        is_own = (row >= repeated[0]) & (column >= repeated[1])
        mask = (quad < quads) & (w_row + column < sizes.n) & is_own
        gl.store(out + (x_row + row).to(gl.int64) * output.row_stride + (w_row + column + lanes), total, mask)


@gluon.constexpr_function
def _quads_in_flight(G: Any) -> int:
    """Enough to hide a remote read, and few enough that every warpgroup of the cluster gets as many."""
    each = G.bm * G.bn // (4 * 128 * G.consumers * G.split)
    return 128 * (4 if each >= 4 and G.split in (1, 2, 4) else 2 if each >= 2 else 1)
