"""Sort, two persistent Hopper GEMMs and a sum, for weights that are packed along K."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, ints, launch, members, next_pow2
from kernelpool.kernels.fused_moe.hopper_projection import hopper_projection
from kernelpool.kernels.fused_moe.hopper_ring import CONSUMERS, SLAB
from kernelpool.kernels.fused_moe.kind import Kind
from kernelpool.kernels.fused_moe.routing import MOST_BANDS
from kernelpool.kernels.fused_moe.stages import (
    PAIRS,
    Projection,
    slots_for,
    sorted_manifest,
    summing,
)
from kernelpool.manifest import Arg, Launch, Manifest, TensorMap
from kernelpool.manifest.model import Constant
from kernelpool.ops.schemas.fused_moe import Moe
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target, shared_limit

_ROW_BYTES = 128  # of K in each step
_SLAB_ROWS = CONSUMERS.value * SLAB.value  # when each consumer has one slab
_AHEAD_BYTES = 128 << 10  # of weights that a block prefetches before it waits
_SPARE_BYTES = 10 << 10  # of shared memory: the barriers, and Triton's for transposing


def kernel(
    kind: str,
    slots: int,
    head: int,
    tail: int = 0,
    slabs1: int = 2,
    slabs2: int = 1,
    staged: int = 0,
    once: int = 3,
    band: int = 0,
    blocks: int = 2,
    discard: int = 0,
) -> Manifest:
    """Tiles of `head` + `tail` pairs. Bits 0 and 1 of `once` have each projection's weights leave L2 first.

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
        slabs, beside = (slabs1, []) if is_first else (slabs2, bands)
        bn = slabs * _SLAB_ROWS
        expert, row, length = (f"({w}.{fact} // {stored})" for fact in ("stride0", "stride1", "size2"))
        shape, strides = ("e", f"{w}.size1", length), (expert, row)
        if is_first and parsed.interleaved:
            shape, strides = ("e", "i", f"{row} + {length}"), (expert, f"2 * {row}")
        box = 8 if is_first and parsed.gated and slabs == 1 else bn // 4
        boxes = TensorMap(seen_as, shape, strides, (1, box, _ROW_BYTES // DTYPE_BYTES[seen_as]), _ROW_BYTES)
        steps = _AHEAD_BYTES // (bn * _ROW_BYTES)
        loads = ints(
            w_row=row,
            experts="e",
            once=f"{once >> (not is_first) & 1} if {PAIRS} <= {head + tail} * max(e, mask) else 0",
            ahead=f"{steps} if {PAIRS} >= {projection.pick('2 * max(e, mask)', '128')} else 0",
        )
        room = shared_limit("sm_90") - _SPARE_BYTES
        stages = min(room // (bn * _ROW_BYTES + (head + tail) * bk * DTYPE_BYTES[parsed.a_dtype]), 8)
        registers = _consumer_registers(parsed, slabs, head + tail, staged)
        constants: dict[str, Constant] = {
            "head": head,
            "tail": tail,
            "slabs": slabs,
            "stages": stages,
            "registers": registers,
        }
        constants |= {
            "staged": staged,
            **{name.lower(): value for name, value in projection.constants.items()},
        }
        return launch(
            hopper_projection,
            [f"min(cus, {PAIRS} * {projection.strips(bn)})"],
            [Arg("w", "tensormap", w, tensor_map=boxes), *args, *members("loads", loads), *beside],
            {f"C.{name}": value for name, value in constants.items()},
            dependent=True,
            maxnreg=_block_registers(registers),
        )

    requires = [] if parsed.reordered else [f"d % {bk} == 0", f"i % {bk} == 0"]
    requires += ["x.span < 1 << 31", f"max(t * (d + 256), {PAIRS} * (i + 256)) < 1 << 31"]
    requires += [f"{w}.stride0 >= {w}.size1 * {w}.stride1 and {w}.stride1 >= {w}.size2" for w in ("w1", "w2")]
    requires += ["not interleaved", f"{slabs1} == 2"] * parsed.block
    requires += [f"d % {bn2} == 0"] * bool(band)
    free = 512 - 3 * _block_registers(_consumer_registers(parsed, slabs2, head + tail, staged))
    registers = min(free // blocks // 8 * 8, 96)
    total = summing(parsed, slots, bands, blocks=blocks, registers=registers, discard=bool(discard))
    return sorted_manifest(parsed, head + tail, project, total, requires)


def _consumer_registers(kind: Kind, slabs: int, pairs: int, staged: int) -> int:
    """No more than it needs, so that the next launch can start beside this one."""
    if kind.reordered:
        return 216
    vectors = slabs + (kind.q == "fp8") + kind.block  # the sums, a step's product, and its scales
    return min(max(-(-(vectors * pairs // 2 + 16 * slabs * staged + 40) // 8) * 8, 96), 232)


def _block_registers(consumer: int) -> int:
    """The mean over the three warpgroups. The loader has what the consumers leave."""
    return min(-(-(2 * consumer + 56) // 24) * 8, 168)


def space(problem: Moe, target: Target) -> Iterator[Parameters]:
    kind = Kind.of(problem, target, reordered=problem.q == "mxfp4")
    if kind.layout != "packed" or kind.decode or (kind.reordered and kind.a_dtype != "bf16"):
        return
    head = min(max(next_pow2(problem.crowd), 16), 64 if kind.block or kind.reordered else 128)
    is_narrow = kind.q == "fp8" and not kind.block  # two slabs and a step's product leave few registers
    tail = 0 if problem.crowd <= head or kind.reordered else 16 if is_narrow else 32
    if kind.reordered and problem.pairs <= 28 * problem.e:
        head = min(head, 32)
    activations, outputs = problem.pairs * problem.i * kind.w_bytes, 2 * problem.pairs * problem.d
    usual: Parameters = {"kind": str(kind), "slots": slots_for(problem.top), "head": head, "tail": tail}
    usual |= {
        "slabs2": 2 if kind.reordered and head > 32 else 1,
        "discard": int(4 << 20 < outputs < 32 << 20),
    }
    variants: list[Parameters] = [{}, {"once": 0}, {"once": 1}, {"discard": 1 - usual["discard"]}]
    if not kind.block and usual["slabs2"] == 1:
        variants += [{"slabs1": 1, "tail": tail and 32}, {"slabs1": 1, "tail": tail and 32, "once": 0}]
    if tail and not kind.block:
        variants += [{"staged": 1, "slabs1": 1, "tail": 32}] + [{"staged": 1}] * (not is_narrow)
    if problem.crowd > 2 * head and tail:
        variants += [{"tail": 0}, {"tail": 0, "slabs2": 2}]
    if activations < 13 << 20 and outputs > 32 << 20:
        variants += [
            {"band": 8, "discard": 1},
            {"band": 4, "discard": 1},
            {"band": 8, "discard": 1, "blocks": 1},
            {"band": 8, "discard": 1, "blocks": 1, "once": 2},
            {"band": 8, "discard": 0},
            {"band": 8, "discard": 1, "once": 2},
        ]
    yield from (usual | changes for changes in variants)
