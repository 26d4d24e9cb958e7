"""The conditions and the launch. Tensors are [B, rows, columns], scales among them; a bias is [N]."""

from kernelpool.kernels.common.describe import ints, launch, members, pointers, tensor_map, vectorisable
from kernelpool.kernels.common.hopper.geometry import PIECE_ROWS, ROW_BYTES, Tiling, geometry_of
from kernelpool.kernels.common.hopper.kernel import hopper_gemm
from kernelpool.kernels.common.matmul.manifest import Operands
from kernelpool.manifest import Arg, Manifest

_BAND_BYTES = 12 << 20  # of x, which stays in L2 while w passes by
_LEAST_BAND_ROWS = 2048


def size_args(m: str, n: str, steps: str, rows: int, columns: int, tiles: str, whole: str) -> list[Arg]:
    """The `schedule.Sizes` for a cluster's tile of so many rows and columns."""
    tiles_m, tiles_n = f"cdiv({m}, {rows})", f"cdiv({n}, {columns})"
    band = f"min(cdiv(max({_BAND_BYTES // ROW_BYTES} // {steps}, {_LEAST_BAND_ROWS}), {rows}), {tiles_m})"
    near, per_band = f"min({band} * {tiles_n}, (1 << 30) // {band})", f"cdiv(1 << 30, {band})"
    counts = ints(m=m, n=n, steps=steps, tiles_m=tiles_m, tiles_n=tiles_n, tiles=tiles, whole=whole)
    return members("sizes", [*counts, *ints(band=band, near=near, per_band=per_band)])


def manifest(operands: Operands, tiling: Tiling, requires: list[str]) -> Manifest:
    g = geometry_of(operands, tiling)
    rows, columns, cluster = g.bm * g.share_w, g.bn * g.share_x, g.split * g.share_x * g.share_w
    steps, tiles_m, tiles_n = f"cdiv(k, {g.bk})", f"cdiv(m, {rows})", f"cdiv(n, {columns})"
    tiles = f"b * {tiles_m} * {tiles_n}"
    clusters = f"min({tiles}, max(cus // {cluster}, 1))" if g.buffers else tiles
    last_round = f"({tiles} % {clusters})"
    halved = f"({last_round} if 2 * {last_round} <= {clusters} else 0)" if g.halves else "0"
    step_bytes = f"min(b * (m + n), {clusters} * {rows + columns}) * {ROW_BYTES * g.split}"
    scales = ["x_scale", "w_scale"] if operands.scales else []
    strides = {f"{name}_stride{axis}": f"{name}.stride{axis}" for name in scales for axis in range(3)}
    out_box = (1, g.chunk, PIECE_ROWS) if g.swap else (1, PIECE_ROWS, g.chunk)
    args = [
        tensor_map("x_map", "x", operands.x, (1, g.x_box, g.bk), ROW_BYTES),
        tensor_map("w_map", "w", operands.x, (1, g.w_box, g.bk), ROW_BYTES),
        tensor_map("out_map", "out", operands.out, out_box, ROW_BYTES),
        *pointers(out=operands.out, bias=operands.bias, **dict.fromkeys(scales, "fp32")),
        *size_args("m", "n", steps, rows, columns, f"{tiles} + {halved}", f"{tiles} - {halved}"),
        # `| 0` hides a value from the compiler's hints, so that one binary serves all.
        *ints(
            ahead=f"{tiling.ahead << 20} // ({step_bytes})",
            early=f"{tiling.early} | 0",
            once=f"{tiling.once} | 0",
        ),
        *ints(wide=True, out_stride0="out.stride0", out_stride1="out.stride1", **strides),
        *(ints(wide=True, bias_stride0="bias.stride0") if operands.bias else []),
    ]
    conditions = [
        *requires,
        *vectorisable("x", operands.x, 3),
        *vectorisable("w", operands.x, 3),
        *vectorisable("out", operands.out, 3),
        "n % 8 == 0",
        "min(x.stride0, x.stride1, w.stride1) > 0",
        f"max(m, n, k, {tiles} * {cluster}) < 1 << 30",
        f"{steps} >= {g.split}",
    ]
    run = launch(
        hopper_gemm,
        [f"{clusters} * {cluster}"],
        args,
        {"GEOMETRY": g.text},
        dependent=True,
        cluster=[cluster] if cluster > 1 else [],
        shared=g.control_bytes,
        enable_fp_fusion=True,
        maxnreg=g.registers,
    )
    return Manifest(requires=tuple(conditions), launches=(run,))
