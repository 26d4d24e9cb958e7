"""A ring of stages in shared memory, which loading warps fill and multiplying warpgroups drain.

A stage holds one step along K: 64-row *pieces* of wgmma's left operand, and the right operand in one or more
*parts*. It has two barriers. `full` completes when its loads have landed, and `empty` when every consumer
warp of every block that those loads reach has done with it. A warp's *cursor* is its stage, and the parity
that it waits for there.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.language import core

from kernelpool.kernels.common.hopper import ptx

ROW_BYTES = gl.constexpr(128)  # of K in each step: one swizzle atom, and one block of fp8 scales
PIECE_ROWS = gl.constexpr(64)  # of one wgmma
PIECE_BYTES = gl.constexpr(PIECE_ROWS * ROW_BYTES)
# A launch adds this to Triton's shared memory, whose end then holds 16 pairs of barriers, aligned.
BARRIER_BYTES = gl.constexpr(16 * 16 + 16)

# Triton 3.6 has these under private names.
_triton_aggregate = getattr(gluon, "aggregate", None) or core._aggregate
_reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)


def _aggregate(cls: type) -> Any:
    cls.__annotations__ = cls.__annotations__  # drops `__annotate__`, which Triton 3.6 takes for a method
    return _triton_aggregate(cls)


@_aggregate
class Ring:
    """One allocation, the arena, holds every stage's first part and then every stage's pieces."""

    lefts: gl.shared_memory_descriptor  # the whole arena, as pieces
    rights: gl.tuple  # for each part, its matrices by stage
    part_bytes: gl.constexpr  # of the first, in each stage
    stages: gl.constexpr
    consumers: gl.constexpr
    pieces: gl.constexpr  # in each stage
    mates: gl.constexpr  # neighbouring blocks of the cluster that share loads
    cluster: gl.constexpr

    @gluon.constexpr_function
    def __init__(
        self, lefts: Any, rights: Any, stages: int, consumers: int, pieces: int, mates: int, cluster: int
    ) -> None:
        _, rows, columns = rights[0].shape
        self.lefts, self.rights = lefts, gl.tuple(list(rights))
        self.part_bytes = gl.constexpr(rows * columns * rights[0].dtype.primitive_bitwidth // 8)
        self.stages, self.consumers = gl.constexpr(stages), gl.constexpr(consumers)
        self.pieces, self.mates, self.cluster = (
            gl.constexpr(pieces),
            gl.constexpr(mates),
            gl.constexpr(cluster),
        )

    @gluon.jit
    def with_parts(self, rights: gl.tuple) -> Any:
        return Ring(self.lefts, rights, self.stages, self.consumers, self.pieces, self.mates, self.cluster)

    @gluon.jit
    def left(self, stage: gl.tensor, piece: gl.tensor) -> gl.shared_memory_descriptor:
        return self.lefts.index(self.left_offset(stage, piece, PIECE_BYTES))

    @gluon.jit
    def right(self, stage: gl.tensor, PART: gl.constexpr) -> gl.shared_memory_descriptor:
        return self.rights[PART].index(stage).permute((1, 0))

    @gluon.jit
    def left_offset(self, stage: gl.tensor, piece: gl.tensor, UNIT: gl.constexpr) -> gl.tensor:
        """Within the arena, in units of so many bytes."""
        return (_pieces_in(self.stages * self.part_bytes) + stage * self.pieces + piece) * (
            PIECE_BYTES // UNIT
        )

    @gluon.jit
    def right_offset(self, stage: gl.tensor, UNIT: gl.constexpr) -> gl.tensor:
        return stage * (self.part_bytes // UNIT)

    @gluon.jit
    def left_address(self, stage: gl.tensor) -> gl.tensor:
        return ptx.shared_start() + self.left_offset(stage, 0, 1)

    @gluon.jit
    def right_address(self, stage: gl.tensor) -> gl.tensor:
        return ptx.shared_start() + self.right_offset(stage, 1)

    @gluon.jit
    def release(self, stage: gl.tensor) -> None:
        team = (gl.program_id(0).to(gl.uint32) % self.cluster // self.mates).to(gl.int32)
        ptx.arrive_as_warp(empty(stage), team * self.mates, self.mates)


@gluon.constexpr_function
def _pieces_in(size: int) -> int:
    return -(-size // PIECE_BYTES.value)


@gluon.constexpr_function
def arena_bytes(stages: int, pieces: int, part_bytes: int, at_least: int) -> int:
    """Whole matrices of either kind, since Triton 3.8 refuses a view that leaves a remainder."""
    used = (_pieces_in(stages * part_bytes) + stages * pieces) * PIECE_BYTES.value
    unit = max(part_bytes, PIECE_BYTES.value)
    return -(-max(used, at_least) // unit) * unit


@gluon.jit
def new_ring(
    LEFT: gl.constexpr,
    RIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    BK: gl.constexpr,
    STAGES: gl.constexpr,
    CONSUMERS: gl.constexpr,
    WAVES: gl.constexpr,
    MATES: gl.constexpr = 1,
    CLUSTER: gl.constexpr = 1,
    AT_LEAST: gl.constexpr = 0,
) -> Ring:
    """A ring of one part, for operands of the dtypes LEFT and RIGHT, in an arena of AT_LEAST so many bytes.

    That must be the kernel's largest allocation. It then starts at `ptx.shared_start()`, by which TMA
    addresses it.
    """
    PART_BYTES: gl.constexpr = WIDTH * BK * RIGHT.primitive_bitwidth // 8
    SIZE: gl.constexpr = arena_bytes(STAGES, CONSUMERS * WAVES, PART_BYTES, AT_LEAST)
    lefts = matrices(LEFT, SIZE // PIECE_BYTES, PIECE_ROWS, 8 * ROW_BYTES // LEFT.primitive_bitwidth)
    right = _reinterpret(lefts, RIGHT, [SIZE // PART_BYTES, WIDTH, BK], _swizzled(RIGHT, 2))
    return Ring(lefts, (right,), STAGES, CONSUMERS, CONSUMERS * WAVES, MATES, CLUSTER)


@gluon.constexpr_function
def _swizzled(dtype: gl.dtype, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, rank)


@gluon.jit
def matrices(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Any:
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLUMNS], _swizzled(DTYPE, 2))


@gluon.jit
def as_box(matrix: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """In a tensor map's three dimensions."""
    shape: gl.constexpr = [1, matrix.shape[0], matrix.shape[1]]
    return _reinterpret(matrix, matrix.dtype, shape, _swizzled(matrix.dtype, 3))


