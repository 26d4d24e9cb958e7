"""Triton and Gluon functions. Triton compiles them; its launcher is never used."""

import collections
import dataclasses
import functools
import importlib
import inspect
import threading
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from kernelpool.build import python_source
from kernelpool.build.atomics import has_float_atomics
from kernelpool.build.languages import Binary
from kernelpool.build.signature import parameters_of
from kernelpool.errors import BuildError, ManifestError
from kernelpool.manifest import Arg, Launch, Source, TensorMap, Workspace
from kernelpool.manifest.guarantees import Guarantees
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import vendor_of

_TYPES = {"fp8": "fp8e4nv", "fp8fnuz": "fp8e4b8", "int8": "i8", "uint8": "u8", "int32": "i32", "int64": "i64"}
_WIDTHS = {"i32", "u32", "i64", "u64"}
_DEFAULT_OPTIONS = {"enable_fp_fusion": True}  # as Triton has it until 3.10; 3.9 warns unless it is stated
_knobs_lock = threading.Lock()


def fingerprint(source: Source) -> str:
    # A file is run afresh for each build. A module is imported once, so a later edit is not what is compiled.
    read = _fingerprint if source.path.endswith(".py") else _first_fingerprint
    return read(source.path, source.entry)


def _fingerprint(path: str, entry: str) -> str:
    return python_source.fingerprint(python_source.locate(path), entry)


_first_fingerprint = functools.cache(_fingerprint)


def recipe(launch: Launch, known: Guarantees) -> object:
    args = [
        (arg.name, arg.type, _hints(arg, known), _is_baked(arg, known), _box(arg.tensor_map))
        for arg in launch.args
    ]
    return [triton.__version__, args]


def ptx(launch: Launch, known: Guarantees, arch: str) -> str:
    return str(_compile(launch, known, arch)[1].asm["ptx"])


def _compile(launch: Launch, known: Guarantees, arch: str) -> tuple[Any, Any]:
    source = launch.source
    try:
        function = _function(source)
        program = _program(function, launch, known, arch)
        options = _DEFAULT_OPTIONS | source.options
        with _knobs_lock, triton.knobs.compilation.scope():
            triton.knobs.compilation.disable_line_info = True  # or the binary would hold file paths
            return function, triton.compile(program, target=_target(arch), options=options)
    except ManifestError:
        raise
    except Exception as error:  # the source is a program, and Triton raises many kinds
        cause = str(error.__cause__ or "")
        causes = str(error) if cause in str(error) else f"{error}\n{cause}"
        raise BuildError(f"{source.path}: {source.entry} does not compile for {arch}: {causes}") from error


def compile_launch(launch: Launch, known: Guarantees, arch: str) -> Binary:
    source, (function, compiled) = launch.source, _compile(launch, known, arch)
    metadata, is_amd = compiled.metadata, vendor_of(arch) == "amd"
    if metadata.num_ctas != 1:
        raise ManifestError(f"{source.entry}: num_ctas is not supported; give the launch a cluster")
    maps = getattr(metadata, "tensordesc_meta", None) or []
    notes = {
        "entry": metadata.name,
        "order": function.arg_names,
        "threads": metadata.num_warps * _target(arch).warp_size,
        "shared": metadata.shared,
        "scratch": getattr(metadata, "global_scratch_size", 0) or 0,
        "maps": [(list(geometry["block_size"]), geometry["swizzle"]) for geometry in maps],
    }
    text = compiled.asm["amdgcn" if is_amd else "ptx"]
    return Binary(compiled.asm["hsaco" if is_amd else "cubin"], has_float_atomics(text), notes)


def lower(launch: Launch, known: Guarantees, binary: Binary) -> tuple[Launch, list[Workspace]]:
    notes, args = binary.notes, []
    geometries = iter(notes["maps"])
    for arg in sorted(launch.args, key=lambda arg: notes["order"].index(arg.name.partition(".")[0])):
        if arg.tensor_map:
            args += _expanded(arg, arg.tensor_map, *next(geometries))
        elif not _is_baked(arg, known):
            args.append(arg)
    blocks = " * ".join(f"({size})" for size in launch.grid)
    scratch = [Workspace(f"{notes['entry']}_scratch", f"{notes['scratch']} * {blocks}")]
    args += [Arg("global_scratch", "*", scratch[0].name if notes["scratch"] else "0")]
    args += [Arg("profile_scratch", "*", "0")]
    parameters = parameters_of(binary.image, notes["entry"])
    if len(parameters) != len(args):
        raise BuildError(f"{notes['entry']} takes {len(parameters)} parameters, not {len(args)}")
    lowered = dataclasses.replace(
        launch,
        source=dataclasses.replace(launch.source, entry=notes["entry"]),
        args=tuple(dataclasses.replace(a, offset=p.offset) for a, p in zip(args, parameters, strict=True)),
        block=(notes["threads"],),
        shared=notes["shared"] + launch.shared,
    )
    return lowered, scratch if notes["scratch"] else []


