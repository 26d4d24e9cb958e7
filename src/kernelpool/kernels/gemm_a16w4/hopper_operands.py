"""How both Hopper families give their operands to TMA."""

from dataclasses import dataclass

from kernelpool.kernels.common.describe import vectorisable
from kernelpool.kernels.gemm_a16w4.arranged import arranged_workspace, arranging
from kernelpool.kernels.gemm_a16w4.hopper_decoding import decoding
from kernelpool.kernels.gemm_a16w4.hopper_weights import CHUNK
from kernelpool.kernels.gemm_a16w4.operands import in_words
from kernelpool.manifest import Arg, Launch, TensorMap, Workspace
from kernelpool.problem import DTYPE_BYTES


@dataclass(frozen=True)
class WideOperand:
    """The operand that wgmma reads from shared memory, as 16-bit rows, and what it takes to have it so."""

    tensor_map: Arg
    conditions: list[str]
    launches: tuple[Launch, ...] = ()
    workspace: tuple[Workspace, ...] = ()


def x_in_place(dtype: str, bm: int, share: int) -> WideOperand:
    tensor_map = matrix_map("x_map", "x", dtype, ("m", "k"), "x.stride0", (bm // share, CHUNK.value))
    return WideOperand(tensor_map, vectorisable("x", dtype, 2))


def arranged(
    name: str, dtype: str, bm: int, share: int, *, reorder: bool, aligned: bool = True
) -> WideOperand:
    """TMA is slow to fill in rows beyond a matrix, so the copy has room for a whole tile, left unwritten."""
    rows = f"max({2 if dtype == 'fp16' else 1} * {name}.size0, {bm})"
    workspace = arranged_workspace(name, rows)
    tensor_map = matrix_map("x_map", workspace.name, "bf16", (rows, "k"), "k", (bm // share, CHUNK.value))
    if dtype == "uint8" and aligned:
        return WideOperand(tensor_map, in_words(name), (decoding(name, reorder=reorder),), (workspace,))
    first = arranging(name, dtype, reorder=reorder, dependent=True)
    return WideOperand(tensor_map, vectorisable(name, dtype, 2) if aligned else [], (first,), (workspace,))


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
