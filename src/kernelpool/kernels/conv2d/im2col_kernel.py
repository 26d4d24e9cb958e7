"""The kernel of `im2col.py`: Hopper's GEMM with other loading warps. A step is 64 channels of one tap."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kernelpool.kernels.common.hopper import ptx, schedule
from kernelpool.kernels.common.hopper.consumers import consume
from kernelpool.kernels.common.hopper.epilogue import Output
from kernelpool.kernels.common.hopper.kernel import allocate, parse_geometry, worker_registers, worker_warps
from kernelpool.kernels.common.hopper.producers import Scales, load_factors
from kernelpool.kernels.common.hopper.ring import (
    ROW_BYTES,
    Ring,
    advance,
    await_room,
    full,
    start,
)
from kernelpool.kernels.common.hopper.schedule import Sizes
from kernelpool.kernels.conv2d.pixels import locate, source
from kernelpool.kernels.conv2d.prefetch import fetch_ahead


@gluon.jit
def im2col_gemm(
    # `ptx.tensor_map` finds these three by their position and this function's name.
    w_map: tma.tensor_descriptor,  # [taps, K, C]
    out_map: tma.tensor_descriptor,  # [1, pixels, K]
    x_map: tma.tensor_descriptor,  # [N, H, W, C]
    x: gl.tensor,
    w: gl.tensor,
    out: gl.tensor,
    out_stride1: gl.tensor,
    sizes: gl.tuple,  # the fields of `Sizes`
    rows: gl.tuple,
    columns: gl.tuple,
    tap_steps: gl.tensor,
    ahead: gl.tuple,
    w_ahead: gl.tuple,
    GEOMETRY: gl.constexpr,
    DEPENDENT: gl.constexpr,
    bias: gl.tensor = 0,
) -> None:
    G: gl.constexpr = parse_geometry(GEOMETRY)
    ptx.prefetch_maps("im2col_gemm", 3)
    fetch_ahead(w, w_ahead, DEPENDENT)
    fetch_ahead(x, ahead, DEPENDENT)
    ring, staging = allocate(w_map.dtype, out_map, G)
    output = Output(out_map, staging, out, 0, out_stride1)
    schedule.init_barriers(G)
    gl.warp_specialize(
        [
            (consume, (sizes, ring, output, 0, G)),
            (load_factors, (sizes, (), (), Scales(bias, 0, 1, 0), G)),
            (_load_filters, (sizes, ring, tap_steps, G)),
            (_load_windows, (sizes, ring, tap_steps, rows, columns, G)),
            (consume, (sizes, ring, output, 1, G)),
            (consume, (sizes, ring, output, 2, G)),
        ][: 3 + G.consumers],
        worker_warps(G),
        worker_registers(G),
    )


@gluon.jit
def _load_filters(sizes: Sizes, ring: Ring, tap_steps: gl.tensor, G: gl.constexpr) -> None:
    """This warp also tells each stage's barrier how many bytes to expect, of both operands."""
    schedule.enter(G)
    first_step, last_step = schedule.steps(sizes, G)
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    w_map, cursor = ptx.tensor_map("im2col_gemm", 0), start(True)
    mine = schedule.mate(G) % G.share_w * (G.bn // G.share_w)
    gdc_wait()
    for tile in range(first_tile, last_tile, stride):
        first_filter = schedule.corner(tile, sizes, G)[0][2] + mine
        tap, part = first_step // tap_steps, first_step % tap_steps
        for _ in range(first_step, last_step):
            stage = await_room(cursor)
            ptx.expect(full(stage), (schedule.height(tile, sizes, G) + G.bn) * ROW_BYTES)
            to = (ring.left_address(stage) if G.swap else ring.right_address(stage)) + mine * ROW_BYTES
            for row in gl.static_range(0, G.bn // G.share_w, G.w_box):
                place, team = (part * G.bk, first_filter + row, tap), schedule.part(G) * G.share_w
                ptx.load_box(to + row * ROW_BYTES, w_map, place, False, full(stage), team, G.share_w)
            cursor = advance(cursor, ring.stages)
            tap, part = _count(tap, part, True, tap_steps)
    gdc_launch_dependents()
    schedule.await_partials(G)
    schedule.leave(G)


@gluon.jit
def _load_windows(
    sizes: Sizes, ring: Ring, tap_steps: gl.tensor, rows: gl.tuple, columns: gl.tuple, G: gl.constexpr
) -> None:
    schedule.enter(G)
    first_step, last_step = schedule.steps(sizes, G)
    first_tile, last_tile, stride = schedule.tiles(sizes, G)
    x_map, cursor = ptx.tensor_map("im2col_gemm", 2), start(True)
    BOX: gl.constexpr = G.bm // G.share_x // (1 + G.halves)
    mine = schedule.mate(G) % G.share_x * BOX
    gdc_wait()
    for tile in range(first_tile, last_tile, stride):
        first_pixel = schedule.corner(tile, sizes, G)[0][1] + mine
        upper, lower = _window(first_pixel, rows, columns), _window(first_pixel + G.bm // 2, rows, columns)
        tap, part = first_step // tap_steps, first_step % tap_steps
        down, across = tap // columns.taps, tap % columns.taps
        for _ in range(first_step, last_step):
            stage = await_room(cursor)
            to = (ring.right_address(stage) if G.swap else ring.left_address(stage)) + mine * ROW_BYTES
            within = part * G.bk, across * columns.dilation, down * rows.dilation
            _load_pixels(to, x_map, upper, within, full(stage), G)
            if G.halves and tile < sizes.whole:
                _load_pixels(to + G.bm // 2 * ROW_BYTES, x_map, lower, within, full(stage), G)
            cursor = advance(cursor, ring.stages)
            ends_tap = part + 1 == tap_steps
            part = gl.where(ends_tap, 0, part + 1)
            down, across = _count(down, across, ends_tap, columns.taps)
    schedule.await_partials(G)
    schedule.leave(G)


@gluon.jit
def _window(pixel: gl.tensor, rows: gl.tuple, columns: gl.tuple) -> gl.tuple:
    """The column, row and image at which an output pixel's filter starts."""
    image, row, column = locate(pixel, rows, columns)
    return source(column, 0, columns), source(row, 0, rows), image


@gluon.jit
def _load_pixels(
    to: gl.tensor, x_map: gl.tensor, window: gl.tuple, within: gl.tuple, barrier: gl.tensor, G: gl.constexpr
) -> None:
    """From a box of windows that starts with this one: the channel, column and row `within` each."""
    channel, across, down = within
    blocks = ((1 << G.share_x) - 1) << schedule.part(G) * G.share_x
    shorts = across.to(gl.int16), down.to(gl.int16), blocks.to(gl.int16)
    ptx.run(_load_text(G.share_x), "=r,r,l,r,r,r,r,r,h,h,h", (to, x_map, barrier, channel) + window + shorts)  # noqa: RUF005


@gluon.jit
def _count(
    high: gl.tensor, low: gl.tensor, is_due: gl.tensor, base: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """The two digits of the next number, if it is due."""
    low += gl.where(is_due, 1, 0)
    return high + (low == base).to(gl.int32), gl.where(low == base, 0, low)


@gluon.constexpr_function
def _load_text(blocks: int) -> str:
    modifier, mask = (".multicast::cluster", ", $10") if blocks > 1 else ("", "")
    copy = f"cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes{modifier}"
    return ptx.elected(f"{copy} [$1], [$2, {{$4, $5, $6, $7}}], [$3], {{$8, $9}}{mask};")
