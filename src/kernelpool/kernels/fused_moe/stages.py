"""The launches, arguments and workspace that the families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelpool.kernels.common.describe import ints, launch, next_pow2
from kernelpool.kernels.fused_moe.combine import combine
from kernelpool.kernels.fused_moe.epilogue import FLOAT_KINDS
from kernelpool.kernels.fused_moe.kind import Kind
from kernelpool.kernels.fused_moe.prepare import prepare
from kernelpool.kernels.fused_moe.routing import TILE_WORDS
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
    return min(next_pow2(top), 8)


def _float_kind(tensor: str) -> str:
    return (
        "".join(f"{number} if {tensor}.dtype == {name!r} else " for number, name in enumerate(FLOAT_KINDS))
        + "0"
    )


def id_args(kind: Kind) -> list[Arg]:
    size = "8 if expert_mask.dtype == 'int64' else 4 if expert_mask.dtype == 'int32' else 1"
    return [
        *pointer("ids", "int32", "topk_ids"),
        *pointer("mask", "uint8", "expert_mask", when=kind.masked),
        *ints(
            "e",
            listed=LISTED,
            wide="topk_ids.dtype == 'int64'",
            mask_step=f"expert_mask.stride0 * ({size})" if kind.masked else 0,
        ),
    ]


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
    def a_strides(self) -> tuple[str, str]:
        return (self.k, "1") if self.kind.quantises else self.source_strides

    @property
    def rows(self) -> str:
        return self.pick("t", PAIRS)

    @property
    def constants(self) -> dict[str, Constant]:
        kind = self.kind
        return {"SCALING": kind.scaling, "GATING": kind.gating if self.is_first else None, "ACT": kind.act if self.is_first else None}

    def strips(self, bn: int) -> str:
        """How many tiles of `bn` weight rows cover an expert."""
        return f"cdiv({self.n}, {bn // 2 if self.is_first and self.kind.gated else bn})"

    def args(self, out: str) -> list[Arg]:
        """Those of `epilogue.Terms`, the activations, the output and the sizes."""
        kind, scale, bias = self.kind, f"{self.w}_scale", self.pick("bias1", "bias2")
        axes = ("scale_expert", "scale_row", "scale_group")
        steps = {name: f"{scale}.stride{axis}" if kind.scaling else "0" for axis, name in enumerate(axes)}
        return [
            *pointer("a", kind.a_dtype, self.source + "_quantised" * kind.quantises),
            *pointer("out", kind.x_dtype, out),
            *pointer("a_scale", "fp32", f"{self.source}_scales", when=kind.scaling in ("row", "block")),
            *pointer("w_scale", "uint8" if kind.scaling == "mx" else "fp32", scale, when=kind.scaling),
            *pointer("bias", "fp32", bias, when=kind.bias),
            *pointer("routing", "fp32", "topk_weight", when=self.is_first and kind.weight_first),
            *ints("top", n=self.n, k=self.k, routing_kind=_float_kind("topk_weight")),
            *ints(bias_kind=_float_kind(bias) if kind.bias else 0),
            *ints(wide=True, bias_expert=f"{bias}.stride0" if kind.bias else 0, **steps),
        ]

    def strided_args(self) -> list[Arg]:
        """The weights, and the operands' strides, for kernels that load through pointers."""
        (a_row, a_column), w = self.a_strides, self.w
        steps = {"w_expert": f"{w}.stride0", "w_row": f"{w}.stride1", "w_column": f"{w}.stride2"}
        return [
            *pointer("w", self.kind.w_dtype, w),
            *ints(wide=True, a_row=a_row, a_column=a_column, **steps),
        ]

    def table_args(self) -> list[Arg]:
        return [*pointer("tiles", "int32", "tiles"), *pointer("order", "int32", "order", when=self.is_first)]

    def workspace(self) -> list[Workspace]:
        kind, spaces = self.kind, []
        if not self.is_first:
            spaces += [Workspace("h", f"2 * {PAIRS} * i")]
        if kind.quantises:
            spaces += [
                Workspace(f"{self.source}_quantised", f"{DTYPE_BYTES[kind.a_dtype]} * {self.rows} * {self.k}")
            ]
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
            tables = ("order", "places", "spans", "arrived", "tiles")
            args += [*id_args(kind), *ints(pairs=PAIRS), *(Arg(name, "*int32", name) for name in tables)]
            # Few lanes keep the registers low for the blocks that quantise.
            constants |= {
                "BM": sort_into,
                "LANES": 1024 if sort_into <= 32 else 2048 if kind.quantises else 4096,
            }
        if kind.quantises:
            span = kind.x_span if self.is_first else kind.h_span
            rows = max(_QUANTISED_TOGETHER // span, 1)
            blocks.append(f"cdiv({self.rows}, {rows})")
            args += [
                *pointer("source", kind.x_dtype, self.source),
                *pointer("given_scale", "fp32", self.pick("a1_scale", "a2_scale"), when=kind.static),
                *pointer("target", "bf16" if kind.a else "uint8", f"{self.source}_quantised"),
                *pointer("scales", "fp32", f"{self.source}_scales", when=not kind.a),
                *ints(count=self.rows, width=self.k),
                *ints(wide=True, source_row=self.source_strides[0], source_column=self.source_strides[1]),
            ]
            constants |= {
                "Q": kind.a or kind.q,
                "SCALING": kind.scaling,
                "NATIVE": kind.native,
                "ROWS": rows,
                "SPAN": span,
            }
        return (
            [launch(prepare, [" + ".join(blocks)], args, constants, warps=8, dependent=kind.dependent)]
            if blocks
            else []
        )


def sorted_manifest(
    kind: Kind,
    bm: int,
    slots: int,
    project: Callable[[Projection, list[Arg]], Launch],
    requires: Sequence[str],
) -> Manifest:
    """Sort into tiles of `bm` pairs, project twice, and sum each token's pairs `slots` at a time."""
    first, second = Projection(kind, is_first=True), Projection(kind, is_first=False)
    bd = 1024
    total = launch(
        combine,
        [f"t * cdiv(d, {bd})"],
        [
            *pointer("y", kind.x_dtype, "y"),
            *pointer("places", "int32", "places"),
            *pointer("routing", "fp32", "topk_weight", when=not kind.weight_first),
            *pointer("out", kind.x_dtype, "out"),
            *ints("d", "top", routing_kind=_float_kind("topk_weight")),
            *ints(wide=True, out_row="out.stride0", out_column="out.stride1"),
        ],
        {"SLOTS": slots, "BD": bd},
        dependent=kind.dependent,
    )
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
            Workspace("spans", f"{entry} * ({LISTED} + 1)"),
            Workspace("tiles", f"4 + {entry} * ({PAIRS} // {bm} + e)"),
            Workspace("arrived", "4", "kept_zero"),
        ),
    )
