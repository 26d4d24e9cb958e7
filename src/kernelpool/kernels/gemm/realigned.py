"""For rows that do not start on 16-byte boundaries: copy them to a workspace, and run an aligned kernel."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from kernelpool.kernels import DEPENDENT_LAUNCH
from kernelpool.kernels.common.dependent import wait_for_inputs
from kernelpool.kernels.common.describe import (
    Parameters,
    cdiv,
    ints,
    launch,
    members,
)
from kernelpool.kernels.common.restating import copy_facts, restated
from kernelpool.kernels.gemm import hopper, skinny, tiled
from kernelpool.manifest import Arg, Manifest, Workspace
from kernelpool.ops.schemas.dtypes import HALVES
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.target import Target

_FAMILIES = {"hopper": hopper, "skinny": skinny, "tiled": tiled}
_ROWS = {"x": "m", "w": "n"}
_PADDED_K = "(cdiv(k, 8) * 8)"
_TILE_ROWS, _TILE_COLUMNS = tl.constexpr(32), tl.constexpr(64)
_PITCH = f"(cdiv(k, {_TILE_COLUMNS.value}) * {_TILE_COLUMNS.value})"


@triton.jit
def realign(
    x: tl.tuple, w: tl.tuple, k: tl.tensor, pitch: tl.tensor, DEPENDENT: tl.constexpr = False
) -> None:
    wait_for_inputs(DEPENDENT)
    tile = tl.program_id(0)
    if tile < x.tiles:
        copy_tile(x, tile, k, pitch)
    elif w is not None:
        copy_tile(w, tile - x.tiles, k, pitch)


@triton.jit
def copy_tile(operand: tl.tuple, tile: tl.tensor, k: tl.tensor, pitch: tl.tensor) -> None:
    """Each row of the copy is filled up with zeros."""
    across, batch = pitch // _TILE_COLUMNS, tl.program_id(1).to(tl.int64)
    row = (tile // across * _TILE_ROWS + tl.arange(0, _TILE_ROWS))[:, None]
    column = (tile % across * _TILE_COLUMNS + tl.arange(0, _TILE_COLUMNS))[None, :]
    source = operand.at + batch * operand.batch_step + row * operand.row_step + column * operand.step
    values = tl.load(source, (row < operand.rows) & (column < k), 0.0)
    copy = operand.copy + (batch * operand.rows + row) * pitch + column
    tl.store(copy, values, row < operand.rows)


def kernel(
    dtype: str = "bf16",
    out: str = "",
    bias: int = 0,
    transposed: str = "",
    *,
    copies: str,
    then: str,
    **tiling: Any,
) -> Manifest:
    """`copies` is "x" or "xw". The tiling is one of the family `then`."""
    is_dependent = then == "hopper" or bool(tiling.get("dependent"))
    meanings = {"k": _PADDED_K} if "w" in copies else {}
    args, tiles, workspace = ints("k", pitch=_PITCH), [], []
    for name in copies:
        rows, copy = _ROWS[name], f"aligned_{name}"
        workspace.append(Workspace(copy, f"2 * b * {rows} * {_PITCH}"))
        meanings |= copy_facts(name, workspace[-1], ("b", rows, _PITCH)) | {f"{name}.size2": _PADDED_K}
        tiles.append(f"cdiv({rows}, {_TILE_ROWS.value}) * cdiv(k, {_TILE_COLUMNS.value})")
        addresses = [Arg("at", f"*{dtype}", name), Arg("copy", f"*{dtype}", copy)]
        steps = ints(
            wide=True, batch_step=f"{name}.stride0", row_step=f"{name}.stride1", step=f"{name}.stride2"
        )
        args += members(name, [*addresses, *steps, *ints(rows=rows, tiles=tiles[-1])])
    copying = launch(realign, (" + ".join(tiles), "b"), args, {}, dependent=is_dependent)
    product = restated(_FAMILIES[then].kernel(dtype, out, bias, **tiling), meanings)
    conditions = [f"{name}.stride{1 if name in transposed else 2} == 1" for name in copies]
    conditions += [DEPENDENT_LAUNCH] * is_dependent
    return Manifest(
        requires=tuple(dict.fromkeys([*conditions, *product.requires])),
        launches=(copying, *product.launches),
        workspace=(*workspace, *product.workspace),
    )


def space(problem: Gemm, target: Target) -> Iterator[Parameters]:
    if not problem.has_unaligned_inputs or problem.dtype not in HALVES or problem.w_layout:
        return
    aligned = dataclasses.replace(problem, k=cdiv(problem.k, 8) * 8, sliced=False, transposed="")
    for then in _suited_families(aligned, target):
        for parameters in itertools.islice(_FAMILIES[then].space(aligned, target), 3):
            # The weights are seldom the slice, and copying them may cost more than the product.
            for copies in ["xw"] if problem.k % 8 or "w" in problem.transposed else ["x", "xw"]:
                yield {"transposed": problem.transposed, "copies": copies, "then": then} | parameters


def _suited_families(problem: Gemm, target: Target) -> list[str]:
    is_small = problem.m <= 128 or problem.n <= 256
    suits = {"skinny": is_small, "hopper": target.arch == "sm_90", "tiled": True}
    return [family for family, is_suited in suits.items() if is_suited]
