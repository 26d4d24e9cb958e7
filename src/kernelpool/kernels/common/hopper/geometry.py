"""A tiling, and the layout of shared memory and registers that follows from it."""

import dataclasses
import math
from dataclasses import dataclass

from kernelpool.kernels.common.hopper import ring
from kernelpool.kernels.common.matmul.manifest import Operands
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import shared_limit

ROW_BYTES: int = ring.ROW_BYTES.value
PIECE_ROWS: int = ring.PIECE_ROWS.value
_MOST_CLUSTER_BLOCKS = 8
_SLOT_STEPS = 8  # a row's block scales for so many steps fill a 32-byte sector
_MOST_STAGES = 12
_COMPILER_BYTES = 224  # what Triton may keep in shared memory for its warp specialisation
_RESERVED_BYTES = 1024  # by the driver, for each resident block


@dataclass(frozen=True)
class Tiling:
    bm: int
    bn: int
    consumers: int = 1  # warpgroups, which divide the side that is cut into 64-row pieces
    swap: int = 0  # that side is w's, so that a few rows of x waste little of the matrix unit
    split: int = 1  # blocks of a cluster that divide K, and sum through each other's shared memory
    share_x: int = 1  # blocks of a cluster that load one tile of x between them
    share_w: int = 1
    resident: int = 1  # blocks that fit an SM; a second lets the next launch start beside this one
    buffers: int = 0  # of each consumer, for TMA stores; with none, each cluster has only one tile
    paired: int = 0  # a lone consumer of one fp8 piece keeps two steps in flight
    halves: int = 0  # the last round's tiles are cut in two along M, if that leaves none for another
    tight: int = 0  # see `tight.py`; it pays over many steps
    box: int = 256  # the most rows of x in one load; for fewer rows than a tile's, as TMA is slow beyond them
    # The rest are launch arguments.
    ahead: int = 0  # the MiB prefetched in all while the launch before this one finishes
    early: int = 0  # the next launch may start when this one has its inputs, not after its last load
    once: int = 0  # w is read once, and so is the first to leave L2


@dataclass(frozen=True)
class Geometry:
    """All that the kernel bakes in. It reaches the compiler as text, which the binary's cache key covers."""

    bm: int
    bn: int
    bk: int
    consumers: int
    swap: int
    split: int
    share_x: int
    share_w: int
    buffers: int
    paired: int
    overlaps: int  # two steps are in flight
    halves: int
    tight: int
    row_scales: int
    block_scales: int
    has_bias: int
    stages: int
    waves: int  # the pieces of each consumer
    width: int  # of a piece: the whole of the other side
    chunk: int  # the columns of a piece in one TMA store
    x_box: int  # the rows in one TMA load
    w_box: int
    arena_bytes: int  # the ring's, or the partial tile's if that is larger
    staging_bytes: int
    pitch: int  # fp32 values in a row of the partial tile, which takes the ring's place
    # The factors and then the barriers lie above Triton's shared memory.
    slots: int
    slot_steps: int
    slot_bytes: int  # the block scales of so many steps, or the row scales and bias of a tile
    control_bytes: int
    registers: int  # of each thread at the launch
    consumer_registers: int
    producer_registers: int

    @property
    def text(self) -> str:
        return " ".join(str(int(value)) for value in dataclasses.astuple(self))


def geometry_of(operands: Operands, tiling: Tiling) -> Geometry:
    """With as many stages as fit. Raises ValueError for a tiling that cannot work."""
    limit = (shared_limit("sm_90") + _RESERVED_BYTES) // tiling.resident - _RESERVED_BYTES - _COMPILER_BYTES
    for stages in range(_MOST_STAGES, 1, -1):
        geometry = _with_stages(operands, tiling, stages)
        if geometry.arena_bytes + geometry.staging_bytes + geometry.control_bytes <= limit:
            _check(operands, geometry)
            return geometry
    raise ValueError(f"{tiling} does not fit shared memory")


