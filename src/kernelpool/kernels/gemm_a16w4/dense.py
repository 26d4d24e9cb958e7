"""For many rows of x: decode once into a workspace, and run the dense kernel on that."""

import itertools
from collections.abc import Iterator
from typing import Any

from kernelpool.kernels.common.describe import Parameters, vectorisable
from kernelpool.kernels.common.matmul import manifest as matmul
from kernelpool.kernels.common.matmul.space import tiled
from kernelpool.kernels.common.restating import copy_facts, restated, tensor_facts
from kernelpool.kernels.gemm_a16w4.arranged import arranged_workspace, arranging
from kernelpool.kernels.gemm_a16w4.operands import MXFP4, Operands
from kernelpool.manifest import Manifest, Workspace
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.ops.schemas.gemm_a16w4 import Mxfp4Gemm
from kernelpool.target import Target

_LEAST_ROWS = 128


def kernel(x: str = "bf16", out: str = "bf16", bias: int = 0, layout: str = "", **tiling: Any) -> Manifest:
    operands, decoded = Operands(x, out, bias, layout), "xw" if x == MXFP4 else "w"
    needs = [*operands.conditions, "x.dtype != 'fp16'", "w_layout != 'shuffled'"]
    needs += [need for name in decoded for need in vectorisable(name, "uint8", 2)]
    dense = matmul.manifest(_dense_operands(operands), matmul.Tiling(**tiling), [])
    workspace = {name: arranged_workspace(name, f"{name}.size0") for name in decoded}
    product = restated(dense, _dense_facts(workspace))
    launches = [arranging(name, "uint8", reorder=name == "w" and layout == "paired") for name in decoded]
    return Manifest(
        requires=(*needs, *product.requires),
        launches=(*launches, *product.launches),
        workspace=(*workspace.values(), *product.workspace),
    )


def _dense_operands(operands: Operands) -> matmul.Operands:
    return matmul.Operands("bf16", "bf16", operands.out, operands.out if operands.bias else "")


def _dense_facts(decoded: dict[str, Workspace]) -> dict[str, str]:
    """What the dense kernel's facts, which are about batches of matrices, are in this op's terms."""
    facts = {"b": "1"}
    for name in ("x", "w", "out"):
        if name in decoded:
            facts |= copy_facts(name, decoded[name], ("1", f"{name}.size0", "k"))
        else:
            facts |= tensor_facts(name, (), ("0", f"{name}.stride0", f"{name}.stride1"))
    return facts


def space(problem: Mxfp4Gemm, target: Target) -> Iterator[Parameters]:
    operands = Operands.of(problem)
    if problem.m >= _LEAST_ROWS and operands.x != "fp16" and problem.is_streamable:
        tilings = tiled(Gemm(problem.m, problem.n, problem.k), _dense_operands(operands), target)
        yield from (
            operands.parameters | tiling
            for tiling in itertools.islice(tilings, 1 if target.arch == "sm_90" else 2)
        )
