"""What CUDA and HIP share: C++ text, a run-time compiler of one design, and an installed compiler."""

import ctypes
import hashlib
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

from kernelpool.build.native import definitions, file_hash
from kernelpool.errors import BuildError, ManifestError
from kernelpool.isa import containers
from kernelpool.manifest import Source

SECONDS_TO_COMPILE = 600
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_KERNEL = re.compile(r"__global__([^{;]{0,4000})\{")
_ATTRIBUTE = re.compile(r"__\w+__\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_ENTRY = re.compile(r"[\w:]*(<[\w:, <>+*-]*>)?", re.ASCII)


def fingerprint(source: Source) -> str:
    """Of the file and of those that it includes from beside it."""
    hashes, pending = {}, [Path(source.path).resolve()]
    while pending:
        if (path := pending.pop()) not in hashes:
            hashes[path] = file_hash(path)
            included = (
                (path.parent / name).resolve() for name in _INCLUDE.findall(containers.read_text(path))
            )
            pending += filter(Path.is_file, included)
    return hashlib.sha256("".join(sorted(hashes.values())).encode()).hexdigest()


def declarations(text: str) -> dict[str, list[tuple[str, str]]]:
    """Each kernel's parameters as (type, name), as far as they can be read without a compiler."""
    found = {}
    for header in _KERNEL.findall(_COMMENT.sub(" ", text)):
        if kernel := re.search(r"(\w+)\s*\(([^()]*)\)\s*$", _ATTRIBUTE.sub(" ", header)):
            parts = (re.fullmatch(r"(.*\W)(\w+)", part.strip(), re.DOTALL) for part in kernel[2].split(","))
            found[kernel[1]] = [(part[1].strip(), part[2]) for part in parts if part]
    return found


def parameter_names(source: Source) -> list[str]:
    kernels = declarations(containers.read_text(Path(source.path)))
    name = source.entry.partition("<")[0].rpartition("::")[2] or next(iter(kernels), "")
    return [name for _, name in kernels.get(name, [])]


def program_text(source: Source) -> str:
    """The file, and for a template a use of the instance that the manifest names."""
    if not _ENTRY.fullmatch(source.entry):
        raise ManifestError(f"the entry {source.entry!r} is not a C++ name")
    instance = f"\n__device__ auto kernelpool_entry = &{source.entry};\n" if "<" in source.entry else ""
    return containers.read_text(Path(source.path)) + instance


def flags(source: Source) -> list[str]:
    macros = [f"-D{name}={value}" for name, value in definitions(source).items()]
    try:
        own = shlex.split(str(source.options.get("flags", "")))
    except ValueError as error:
        raise ManifestError(f"options.flags: {error}") from None
    return [*macros, f"-I{Path(source.path).resolve().parent}", *own]


def compile_in_process(
    library: ctypes.CDLL, prefix: str, product: str, source: Source, options: Sequence[str]
) -> bytes:
    """NVRTC and hipRTC differ in the `prefix` of their functions, and in what they call their `product`."""
    program = c_void_p()

    def call(name: str, *arguments: object) -> int:
        return int(getattr(library, prefix + name)(*arguments))

    def fetch(what: str) -> bytes:
        size = c_size_t()
        call(f"Get{what}Size", program, byref(size))
        room = ctypes.create_string_buffer(size.value)
        call(f"Get{what}", program, room)
        return room.raw

    text, name = program_text(source).encode(), Path(source.path).name
    if status := call("CreateProgram", byref(program), text, name.encode(), 0, None, None):
        raise BuildError(f"{source.path}: {prefix} could not start (status {status})")
    try:
        words = (c_char_p * len(options))(*map(str.encode, options))
        if call("CompileProgram", program, len(options), words):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            raise BuildError(f"{source.path} does not compile:\n{log}")
        return fetch(product)
    finally:
        call("DestroyProgram", byref(program))


def compile_by_command(command: Sequence[str], source: Source, prelude: str = "") -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        # Compiled under its own bare name, so that no path of this machine gets into the binary.
        name = f"./{Path(source.path).name}"
        Path(folder, name).write_text(f"{prelude}#line 1\n{program_text(source)}")
        try:
            done = subprocess.run(
                [*command, *flags(source), name, "-o", "kernelpool.out"],
                cwd=folder,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=SECONDS_TO_COMPILE,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BuildError(f"{source.path}: {error}") from None
        if done.returncode:
            raise BuildError(f"{source.path} does not compile:\n{(done.stderr or done.stdout).strip()}")
        return Path(folder, "kernelpool.out").read_bytes()