def _with_stages(operands: Operands, tiling: Tiling, stages: int) -> Geometry:
    bm, bn = tiling.bm, tiling.bn
    height, width = (bn, bm) if tiling.swap else (bm, bn)
    out_bytes = DTYPE_BYTES[operands.out]
    chunk = min(width, ROW_BYTES // out_bytes)
    # The padding spreads a warp's stores over all banks.
    pitch = bn + (4 if tiling.swap else 8)
    partial_bytes = 0 if tiling.buffers else 4 * bm * pitch
    is_block = operands.scales == "block"
    slots = (2 if bm > 64 else 4) if is_block else 1
    factors = (
        _SLOT_STEPS * (bm + 4) if is_block else (bm + bn) * bool(operands.scales) + bn * bool(operands.bias)
    )
    warpgroups = tiling.consumers + 1
    registers = min(65536 // (128 * warpgroups * tiling.resident) // 8 * 8, 128 + 40 * (tiling.consumers > 1))
    producer_registers = 32 if tiling.consumers == 3 else 40
    spare = registers * warpgroups - producer_registers
    return Geometry(
        **{name: value for name, value in vars(tiling).items() if name in Geometry.__annotations__},
        bk=ROW_BYTES // DTYPE_BYTES[operands.x],
        overlaps=tiling.paired or operands.x != "fp8",
        row_scales=operands.scales == "row",
        block_scales=is_block,
        has_bias=bool(operands.bias),
        stages=stages,
        waves=height // (PIECE_ROWS * tiling.consumers),
        width=width,
        chunk=chunk,
        x_box=math.gcd(bm // tiling.share_x // (1 + tiling.halves), tiling.box),
        w_box=math.gcd(bn // tiling.share_w, 256),
        arena_bytes=ring.arena_bytes(stages, height // PIECE_ROWS, width * ROW_BYTES, partial_bytes),
        staging_bytes=tiling.consumers * tiling.buffers * PIECE_ROWS * chunk * out_bytes,
        pitch=pitch,
        slots=slots,
        slot_steps=_SLOT_STEPS,
        slot_bytes=4 * factors,
        control_bytes=ring.BARRIER_BYTES.value + 4 * factors * slots,
        registers=registers,
        consumer_registers=spare // tiling.consumers // 8 * 8,
        producer_registers=producer_registers,
    )


def _check(operands: Operands, g: Geometry) -> None:
    # fp8 products are summed apart for each step, in a piece's worth of further registers.
    accumulators = (g.waves + (operands.x == "fp8") + g.paired) * g.width // 2
    rules = {
        "pieces cover the tile": g.waves * g.consumers * PIECE_ROWS * g.width == g.bm * g.bn,
        "wgmma has that width": g.width in (8, 16, 32, 64, 128, 256),
        "a store is whole swizzle atoms": bool(g.swap) or g.bn >= 64,
        "Triton 3.6 has that width for int8": operands.x != "int8" or g.width < 256,
        "a load is whole swizzle atoms": min(g.x_box, g.w_box) >= 8,
        "one operand at most is shared": 1 in (g.share_x, g.share_w),
        "a cluster has at most 8 blocks": g.split * g.share_x * g.share_w <= _MOST_CLUSTER_BLOCKS,
        "only single fp8 pieces are paired": not g.paired or (operands.x == "fp8" and g.waves == 1),
        "halves are whole pieces, stored by TMA": not g.halves or (g.waves == 2 and g.buffers and not g.swap),
        "only several fp8 consumers are tight": not g.tight
        or (operands.x == "fp8" and g.consumers > 1 and not g.paired),
        "a split has no buffers": g.split == 1 or not g.buffers,
        "the buffers divide a tile's stores": g.waves * g.width // g.chunk % max(g.buffers, 1) == 0,
        "the ring is the largest allocation": g.arena_bytes > g.staging_bytes,
        "the accumulators fit": accumulators + 32 - 8 * g.paired <= g.consumer_registers,
        "ptxas fits a wgmma in the launch's registers": g.width // 2 + 32 <= g.registers,
        "a piece has one of at most four scales of w": not g.block_scales or g.bn <= (256 if g.swap else 128),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise ValueError(f"the tiling breaks the rule that {broken[0]}")