def _function(source: Source) -> Any:
    is_file = source.path.endswith(".py")
    module = python_source.run(Path(source.path)) if is_file else importlib.import_module(source.path)
    function = getattr(module, source.entry)
    while not isinstance(function, triton.JITFunction):  # under `autotune` or `heuristics`
        function = function.fn
    return function


def _program(function: Any, launch: Launch, known: Guarantees, arch: str) -> Any:
    """Arguments or constants called `rows.size` and `rows.stride` make up the named tuple `rows`."""
    given: dict[str, dict[str, Any]] = {}
    for dotted, value in {**launch.source.constants, **{arg.name: arg for arg in launch.args}}.items():
        name, _, member = dotted.partition(".")
        given.setdefault(name, {})[member] = value
    if unknown := given.keys() - set(function.arg_names):
        raise ManifestError(f"{launch.source.entry} has no parameter {min(unknown)}")
    signature: dict[str, Any] = {}
    constants: dict[tuple[int, ...], Any] = {}
    attributes = {}

    def declare(arg: Any, *path: int) -> str:
        if not isinstance(arg, Arg) or _is_baked(arg, known):
            constants[path] = 1 if isinstance(arg, Arg) else arg
            return "constexpr"
        hints = _hints(arg, known)
        if vendor_of(arch) != "amd":
            hints.pop("tt.pointer_range", None)
        attributes[path] = [list(hint) for hint in hints.items()]
        return _type(arg, function.is_gluon())

    for index, (name, parameter) in enumerate(inspect.signature(function.fn).parameters.items()):
        parts = given.get(name, {"": None if parameter.default is parameter.empty else parameter.default})
        if "" in parts:
            signature[name] = declare(parts[""], index)
        else:
            members = (declare(arg, index, place) for place, arg in enumerate(parts.values()))
            signature[name] = collections.namedtuple(name, parts)(*members)  # type: ignore[misc]
    return (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, attributes)


def _type(arg: Arg, is_gluon: bool) -> str:
    if not (tensor_map := arg.tensor_map):
        element = arg.type.removeprefix("*")
        if not element.isalnum():
            raise ManifestError(f"argument {arg.name} needs a type such as *bf16 or i32")
        return f"*{_TYPES.get(element, element)}" if arg.is_address else arg.type
    # Triton evaluates this text, so it is put together from numbers and known words alone.
    bits, box = 8 * DTYPE_BYTES[tensor_map.dtype], _block(tensor_map)
    layout = f",NVMMASharedLayout({int(tensor_map.swizzle)}, {bits}, {len(box)})" if is_gluon else ""
    return f"tensordesc<{_TYPES.get(tensor_map.dtype, tensor_map.dtype)}{box}{layout}>"


def _hints(arg: Arg, known: Guarantees) -> dict[str, int]:
    hints = {}
    if arg.type.startswith("*"):
        hints["tt.divisibility"] = known.divisor(f"{arg.value}.align") if arg.value != "0" else 1
        if known.is_under_2gib(arg.value):
            hints["tt.pointer_range"] = 32
    elif arg.type in _WIDTHS:
        hints["tt.divisibility"] = known.divisor(arg.value)
    return {name: value for name, value in hints.items() if value > 1}


def _is_baked(arg: Arg, known: Guarantees) -> bool:
    return arg.type in _WIDTHS and known.is_one(arg.value)


def _block(tensor_map: TensorMap) -> list[int]:
    """Triton knows only powers of two. A kernel with any other box issues its copies itself, in PTX."""
    return [1 << (int(size) - 1).bit_length() for size in tensor_map.box]


def _box(tensor_map: TensorMap | None) -> object:
    return tensor_map and (tensor_map.dtype, tensor_map.box, tensor_map.swizzle)


def _expanded(arg: Arg, tensor_map: TensorMap, box: list[int], swizzle: int) -> list[Arg]:
    """Triton passes a descriptor's shape and strides after it."""
    box = box if _block(tensor_map) == list(tensor_map.box) else list(tensor_map.box)
    # Its swizzle is CUDA's enum, in which 1, 2 and 3 mean 32, 64 and 128 bytes.
    encoded = dataclasses.replace(tensor_map, box=tuple(box), swizzle=swizzle and 16 << swizzle)
    return [
        dataclasses.replace(arg, tensor_map=encoded),
        *(Arg(f"{arg.name}_size{i}", "i32", size) for i, size in enumerate(tensor_map.shape)),
        *(Arg(f"{arg.name}_stride{i}", "i64", step) for i, step in enumerate((*tensor_map.strides, "1"))),
    ]


def _target(arch: str) -> Any:
    if vendor_of(arch) == "nvidia":
        return GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
