"""AITER's GEMM and fmoe tables, tuned or not, and the log lines in which it reports a miss."""

import functools
import re
from collections.abc import Mapping, Set

from kernelpool.errors import KernelpoolError
from kernelpool.ops.schemas.gemm import FLOATS
from kernelpool.problem import Problem, ProblemError
from kernelpool.shapes.found import GEMM_OPS, Hints, Unsupported, make, truth, whole, wholes, word

Cells = Mapping[str, str]

_MOE_SIZES = {"t": "token", "d": "model_dim", "i": "inter_dim", "e": "expert", "top": "topk"}
_MOE_KEY = (
    *_MOE_SIZES.values(),
    *("act_type", "dtype", "q_dtype_a", "q_dtype_w", "q_type", "use_g1u1", "doweight_stage1"),
)
_MOE_SCALES = {"per_token": "row", "per_tensor": "tensor", "per_1x128": "block", "per_128x128": "block"}
_FP4 = "float4_e2m1fn_x2"
_MXFP4_ACTIVATIONS = {"bf16": "", "fp16": "", "fp8": "fp8", "fp8fnuz": "fp8", _FP4: "fp4"}
_OPS_IN_NAMES = {"a4w4": "a4w4", "a16w4": "a16w4", "a8w8": "a8w8", "bf16": "gemm", "a16w16": "gemm"}

_MISSED_GEMM = re.compile(r"shape is (.*?)not found tuned config in (.*?), will use")
_MISSED_FIELD = re.compile(r"\b(\w{1,20})(?::|=| is )\s*'?([\w.+-]+)")
_MISSED_MOE = re.compile(r"default for \(([^()]*)\)")


def is_gemm_table(columns: Set[str]) -> bool:
    return columns >= {"m", "n", "k"}


def is_moe_table(columns: Set[str]) -> bool:
    return columns >= set(_MOE_SIZES.values())


def is_delta_rule_table(columns: Set[str]) -> bool:
    """These lie among AITER's GEMM tables, and have a K and an N that are no GEMM's."""
    return columns >= {"hg", "is_varlen", "use_h0"}


def gemm_problem(cells: Cells, file_name: str, hints: Hints) -> Problem:
    name = file_name.lower()
    sizes = {**wholes(cells, "mnk"), "b": whole(cells, "b", 1)}
    if min(sizes.values()) == 0:
        raise Unsupported("an empty GEMM")
    if "mxscale" in name and not hints.op:
        raise Unsupported("fp8 GEMM with e8m0 block scales")
    op = _gemm_op(cells, name, hints)
    dtype, out = word(cells, "dtype") or "bf16", word(cells, "outdtype")
    bias = truth(cells, "bias")
    shuffled = truth(cells, "bpreshuffle", "bpreshuffle" in name)
    layout = "shuffled" if shuffled else ""
    if op == "gemm" and dtype in FLOATS:
        if truth(cells, "scaleab"):
            raise Unsupported(f"{dtype} GEMM with scales")
        return make(op, **sizes, dtype=dtype, out=out, bias=bias, w_layout=layout)
    eight_bits = {**sizes, "out": out or "bf16", "w_layout": layout}
    if op == "gemm":
        return make("a8w8", **eight_bits, q=dtype, per_tensor="xw", bias=bias)
    if op == "a8w8":
        return make(op, **eight_bits, q=word(cells, "q_dtype_w") or _unstated_dtype(name, hints), bias=bias)
    if op == "blockscale":
        return make(op, **eight_bits, q=word(cells, "q_dtype_w") or "fp8", column_scales=shuffled)
    if sizes.pop("b") > 1:
        raise Unsupported("batched MXFP4 GEMM")
    return make(op, **sizes)


