"""A first launch that makes the weights channels-last, in a workspace, for a kernel that needs them so."""

import dataclasses

import triton
import triton.language as tl

from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import ints, launch, pointers
from kernelpool.kernels.conv2d.pixels import offset
from kernelpool.manifest import Manifest, Workspace

_BLOCK = 512
_COUNT = "k * rows.taps * columns.taps * cg"
_PACKED = {
    "w": "relaid",
    "ws.k": "rows.taps * columns.taps * cg",
    "ws.h": "columns.taps * cg",
    "ws.w": "cg",
    "ws.c": "1",
}


@triton.jit
def relay_weights(
    w: tl.tensor,
    relaid: tl.tensor,
    ws: tl.tuple,
    r: tl.tensor,
    rw: tl.tensor,
    cg: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    item = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tap = item // cg
    at = offset(ws, tap // rw // r, tap // rw % r, tap % rw) + item % cg * ws.c
    wait_for_inputs(DEPENDENT)
    tl.store(relaid + item, tl.load(w + at, item < count), item < count)


def after_relaying(manifest: Manifest, dtype: str) -> Manifest:
    """The same kernel for weights of any strides."""
    (main,) = manifest.launches
    args = [arg for arg in main.args if arg.name in _PACKED] + pointers(relaid=dtype)
    args += ints("cg", r="rows.taps", rw="columns.taps", count=_COUNT)
    first = launch(
        relay_weights, [f"cdiv({_COUNT}, {_BLOCK})"], args, {"BLOCK": _BLOCK}, dependent=main.dependent
    )
    redirected = tuple(dataclasses.replace(arg, value=_PACKED.get(arg.name, arg.value)) for arg in main.args)
    launches = (first, dataclasses.replace(main, args=redirected))
    return dataclasses.replace(
        manifest,
        requires=(*manifest.requires, f"{_COUNT} < 1 << 30"),
        launches=launches,
        workspace=(Workspace("relaid", f"2 * {_COUNT}"),),
    )
