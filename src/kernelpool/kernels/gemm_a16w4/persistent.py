"""The launches of `persistent_kernel.py`, and the tilings that are worth racing."""

import dataclasses
from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, cdiv, ints, launch, vectorisable
from kernelpool.kernels.common.hopper.ring import BARRIER_BYTES
from kernelpool.kernels.gemm_a16w4.hopper_operands import arranged, matrix_map, words_map, x_in_place
from kernelpool.kernels.gemm_a16w4.operands import MXFP4, Operands, streamable
from kernelpool.kernels.gemm_a16w4.persistent_kernel import persistent_mxfp4
from kernelpool.kernels.gemm_a16w4.persistent_ring import Geometry
from kernelpool.manifest import Arg, Manifest
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.target import Target, shared_limit

_RACED = 7
_WIDEST = {128: 256, 192: 192}  # by bn, the most rows of x whose sums fit the registers
_MOST_STAGES = 12
_SPARE_BYTES = 1024 + 256  # for aligning the ring, and for Triton's warp specialisation
_BAND_BYTES = 12 << 20  # of x, which stays in L2 while w passes by
_LEAST_BAND_ROWS = 2048


def kernel(
    bm: int,
    bn: int,
    share: int = 1,
    repair: int = 0,
    swap: int = 0,
    words: int = 0,
    x: str = "bf16",
    out: str = "bf16",
    bias: int = 0,
    layout: str = "",
) -> Manifest:
    """`swap` exchanges the parts of two MXFP4 operands, so that w is the one to be decoded beforehand."""
    if bm % (64 if swap else 16) or not 0 < bm <= _WIDEST[bn] or share not in (1, 2) or out == "fp32":
        raise ValueError("needs a bm of whole boxes that fits the registers, and a 16-bit output")
    if (
        (repair and (layout or x == MXFP4))
        or (x == "fp16" and not (repair or layout))
        or (swap and x != MXFP4)
    ):
        raise ValueError("these operands cannot be read so")
    operands = Operands(x, out, bias, layout)
    if swap:
        wide, packed, m, n = arranged("w", "uint8", bm, share, reorder=True), "x", "n", "m"
        repair = int(bool(layout))  # reordering puts paired weights in the order of K, and x is plain
    elif x != MXFP4 and (repair or layout):
        wide, packed, m, n = x_in_place(x, bm, share), "w", "m", "n"
    else:
        wide, packed, m, n = arranged("x", operands.x_element, bm, share, reorder=not layout), "w", "m", "n"
    needs = [*operands.conditions, *wide.conditions, *streamable(packed), "w_layout != 'shuffled'"]
    needs += [*vectorisable("out", out, 2), "n % 8 == 0"]
    needs += [f"{packed}_scale.align % 4 == 0", f"{packed}_scale.stride0 % 4 == 0", "k % 128 == 0"] * words
    g, tiles_m, tiles_n = (
        _geometry(bm, bn, share, repair, swap, int(x == "fp16"), words),
        f"cdiv({m}, {bm})",
        f"cdiv({n}, {bn * share})",
    )
    band = f"cdiv(max({_BAND_BYTES // 2} // k, {_LEAST_BAND_ROWS}), {bm})"
    args = [
        wide.tensor_map,
        words_map(packed, bn, 128),
        matrix_map("out_map", "out", out, ("m", "n"), "out.stride0", (64 if swap else bm, 64)),
        Arg("w_scale", "*uint8", f"{packed}_scale"),
        Arg("bias", f"*{out}", "bias" if bias else "0"),
        *ints(m=m, n=n, groups="k // 32", tiles_m=tiles_m, tiles_n=tiles_n, band=f"min({band}, {tiles_m})"),
        # `| 0` hides a value from the compiler's hints, so that one binary serves with and without a bias.
        *ints(has_bias=f"{bias} | 0"),
        *ints(
            wide=True, scale_stride=f"{packed}_scale.stride0", bias_stride="bias.stride0" if bias else "0 | 0"
        ),
    ]
    main = launch(
        persistent_mxfp4,
        [f"min({tiles_m} * {tiles_n}, max(cus // {share}, 1)) * {share}"],
        args,
        {"GEOMETRY": " ".join(map(str, dataclasses.astuple(g)))},
        warps=8,
        dependent=True,
        cluster=[share] if share > 1 else [],
        shared=g.arena_bytes + BARRIER_BYTES.value + 1024,
        maxnreg=_launch_registers(bm, g.consumers),
    )
    return Manifest(requires=tuple(needs), launches=(*wide.launches, main), workspace=wide.workspace)


def _launch_registers(bm: int, consumers: int) -> int:
    """No more than are needed, so that the launch that arranges the next x finds room beside this one."""
    return min(bm // 2 + 56, 65536 // (128 * (consumers + 1)) // 8 * 8)


def _geometry(bm: int, bn: int, share: int, repair: int, swap: int, fp16: int, words: int) -> Geometry:
    consumers, stage_bytes, buffer_bytes = bn // 64, 128 * bm + 64 * bn, 2 * bm * bn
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
        swap=swap,
        fp16=fp16,
        words=words,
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
    swaps = (0, 1) if operands.x == MXFP4 else (0,)
    tilings = [
        {"bm": bm, "bn": bn, "swap": swap, "repair": repair}
        for bn in _WIDEST
        for swap in swaps
        for bm in range(48, _WIDEST[bn] + 1, 16)
        if not (swap and bm % 64)
    ]
    tilings.sort(key=lambda t: _cost(t, problem, target))
    common = operands.parameters
    for rank, t in enumerate(tilings[:4]):
        yield t | common
        if rank < 2:
            yield t | {"share": 2} | common
        if rank < 2 and problem.k % 128 == 0:
            yield t | {"words": 1} | common
        if rank == 0 and repair and operands.x == "bf16":
            yield t | {"repair": 0} | common
    if len(swaps) > 1:
        yield next(t for t in tilings if t["swap"] != tilings[0]["swap"]) | common


def _cost(t: Parameters, problem: Mxfp4Gemm, target: Target) -> float:
    m, n = (problem.n, problem.m) if t["swap"] else (problem.m, problem.n)
    turns = cdiv(cdiv(m, t["bm"]) * cdiv(n, t["bn"]), target.cus)
    step = t["bn"] / 32 * (t["bm"] ** 3 + 80**3) ** (1 / 3)
    arranging = 0 if t["repair"] else m * problem.k / 800
    return turns * (cdiv(problem.k, 64) * step + 400 + t["bm"] * t["bn"] / 50) + arranging
