"""Dense 3x3 convolution of stride 1 on Hopper, reading each input once for all nine taps.

The padded images are laid end to end as one line of *places*, so a tap is a fixed step along the line. A
tile's places and their halo are staged in shared memory, up to 64 channels at a time, and each tap's product
starts at another row of that one matrix. Wide images are first cut into strips, to keep the halo small.
"""

import itertools
from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, cdiv, ints, launch, members
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.dense_kernel import dense_wgmma
from kernelpool.kernels.conv2d.dense_schedule import TAP_BYTES
from kernelpool.kernels.conv2d.repack import after_repacking
from kernelpool.manifest import Manifest
from kernelpool.manifest.expression import evaluate
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.target import Target

_ALIGNMENT = 1024
_COMPILER_BYTES = 512  # what Triton may keep in shared memory for its warp specialisation


def _layout(places: int, staged: int, slots: int) -> dict[str, int]:
    """Where things start in shared memory, after the barriers."""
    inputs = _ALIGNMENT + slots * 3 * TAP_BYTES.value
    results = inputs + 2 * staged * 128
    return {
        "filters": _ALIGNMENT,
        "inputs": inputs,
        "results": results,
        "end": results + cdiv(places, 128) * 128 * 128,
    }


def _line(places: int | str, staged: int | str) -> dict[str, str]:
    """Neighbouring rows, and neighbouring images, share the padding between them. Strips cannot."""
    room = f"((({staged} - {places}) // 2 - columns.dilation) // rows.dilation)"
    whole = "max(columns.outputs, columns.size + columns.after)"
    strips = f"(1 if {whole} <= {room} else cdiv(columns.outputs, {room} - 2 * columns.dilation))"
    width = f"cdiv(columns.outputs, {strips})"
    pitch = f"({whole} if {whole} <= {room} else {width} + 2 * columns.dilation)"
    height = "max(rows.outputs, rows.size + rows.after)"
    tiles = f"cdiv(n * {strips} * {height} * {pitch}, {places}) * cdiv(k, 64)"
    return {"strips": strips, "width": width, "pitch": pitch, "height": height, "tiles": tiles}


def kernel(
    dtype: str,
    places: int,
    staged: int,
    slots: int,
    depth: int = 64,
    planar: str = "",
    repack: str = "",
    bias: int = 0,
) -> Manifest:
    """A tile has `places`, and with its halo fits in `staged`. There are `slots` buffers for filter rows.

    `depth` channels are staged at a time.
    """
    if places % 16 or staged % 128 or not 2 <= slots <= 8 or depth not in (16, 32, 48, 64):
        raise ValueError("places, staged, slots or depth is not one that the kernel has")
    line = _line(places, staged)
    requires = [
        *describe.operands(dtype, bias),
        *describe.geometry(3, 3, 1, 1, undilated=False),
        *describe.NARROW,
    ]
    requires += ["g == 1", "c % 8 == 0", "k % 8 == 0", _has_room(places, staged)]
    requires += describe.vectors("x", 1 if "x" in planar else 8) + describe.vectors("w", 8)
    requires += describe.vectors("out", 1 if "y" in planar else 8)
    requires += [f"{line['tiles']} < 1 << 22"]
    args = describe.arguments(dtype, bias) + members("line", ints(wide=False, **line))
    tile = {"places": places, "staged": staged, "slots": slots, "depth": depth} | _layout(
        places, staged, slots
    )
    tile |= {"planar_x": "x" in planar, "planar_y": "y" in planar}
    grid, constants = [f"min(cus, {line['tiles']})"], {f"tile.{name}": size for name, size in tile.items()}
    shared = _ALIGNMENT + tile["end"]
    only = launch(dense_wgmma, grid, args, constants, shared=shared, dependent=True, maxnreg=168)
    manifest = Manifest(requires=tuple(requires), launches=(only,))
    return after_repacking(manifest, dtype, repack, fills_an_sm=True)


def _has_room(places: int | str, staged: int | str) -> str:
    return f"2 * (rows.dilation * (2 * columns.dilation + 4) + columns.dilation) <= {staged} - {places}"


def space(problem: Conv, target: Target) -> Iterator[Parameters]:
    if problem.dtype not in HALVES or problem.g > 1 or problem.c % 8 or problem.k % 8:
        return
    if tuple(describe.filter_class(problem).values()) != (3, 3, 1, 1):
        return
    planar = describe.planar(problem)
    # Each 64 filters read x again, so with many it pays to make it channels-last first.
    choices = ["xw", "w"] if problem.k > 64 or problem.sliced else ["w", "xw"]
    ways = dict.fromkeys("".join(letter for letter in choice if letter in planar) for choice in choices)
    depth = 16 * cdiv(problem.c, 16 * cdiv(problem.c, 64))
    for repack in ways:
        left = "".join(letter for letter in planar if letter not in repack)
        for tile in _ranked_tiles(problem, target, "x" in left)[: 4 // len(ways)]:
            yield describe.operand_class(problem) | tile | {"depth": depth, "planar": left, "repack": repack}


def _ranked_tiles(problem: Conv, target: Target, gathers: bool) -> list[Parameters]:
    call, costs = problem.values | problem.derived, {}
    has_room, tiles = _has_room("places", "staged"), _line("places", "staged")["tiles"]
    for places, staged in itertools.product(range(32, 257, 16), (128, 256, 384)):
        facts = call | {"places": places, "staged": staged}
        if evaluate(has_room, facts):
            # Under 128 places a product waits for its weights. Gathering a planar input is slower than both.
            pace = max(places, 96 + places // 4, staged if gathers else 0)
            costs[places, staged] = cdiv(evaluate(tiles, facts), target.cus) * (pace + 16 + staged // 32)
    return [
        {"places": places, "staged": staged, "slots": _slots(problem, target, places, staged)}
        for places, staged in sorted(costs, key=costs.__getitem__)
    ]


def _slots(problem: Conv, target: Target, places: int, staged: int) -> int:
    """Three hold all the weights for 64 channels."""
    room = target.shared_bytes - _COMPILER_BYTES - _ALIGNMENT - _layout(places, staged, 0)["end"]
    return 3 if problem.c <= 64 else min(room // (3 * TAP_BYTES.value), 6)
