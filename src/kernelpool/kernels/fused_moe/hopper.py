"""Sort, two persistent Hopper GEMMs and a sum, for weights that are packed along K."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, ints, launch, members, next_pow2
from kernelpool.kernels.fused_moe.hopper_projection import hopper_projection
from kernelpool.kernels.fused_moe.hopper_ring import CONSUMERS, SLAB
from kernelpool.kernels.fused_moe.kind import Kind
from kernelpool.kernels.fused_moe.routing import MOST_BANDS
from kernelpool.kernels.fused_moe.stages import (
    BESIDE_REGISTERS,
    PAIRS,
    Projection,
    slots_for,
    sorted_manifest,
    summing,
)
from kernelpool.manifest import Arg, Launch, Manifest, TensorMap
from kernelpool.ops.schemas.fused_moe import Moe
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target, shared_limit

_ROW_BYTES = 128  # of K in each step
_SLAB_ROWS = CONSUMERS.value * SLAB.value  # when each consumer has one slab
_SPARE_BYTES = 10 << 10  # of shared memory: the barriers, and Triton's for transposing


def kernel(
    kind: str,
    slots: int,
    head: int,
    tail: int = 0,
    slabs2: int = 1,
    ahead1: int = 128,
    ahead2: int = 128,
    once: int = 1,
    band: int = 0,
    discard: int = 1,
) -> Manifest:
    """Tiles of `head` + `tail` pairs. Each block prefetches `ahead` KiB of weights before it waits.

    With `band`, the sum follows the second projection at a distance of about that many MiB of its output.
    """
    parsed = Kind.parse(kind)
    # TMA sees MXFP4 as 32-bit words, each of four stored bytes.
    seen_as, stored = ("int32", 4) if parsed.reordered else (parsed.q, 1)
    bk = int(_ROW_BYTES / parsed.w_bytes)
    bn2 = slabs2 * _SLAB_ROWS
    strips = f"max({band << 20} // ({2 * bn2} * {PAIRS}), cdiv(d, {bn2 * MOST_BANDS.value}), 1)"
    bands = (
        members("bands", [Arg("done", "*int32", "done"), *ints(strips=strips, width=f"{bn2} * {strips}")])
        if band
        else []
    )

    def project(projection: Projection, args: list[Arg]) -> Launch:
        w, is_first = projection.w, projection.is_first
        slabs, ahead, beside = (2, ahead1, []) if is_first else (slabs2, ahead2, bands)
        bn = slabs * _SLAB_ROWS
        expert, row, length = (f"({w}.{fact} // {stored})" for fact in ("stride0", "stride1", "size2"))
        shape, strides = ("e", f"{w}.size1", length), (expert, row)
        if is_first and parsed.interleaved:
            shape, strides = ("e", "i", f"{row} + {length}"), (expert, f"2 * {row}")
        boxes = TensorMap(
            seen_as, shape, strides, (1, bn // 4, _ROW_BYTES // DTYPE_BYTES[seen_as]), _ROW_BYTES
        )
        steps = (ahead << 10) // (bn * _ROW_BYTES)
        loads = ints(
            w_row=row,
            experts="e",
            once=f"{once} if {PAIRS} <= {head + tail} * max(e, mask) else 0",
            ahead=f"{steps} if {PAIRS} >= {2 * is_first} * max(e, mask) else 0",
        )
        room = shared_limit("sm_90") - _SPARE_BYTES
        stages = min(room // (bn * _ROW_BYTES + (head + tail) * bk * DTYPE_BYTES[parsed.a_dtype]), 8)
        registers = _consumer_registers(parsed, slabs, head + tail)
        tiles = {"HEAD": head, "TAIL": tail, "SLABS": slabs, "STAGES": stages, "REGISTERS": registers}
        return launch(
            hopper_projection,
            [f"min(cus, {PAIRS} * {projection.strips(bn)})"],
            [Arg("w", "tensormap", w, tensor_map=boxes), *args, *members("loads", loads), *beside],
            {**projection.constants, **tiles},
            dependent=True,
            maxnreg=_block_registers(registers),
        )

    requires = [] if parsed.reordered else [f"d % {bk} == 0", f"i % {bk} == 0"]
    requires += ["x.span < 1 << 31", f"max(t * (d + 256), {PAIRS} * (i + 256)) < 1 << 31"]
    requires += [f"{w}.stride0 >= {w}.size1 * {w}.stride1 and {w}.stride1 >= {w}.size2" for w in ("w1", "w2")]
    requires += ["not interleaved"] * parsed.block
    requires += [f"d % {bn2} == 0"] * bool(band)
    free = 512 - 3 * _block_registers(_consumer_registers(parsed, slabs2, head + tail))
    total = summing(
        parsed, slots, bands, blocks=min(max(free // BESIDE_REGISTERS, 1), 2), discard=bool(discard)
    )
    return sorted_manifest(parsed, head + tail, project, total, requires)


def _consumer_registers(kind: Kind, slabs: int, pairs: int) -> int:
    """No more than it needs, so that the next launch can start beside this one."""
    if kind.reordered:
        return 216
    vectors = slabs + (kind.q == "fp8") + kind.block  # the sums, a step's product, and its scales
    return min(max(-(-(vectors * pairs // 2 + 40) // 8) * 8, 96), 232)


def _block_registers(consumer: int) -> int:
    """The mean over the three warpgroups. The loader has what the consumers leave."""
    return min(-(-(2 * consumer + 56) // 24) * 8, 168)


def space(problem: Moe, target: Target) -> Iterator[Parameters]:
    kind = Kind.of(problem, target, reordered=problem.q == "mxfp4")
    if kind.layout != "packed" or kind.decode or (kind.reordered and kind.a_dtype != "bf16"):
        return
    head = min(max(next_pow2(problem.crowd), 16), 64 if kind.block or kind.reordered else 128)
    tail = 0 if problem.crowd <= head or kind.reordered else 16 if kind.q == "fp8" and not kind.block else 32
    usual = {"kind": str(kind), "slots": slots_for(problem.top), "head": head, "tail": tail}
    usual["slabs2"] = 2 if kind.reordered and head > 32 else 1
    for changes in (
        {},
        {"slabs2": 2},
        {"discard": 0},
        {"once": 0},
        {"ahead1": 0},
        {"ahead2": 0},
        {"ahead1": 192, "ahead2": 192},
    ):
        yield usual | changes
    activations, outputs = problem.pairs * problem.i * kind.w_bytes, 2 * problem.pairs * problem.d
    if activations < 13 << 20 and outputs > 8 << 20:
        for changes in (
            {"band": 4},
            {"band": 16},
            {"band": 8},
            {"band": 2},
            {"band": 4, "discard": 0},
            {"band": 4, "once": 0},
        ):
            yield usual | changes
