"""CUDA C++, through NVRTC, which torch brings, or else through nvcc. Constants become macros."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

from kernelpool.build import cpp
from kernelpool.build.cpp import fingerprint
from kernelpool.build.languages import Binary
from kernelpool.build.native import binary_of, lower, require_vendor
from kernelpool.errors import BuildError, KernelpoolError
from kernelpool.isa import nvidia
from kernelpool.manifest import Launch, Source
from kernelpool.manifest.guarantees import Guarantees

__all__ = ["compile_launch", "fingerprint", "lower", "ptx", "recipe"]

_WITH_OWN_INSTRUCTIONS = ("sm_90", "sm_100", "sm_103", "sm_120")  # such as wgmma, which need `sm_90a`


def recipe(launch: Launch, known: Guarantees) -> object:
    return [path and path.stat().st_size for path in (_nvrtc(), _nvcc())]  # sizes stand for versions


def compile_launch(launch: Launch, known: Guarantees, arch: str) -> Binary:
    source = launch.source
    return binary_of(_compile(source, arch, "CUBIN"), source, arch, cpp.parameter_names(source))


def ptx(launch: Launch, known: Guarantees, arch: str) -> str:
    return _compile(launch.source, arch, "PTX").rstrip(b"\0").decode()


def _compile(source: Source, arch: str, product: str) -> bytes:
    require_vendor(source, arch, "nvidia")
    options = [f"--gpu-architecture={arch}{'a' * (arch in _WITH_OWN_INSTRUCTIONS)}"]
    library, command = _nvrtc(), _nvcc()
    if library and source.options.get("compiler") != "nvcc":
        headers = [
            f"-I{folder}" for root in _roots() for folder in (root / "include", root / "include" / "cccl")
        ]
        try:
            # It finds its built-in library only if that is loaded already.
            for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
            arguments = [*options, *headers, *cpp.flags(source)]
            return cpp.compile_in_process(ctypes.CDLL(str(library)), "nvrtc", product, source, arguments)
        except BuildError:  # NVRTC has no host headers and takes no host code, and nvcc does
            if not command:
                raise
    if not command:
        raise BuildError(f"{source.path}: CUDA C++ needs NVRTC or nvcc, and neither was found")
    return cpp.compile_by_command([str(command), "--x=cu", f"--{product.lower()}", *options], source)


@functools.cache
def _roots() -> list[Path]:
    """Where CUDA's libraries and headers may be: NVIDIA's wheels first, then the toolkit."""
    package = importlib.util.find_spec("nvidia")
    wheels = [Path(folder) for folder in (package and package.submodule_search_locations) or ()]
    found = [root for folder in wheels for root in sorted(folder.glob("cu*"), reverse=True)]
    return [root for root in (*found, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))) if root.is_dir()]


def _nvrtc() -> Path | None:
    return next((path for root in _roots() for path in sorted(root.glob("lib*/libnvrtc.so.*"))), None)


def _nvcc() -> Path | None:
    try:
        return nvidia.tool("nvcc")
    except KernelpoolError:
        return None
