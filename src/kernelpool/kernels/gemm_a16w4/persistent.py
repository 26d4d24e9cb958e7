"""The launches of `persistent_kernel.py`."""

import dataclasses

from kernelpool.kernels.common.describe import cdiv, ints, launch, pointers, vectorisable
from kernelpool.kernels.common.hopper.geometry import PIECE_ROWS
from kernelpool.kernels.common.hopper.manifest import size_args
from kernelpool.kernels.common.hopper.ring import BARRIER_BYTES
from kernelpool.kernels.common.split_k import counter_workspace
from kernelpool.kernels.gemm_a16w4.hopper_operands import (
    WideOperand,
    arranged,
    matrix_map,
    words_map,
    x_in_place,
)
from kernelpool.kernels.gemm_a16w4.operands import Operands, streamable
from kernelpool.kernels.gemm_a16w4.persistent_kernel import persistent_mxfp4
from kernelpool.kernels.gemm_a16w4.persistent_ring import ALIGNMENT, W_BYTES, Geometry, slot_bytes
from kernelpool.kernels.gemm_a16w4.persistent_space import Tiling, piece_steps, repairs, why_not
from kernelpool.kernels.gemm_a16w4.persistent_sums import swapped_box
from kernelpool.manifest import Arg, Manifest
from kernelpool.target import shared_limit

_MOST_SLOTS = 6
_CONTROL_BYTES = BARRIER_BYTES.value + ALIGNMENT.value
_COMPILER_BYTES = 256  # what Triton may keep in shared memory for its warp specialisation


def persistent_manifest(operands: Operands, t: Tiling) -> Manifest:
    if cause := why_not(t, operands):
        raise ValueError(cause)
    g, wide = _geometry(t, operands), _wide_operand(t, operands)
    out, bias = operands.out, operands.bias
    packed, m, n = ("x", "n", "m") if t.swap else ("w", "m", "n")
    tiles, cluster = f"cdiv({m}, {t.bm}) * cdiv({n}, {t.bn * t.share})", t.share * t.split
    clusters = f"min({tiles}, max(cus // {cluster}, 1))" if g.buffers else tiles
    out_box = (PIECE_ROWS, swapped_box(t.bm // t.split)) if t.swap else (t.bm // t.split, PIECE_ROWS)
    args = [
        wide.tensor_map,
        words_map(packed, t.bn, 2 * W_BYTES.value),
        matrix_map("out_map", "out", out, ("m", "n"), "out.stride0", out_box),
        Arg("w_scale", "*uint8", f"{packed}_scale"),
        Arg("bias", f"*{out}", "bias" if bias else "0"),
        *size_args(m, n, "cdiv(k, 64)", t.bm, t.bn * t.share, tiles, tiles),
        *ints(groups="k // 32"),
        *ints(wide=True, scale_stride=f"{packed}_scale.stride0"),
        # `| 0` hides a value from the compiler's hints, so that one binary serves with and without a bias.
        *ints(has_bias=f"{bias} | 0"),
        *ints(wide=True, bias_stride="bias.stride0" if bias else "0 | 0"),
    ]
    needs, workspace = [f"cdiv(k, 64) >= {t.split + t.pieces}"], wide.workspace
    if t.pieces:
        helped = f"({tiles} % cus)"
        clusters = f"min({tiles} + {helped} * {t.pieces}, cus)"
        workspace += counter_workspace(f"max({helped}, 1)", t.pieces, t.bm * t.bn)
        args += pointers(partials="fp32", counters="int32")
        args += ints(first_helped=f"{tiles} - {helped}", piece_steps=piece_steps(t, helped))
    main = launch(
        persistent_mxfp4,
        [f"{clusters} * {cluster}"],
        args,
        {"GEOMETRY": " ".join(map(str, dataclasses.astuple(g)))},
        warps=8,
        dependent=True,
        cluster=[cluster] if cluster > 1 else [],
        shared=g.arena_bytes + _CONTROL_BYTES,
        maxnreg=_launch_registers(t.bm, g.consumers),
    )
    needs += [*operands.conditions, *wide.conditions, *streamable(packed), "w_layout != 'shuffled'"]
    needs += [*vectorisable("out", out, 2), "n % 8 == 0"]
    return Manifest(requires=tuple(needs), launches=(*wide.launches, main), workspace=workspace)


def _wide_operand(t: Tiling, operands: Operands) -> WideOperand:
    if t.swap:
        return arranged("w", "uint8", t.bm, t.share, reorder=True)
    if operands.x_element == "uint8":
        return arranged("x", "uint8", t.bm, t.share, reorder=not operands.layout)
    return x_in_place(operands.x, t.bm, t.share)


def _launch_registers(bm: int, consumers: int) -> int:
    """No more than are needed, so that the launch that decodes the next x finds room beside this one."""
    return min(cdiv(bm, 16) * 8 + 56, 65536 // (128 * (consumers + 1)) // 8 * 8)


def _geometry(t: Tiling, operands: Operands) -> Geometry:
    consumers, buffer_bytes = t.bn // PIECE_ROWS, 2 * t.bm * t.bn
    room = shared_limit("sm_90") - _CONTROL_BYTES - _COMPILER_BYTES - buffer_bytes
    slots = min(room // slot_bytes(t.bm, t.bn), _MOST_SLOTS)
    producer_registers = 32 if consumers == 3 else 40
    spare = _launch_registers(t.bm, consumers) * (consumers + 1) - producer_registers
    return Geometry(
        bm=t.bm,
        bn=t.bn,
        share_x=t.share,
        split=t.split,
        pieces=t.pieces,
        repair=int(repairs(t, operands)),
        swap=t.swap,
        fp16=int(operands.x == "fp16"),
        buffers=int(t.split == 1),
        consumers=consumers,
        stages=2 * slots,
        arena_bytes=slots * slot_bytes(t.bm, t.bn) + buffer_bytes,
        consumer_registers=spare // consumers // 8 * 8,
        producer_registers=producer_registers,
    )
