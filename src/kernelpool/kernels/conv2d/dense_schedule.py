"""What the three warpgroups of `dense.py` agree on: the tiles along the line of places, and the rings.

Filter rows, inputs and results pass between them through rings of buffers in shared memory. A *turn* counts
a block's tiles, and a *use* the buffers that have gone round a ring. `tile` has the constants.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelpool.kernels.common import warp_ptx as warp
from kernelpool.kernels.common.hopper import ptx

TAP_BYTES = gl.constexpr(64 * 128)
# Where each ring's barriers are: eight that say a buffer is filled, then eight that say it is emptied.
FILTERS, INPUTS, RESULTS = gl.constexpr(0), gl.constexpr(128), gl.constexpr(256)
_EMPTIED = gl.constexpr(64)


class Shape(NamedTuple):
    rows: Any
    columns: Any
    sizes: Any
    line: Any


@gluon.jit
def turns(shape: Shape) -> gl.tensor:
    return gl.cdiv(shape.line.tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def corner(turn: gl.tensor, shape: Shape, tile: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """The first place and the first filter of one of this block's tiles."""
    index, slabs = gl.program_id(0) + turn * gl.num_programs(0), gl.cdiv(shape.sizes.k, 64)
    return index // slabs * tile.places, index % slabs * 64


@gluon.jit
def locate(place: gl.tensor, line: gl.tuple) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """A place's image, its row and column in the padded image, and whether that column is its strip's own."""
    row, across = place // line.pitch, place % line.pitch
    strip = row // line.height
    column = strip % line.strips * line.width + across
    return strip // line.strips, row % line.height, column, across < line.width


@gluon.jit
def shared(tile: gl.tuple) -> gl.tensor:
    return warp.own_shared(tile.end, 1024)


@gluon.jit
def swizzled(row: gl.tensor, chunk: gl.tensor) -> gl.tensor:
    """The byte at which 8 channels lie in a buffer, whose rows have 64."""
    return warp.swizzled(row * 8 + chunk, 8)


@gluon.constexpr_function
def _buffers(ring: int, slots: int) -> int:
    return slots if ring == FILTERS else 2 if ring == INPUTS else 1


@gluon.jit
def init_barriers(RING: gl.constexpr, tile: gl.tuple) -> None:
    for index in gl.static_range(_buffers(RING, tile.slots)):
        ptx.init_barrier(shared(tile) + RING + index * 8, 128)
        ptx.init_barrier(shared(tile) + RING + index * 8 + _EMPTIED, 128)


@gluon.jit
def slot(RING: gl.constexpr, use: gl.tensor, tile: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """A use's buffer in its ring, and the parity of its lap."""
    BUFFERS: gl.constexpr = _buffers(RING, tile.slots)
    return use.to(gl.uint32) % BUFFERS, use.to(gl.uint32) // BUFFERS & 1


@gluon.jit
def filled(RING: gl.constexpr, use: gl.tensor, tile: gl.tuple) -> gl.tensor:
    return shared(tile) + RING + slot(RING, use, tile)[0] * 8


@gluon.jit
def emptied(RING: gl.constexpr, use: gl.tensor, tile: gl.tuple) -> gl.tensor:
    return filled(RING, use, tile) + _EMPTIED


@gluon.jit
def await_filled(RING: gl.constexpr, use: gl.tensor, tile: gl.tuple) -> None:
    ptx.wait(filled(RING, use, tile), slot(RING, use, tile)[1])


@gluon.jit
def await_emptied(RING: gl.constexpr, use: gl.tensor, tile: gl.tuple) -> None:
    ptx.wait(emptied(RING, use, tile), slot(RING, use, tile)[1] ^ 1)


@gluon.jit
def filters_at(use: gl.tensor, tile: gl.tuple) -> gl.tensor:
    return shared(tile) + tile.filters + slot(FILTERS, use, tile)[0] * (3 * TAP_BYTES)


@gluon.jit
def inputs_at(use: gl.tensor, tile: gl.tuple) -> gl.tensor:
    return shared(tile) + tile.inputs + slot(INPUTS, use, tile)[0] * (tile.staged * 128)
