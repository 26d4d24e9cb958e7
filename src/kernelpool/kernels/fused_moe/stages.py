"""The launches, arguments and workspace that the families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kernelpool.kernels.common.describe import ints, launch, members, strided
from kernelpool.kernels.fused_moe.combine import combine
from kernelpool.kernels.fused_moe.epilogue import FLOAT_KINDS
from kernelpool.kernels.fused_moe.kind import Kind
from kernelpool.kernels.fused_moe.prepare import prepare
from kernelpool.kernels.fused_moe.routing import MOST_BANDS, TILE_WORDS
from kernelpool.manifest import Arg, Launch, Manifest, Workspace
from kernelpool.manifest.model import Constant
from kernelpool.problem import DTYPE_BYTES

PAIRS = "t * top"
LISTED = "(mask if mask else e)"  # the experts that ids name
_QUANTISED_TOGETHER = 4096


def pointer(name: str, dtype: str, tensor: str | None, *, when: object = True) -> list[Arg]:
    return [Arg(name, f"*{dtype}", tensor)] if tensor and when else []


def slots_for(top: int) -> int:
    """How many of a token's pairs a block sums at a time."""
    return top if top <= 10 else 8


def _floats(tensor: str) -> list[Arg]:
    """What `epilogue.load_float` takes."""
    kinds = "".join(
        f"{number} if {tensor}.dtype == {name!r} else " for number, name in enumerate(FLOAT_KINDS)
    )
    return [Arg("at", "*fp32", tensor), *ints(kind=kinds + "0")]


def _steps(tensor: str, *axes: str) -> list[Arg]:
    return [Arg(name, "i64", f"{tensor}.stride{axis}") for axis, name in enumerate(axes)]


def _tables(*names: str) -> list[Arg]:
    return [Arg(f"tables.{name}", "*fp32" if name == "shares" else "*int32", name) for name in names]


def routing_args() -> list[Arg]:
    return members("routing", _floats("topk_weight"))


def id_args() -> list[Arg]:
    sizes = [*ints("e", listed=LISTED, pairs=PAIRS), Arg("wide", "i32", "topk_ids.dtype == 'int64'")]
    return members("ids", [Arg("at", "*int32", "topk_ids"), *sizes])


def mask_args(kind: Kind) -> list[Arg]:
    size = "8 if expert_mask.dtype == 'int64' else 4 if expert_mask.dtype == 'int32' else 1"
    args = [Arg("at", "*uint8", "expert_mask"), *ints(wide=True, step=f"expert_mask.stride0 * ({size})")]
    return members("mask", args) if kind.masked else []


