"""From a `custom.config` block to a manifest."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from kernelpool.build.native import UNREACHED_ATOMICS
from kernelpool.foreign import conditions
from kernelpool.foreign.document import Faults
from kernelpool.foreign.hipblaslt import config as custom
from kernelpool.foreign.hipblaslt.config import Config, Slot
from kernelpool.foreign.hipblaslt.semantics import PARTIALS, Launching
from kernelpool.isa.source import declared_target
from kernelpool.manifest import Arg, Kernel, Launch, Manifest, Source
from kernelpool.manifest.arguments import size_of

_TYPES = {
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    "boolean": "u8",
    "address": "*",
}
_FIRST_DEBUG_PATTERN = 0xDB000001
_MULTIPLES = {
    "AssertFree0ElementMultiple": "n",
    "AssertFree1ElementMultiple": "m",
    "AssertSummationElementMultiple": "k",
}
_EXTERNAL_NEEDS = ("Version", "Features", "ProblemType", "CustomKernel", "MatrixInstruction")
_REFUSED = ("GroupedGemm", "Sparse", "Gradient", "UseE", "OutputAmaxD", "StochasticRounding")
_REDUCTION_BLOCK = 1024


def load(path: Path, content: str) -> list[Kernel]:
    """No kernels for a source that has no such block."""
    if not (config := custom.read(path, content)):
        return []
    noted = re.search(r"\namdhsa\.target: +\W?[\w.]+-amd-amdhsa-\w*-(gfx\w+)", content)
    arch = (declared_target(content) or (noted[1] if noted else "")).partition(":")[0]
    is_external = config.has("Source")
    faults = [
        str(config.fault(f"{key} is missing"))
        for key in _EXTERNAL_NEEDS
        if is_external and not config.has(key)
    ]
    faults += [
        str(config.fault(f"no op has {key}", "ProblemType", key))
        for key in _REFUSED
        if config.problem(bool, key, False)
    ]
    if config.problem(str, "OperationType", "GEMM") != "GEMM":
        faults.append(str(config.fault("only GEMM is supported", "ProblemType", "OperationType")))
    if faults:
        raise Faults(faults)
    launching = Launching(config, arch)
    args = _arguments(launching)
    # These kernels hold an atomic way to add up splits, which needs a zeroed output. It is never asked for,
    # and the gate's poisoned output would show if it were taken.
    source = Source("assembly", str(path.resolve()), "", options={UNREACHED_ATOMICS: True})
    launches = [Launch(source, args, tuple(launching.grid), tuple(config.threads))]
    if launching.needs_reduction:
        launches.append(_reduction(launching))
    return [
        Manifest(
            name=f"{launching.op}.{re.sub(r'[^A-Za-z0-9_.+-]', '_', path.stem)}",
            op=launching.op,
            origin=config.get(str, "Source", "Origin") if is_external else "Tensile",
            repository=config.get(str, "Source", "Repository", default=""),
            version=config.get(str, "Version", default=""),
            requires=(*conditions.target_condition([arch or "amd"]), *_requires(config, launching, launches)),
            launches=tuple(launches),
            workspace=tuple(launching.workspace),
        )
    ]


def _arguments(launching: Launching) -> tuple[Arg, ...]:
    args, faults, offset, patterns = [], [], 0, itertools.count(_FIRST_DEBUG_PATTERN)
    for slot in _with_header(launching):
        if not (kind := _type_of(slot, launching)):
            faults.append(f"{slot.place}: unknown type {slot.type}")
            continue
        values = launching.addresses if kind == "*" else launching.scalars(slot.which)
        value = str(next(patterns)) if slot.semantic == "DebugPattern" else values.get(slot.semantic)
        if value is None:
            faults.append(f"{slot.place}: the semantic {slot.semantic} cannot be supplied for {launching.op}")
            continue
        # hipBLASLt appends arguments with no alignment.
        args.append(Arg(slot.semantic, kind, value, slot.padding, offset))
        offset += size_of(args[-1]) + slot.padding
    if faults:
        raise Faults(faults)
    return tuple(args)


def _type_of(slot: Slot, launching: Launching) -> str | None:
    """Some semantics have a type of their own, whatever is declared."""
    if slot.semantic in ("Alpha", "Beta"):
        arithmetic = launching.config.problem(str, "ComputeDataType", "s").lower()
        return {"d": "fp64", "i": "i32"}.get(arithmetic, "fp32")
    if slot.semantic in ("Padding", "DebugPattern"):
        return "u32"
    return "*" if slot.semantic in launching.addresses else _TYPES.get(slot.type)


def _with_header(launching: Launching) -> Iterator[Slot]:
    """`InternalArgs` writes the whole header, after which the semantics of its other words add nothing."""
    is_written = False
    for slot in launching.slots:
        if slot.semantic == "InternalArgs":
            words = ["InternalArgs", *(("InternalArgs1", "NumWorkGroups") if launching.version >= 1 else ())]
            yield from (
                slot._replace(semantic=word, type="uint32", padding=slot.padding * (word == words[-1]))
                for word in words
            )
            is_written = True
        elif not (is_written and slot.semantic in ("InternalArgs1", "NumWorkGroups")):
            yield slot


def _requires(config: Config, launching: Launching, launches: list[Launch]) -> list[str]:
    op, dtype, features = launching.op, launching.dtype, []
    dtypes = {"out": [launching.out]} | ({} if op == "a4w4" else {"x": [dtype], "w": [dtype]})
    if launching.takes_bias:
        dtypes["bias"] = [launching.out]
    requires = conditions.dtype_conditions(op, dtypes)
    requires += [
        f"{size} % {by} == 0"
        for key, size in _MULTIPLES.items()
        if (by := config.get(int, key, default=1)) > 1
    ]
    if config.problem(bool, "SwizzleTensorB", False):
        raise config.fault("no op takes a shuffled x", "ProblemType", "SwizzleTensorB")
    if is_shuffled := config.problem(bool, "SwizzleTensorA", False):
        requires.append("w_layout == 'shuffled'")
    tensors = {arg.value for launch in launches for arg in launch.args if arg.is_address}
    if op == "a4w4":
        groups = {config.problem(int, field, 0) for field in ("MXBlockA", "MXBlockB")}
        if launching.transposed or groups != {32}:
            raise config.fault("MXFP4 needs MXBlockA and MXBlockB of 32, and TransposeA alone", "ProblemType")
        if is_shuffled:  # then so are the scales, whose rows are padded to 8 groups
            requires += ["x_scale_layout == 'shuffled' and w_scale_layout == 'shuffled'", "k % 256 == 0"]
    elif op == "a8w8":
        if not {"x_scale", "w_scale"} <= tensors:
            raise config.fault("8-bit inputs need AddressScaleA and AddressScaleB", "ProblemType", "DataType")
        by_row = config.problem(str, "UseScaleAB", "Scalar") == "Vector"
        x_scales, w_scales = ("m", "n") if by_row else ("1", "1")
        requires.append(f"b == 1 and x_scale.span == 4 * {x_scales} and w_scale.span == 4 * {w_scales}")
        tensors, features = tensors - {"x_scale", "w_scale"}, ["per_tensor"]
    for name, rows in (("x", "m"), ("w", "n")):
        if name in launching.transposed:
            requires.append(f"{name}.stride1 == 1 and {name}.stride2 == {rows}")
            requires.append(f"b == 1 or {name}.stride0 == {rows} * k")
            requires += [f"{name}.align % 16 == 0", f"{name}.span < 1 << 31"]
            tensors.discard(name)
    # Configs say `Batched: True` of kernels that have no way to tell batches apart.
    has_batch_strides = {"StrideA1", "StrideB1"} <= launching.semantics
    is_batched = has_batch_strides and any("Batch" in word for word in launching.keywords)
    features += ["b"] * (is_batched and launching.splits == 1) + ["bias"] * launching.takes_bias
    mentioned = set().union(*map(conditions.names_in, requires))
    if launching.transposed:
        mentioned.add("transposed")
    known = sorted(name for name in tensors if f"{name}.span" in conditions.sample_facts(op))
    return [*requires, *conditions.unsaid(op, known, mentioned, features)]


def _reduction(launching: Launching) -> Launch:
    constants = {"SPLITS": launching.splits, "BLOCK": _REDUCTION_BLOCK}
    args = (
        Arg(PARTIALS, "*fp32", PARTIALS),
        Arg("out", f"*{launching.out}", "out"),
        Arg("count", "i64", "m * n"),
    )
    source = Source("triton", f"{__package__}.reduction", "sum_splits", dict(constants))
    return Launch(source, args, (f"cdiv(m * n, {_REDUCTION_BLOCK})",))
