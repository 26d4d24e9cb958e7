"""HIP C++, through hipcc, hipRTC, or a clang with no ROCm at all. Constants become macros."""

import ctypes
import importlib.util
import os
import shutil
from pathlib import Path

from kernelpool.build import cpp
from kernelpool.build.cpp import fingerprint
from kernelpool.build.languages import Binary
from kernelpool.build.native import binary_of, lower, require_vendor
from kernelpool.errors import BuildError
from kernelpool.isa import containers
from kernelpool.isa.errors import naming
from kernelpool.manifest import Launch
from kernelpool.manifest.guarantees import Guarantees

__all__ = ["compile_launch", "fingerprint", "lower", "recipe"]

_CLANGS = ("amdclang++", *(f"clang++-{version}" for version in range(30, 16, -1)), "clang++")
_BARE_CLANG = (
    "-xhip",
    "--cuda-device-only",
    "--no-gpu-bundle-output",
    "-nogpuinc",
    "-nogpulib",
    "-fuse-cuid=none",
)
# Without ROCm there are no headers. This much of them lets a plain kernel compile.
_PRELUDE = """
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
struct dim3 { unsigned x, y, z; };
#define KERNELPOOL_XYZ(f) \\
  (dim3{__builtin_amdgcn_##f##_x(), __builtin_amdgcn_##f##_y(), __builtin_amdgcn_##f##_z()})
#define threadIdx KERNELPOOL_XYZ(workitem_id)
#define blockIdx KERNELPOOL_XYZ(workgroup_id)
#define blockDim KERNELPOOL_XYZ(workgroup_size)
__device__ inline void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
"""


def recipe(launch: Launch, known: Guarantees) -> object:
    compiler = _compiler()
    return compiler and [compiler.name, compiler.stat().st_size]  # the size stands for its version


def compile_launch(launch: Launch, known: Guarantees, arch: str) -> Binary:
    source, compiler = launch.source, _compiler()
    require_vendor(source, arch, "amd")
    if not compiler:
        raise BuildError(
            f"{source.path}: HIP C++ needs ROCm, or clang and lld 17 or later, and none was found"
        )
    options = [f"--offload-arch={arch}", "-O3"]
    if compiler.name.startswith("libhiprtc"):
        options += cpp.flags(source)
        data = cpp.compile_in_process(ctypes.CDLL(str(compiler)), "hiprtc", "Code", source, options)
    elif compiler.name == "hipcc":
        data = cpp.compile_by_command(
            [str(compiler), "-xhip", "--genco", *options], source, "#include <hip/hip_runtime.h>\n"
        )
    else:
        data = cpp.compile_by_command([str(compiler), *_BARE_CLANG, *options], source, _PRELUDE)
    with naming(source.path):
        return binary_of(containers.choose(data, arch)[1], source, arch, cpp.parameter_names(source))


def _compiler() -> Path | None:
    rocm, torch = Path(os.environ.get("ROCM_PATH", "/opt/rocm")), importlib.util.find_spec("torch")
    search = os.pathsep.join([str(rocm / "bin"), os.environ.get("PATH", "")])
    roots = [rocm, *map(Path, (torch and torch.submodule_search_locations) or ())]
    libraries = (path for root in roots for path in sorted(root.glob("lib/libhiprtc.so*")))
    clangs = filter(None, (shutil.which(name, path=search) for name in _CLANGS))
    found = shutil.which("hipcc", path=search) or next(libraries, None) or next(clangs, None)
    return Path(found) if found else None
