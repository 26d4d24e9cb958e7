"""PyTorch TunableOp lines and hipblaslt-bench commands. Both describe a column-major GEMM."""

import math
import re
from collections.abc import Mapping
from typing import Any

from kernelpool.ops.schemas.gemm import FLOATS
from kernelpool.problem import DTYPE_BYTES, Problem, ProblemError, dtype_name
from kernelpool.shapes.found import Hints, Unsupported, command_flags, make, whole, wholes

_TUNABLE = re.compile(
    r"(?P<kind>[a-z]*)tunableop_(?P<dtypes>[\w:<>]+)_[nt]{2}[\s\",;|]+(?P<transa>[nt])(?P<transb>[nt])"
    r"_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(?:_b_(?P<batch_count>\d+))?"
    r"(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldd>\d+))?(?:_rw_(?P<rowwise>[01])_bias_(?P<bias>\w+))?(?![\w.])"
)
_TORCH_DTYPE = re.compile(r"float[48]_[^_]+(?:_x2)?|[^_]+")
_HIP_DTYPES = {
    "f16_r": "fp16",
    "bf16_r": "bf16",
    "f32_r": "fp32",
    "f64_r": "fp64",
    "i8_r": "int8",
    "i32_r": "int32",
    "f8_r": "fp8",
    "f8_fnuz_r": "fp8fnuz",
}
_HIP_EPILOGUES = ("--grouped_gemm", "--gradient", "--use_e")


def tunable_op(line: str, hints: Hints) -> Problem:
    if not (found := _TUNABLE.match(line.lower())):
        raise ProblemError("the sizes are cut short, or in a form that is not known")
    cells = found.groupdict("")
    dtypes = [dtype_name(name).replace("tf32", "fp32") for name in _TORCH_DTYPE.findall(cells["dtypes"])]
    if cells["kind"] in ("gemm", "gemmandbias", "gemmstridedbatched"):
        return make("gemm", **_row_major(cells, dtypes[0]), dtype=dtypes[0], bias="bias" in cells["kind"])
    if cells["kind"] != "scaledgemm" or len(dtypes) != 3:
        raise Unsupported(f"TunableOp's {cells['kind']} on {cells['dtypes']}")
    bias = "" if cells["bias"] in ("", "none") else dtype_name(cells["bias"])
    return _scaled(cells, dtypes, "" if cells["rowwise"] == "1" else "xw", bias)


def hipblaslt(line: str, hints: Hints) -> Problem:
    flags = command_flags(line.lower())
    cells = {flag.lstrip("-"): value for flag, value in flags.items()}
    types = [cells.get(f"{matrix}_type") or cells.get("precision") or cells.get("r") for matrix in "abd"]
    if not all(types):
        raise ProblemError("the types of A, B and D are not all given")
    w, x, out = dtypes = [_HIP_DTYPES.get(str(name), str(name)) for name in types]
    if epilogue := next((flag for flag in _HIP_EPILOGUES if flag in flags), None):
        raise Unsupported(f"hipBLASLt GEMM with {epilogue}")
    if cells.get("activation_type", "none") != "none":
        raise Unsupported("hipBLASLt GEMM with a fused activation")
    if not re.fullmatch(r"-?0(\.0*)?", cells.get("beta", "0")):
        raise Unsupported("hipBLASLt GEMM that adds to its output (beta is not 0)")
    bias = "bias_vector" in cells
    if w == x and x in FLOATS:
        return make("gemm", **_row_major(cells, x), dtype=x, out=out, bias=bias)
    # 0 is no scale, 1 (or the bare flag) a scalar, 2 a vector, and higher modes are MX blocks.
    modes = {"x": whole(cells, "scaleb", 1), "w": whole(cells, "scalea", 1)}
    if max(modes.values()) > 2:
        raise Unsupported(f"hipBLASLt GEMM of {x} by {w} with block scales")
    bias_dtype = _HIP_DTYPES.get(cells.get("bias_type", ""), out) if bias else ""
    return _scaled(cells, dtypes, "".join(name for name, mode in modes.items() if mode < 2), bias_dtype)


def _scaled(cells: Mapping[str, str], dtypes: list[str], per_tensor: str, bias_dtype: str) -> Problem:
    w, x, out = dtypes
    return make(
        "a8w8",
        **_row_major(cells, x, out),
        q=x,
        wq=w,
        out=out,
        per_tensor=per_tensor,
        bias=bool(bias_dtype),
        bias_dtype=bias_dtype,
    )


def _row_major(cells: Mapping[str, str], dtype: str, out: str = "") -> dict[str, Any]:
    """Column-major D = A B is row-major D' = B' A', so A is our w, B our x, and m and n change places."""
    n, m, k = wholes(cells, "mnk").values()
    is_x_flipped, is_w_flipped = cells.get("transb", "n") != "n", cells.get("transa", "n") == "n"
    rows = {
        "ldb": (m if is_x_flipped else k, dtype),
        "lda": (n if is_w_flipped else k, dtype),
        "ldd": (n, out or dtype),
    }
    return {
        "m": m,
        "n": n,
        "k": k,
        "b": whole(cells, "batch_count", 1),
        # A matrix of one row or column is packed both ways, and a live call counts it as not transposed.
        "transposed": "x" * (is_x_flipped and min(m, k) > 1) + "w" * (is_w_flipped and min(n, k) > 1),
        "sliced": any(is_misaligned(whole(cells, name, row), row, of) for name, (row, of) in rows.items()),
    }


def is_misaligned(stride: int, row: int, dtype: str) -> bool:
    """Whether rows that lie `stride` elements apart are less aligned than packed ones."""
    width = DTYPE_BYTES.get(dtype, 1)
    return stride * width % math.gcd(row * width, 16) != 0
