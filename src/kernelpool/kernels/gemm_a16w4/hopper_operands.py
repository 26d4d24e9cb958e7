"""How both Hopper families give their operands to TMA."""

from dataclasses import dataclass

from kernelpool.kernels.common.describe import vectorisable
from kernelpool.kernels.gemm_a16w4.arranged import arranging
from kernelpool.kernels.gemm_a16w4.hopper_decoding import decoding
from kernelpool.kernels.gemm_a16w4.operands import streamable
from kernelpool.manifest import Arg, Launch, TensorMap, Workspace
from kernelpool.problem import DTYPE_BYTES


@dataclass(frozen=True)
class WideOperand:
    """The operand that wgmma reads from shared memory, as rows of 16-bit values, and what comes first."""

    tensor: str
    stride: str
    conditions: tuple[str, ...] = ()
    launches: tuple[Launch, ...] = ()
    workspace: tuple[Workspace, ...] = ()

    def tensor_map(self, dtype: str, rows: str, box_rows: int) -> Arg:
        return matrix_map("x_map", self.tensor, dtype, (rows, "k"), self.stride, (box_rows, 64))


def x_in_place(dtype: str) -> WideOperand:
    return WideOperand("x", "x.stride0", tuple(vectorisable("x", dtype, 2)))


def arranged(name: str, dtype: str, *, reorder: bool, aligned: bool = True) -> WideOperand:
    if dtype == "uint8" and aligned:
        (first, workspace), conditions = decoding(name, reorder=reorder), streamable(name)
    else:
        first, workspace = arranging(name, dtype, reorder=reorder, dependent=True)
        conditions = vectorisable(name, dtype, 2) if aligned else []
    return WideOperand(workspace.name, "k", tuple(conditions), (first,), (workspace,))


def words_map(name: str, box_rows: int, bk: int) -> Arg:
    """Of the MXFP4 operand that is decoded in registers."""
    shape = f"{name}.size0", "k // 8"
    return matrix_map("w_map", name, "int32", shape, f"{name}.stride0 // 4", (box_rows, bk // 8))


def matrix_map(
    name: str, tensor: str, dtype: str, shape: tuple[str, str], stride: str, box: tuple[int, int]
) -> Arg:
    """A tensor map over a batch of one, swizzled over the width of the box."""
    swizzle = box[1] * DTYPE_BYTES[dtype]
    tensor_map = TensorMap(dtype, ("1", *shape), (stride, stride), (1, *box), swizzle)
    return Arg(name, "tensormap", tensor, tensor_map=tensor_map)