@gluon.jit
def full(index: gl.tensor) -> gl.tensor:
    """A kernel may use the pairs after the last stage's as it likes, and what it adds below the first."""
    return ((ptx.shared_start() + ptx.shared_size() - (BARRIER_BYTES - 16)) & -16) + 16 * index


@gluon.jit
def empty(index: gl.tensor) -> gl.tensor:
    return full(index) + 8


@gluon.jit
def init_barriers(
    FIRST: gl.constexpr, COUNT: gl.constexpr, FILLS: gl.constexpr, DRAINERS: gl.constexpr
) -> None:
    """COUNT pairs, in which `full` awaits so many arrivals, and `empty` so many warpgroups."""
    for index in gl.static_range(FIRST, FIRST + COUNT):
        ptx.init_barrier(full(index), FILLS)
        ptx.init_barrier(empty(index), 4 * DRAINERS)


@gluon.jit
def start(IS_LOADER: gl.constexpr) -> gl.tuple:
    """The first cursor. A loader finds every stage empty on its first turn."""
    return gl.to_tensor(0), gl.to_tensor(1 if IS_LOADER else 0)


@gluon.jit
def advance(cursor: gl.tuple, STAGES: gl.constexpr) -> gl.tuple:
    stage, parity = cursor
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), parity ^ wraps.to(gl.int32)


@gluon.jit
def before(cursor: gl.tuple, STAGES: gl.constexpr) -> gl.tensor:
    return gl.where(cursor[0] == 0, STAGES, cursor[0]) - 1


@gluon.jit
def await_room(cursor: gl.tuple) -> gl.tensor:
    ptx.wait(empty(cursor[0]), cursor[1])
    return cursor[0]


@gluon.jit
def await_loads(cursor: gl.tuple) -> gl.tensor:
    ptx.wait(full(cursor[0]), cursor[1])
    return cursor[0]
