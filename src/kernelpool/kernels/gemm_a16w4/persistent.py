"""The launches of `persistent_kernel.py`, and the tilings that are worth racing."""

import dataclasses
from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, cdiv, ints, launch, pointers, vectorisable
from kernelpool.kernels.common.hopper.ring import BARRIER_BYTES
from kernelpool.kernels.gemm_a16w4.hopper import matrix_map, x_source
from kernelpool.kernels.gemm_a16w4.operands import MXFP4, Operands, in_words, size_args, strides
from kernelpool.kernels.gemm_a16w4.persistent_kernel import Geometry, persistent_mxfp4
from kernelpool.manifest import Arg, Manifest
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.target import Target, shared_limit

_RACED = 7
_WIDEST = {64: 256, 128: 256, 192: 192}  # by bn, the most rows of x whose sums fit the registers
_MOST_STAGES = 12
_SPARE_BYTES = 1024 + 256  # for aligning the ring, and for Triton's warp specialisation
_BAND_BYTES = 12 << 20  # of x, which stays in L2 while w passes by
_LEAST_BAND_ROWS = 2048


def kernel(
    bm: int,
    bn: int,
    share: int = 1,
    repair: int = 0,
    ahead: int = 8,
    x: str = "bf16",
    out: str = "bf16",
    bias: int = 0,
    layout: str = "",
) -> Manifest:
    """`ahead` steps of w are asked into L2 before the wait."""
    if bm % 16 or not 0 < bm <= _WIDEST[bn] or share not in (1, 2) or out == "fp32":
        raise ValueError("needs a bm that 16 divides and that fits the registers, and a 16-bit output")
    if (repair and (layout or x == MXFP4)) or (x == "fp16" and not (repair or layout)):
        raise ValueError("only plain weights beside 16-bit x are repaired, and beside fp16 they must be")
    operands, g = Operands(x, out, bias, layout), _geometry(bm, bn, share, repair)
    needs = [*operands.conditions, *in_words("w"), "w_scale.stride1 == 1", "w_layout != 'shuffled'"]
    needs += [*vectorisable("x", operands.x_element, 2), *vectorisable("out", out, 2), "n % 8 == 0"]
    tiles_m, tiles_n = f"cdiv(m, {bm})", f"cdiv(n, {bn * share})"
    band = f"cdiv(max({_BAND_BYTES // 2} // k, {_LEAST_BAND_ROWS}), {bm})"
    before, workspace, source, stride = x_source(operands, x != MXFP4 and bool(repair or layout))
    args = [
        matrix_map("x_map", source, "fp16" if x == "fp16" else "bf16", ("m", "k"), stride, (bm // share, 64)),
        matrix_map("w_map", "w", "int32", ("n", "k // 8"), "w.stride0 // 4", (bn, 8)),
        matrix_map("out_map", "out", out, ("m", "n"), "out.stride0", (bm, 64)),
        *pointers(w_scale="uint8"),
        *strides("w_scale", 0),
        *size_args(),
        *ints(tiles_m=tiles_m, tiles_n=tiles_n, band=f"min({band}, {tiles_m})"),
        # `| 0` hides a value from the compiler's hints, so that one binary serves all.
        *ints(ahead=f"{ahead} | 0", has_bias=f"{bias} | 0"),
        *ints(wide=True, bias_stride0="bias.stride0" if bias else "0 | 0"),
        Arg("bias", f"*{out}", "bias" if bias else "0"),
    ]
    main = launch(
        persistent_mxfp4,
        [f"min({tiles_m} * {tiles_n}, max(cus // {share}, 1)) * {share}"],
        args,
        {"GEOMETRY": " ".join(map(str, dataclasses.astuple(g)))},
        dependent=True,
        cluster=[share] if share > 1 else [],
        shared=g.arena_bytes + BARRIER_BYTES.value + 1024,
        maxnreg=_launch_registers(bm, g.consumers),
    )
    return Manifest(requires=tuple(needs), launches=(*before, main), workspace=tuple(workspace))


def _launch_registers(bm: int, consumers: int) -> int:
    """No more than are needed, so that the launch that arranges the next x finds room beside this one."""
    return min(bm // 2 + 56, 65536 // (128 * (consumers + 1)) // 8 * 8)


def _geometry(bm: int, bn: int, share: int, repair: int) -> Geometry:
    consumers, stage_bytes, buffer_bytes = bn // 64, 128 * bm + 32 * bn, 2 * bm * bn
    room = shared_limit("sm_90") - _SPARE_BYTES - buffer_bytes - BARRIER_BYTES.value
    stages = min(room // stage_bytes, _MOST_STAGES)
    producer_registers = 32 if consumers == 3 else 40
    spare = _launch_registers(bm, consumers) * (consumers + 1) - producer_registers
    return Geometry(
        bm=bm,
        bn=bn,
        consumers=consumers,
        stages=stages,
        share_x=share,
        repair=repair,
        stage_bytes=stage_bytes,
        arena_bytes=stages * stage_bytes + buffer_bytes,
        consumer_registers=min(spare // consumers // 8 * 8, 256),
        producer_registers=producer_registers,
    )


def space(problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    operands = Operands.of(problem)
    if not problem.is_streamable or problem.n % 8 or operands.out == "fp32" or problem.m <= 32:
        return
    repair = int(operands.x != MXFP4 and not operands.layout)
    shapes = [(bm, bn) for bn in (128, 192) for bm in (32, 64, *range(96, _WIDEST[bn] + 1, 16))]
    shapes.sort(key=lambda shape: _cost(*shape, problem, target))
    common = operands.parameters
    for rank, (bm, bn) in enumerate(shapes[:4]):
        yield {"bm": bm, "bn": bn, "repair": repair, **common}
        if rank < 2:
            yield {"bm": bm, "bn": bn, "share": 2, "repair": repair, **common}
        if rank == 0:
            yield {"bm": bm, "bn": bn, "repair": repair, "ahead": 0, **common}
            if repair and operands.x == "bf16":
                yield {"bm": bm, "bn": bn, **common}


def _cost(bm: int, bn: int, problem: Mxfp4Gemm, target: Target) -> float:
    turns = cdiv(cdiv(problem.m, bm) * cdiv(problem.n, bn), target.cus)
    step = bn / 32 * (bm**3 + 80**3) ** (1 / 3)
    return turns * (cdiv(problem.k, 64) * step + 400 + bm * bn / 50)