def _gemm_op(cells: Cells, name: str, hints: Hints) -> str:
    if "scaleab" in cells or cells.get("dtype"):
        return "gemm"
    named = _ops_in_name(name)
    if "q_dtype_w" in cells:
        return "blockscale" if (hints.op == "blockscale" if hints.op else "blockscale" in named) else "a8w8"
    if hints.op or len(named) == 1:
        return hints.op or min(named)
    raise KernelpoolError(
        f"neither the columns nor the file's name say which op this is; give --op ({', '.join(GEMM_OPS)})"
    )


@functools.lru_cache(maxsize=256)
def _ops_in_name(name: str) -> Set[str]:
    named = {op for mark, op in _OPS_IN_NAMES.items() if mark in name}
    is_fp8_blockscale = "blockscale" in name and "a4w4" not in named
    return (named - {"a8w8"}) | {"blockscale"} if is_fp8_blockscale else named


def _unstated_dtype(name: str, hints: Hints) -> str:
    """AITER's a8w8 tables with no dtype column are for its int8 kernels, unless weights are shuffled."""
    if hints.quant in ("int8", "fp8"):
        return hints.quant
    return "int8" if "a8w8" in name and "bpreshuffle" not in name else "fp8"


def moe_problem(cells: Cells) -> Problem:
    if cells["topk"] in ("-1", "-1.0"):
        raise Unsupported("MoE whose top-k is left open (-1), as AITER does for expert parallelism")
    sizes = {field: whole(cells, column) for field, column in _MOE_SIZES.items()}
    if cells.get("shared_expert_id"):
        raise Unsupported("MoE with a shared expert in another format")
    gate_mode = word(cells, "gate_mode")
    if gate_mode not in ("", "separated", "interleave"):
        raise Unsupported(f"MoE with gate mode {gate_mode}")
    dtype = word(cells, "dtype") or "bf16"
    return make(
        "moe",
        **sizes,
        **_moe_scheme(
            word(cells, "q_dtype_a") or dtype, word(cells, "q_dtype_w") or dtype, word(cells, "q_type")
        ),
        dtype=dtype,
        act=word(cells, "act_type") or "silu",
        gated=truth(cells, "use_g1u1", True),
        interleaved=gate_mode == "interleave",
        weight_first=truth(cells, "doweight_stage1"),
    )


def _moe_scheme(activations: str, weights: str, scales: str) -> dict[str, str]:
    if activations == weights and weights in FLOATS and scales in ("", "no"):
        return {"q": weights}
    if activations == weights and weights not in FLOATS and scales in _MOE_SCALES:
        return {"q": weights, "scale": _MOE_SCALES[scales]}
    if weights == _FP4 and scales == "per_1x32" and activations in _MXFP4_ACTIVATIONS:
        return {"q": "mxfp4", "a": _MXFP4_ACTIVATIONS[activations]}
    raise Unsupported(f"MoE with {weights} weights, {activations} activations and {scales or 'no'} scales")


def missed_gemm(line: str, hints: Hints) -> Problem:
    if not (found := _MISSED_GEMM.match(line)):
        raise ProblemError("the line is cut short")
    cells = {name.lower(): value for name, value in _MISSED_FIELD.findall(found[1])}
    cells["outdtype"] = cells.get("otype", "")
    # Only the batched ops name no table, and of those the bf16 one gives its dtype.
    table = "a8w8" if found[2] == "CKGEMM" else found[2].rpartition("/")[2]
    # A log mixes ops, so `--op` holds only for the lines that do not say.
    return gemm_problem(cells, table, Hints() if len(_ops_in_name(table.lower())) == 1 else hints)


def missed_moe(line: str, hints: Hints) -> Problem:
    # The key is a printed tuple. Releases differ in what comes before the token count.
    found = _MISSED_MOE.match(line)
    values = [value.strip(" '<>").partition(":")[0] for value in found[1].split(",")] if found else []
    if len(values) < len(_MOE_KEY):
        raise ProblemError("the line is cut short")
    return moe_problem(dict(zip(_MOE_KEY, values[-len(_MOE_KEY) :], strict=True)))
