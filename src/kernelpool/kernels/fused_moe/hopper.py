"""Sort, two persistent Hopper GEMMs and a sum, for weights that are packed along K."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, cdiv, ints, launch, members, next_pow2
from kernelpool.kernels.common.hopper.ring import BARRIER_BYTES
from kernelpool.kernels.fused_moe.hopper_projection import hopper_projection
from kernelpool.kernels.fused_moe.hopper_ring import CONSUMERS, FIRST_SLAB_SCALE, LOADERS, SLAB
from kernelpool.kernels.fused_moe.kind import Kind
from kernelpool.kernels.fused_moe.routing import MOST_BANDS
from kernelpool.kernels.fused_moe.stages import LISTED, PAIRS, Projection, slots_for, sorted_manifest, summing
from kernelpool.manifest import Arg, Launch, Manifest, TensorMap
from kernelpool.manifest.model import Constant
from kernelpool.ops.schemas.fused_moe import Moe
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target, shared_limit

_ROW_BYTES = 128  # of the weights' K in each step
_SLAB_ROWS = CONSUMERS.value * SLAB.value  # when each consumer has one slab
_AHEAD_BYTES = 128 << 10  # of weights that a block prefetches before it waits
_SPARE_BYTES = 10 << 10  # of shared memory: the barriers, and Triton's for transposing
_KEPT_BYTES = 32 << 20  # about what stays in L2 between two launches


def kernel(
    kind: str,
    slots: int,
    head: int,
    tail: int = 0,
    slabs1: int = 1,
    slabs2: int = 1,
    once2: int = 1,
    band: int = 0,
    blocks: int = 1,
    discard: int = 0,
) -> Manifest:
    """Tiles of `head` + `tail` pairs, with `slabs` of weights for each consumer in each projection.

    Weights that are read once leave L2 first, though w2 only with `once2`. With `band`, `blocks` on each SM
    sum beside the second projection, that many MiB of its output at a time. `discard` then drops that output.
    """
    parsed, bn2 = Kind.parse(kind), slabs2 * _SLAB_ROWS
    strips = f"max({band << 20} // ({2 * bn2} * {PAIRS}), cdiv(d, {bn2 * MOST_BANDS.value}), 1)"
    banding = [Arg("done", "*int32", "done"), *ints(strips=strips, width=f"{bn2} * {strips}")]
    bands = members("bands", banding) if band else []

    def project(projection: Projection, args: list[Arg]) -> Launch:
        if projection.is_first:
            return _launch(projection, args, head, tail, slabs1, once=1)
        return _launch(projection, [*args, *bands], head, tail, slabs2, once2)

    bk = int(_ROW_BYTES / parsed.w_bytes)
    requires = [f"d % {bk} == 0", f"i % {bk} == 0"] * parsed.block
    # TMA gives zeros beyond a row, but an interleaved gate row is followed by whatever pads it.
    requires += [f"d % {bk} == 0"] * (parsed.interleaved and not parsed.reordered)
    requires += ["x.span < 1 << 31", f"max(t * (d + 256), {PAIRS} * (i + 256)) < 1 << 31"]
    requires += [f"{w}.stride0 >= {w}.size1 * {w}.stride1 and {w}.stride1 >= {w}.size2" for w in ("w1", "w2")]
    requires += ["not interleaved", f"{slabs1} == 2"] * parsed.block  # so that a slab has one scale
    requires += [f"{head + tail} <= {FIRST_SLAB_SCALE.value}"] * parsed.block
    requires += [f"d % {bn2} == 0"] * bool(band)
    free = 512 - 3 * _registers(parsed, head, tail, slabs2)[1]
    registers = min(free // blocks // 8 * 8, 96)
    total = summing(parsed, slots, bands, blocks=blocks, registers=registers, discard=bool(discard))
    return sorted_manifest(parsed, head + tail, project, total, requires)


def _launch(projection: Projection, args: list[Arg], head: int, tail: int, slabs: int, once: int) -> Launch:
    kind, w, bn = projection.kind, projection.w, slabs * _SLAB_ROWS
    seen_as, stored = ("int32", 4) if kind.reordered else (kind.q, 1)  # TMA sees MXFP4 as words of 4 bytes
    expert, row, length = (f"({w}.{fact} // {stored})" for fact in ("stride0", "stride1", "size2"))
    shape, strides = ("e", f"{w}.size1", length), (expert, row)
    if projection.is_first and kind.interleaved:
        shape, strides = ("e", "i", f"{row} + {length}"), (expert, f"2 * {row}")
    rows = 8 if projection.is_first and kind.gated and slabs == 1 else bn // 4
    boxes = TensorMap(seen_as, shape, strides, (1, rows, _ROW_BYTES // DTYPE_BYTES[seen_as]), _ROW_BYTES)
    worth_prefetching = projection.pick(f"2 * {LISTED}", "128")  # the first guesses that no expert is idle
    loads = ints(
        w_row=row,
        experts="e",
        once=f"{once} if {PAIRS} <= {head + tail} * {LISTED} else 0",
        ahead=f"{_AHEAD_BYTES // (bn * _ROW_BYTES)} if {PAIRS} >= {worth_prefetching} else 0",
    )
    stage = (bn + (head + tail) * int(DTYPE_BYTES[kind.a_dtype] / kind.w_bytes)) * _ROW_BYTES
    stages = min((shared_limit("sm_90") - _SPARE_BYTES) // stage, 8)
    consumer, block = _registers(kind, head, tail, slabs)
    constants: dict[str, Constant] = {name.lower(): value for name, value in projection.constants.items()}
    constants |= {"head": head, "tail": tail, "slabs": slabs, "stages": stages, "registers": consumer}
    return launch(
        hopper_projection,
        [f"min(cus, {PAIRS} * {projection.strips(bn)})"],
        [Arg("w", "tensormap", w, tensor_map=boxes), *args, *members("loads", loads)],
        {f"C.{name}": value for name, value in constants.items()},
        dependent=True,
        shared=BARRIER_BYTES.value + stages * 4 * LOADERS.value * kind.block,
        enable_fp_fusion=True,
        maxnreg=block,
    )


def _registers(kind: Kind, head: int, tail: int, slabs: int) -> tuple[int, int]:
    """A consumer's, and the block's mean. They are few, so that the next launch can start beside this one."""
    vectors = slabs + (kind.q == "fp8") + kind.block  # the sums, a step's product, and its scales
    least = 120 if head == 128 else 96  # ptxas wants room for one wgmma within the mean, too
    consumer = 216 if kind.reordered else min(max(8 * cdiv(vectors * (head + tail) // 2 + 40, 8), least), 232)
    return consumer, min(8 * cdiv(2 * consumer + 56, 24), 168)  # the loader has what the consumers leave


def space(problem: Moe, target: Target) -> Iterator[Parameters]:
    kind = Kind.of(problem, target, reordered=problem.q == "mxfp4")
    if kind.layout != "packed" or kind.decode or (kind.reordered and kind.a_dtype != "bf16"):
        return
    head = min(max(next_pow2(problem.crowd), 16), 64 if kind.block or kind.reordered else 128)
    if kind.reordered and problem.pairs <= 28 * problem.e:
        head = min(head, 32)
    tail = 0 if problem.crowd <= head or kind.reordered else 32
    outputs = 2 * problem.pairs * problem.d
    shared: Parameters = {"kind": str(kind), "slots": slots_for(problem.top), "head": head}
    shared["discard"] = int(4 << 20 < outputs < _KEPT_BYTES)

    # One slab is best while memory is the limit, and two once the matrix unit is.
    wide = shared | {"slabs1": 2, "slabs2": 2}
    if kind.reordered and head > 32:  # a step's activations would dwarf one slab
        yield from (wide, wide | {"once2": 0})
        return
    narrow = shared | {"tail": tail, "slabs1": 2 if kind.block else 1}
    mixed = narrow | {
        "slabs1": 2,
        "tail": min(tail, 16) if kind.q == "fp8" else tail,
    }  # for want of registers
    choices = [narrow, narrow | {"once2": 0}, narrow | {"discard": 1 - narrow["discard"]}, mixed]
    choices.insert(0 if problem.crowd > 2 * (head + tail) else len(choices), wide)
    # Each band reads all of h again, and the sum keeps up only with small tiles.
    fits_l2 = problem.pairs * problem.i * kind.w_bytes < 6 << 20
    if fits_l2 and outputs > _KEPT_BYTES and problem.crowd <= head + tail <= 96 and not kind.reordered:
        beside = narrow | {"band": 8, "discard": 1}
        choices = [beside, beside | {"blocks": 2}, beside | {"band": 4}, *choices]
    yield from choices
