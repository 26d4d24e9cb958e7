"""A first launch that copies x, w or both to channels-last workspaces, each group padded to 8 channels."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kernelpool.kernels.common.describe import ints, launch, members, under_2gib
from kernelpool.kernels.common.restating import copy_facts, restated
from kernelpool.kernels.conv2d import describe
from kernelpool.kernels.conv2d.pixels import offset
from kernelpool.kernels.conv2d.prefetch import fetch_ahead
from kernelpool.manifest import Arg, Manifest, Workspace

CHUNKS = tl.constexpr(256)  # of 8 channels, one for each thread of a block
# Adjacent threads take so many pixels, and then the next chunk, so that in either layout a warp reads and
# writes whole 32-byte sectors.
RUN = tl.constexpr(16)
_PADDED = "(cdiv(cg, 8) * 8)"


@triton.jit
def repack_operands(
    x: tl.tuple,
    w: tl.tuple,
    cg: tl.tensor,
    ahead: tl.tuple,
    early: tl.tensor,
    DEPENDENT: tl.constexpr = False,
) -> None:
    block = tl.program_id(0)
    fetch_ahead(w.source if x is None else x.source, ahead, DEPENDENT)
    if DEPENDENT:
        gdc_wait()
        if early:
            gdc_launch_dependents()
    if x is not None:
        _copy(x, cg, block)
        block -= x.blocks
    if w is not None:
        _copy(w, cg, block)


@triton.jit
def _copy(tensor: tl.tuple, cg: tl.tensor, block: tl.tensor) -> None:
    if block >= 0 and block < tensor.blocks:
        in_group = tl.cdiv(cg, 8)
        in_pixel = in_group * tensor.groups
        run = (block * CHUNKS + tl.arange(0, CHUNKS)[:, None]) // RUN
        pixel, chunk = run // in_pixel * RUN + tl.arange(0, CHUNKS)[:, None] % RUN, run % in_pixel
        line, lane = pixel // tensor.width, tl.arange(0, 8)[None, :]
        member, is_pixel = chunk % in_group * 8 + lane, pixel < tensor.pixels
        at = offset(tensor, line // tensor.height, line % tensor.height, pixel % tensor.width)
        at += (chunk // in_group * cg + member) * tensor.c
        values = tl.load(tensor.source + at, is_pixel & (member < cg), other=0.0)
        tl.store(tensor.target + ((pixel * in_pixel + chunk) * 8 + lane), values, is_pixel)


def after_repacking(manifest: Manifest, dtype: str, tensors: str, *, fills_an_sm: bool = False) -> Manifest:
    """The same kernel, for `tensors` of any strides. With "xw", groups may also be of any width.

    `fills_an_sm` says that no two of its blocks fit one.
    """
    if not tensors:
        return manifest
    if tensors not in ("x", "w", "xw"):
        raise ValueError("only x and w can be repacked")
    meanings = {"cg": _PADDED} if tensors == "xw" else {}
    requires = under_2gib(*tensors) + ([] if tensors == "xw" else ["cg % 8 == 0"])
    copies = [_Copy(name) for name in tensors]
    args = ints("cg")
    for copy in copies:
        meanings |= copy.meanings()
        requires += [f"{copy.workspace.bytes} < 1 << 30"]
        args += copy.arguments(dtype)
    blocks = " + ".join(copy.blocks for copy in copies)
    args += describe.prefetch_arguments([blocks], describe.ALL_AT_ONCE, tensors[0])
    # Started while this launch crowds the SMs, small blocks would pile up on the first to have room.
    args += ints(early=f"1 if {fills_an_sm} or {blocks} <= 2 * cus else 0")
    first = launch(repack_operands, [blocks], args, {}, warps=8, dependent=manifest.launches[0].dependent)
    main = restated(manifest, meanings)
    return Manifest(
        requires=(*main.requires, *requires),
        launches=(first, *main.launches),
        workspace=(*(copy.workspace for copy in copies), *main.workspace),
    )


class _Copy:
    """The expressions that describe the copy of x or w. A filter's taps count as pixels."""

    def __init__(self, name: str) -> None:
        self.name, self.groups = name, "g" if name == "x" else "1"
        self.pixels = f"{name}.size0 * {name}.size1 * {name}.size2"
        self.channels = f"{self.groups} * {_PADDED}"
        self.workspace = Workspace(f"packed_{name}", f"2 * {self.pixels} * {self.channels}")
        self.blocks = (
            f"cdiv(cdiv({self.pixels}, {RUN.value}) * {self.channels}, {8 * CHUNKS.value // RUN.value})"
        )

    def meanings(self) -> dict[str, str]:
        """The facts of the copy, under the names of the original's."""
        sizes = [f"{self.name}.size{axis}" for axis in range(3)]
        return copy_facts(self.name, self.workspace, [*sizes, self.channels])

    def arguments(self, dtype: str) -> list[Arg]:
        name = self.name
        sizes = {axis: f"{name}.stride{place}" for place, axis in enumerate("nhwc")}
        sizes |= {"height": f"{name}.size1", "width": f"{name}.size2", "pixels": self.pixels}
        sizes |= {"groups": self.groups, "blocks": self.blocks}
        addresses = [Arg("source", f"*{dtype}", name), Arg("target", f"*{dtype}", self.workspace.name)]
        return members(name, [*ints(wide=False, **sizes), *addresses])
