"""Sort, two persistent Hopper GEMMs and a sum, for weights that are packed along K."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelpool.kernels.common.describe import Parameters, cdiv, ints, launch, members, next_pow2
from kernelpool.kernels.common.hopper.geometry import ROW_BYTES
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

_LANE_REGISTERS = 512  # an SM's, for each thread of a warpgroup
_AHEAD_BYTES = 128 << 10  # of weights that a block prefetches before it waits
_SPARE_BYTES = 10 << 10  # of shared memory: the barriers, block scales, and Triton's for transposing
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
    parsed = Kind.parse(kind)
    first = _Tile(parsed, head, tail, slabs1, has_erf=parsed.act == "gelu")
    second = _Tile(parsed, head, tail, slabs2)
    bands = _bands(band, second.rows) if band else []

    def project(projection: Projection, args: list[Arg]) -> Launch:
        if projection.is_first:
            return _launch(projection, args, first, once=1)
        return _launch(projection, [*args, *bands], second, once2)

    spare = _LANE_REGISTERS - (CONSUMERS.value + 1) * second.mean_registers
    registers = min(spare // blocks // 8 * 8, 96)
    total = summing(parsed, slots, bands, blocks=blocks, registers=registers, discard=bool(discard))
    requires = _conditions(parsed, first) + [f"d % {second.rows} == 0"] * bool(band)
    return sorted_manifest(parsed, first.pairs, project, total, requires)


@dataclass(frozen=True)
class _Tile:
    kind: Kind
    head: int
    tail: int
    slabs: int
    has_erf: bool = False  # in its epilogue, which then needs many more registers

    @property
    def pairs(self) -> int:
        return self.head + self.tail

    @property
    def rows(self) -> int:
        """Of the weights."""
        return self.slabs * CONSUMERS.value * SLAB.value

    @property
    def stages(self) -> int:
        wider = int(DTYPE_BYTES[self.kind.a_dtype] / self.kind.w_bytes)
        stage_bytes = (self.rows + self.pairs * wider) * ROW_BYTES
        return min((shared_limit("sm_90") - _SPARE_BYTES) // stage_bytes, 8)

    @property
    def pace(self) -> str:
        """See `common/hopper/loops.py`. Only the widest tiles are bound by the matrix unit."""
        is_widest = self.slabs == 2 and not self.tail and self.head == (64 if self.kind.block else 128)
        return "tight" if self.kind.q == "fp8" and is_widest else "plain"

    @property
    def consumer_registers(self) -> int:
        """They are few, so that the next launch can start beside this one."""
        if self.kind.reordered:
            return 216
        vectors = self.slabs + (self.kind.q == "fp8") + self.kind.block  # sums, a step's product, its scales
        least = 120 if self.head == 128 else 96  # ptxas wants room for one wgmma within the mean, too
        return 232 if self.has_erf else min(max(8 * cdiv(vectors * self.pairs // 2 + 40, 8), least), 232)

    @property
    def mean_registers(self) -> int:
        """Over the three warpgroups. The loader has what the consumers leave."""
        return min(8 * cdiv(2 * self.consumer_registers + 56, 24), 168)


def _bands(mib: int, rows: int) -> list[Arg]:
    """See `combine`. A strip of so many weight rows gives two bytes for each row and pair."""
    strips = f"max({mib << 20} // ({2 * rows} * {PAIRS}), cdiv(d, {rows * MOST_BANDS.value}), 1)"
    return members("bands", [Arg("done", "*int32", "done"), *ints(strips=strips, width=f"{rows} * {strips}")])


def _conditions(kind: Kind, first: _Tile) -> list[str]:
    found = ["x.span < 1 << 31", f"max(t * (d + 256), {PAIRS} * (i + 256)) < 1 << 31"]
    found += [f"{w}.stride0 >= {w}.size1 * {w}.stride1 and {w}.stride1 >= {w}.size2" for w in ("w1", "w2")]
    if kind.block:  # a slab has one scale, and a pair has a loader for its own
        found += ["d % 128 == 0", "i % 128 == 0", "not interleaved", f"{first.slabs} == 2"]
        found += [f"{first.pairs} <= {FIRST_SLAB_SCALE.value}"]
    if kind.interleaved and not kind.reordered:  # TMA would read on into whatever pads a gate row
        found += [f"d % {int(ROW_BYTES / kind.w_bytes)} == 0"]
    return found


def _launch(projection: Projection, args: list[Arg], tile: _Tile, once: int) -> Launch:
    boxes, w_row = _weights_map(projection, tile)
    worth_prefetching = projection.pick(f"2 * {LISTED}", "128")  # the first guesses that no expert is idle
    loads = ints(
        w_row=w_row,
        experts="e",
        once=f"{once} if {PAIRS} <= {tile.pairs} * {LISTED} else 0",
        ahead=f"{_AHEAD_BYTES // (tile.rows * ROW_BYTES)} if {PAIRS} >= {worth_prefetching} else 0",
    )
    constants: dict[str, Constant] = {name.lower(): value for name, value in projection.constants.items()}
    constants |= {"head": tile.head, "tail": tile.tail, "slabs": tile.slabs, "stages": tile.stages}
    constants |= {"registers": tile.consumer_registers, "pace": tile.pace}
    scale_bytes = tile.stages * 4 * LOADERS.value if tile.kind.block else 0
    return launch(
        hopper_projection,
        [f"min(cus, {PAIRS} * {projection.strips(tile.rows)})"],
        [Arg("w", "tensormap", projection.w, tensor_map=boxes), *args, *members("loads", loads)],
        {f"C.{name}": value for name, value in constants.items()},
        dependent=True,
        shared=BARRIER_BYTES.value + scale_bytes,
        enable_fp_fusion=True,
        maxnreg=tile.mean_registers,
    )


def _weights_map(projection: Projection, tile: _Tile) -> tuple[TensorMap, str]:
    """For the boxes of `hopper_ring`; and the weights' row stride, in the map's elements."""
    kind, w = projection.kind, projection.w
    seen_as, stored = ("int32", 4) if kind.reordered else (kind.q, 1)  # TMA sees MXFP4 as words of 4 bytes
    expert, row, length = (f"({w}.{fact} // {stored})" for fact in ("stride0", "stride1", "size2"))
    shape, strides = ("e", f"{w}.size1", length), (expert, row)
    if projection.is_first and kind.interleaved:
        shape, strides = ("e", "i", f"{row} + {length}"), (expert, f"2 * {row}")
    rows = 8 if projection.is_first and kind.gated and tile.slabs == 1 else tile.rows // 4
    return TensorMap(seen_as, shape, strides, (1, rows, ROW_BYTES // DTYPE_BYTES[seen_as]), ROW_BYTES), row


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
    short_tail = min(tail, 16) if kind.q == "fp8" else tail  # for want of registers
    mixed = narrow | {"slabs1": 2, "tail": short_tail}
    policies = [narrow, narrow | {"once2": 0}][:: -1 if outputs > _KEPT_BYTES else 1]
    choices = [*policies, narrow | {"discard": 1 - narrow["discard"]}, mixed]
    choices.insert(0 if problem.pairs > (head + tail) * problem.e else len(choices), wide)
    # Each band reads all of h again, and the sum keeps up only with small tiles.
    fits_l2 = problem.pairs * problem.i * kind.w_bytes < 6 << 20
    if fits_l2 and outputs > _KEPT_BYTES and problem.crowd <= head + tail <= 96 and not kind.reordered:
        beside = narrow | {"band": 8, "discard": 1}
        choices = [beside, beside | {"blocks": 2}, beside | {"band": 4}, *choices]
    yield from choices
