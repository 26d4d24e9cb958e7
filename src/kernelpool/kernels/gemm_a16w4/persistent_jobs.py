"""Which tiles, and which steps of them, a block of `persistent_kernel.py` takes.

With `G.pieces`, the blocks that the last round would leave idle are helpers. Each tile of that round has so
many pieces of K summed by them, and its owner sums the rest. Helpers wait for nobody and are the first blocks
of the grid, so an owner never holds an SM that its helper needs.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from kernelpool.kernels.common.hopper import ptx, schedule
from kernelpool.kernels.common.hopper.schedule import Sizes


class Pieces(NamedTuple):
    partials: Any
    counters: Any  # for each helped tile
    first: Any  # the first helped tile
    steps: Any  # of a piece


class Job(NamedTuple):
    """Jobs are numbered as tiles are, and the pieces follow."""

    tile: Any
    first_step: Any
    last_step: Any
    following: Any  # the block's next job


@gluon.jit
def jobs(sizes: Sizes, pieces: Pieces, G: gl.constexpr) -> gl.tuple:
    """The block's first job, and where all end."""
    if G.pieces:
        helped = sizes.tiles - pieces.first
        return gl.num_programs(0) - 1 - gl.program_id(0), sizes.tiles + helped * G.pieces
    else:
        return schedule.tiles(sizes, G)[:2]


@gluon.jit
def job_of(number: gl.tensor, sizes: Sizes, pieces: Pieces, G: gl.constexpr) -> Job:
    first_step, last_step = schedule.steps(sizes, G)
    tile, following = number, number + schedule.tiles(sizes, G)[2]
    if G.pieces:
        piece = (number - sizes.tiles).to(gl.uint32)
        if number >= sizes.tiles:
            tile = pieces.first + (piece // G.pieces).to(gl.int32)
            first_step = (piece % G.pieces).to(gl.int32) * pieces.steps
            last_step, following = first_step + pieces.steps, following - (sizes.tiles - pieces.first)
        elif number >= pieces.first:
            first_step, following = G.pieces * pieces.steps, jobs(sizes, pieces, G)[1]
    return Job(tile, first_step, last_step, following)


@gluon.jit
def place_of(tile: gl.tensor, sizes: Sizes, pieces: Pieces, G: gl.constexpr) -> gl.tuple:
    moved, repeated = schedule.corner(tile, sizes, G)
    _, x_row, w_row = moved
    if G.pieces and pieces.first > 0:  # a helped tile would not repeat a whole one's bits
        x_row, w_row = x_row + repeated[0], w_row + repeated[1]
    return x_row, w_row


@gluon.jit
def leave(G: gl.constexpr) -> None:
    """Were a consumer to return to Triton's loop over partitions, ptxas would serialise each wgmma."""
    if G.share_x > 1:
        schedule.leave(G)
    ptx.end()
