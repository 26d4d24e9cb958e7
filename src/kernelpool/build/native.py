"""What every language but Triton shares: the manifest, not the compiler, says how the kernel is launched."""

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from kernelpool.build.atomics import has_float_atomics
from kernelpool.build.languages import Binary
from kernelpool.build.signature import kernel_of, kernels_of, required_block
from kernelpool.errors import BuildError, ManifestError
from kernelpool.isa import containers, cubin
from kernelpool.isa.errors import naming
from kernelpool.isa.listing import listings
from kernelpool.manifest import Launch, Source, Workspace
from kernelpool.manifest.guarantees import Guarantees
from kernelpool.target import shared_limit, vendor_of

MOST_THREADS = 1024
# The option by which a manifest says that its arguments never lead to the binary's floating-point atomics.
UNREACHED_ATOMICS = "unreached_atomics"
_CUDA_RESERVED_SHARED = 1024


def fingerprint(source: Source) -> str:
    return file_hash(Path(source.path))


def file_hash(path: Path) -> str:
    try:
        status = path.stat()
        return _file_hash(path, status.st_mtime_ns, status.st_size)
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from None


def require_vendor(source: Source, arch: str, vendor: str) -> None:
    if vendor_of(arch) != vendor:
        raise BuildError(f"{source.path}: {source.language} cannot be built for {arch}")


def resolve_entry(entry: str, names: Collection[str], path: str) -> str:
    """The symbol for a C++ name or, for no name, the only kernel."""
    plain = entry.partition("<")[0].rpartition("::")[2]
    found = [name for name in names if name == entry] or [
        name for name in names if not entry or (name.startswith("_Z") and f"{len(plain)}{plain}" in name)
    ]
    if len(found) != 1:
        fault = (
            f"no single kernel called {entry}"
            if entry
            else "no single kernel, so the manifest needs an entry"
        )
        raise ManifestError(f"{path} has {fault}; it has {', '.join(names) or 'none'}")
    return found[0]


def binary_of(image: bytes, source: Source, arch: str, names: Sequence[str] = ()) -> Binary:
    """`names` are the kernel's parameters, where the source has them and the binary does not."""
    with naming(source.path):
        entry = resolve_entry(source.entry, kernels_of(image), source.path)
        is_scanned = not source.options.get(UNREACHED_ATOMICS)
        scanned = [kernel for kernel in listings(image) if kernel.name == entry] if is_scanned else []
    atomics = has_float_atomics("\n".join(line.text for kernel in scanned for line in kernel.lines))
    return Binary(image, atomics, {"entry": entry, "arch": arch, "names": list(names)})


def lower(launch: Launch, known: Guarantees, binary: Binary) -> tuple[Launch, list[Workspace]]:
    entry, arch, names = (binary.notes[key] for key in ("entry", "arch", "names"))
    if faults := _launch_faults(launch, binary):
        raise ManifestError(f"{entry} on {arch}: {'; '.join(faults)}")
    given = [arg.name for arg in launch.args if arg.name in names]
    if given != (expected := [name for name in names if name in given]):
        raise ManifestError(
            f"the arguments are in the order {', '.join(given)}, and {entry} takes {', '.join(expected)}"
        )
    return dataclasses.replace(launch, source=dataclasses.replace(launch.source, entry=entry)), []


def _launch_faults(launch: Launch, binary: Binary) -> list[str]:
    kernel, arch = kernel_of(binary.image, binary.notes["entry"]), binary.notes["arch"]
    most, required = min(kernel.most_threads or MOST_THREADS, MOST_THREADS), required_block(kernel)
    if isinstance(kernel, cubin.Kernel):
        most, static = min(most, _threads_that_fit(kernel.registers)), kernel.shared_bytes
        if static >= _CUDA_RESERVED_SHARED and int(arch.removeprefix("sm_")) >= 90:
            static -= _CUDA_RESERVED_SHARED  # the cubin counts it, and the limit does not
    else:
        static = kernel.descriptor.lds_bytes
    block, faults = (*launch.block, 1, 1)[:3], []
    if not 1 <= len(launch.block) <= 3 or min(block) < 1:
        faults.append("block must be one to three positive sizes")
    elif math.prod(block) > most:
        faults.append(f"the block has {math.prod(block)} threads, and the kernel takes at most {most}")
    elif required and block != required:
        faults.append(f"the block is {block}, and the kernel was compiled for {required}")
    if launch.shared < 0 or static + launch.shared > shared_limit(arch):
        faults.append(f"{static} + {launch.shared} bytes of shared memory do not fit {shared_limit(arch)}")
    if vendor_of(arch) == "amd" and (launch.cluster or launch.dependent):
        faults.append("AMD GPUs have no clusters and no dependent launch")
    return faults


def _threads_that_fit(registers: int) -> int:
    """Each quarter of an NVIDIA SM has 512 registers for each lane, and gives them to warps in eights."""
    allotted = 8 * math.ceil(max(registers, 1) / 8)
    return 4 * (512 // allotted) * 32


def definitions(source: Source) -> dict[str, str]:
    """The constants as text for a preprocessor or an assembler, of which they can be no more than a word."""
    texts = {
        name: str(int(value) if isinstance(value, bool) else value)
        for name, value in source.constants.items()
    }
    for name, text in texts.items():
        if not (re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and re.fullmatch(r"[\w.+:-]+", text, re.ASCII)):
            raise ManifestError(f"the constant {name!r} = {text!r} is not a name with a number or a word")
    return texts


@functools.lru_cache(maxsize=1 << 12)
def _file_hash(path: Path, modified: int, size: int) -> str:
    return hashlib.sha256(containers.read_file(path)).hexdigest()
