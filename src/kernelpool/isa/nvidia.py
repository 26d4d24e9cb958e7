"""NVIDIA's own tools, which alone know its instructions and its fatbins."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelpool.errors import KernelpoolError
from kernelpool.isa import cubin
from kernelpool.isa.errors import AssemblyError, BinaryError

SECONDS_PER_TOOL = 300
_PTX_TARGET = re.compile(r"^[ \t]*\.target[ \t]+(sm_\w+)", re.MULTILINE)


def tool(name: str) -> Path:
    """From the CUDA toolkit if there is one, or else from Triton's wheel."""
    folders = [os.environ.get("PATH", ""), str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))]
    triton = importlib.util.find_spec("triton")
    folders += [
        f"{folder}/backends/nvidia/bin" for folder in (triton and triton.submodule_search_locations) or ()
    ]
    if not (found := shutil.which(name, path=os.pathsep.join(folders))):
        raise KernelpoolError(f"{name} was not found; it comes with the CUDA toolkit and with Triton")
    return Path(found)


def disassemble(image: bytes) -> str:
    with _folder_with(image) as folder:
        return _run(folder, "nvdisasm", "--print-code", "input")


def fatbin_cubins(image: bytes) -> dict[str, bytes]:
    """By architecture."""
    with _folder_with(image) as folder:
        _run(folder, "cuobjdump", "--extract-elf", "all", "input")
        return {cubin.arch_of(data): data for data in map(Path.read_bytes, sorted(folder.glob("*.cubin")))}


def fatbin_ptx(image: bytes) -> list[str]:
    with _folder_with(image) as folder:
        _run(folder, "cuobjdump", "--extract-ptx", "all", "input")
        return [path.read_text(errors="replace") for path in sorted(folder.glob("*.ptx"))]


def ptx_target(text: str) -> str | None:
    found = _PTX_TARGET.search(text)
    return found and found[1]


def assemble_ptx(text: str, arch: str | None, name: str) -> bytes:
    """A cubin for `arch`, by default the one that the text names."""
    own = ptx_target(text)
    if not own:
        raise AssemblyError(f"{name}: not PTX: it has no .target line")
    if arch and not arch.startswith("sm_"):
        raise AssemblyError(f"{name}: PTX is for NVIDIA, not {arch}")
    # `sm_90a` asks for instructions that only sm_90 has.
    target = own if not arch or own.rstrip("af") == arch else arch
    with _folder_with(text.encode()) as folder:
        try:
            _run(folder, "ptxas", f"--gpu-name={target}", "--output-file=output", "input")
        except BinaryError as error:
            placed = re.sub(r"ptxas input, line (\d+); ", lambda found: f"{name}:{found[1]}: ", str(error))
            raise AssemblyError(placed) from None
        return (folder / "output").read_bytes()


@contextmanager
def _folder_with(data: bytes) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input").write_bytes(data)
        yield Path(folder)


def _run(folder: Path, name: str, *arguments: str) -> str:
    try:
        done = subprocess.run(
            [tool(name), *arguments],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SECONDS_PER_TOOL,
        )
    except subprocess.TimeoutExpired:
        raise BinaryError(f"{name} did not finish in {SECONDS_PER_TOOL} s") from None
    if done.returncode and "No ELF file found" not in done.stderr and "No PTX file found" not in done.stderr:
        raise BinaryError(done.stderr.strip() or f"{name} stopped with status {done.returncode}")
    return done.stdout
