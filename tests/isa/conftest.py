import functools
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpool.cli import main

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def compiled():
    """(arch, kernel, dtype, side) -> Triton's own result, which owes nothing to the workbench."""
    import triton
    from triton.backends.compiler import GPUTarget

    kernels = runpy.run_path(str(HERE / "isa_triton.py"))

    @functools.cache
    def compile_(arch, kernel="matmul", dtype="fp16", side=64, **options):
        signature = {"x": f"*{dtype}", "w": f"*{dtype}", "out": "*fp32", "K": "i32"}
        constants = {"BM": side, "BN": side, "BK": 64}
        hints = {(index,): [["tt.divisibility", 16]] for index in range(4)}
        signature |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernels[kernel], signature, constants, hints)
        if arch.startswith("sm_"):
            return triton.compile(source, GPUTarget("cuda", int(arch[3:]), 32), options).asm
        return triton.compile(source, GPUTarget("hip", arch, 64 if "gfx9" in arch else 32), options).asm

    return compile_


@pytest.fixture(scope="session")
def llvm_tool():
    """Runs the newest installed version of one of LLVM's own programs, and fails on any warning."""

    def run(name, *arguments):
        found = next(filter(None, map(shutil.which, (f"{name}-{n}" for n in range(25, 17, -1)))), None)
        if not found:
            pytest.skip(f"needs {name} 18 or later")
        done = subprocess.run([found, *map(str, arguments)], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


@pytest.fixture(scope="session")
def linked(llvm_tool, tmp_path_factory):
    """(arch, version) -> `linked.hip` as clang and lld build it: two kernels, calls, data and pointers."""

    @functools.cache
    def build(arch, version=5, *flags):
        path = tmp_path_factory.mktemp("linked") / "linked.co"
        llvm_tool(
            "clang", "-x", "hip", "-O2", "-nogpuinc", "-nogpulib", "--cuda-device-only", "-w",
            "--no-gpu-bundle-output", f"--offload-arch={arch}", f"-mcode-object-version={version}",
            *flags, HERE / "linked.hip", "-o", path,
        )  # fmt: skip
        return path.read_bytes()

    return build


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `kernelpool ...` in a folder of its own, and gives its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kernelpool", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed, status = "".join(capsys.readouterr()), stop.value.code
        return (1, printed + status) if isinstance(status, str) else (status or 0, printed)

    return run
