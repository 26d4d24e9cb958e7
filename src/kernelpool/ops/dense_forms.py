"""Each op's facts for dense tensors, as manifest expressions, so that C can work them out without Python.

A form says for a dense call what `Op.bind` and the Problem's checks say for any. A test holds them equal.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelpool.ops.fused_moe import MOST_PAIRS
from kernelpool.ops.schemas.gemm_a8w8 import MOST_INT8_K


class Dense(NamedTuple):
    """A row-major tensor. Each part is an expression, and `;` divides those of the axes."""

    dtype: str
    shape: str  # empty where kernels do not ask for it
    present: str = "True"
    stored: str = ""  # the shape in memory, where axes of size 1 are broadcast


@dataclass(frozen=True)
class Form:
    tensors: Mapping[str, Dense]
    # In order: further facts, and fields that are brought to their one spelling.
    steps: Sequence[tuple[str, str]] = ()
    rules: Sequence[str] = ()  # they may use the steps
    fixed: tuple[str, ...] = ()  # the fields that the caller does not give, beside `sliced` and `transposed`
    extras: Mapping[str, int | float | bool] = field(default_factory=dict)  # further inputs, with defaults


def _or(word: str, otherwise: str) -> str:
    return f"({word} if {word} else {otherwise})"


def _unless_same(name: str, usual: str, blank: str = "''") -> tuple[str, str]:
    return name, f"{blank} if {name} == {usual} else {name}"


def _axis(name: str, size: str, taps: str, stride: str, dilation: str, padding: str) -> list[tuple[str, str]]:
    given = {"size": size, "taps": taps, "stride": stride, "dilation": dilation, "before": padding}
    outputs = f"({size} + 2 * {name}.before - {dilation} * ({taps} - 1) - 1) // {stride} + 1"
    return [
        (f"{name}.{fact}", value) for fact, value in {**given, "after": padding, "outputs": outputs}.items()
    ]


def _mxfp4(name: str, rows: str) -> dict[str, Dense]:
    return {name: Dense("'uint8'", f"{rows}; k // 2"), f"{name}_scale": Dense("'uint8'", f"{rows}; k // 32")}


def _row_scales(name: str, rows: str) -> Dense:
    is_shared = f"per_tensor in ('{name}', 'xw')"
    return Dense(
        "'fp32'", f"b; {rows}; 1", stored=f"1 if {is_shared} else b; 1 if {is_shared} else {rows}; 1"
    )


def _expert_scales(rows: str, k: str) -> Dense:
    bands = f"cdiv({rows}, 128) if scale == 'block' else {rows}"
    groups = f"{k} // 32 if q == 'mxfp4' else cdiv({k}, 128) if scale == 'block' else 1"
    stored = f"e; 1 if scale == 'tensor' else {bands}; {groups}"
    return Dense("'uint8' if q == 'mxfp4' else 'fp32'", f"e; {bands}; {groups}", "not is_half", stored)


def _heads(suffix: str, tokens: str, table: str, rows: str) -> dict[str, Dense]:
    return {
        **{f"{x}{suffix}": Dense("dtype", f"b; {tokens}; h{x}; d") for x in "qk"},
        **{f"{x}_weight{suffix}": Dense("dtype", "d") for x in "qk"},
        f"cos_sin{suffix}": Dense(table, f"{rows}; {_or('rotary', 'd')}"),
    }


_EIGHT_BITS = {
    "x": Dense("q", "b; m; k"),
    "w": Dense(_or("wq", "q"), "b; n; k"),
    "out": Dense("out", "b; m; n"),
}
_EIGHT_BIT_RULES = ("not wq or q != 'int8'", "not w_layout or (n % 16 == 0 and k % 32 == 0)")
_MXFP4_RULES = ("k % 32 == 0", "w_layout != 'shuffled' or n % 16 == 0")
_ROPE_RULES = ("d % 2 == 0", "rotary % 2 == 0", "rotary < d", "eps >= 0")

FORMS = {
    "gemm": Form(
        {
            "x": Dense("dtype", "b; m; k"),
            "w": Dense("dtype", "b; n; k"),
            "bias": Dense("dtype", "n", "bias"),
            "out": Dense(_or("out", "dtype"), "b; m; n"),
        },
        [_unless_same("out", "dtype"), ("lanes", "2 if dtype == 'fp64' else 4 if dtype == 'fp32' else 8")],
        [
            "not out or (out == 'fp32' and dtype != 'fp64')",
            "not w_layout or (n % 16 == 0 and k % lanes == 0)",
        ],
    ),
    "a8w8": Form(
        {
            **_EIGHT_BITS,
            "x_scale": _row_scales("x", "m"),
            "w_scale": _row_scales("w", "n"),
            "bias": Dense(_or("bias_dtype", "out"), "n", "bias"),
        },
        [_unless_same("wq", "q"), _unless_same("bias_dtype", "out")],
        [*_EIGHT_BIT_RULES, "bias or not bias_dtype", f"q != 'int8' or k <= {MOST_INT8_K}"],
    ),
    "blockscale": Form(
        {
            **_EIGHT_BITS,
            "x_scale": Dense("'fp32'", "b; m; cdiv(k, 128)"),
            "w_scale": Dense("'fp32'", "b; cdiv(n, 128); cdiv(k, 128)"),
        },
        [_unless_same("wq", "q")],
        _EIGHT_BIT_RULES,
        fixed=("column_scales",),
    ),
    "a16w4": Form(
        {
            "x": Dense("dtype", "m; k"),
            **_mxfp4("w", "n"),
            "bias": Dense("dtype", "n", "bias"),
            "out": Dense("dtype", "m; n"),
        },
        rules=_MXFP4_RULES,
    ),
    "a4w4": Form({**_mxfp4("x", "m"), **_mxfp4("w", "n"), "out": Dense("out", "m; n")}, rules=_MXFP4_RULES),
    "quantize": Form(
        {
            "x": Dense("dtype", "b; m; k"),
            "values": Dense("'uint8' if scheme == 'mxfp4' else q", ""),
            "scale": Dense("'uint8' if scheme == 'mxfp4' else 'fp32'", ""),
        },
        rules=[
            "b == 1 or scheme == '128x128'",
            "k % 32 == 0 and q == 'fp8' if scheme == 'mxfp4' else rounding == 'ocp'",
        ],
    ),
    "conv": Form(
        {
            "x": Dense("dtype", "n; rows.size; columns.size; c"),
            "w": Dense("dtype", "k; rows.taps; columns.taps; cg"),
            "bias": Dense("dtype", "k", "bias"),
            "out": Dense("dtype", "n; rows.outputs; columns.outputs; k"),
        },
        [
            *_axis("rows", "h", "r", "s", "d", "(pad if pad >= 0 else r // 2)"),
            *_axis(
                "columns",
                *(_or("w", "h"), _or("rw", "r"), _or("sw", "s"), _or("dw", "d")),
                "(padw if padw >= 0 else pad if pad >= 0 else columns.taps // 2)",
            ),
            ("cg", "c // g"),
            ("kg", "k // g"),
            ("pixels", "n * rows.outputs * columns.outputs"),
            _unless_same("pad", "r // 2", "-1"),
            ("padw", "-1 if columns.before == (pad if pad >= 0 else columns.taps // 2) else columns.before"),
            *(_unless_same(*pair, "0") for pair in (("w", "h"), ("rw", "r"), ("sw", "s"), ("dw", "d"))),
        ],
        ["c % g == 0", "k % g == 0", "min(rows.outputs, columns.outputs) > 0"],
        fixed=("same", "layout", "mixed"),
    ),
    "moe": Form(
        {
            "x": Dense("x_dtype", "t; d"),
            "w1": Dense("'uint8' if q == 'mxfp4' else q", "e; w1_rows; d // 2 if q == 'mxfp4' else d"),
            "w2": Dense("'uint8' if q == 'mxfp4' else q", "e; d; i // 2 if q == 'mxfp4' else i"),
            "topk_weight": Dense("'fp32'", "t; top"),
            "topk_ids": Dense("'int32'", "t; top"),
            "w1_scale": _expert_scales("w1_rows", "d"),
            "w2_scale": _expert_scales("d", "i"),
            "a1_scale": Dense("'fp32'", "1", "static"),
            "a2_scale": Dense("'fp32'", "1", "static"),
            "bias1": Dense("x_dtype", "e; w1_rows", "bias"),
            "bias2": Dense("x_dtype", "e; d", "bias"),
            "expert_mask": Dense("'int32'", "mask", "mask"),
            "out": Dense("x_dtype", "t; d"),
        },
        [
            ("is_half", "q in ('bf16', 'fp16')"),
            ("is_eight_bits", "not is_half and q != 'mxfp4'"),
            ("x_dtype", _or("dtype", "q if is_half else 'bf16'")),
            ("w1_rows", "i * (1 + gated)"),
            _unless_same("dtype", "(q if is_half else 'bf16')"),
        ],
        [
            "not (dtype and is_half)",
            "w1_layout == w2_layout and (not w1_layout or (d % 16 == 0 and i % 16 == 0))",
            "scale == 'row' or is_eight_bits",
            "scale != 'block' or q != 'int8'",
            "not static or (is_eight_bits and scale != 'block')",
            "gated or not (interleaved or act == 'swiglu')",
            "d % 32 == 0 and i % 32 == 0 if q == 'mxfp4' else not a",
            f"q != 'int8' or max(d, i) <= {MOST_INT8_K}",
            f"t * top <= {MOST_PAIRS}",
        ],
    ),
    "rope": Form(
        {
            **_heads("", "t", "'fp32'", "table_rows if ids else t"),
            "positions": Dense("ids", "b; t", "ids"),
            **{f"out_{x}": Dense("dtype", f"b; t; h{x}; d") for x in "qk"},
        },
        [_unless_same("rotary", "d", "0")],
        [*_ROPE_RULES, "table_rows or not ids"],
        extras={"table_rows": 0, "eps": 1e-6},
    ),
    "rope_2way": Form(
        {
            **_heads("0", "t", _or("table", "dtype"), "t"),
            **_heads("1", "t1", _or("table", "dtype"), "t1"),
            **{f"out_{x}": Dense("dtype", f"b; t + t1; h{x}; d") for x in "qk"},
        },
        [_unless_same("rotary", "d", "0")],
        _ROPE_RULES,
        extras={"eps": 1e-6},
    ),
    "reduce": Form(
        {
            "partial_out": Dense("dtype", "partial_rows; h; d"),
            "partial_lse": Dense("'fp32'", "partial_rows; h"),
            "indptr": Dense("'int32'", "b + 1"),
            "partial_map": Dense("'int32'", "splits"),
            "final_map": Dense("'int32'", "b; 2", "mapped"),
            "out": Dense("out", "out_rows; h; d"),
            "lse_out": Dense("'fp32'", "out_rows; h"),
        },
        [
            ("s", "cdiv(splits, b)"),
            ("out_rows", "out_rows if mapped else b * q"),
            ("keep_out", "keep or mapped"),
            ("keep_lse", "keep_out"),
        ],
        ["min(splits, partial_rows, out_rows) > 0"],
        fixed=("s",),
        extras={"splits": 0, "partial_rows": 0, "out_rows": 0, "keep": False},
    ),
}
