"""The conditions and the launch. Tensors are [B, rows, columns], scales among them; a bias is [N]."""

from dataclasses import dataclass

from kernelpool.kernels import DEPENDENT_LAUNCH, HOPPER
from kernelpool.kernels.common import fp8, split_k
from kernelpool.kernels.common.describe import ints, launch, pointers, under_2gib, vectorisable
from kernelpool.kernels.common.matmul import cluster_sum
from kernelpool.kernels.common.matmul.kernel import matmul
from kernelpool.manifest import Arg, Manifest
from kernelpool.problem import DTYPE_BYTES

_REGISTERS_FOR_PARTIALS = 96


@dataclass(frozen=True)
class Operands:
    x: str  # dtypes
    w: str
    out: str
    bias: str = ""
    scales: str = ""  # "row" or "block"
    decode: bool = False  # see `fp8.must_decode`


@dataclass(frozen=True)
class Tiling:
    bm: int
    bn: int
    bk: int
    warps: int
    stages: int
    swap: int = 0  # w is the left operand, so that a few rows of x waste little of the matrix unit
    split: int = 1
    cluster: int = 0  # the blocks that divide K sum through shared memory, not through the workspace
    # A letter each for x, w and out: aligned and packed along the last dimension (p), or for the inputs along
    # the rows (t); packed but unaligned (u); or any strides (a); or for w, in AITER's pre-shuffle (s).
    form: str = "ppp"
    whole_k: int = 0
    wide: int = 0  # 64-bit offsets
    ahead: int = 0  # the MiB prefetched before a dependent launch waits
    dependent: int = 0
    xcds: int = 1


def manifest(operands: Operands, t: Tiling, requires: list[str]) -> Manifest:
    dtypes = {"x": operands.x, "w": operands.w, "out": operands.out}
    rows, tile = {"x": "m", "w": "n"}, {"x": t.bm, "w": t.bn}
    sides = dict(zip("ab", "wx" if t.swap else "xw", strict=True))
    tiles, steps = f"cdiv(m, {t.bm}) * cdiv(n, {t.bn})", f"cdiv(cdiv(k, {t.bk}), {t.split})"
    step_bytes = f"b * (m + n) * {t.split * t.bk * DTYPE_BYTES[operands.x]}"
    args = [*pointers(out=operands.out), *ints("k", part_steps=steps)]
    for side, name in sides.items():
        args += [
            Arg(side, f"*{fp8.pointee(dtypes[name], operands.decode)}", name),
            *_strides(side, name, t.wide, is_shuffled=t.form["xw".index(name)] == "s"),
        ]
        args += ints(
            wide=False, **{f"{side}_rows": rows[name], f"{side}_tiles": f"cdiv({rows[name]}, {tile[name]})"}
        )
        if t.dependent and t.form["xw".index(name)] == "p":
            args.append(Arg(f"{side}_ahead", "i32", f"min(cdiv({t.ahead << 20}, {step_bytes}), {steps})"))
        if operands.scales:
            scale = f"{name}_scale"
            args += [Arg(f"{side}_scale", "*fp32", scale), *_strides(f"{side}_scale", scale, t.wide)]
    args += _strides("out", "out", t.wide, (0, 2, 1) if t.swap else (0, 1, 2))
    args.append(Arg("bias", f"*{operands.bias or operands.out}", "bias" if operands.bias else "0"))
    # `| 0` hides what is known of n, and the same binary then serves with and without a bias.
    args += ints(bias_length="n | 0" if operands.bias else "0 | 0")
    args += ints(wide=True, bias_stride="bias.stride0" if operands.bias else "0 | 0")
    is_counted = t.split > 1 and not t.cluster
    if is_counted:
        args += [*pointers(partials="int32" if operands.x == "int8" else "fp32", counters="int32")]
        args += ints(split=f"{t.split} | 0")
    ba, bb = (tile[name] for name in sides.values())
    if t.cluster and not (cluster_sum.suits(ba, bb, t.warps) and ba % t.split == 0):
        raise ValueError("the tile is too small for a cluster")
    constants = {"BA": ba, "BB": bb, "BK": t.bk, "A_DTYPE": dtypes[sides["a"]], "B_DTYPE": dtypes[sides["b"]]}
    constants |= {
        "A_IS_W": bool(t.swap),
        "SCALES": operands.scales,
        "WHOLE_K": bool(t.whole_k),
        "XCDS": t.xcds,
    }
    constants["AT_ONCE"] = min(max(_REGISTERS_FOR_PARTIALS * 32 * t.warps // (ba * bb), 1), 8)
    constants["CLUSTER"] = t.split if t.cluster else 0
    constants |= {"SHUFFLE": 16 // DTYPE_BYTES[operands.w]} if t.form[1] == "s" else {}
    run = launch(
        matmul,
        (f"{tiles} * {t.split}", "b"),
        args,
        constants,  # type: ignore[arg-type]
        warps=t.warps,
        stages=t.stages,
        dependent=bool(t.dependent),
        cluster=[t.split] if t.cluster else (),
        shared=cluster_sum.shared_bytes(ba, bb) if t.cluster else 0,
    )
    workspace = split_k.counter_workspace(f"b * {tiles}", t.split, ba * bb) if is_counted else ()
    return Manifest(
        requires=(*requires, *_conditions(operands, t, dtypes)), launches=(run,), workspace=workspace
    )


def _strides(
    prefix: str, tensor: str, wide: int, axes: tuple[int, ...] = (0, 1, 2), is_shuffled: bool = False
) -> list[Arg]:
    kind = "i64" if wide else "i32"
    steps = ["16" if is_shuffled and axis == 2 else f"{tensor}.stride{axis}" for axis in axes]
    return [Arg(f"{prefix}_stride{index}", kind, step) for index, step in enumerate(steps)]


def _conditions(operands: Operands, t: Tiling, dtypes: dict[str, str]) -> list[str]:
    conditions = ["max(m, n, k) < 1 << 30"]
    for (name, dtype), form, (rows, columns) in zip(
        dtypes.items(), t.form, (("m", "k"), ("n", "k"), ("m", "n")), strict=True
    ):
        lanes = 16 // DTYPE_BYTES[dtype]
        if form in "ps":
            conditions += [*vectorisable(name, dtype, 3), f"{columns} % {lanes} == 0"]
            conditions += ["w_layout == 'shuffled'"] * (form == "s")
        elif form == "t":
            aligned = (f"{value} % {lanes} == 0" for value in (rows, f"{name}.stride0", f"{name}.stride2"))
            conditions += [f"{name}.align % 16 == 0", f"{name}.stride1 == 1", *aligned]
        elif form == "u":
            conditions.append(f"{name}.stride2 == 1")
        conditions += fp8.conditions(dtype, operands.decode)
    conditions += [f"k % {t.bk} == 0"] * t.whole_k
    conditions += [] if t.wide else under_2gib(*dtypes, *(["x_scale", "w_scale"] if operands.scales else []))
    conditions += [DEPENDENT_LAUNCH] * t.dependent
    conditions += [HOPPER] * t.cluster
    return list(dict.fromkeys(conditions))
