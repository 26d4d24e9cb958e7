"""A first manifest for a kernel that has none, from the names and sizes of its own parameters."""

import ast
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelpool.build import cpp
from kernelpool.build.languages import language
from kernelpool.build.native import resolve_entry
from kernelpool.build.signature import kernel_of, kernels_of, own_arguments, required_block
from kernelpool.errors import ManifestError
from kernelpool.foreign import sources
from kernelpool.foreign.conditions import sample_facts
from kernelpool.foreign.document import FORMAT, MARKER, TODO
from kernelpool.isa import codeobject, containers, cubin
from kernelpool.manifest import Launch, Source
from kernelpool.manifest.guarantees import Guarantees
from kernelpool.runtime.op import op_named

_ARCH_OF_VENDOR = {"nvidia": "sm_90", "amd": "gfx942"}
# What authors call the tensors and sizes of a row-major GEMM, in lower case and without `_` or `ptr`.
_ALIASES = {
    "a": "x",
    "input": "x",
    "b": "w",
    "weight": "w",
    "c": "out",
    "d": "out",
    "y": "out",
    "o": "out",
    "output": "out",
    "scalea": "x_scale",
    "ascale": "x_scale",
    "sa": "x_scale",
    "scaleb": "w_scale",
    "bscale": "w_scale",
    "sb": "w_scale",
}
_SCALARS = {"mdim": "m", "ndim": "n", "kdim": "k", "alpha": "1", "beta": "0"}
_CPP_TYPES = {
    "float": "fp32",
    "double": "fp64",
    "long": "i64",
    "int64_t": "i64",
    "size_t": "u64",
    "unsigned": "u32",
    "int": "i32",
}
_CPP_ELEMENTS = {
    "bfloat16": "bf16",
    "bf16": "bf16",
    "half": "fp16",
    "Float16": "fp16",
    "float": "fp32",
    "double": "fp64",
    "int8_t": "int8",
}


@dataclass
class _Parameter:
    name: str
    type: str
    padding: int = 0


class _Signature(NamedTuple):
    entry: str
    parameters: list[_Parameter]
    lines: list[str]  # further fields of the manifest


def draft(path: Path, manifest: Path, op: str, entry: str, provenance: dict[str, str]) -> str:
    """The text of `manifest`, with TODO for all that cannot be known."""
    if path.suffix not in sources.LANGUAGES:
        raise ManifestError(
            f"{path} is neither a manifest nor a kernel, whose name ends in {', '.join(sources.LANGUAGES)}"
        )
    source = sources.resolve(Source("", path.name, entry), path, {}, has_grid=_is_jitted(path, entry))
    lines = [
        f"{MARKER}: {FORMAT}",
        f"op: {op}",
        f"source: {json.dumps(os.path.relpath(path, manifest.parent))}",
    ]
    lines += [f"{field}: {json.dumps(value)}" for field, value in provenance.items() if value]
    if source.language == "python":
        return "\n".join([*lines, f"entry: {source.entry}", ""])
    read = {"triton": _of_triton, "cuda": _of_cpp, "hip": _of_cpp}.get(source.language, _of_binary)
    entry, parameters, more = read(source)
    lines += [f"entry: {json.dumps(entry)}", f"dtypes: {{{op_named(op).inputs[0]}: {TODO}}}  # such as bf16"]
    lines += ["requires: []  # the sizes it takes, such as k % 64 == 0", *more]
    lines += [
        f'grid: [{TODO}]  # in blocks, such as ["cdiv(n, 64)", m]',
        "args:  # values are guessed from names: check them",
    ]
    for each in parameters:
        padding = f", padding: {each.padding}" if each.padding else ""
        head = f"name: {json.dumps(each.name)}, type: {json.dumps(each.type)}"
        lines.append(f"  - {{{head}, value: {_guess(each, op)}{padding}}}")
    return "\n".join([*lines, ""])


def _guess(parameter: _Parameter, op: str) -> str:
    word = re.sub(r"_|ptr", "", parameter.name.lower())
    is_pointer = parameter.type.startswith("*")
    known = op_named(op).tensors if is_pointer else [name for name in sample_facts(op) if "." not in name]
    own = {name.replace("_", ""): name for name in known}
    value = own.get(word) or (_ALIASES if is_pointer else _SCALARS).get(word, TODO)
    return value if value in known or value.isdecimal() else TODO


def _is_jitted(path: Path, entry: str) -> bool:
    decorators = sources.python_function(path, entry).decorator_list if path.suffix == ".py" else []
    return any("jit" in ast.unparse(decorator) for decorator in decorators)


def _of_triton(source: Source) -> _Signature:
    parameters, constants = [], []
    for each in sources.python_function(Path(source.path), source.entry).args.args:
        if each.annotation and "constexpr" in ast.unparse(each.annotation):
            constants.append(f"{each.arg}: [{TODO}]")
        else:
            is_size = each.arg.lower() in ("m", "n", "k") or "stride" in each.arg.lower()
            parameters.append(_Parameter(each.arg, "i32" if is_size else f"*{TODO}"))
    listed = ", ".join([*constants, "num_warps: [4]"])
    return _Signature(source.entry, parameters, [f"parameters: {{{listed}}}  # each combination competes"])


def _of_cpp(source: Source) -> _Signature:
    kernels = cpp.declarations(containers.read_text(Path(source.path)))
    entry, parameters = resolve_entry(source.entry, kernels, source.path), []
    for kind, name in kernels[entry]:
        if "*" in kind:
            own = "*" + next((ours for theirs, ours in _CPP_ELEMENTS.items() if theirs in kind), "")
        else:
            own = next((ours for theirs, ours in _CPP_TYPES.items() if theirs in kind.split()), TODO)
        parameters.append(_Parameter(name, own))
    return _Signature(entry, parameters, [f"block: [{TODO}]  # in threads"])


def _of_binary(source: Source) -> _Signature:
    target = next(iter(sources.targets_of(source)), "")
    if not target:
        raise ManifestError(f"{source.path}: it holds no GPU code")
    binary = language(source.language).compile_launch(
        Launch(source, (), ()), Guarantees(()), _ARCH_OF_VENDOR.get(target, target)
    )
    entry = resolve_entry(source.entry, kernels_of(binary.image), source.path)
    kernel = kernel_of(binary.image, entry)
    block = required_block(kernel) or [kernel.most_threads or TODO]
    lines = [f"block: [{', '.join(map(str, block))}]  # in threads"]
    if binary.atomics:
        lines.append("atomics: true  # or `unreached`, if these arguments never lead to them")
    return _Signature(entry, _parameters(kernel), lines)


def _parameters(kernel: cubin.Kernel | codeobject.Kernel) -> list[_Parameter]:
    parameters: list[_Parameter] = []
    end = 0
    for number, arg in enumerate(own_arguments(kernel)):
        name = arg.name or f"arg{number}"
        is_padding = bool(parameters) and name.lower().lstrip("_").startswith("pad")
        if parameters:
            parameters[-1].padding += arg.offset - end + arg.size * is_padding
        end = arg.offset + arg.size
        if is_padding:
            continue
        if arg.kind == "global_buffer" or (arg.size == 8 and isinstance(kernel, cubin.Kernel)):
            parameters.append(_Parameter(name, "*"))
        elif name in ("alpha", "beta"):
            parameters.append(_Parameter(name, "fp32"))
        else:
            parameters.append(_Parameter(name, f"i{8 * arg.size}" if arg.size in (1, 2, 4, 8) else TODO))
    return parameters