@dataclass(frozen=True)
class Projection:
    """One of the two GEMMs: x to the workspace h, or h to the model's width."""

    kind: Kind
    is_first: bool

    def pick(self, first: str, second: str) -> str:
        return first if self.is_first else second

    @property
    def w(self) -> str:
        return self.pick("w1", "w2")

    @property
    def n(self) -> str:
        return self.pick("i", "d")

    @property
    def k(self) -> str:
        return self.pick("d", "i")

    @property
    def source(self) -> str:
        """The 16-bit activations."""
        return self.pick("x", "h")

    @property
    def source_strides(self) -> tuple[str, str]:
        return ("x.stride0", "x.stride1") if self.is_first else ("i", "1")

    @property
    def pitch(self) -> str:
        """Of the quantised activations' rows."""
        return f"(cdiv({self.k}, 256) * 256)" if self.kind.reordered else self.k

    @property
    def rows(self) -> str:
        return self.pick("t", PAIRS)

    @property
    def constants(self) -> dict[str, Constant]:
        kind = self.kind
        return {
            "SCALING": kind.scaling,
            "GATING": kind.gating if self.is_first else None,
            "ACT": kind.act if self.is_first else None,
        }

    def strips(self, bn: int) -> str:
        """How many tiles of `bn` weight rows cover an expert."""
        return f"cdiv({self.n}, {bn // 2 if self.is_first and self.kind.gated else bn})"

    def args(self, out: str | None) -> list[Arg]:
        """The activations, the workspace `out`, the sizes, and the named tuples of `epilogue`."""
        kind, scale, bias = self.kind, f"{self.w}_scale", self.pick("bias1", "bias2")
        row, column = (self.pitch, "1") if kind.quantises else self.source_strides
        a = Arg("at", f"*{kind.a_dtype}", self.source + "_quantised" * kind.quantises)
        args = members("a", [a, *ints(wide=True, row=row, column=column)])
        args += [*pointer("out", kind.x_dtype, out), *ints("top", n=self.n, k=self.k)]
        if kind.scaling:
            tables = pointer("a", "fp32", f"{self.source}_scales", when=kind.scaling != "mx")
            tables += pointer("w", "uint8" if kind.scaling == "mx" else "fp32", scale)
            args += members("scales", [*tables, *_steps(scale, "expert", "row", "group")])
        if kind.bias:
            args += members("bias", [*_floats(bias), *_steps(bias, "expert")])
        return args + (routing_args() if self.is_first and kind.weight_first else [])

    def weights(self) -> list[Arg]:
        """For kernels that load them through pointers."""
        column = 16 if self.kind.layout == "shuffled" else f"{self.w}.stride2"
        steps = [*_steps(self.w, "expert", "row"), *ints(wide=True, column=column)]
        return members("w", [*pointer("at", self.kind.w_dtype, self.w), *steps])

    def table_args(self) -> list[Arg]:
        return [*pointer("tiles", "int32", "tiles"), *pointer("order", "int32", "order", when=self.is_first)]

    def workspace(self) -> list[Workspace]:
        kind, spaces = self.kind, []
        if not self.is_first:
            spaces += [Workspace("h", f"2 * {PAIRS} * i")]
        if kind.quantises:
            size = f"{DTYPE_BYTES[kind.a_dtype]} * {self.rows} * {self.pitch}"
            spaces += [Workspace(f"{self.source}_quantised", size)]
        if kind.scaling in ("row", "block"):
            groups = f"cdiv({self.k}, 128)" if kind.block else 1
            spaces += [Workspace(f"{self.source}_scales", f"4 * {self.rows} * {groups}")]
        return spaces

    def preparation(self, sort_into: int = 0) -> list[Launch]:
        """What must run first: the sort into tiles of this many pairs, the quantising, both or nothing."""
        kind, blocks, args = self.kind, [], []
        constants: dict[str, Constant] = {}
        if sort_into:
            blocks.append(f"{LISTED} + 1")
            args += [*id_args(), *mask_args(kind), *([] if kind.weight_first else routing_args())]
            args += _tables("order", "places", "spans", "arrived", "tiles", "done", "shares")
            constants |= {"BM": sort_into, "DEPTH": 4 if sort_into <= 16 else 16 if kind.quantises else 32}
        if kind.quantises:
            span = kind.x_span if self.is_first else kind.h_span
            rows = max(_QUANTISED_TOGETHER // span, 1)
            blocks.append(f"cdiv({self.rows}, {rows})")
            args += [
                *pointer("source", kind.x_dtype, self.source),
                *pointer("given_scale", "fp32", self.pick("a1_scale", "a2_scale"), when=kind.static),
                *pointer("target", "bf16" if kind.scaling == "mx" else "uint8", f"{self.source}_quantised"),
                *pointer("scales", "fp32", f"{self.source}_scales", when=kind.scaling != "mx"),
                *ints(count=self.rows, width=self.k),
                *ints(wide=True, source_row=self.source_strides[0], source_column=self.source_strides[1]),
            ]
            constants |= {
                "Q": kind.a or kind.q,
                "SCALING": kind.scaling,
                "NATIVE": kind.native,
                "ROWS": rows,
                "SPAN": span,
                "REORDER": kind.reordered,
            }
        if not blocks:
            return []
        return [launch(prepare, [" + ".join(blocks)], args, constants, warps=8, dependent=kind.dependent)]


def summing(
    kind: Kind,
    slots: int,
    bands: Sequence[Arg] = (),
    *,
    blocks: int = 1,
    registers: int = 0,
    discard: bool = False,
) -> Launch:
    """The sum of each token's pairs: after the second projection, or beside it in `blocks` for each SM."""
    tokens, bd = (8, 128) if bands else (1, 1024)
    options: dict[str, Any] = {"maxnreg": registers} if bands else {}
    return launch(
        combine,
        [f"{blocks} * cus"] if bands else ["t", f"cdiv(d, {bd})"],
        [
            *pointer("y", kind.x_dtype, "y"),
            *_tables("places", "shares", "tiles"),
            *strided("out", kind.x_dtype, 2),
            *ints("t", "d", "top"),
            *bands,
        ],
        {"TOKENS": tokens, "SLOTS": slots, "BD": bd, "DISCARD": discard},
        dependent=kind.dependent,
        **options,
    )


def sorted_manifest(
    kind: Kind,
    bm: int,
    project: Callable[[Projection, list[Arg]], Launch],
    total: Launch,
    requires: Sequence[str],
) -> Manifest:
    """Sort into tiles of `bm` pairs, project twice, and sum."""
    first, second = Projection(kind, is_first=True), Projection(kind, is_first=False)
    entry = 4 * TILE_WORDS.value
    return Manifest(
        requires=(*kind.conditions, *requires),
        launches=(
            *first.preparation(sort_into=bm),
            project(first, [*first.args("h"), *first.table_args()]),
            *second.preparation(),
            project(second, [*second.args("y"), *second.table_args()]),
            total,
        ),
        workspace=(
            *first.workspace(),
            *second.workspace(),
            Workspace("y", f"2 * {PAIRS} * d"),
            Workspace("order", f"4 * {PAIRS}"),
            Workspace("places", f"4 * {PAIRS}"),
            Workspace("shares", f"4 * {PAIRS}"),
            Workspace("spans", f"{entry} * ({LISTED} + 1)"),
            Workspace("tiles", f"4 + {entry} * ({PAIRS} // {bm} + e)"),
            Workspace("done", str(4 * MOST_BANDS.value)),
            Workspace("arrived", "4", "kept_zero"),
        ),
    )
