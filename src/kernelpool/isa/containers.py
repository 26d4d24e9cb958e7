"""From a file that may hold binaries for several targets to the one that is wanted."""

from pathlib import Path

from kernelpool.errors import KernelpoolError
from kernelpool.isa import bundle, codeobject, cubin, elf, nvidia
from kernelpool.isa.errors import BinaryError, naming
from kernelpool.isa.targets import arch_of

MOST_FILE_BYTES = 1 << 30


def require_file(path: Path) -> None:
    if not path.is_file():
        raise KernelpoolError(f"{path}: {'not a file' if path.exists() else 'there is no such file'}")


def read_file(path: Path) -> bytes:
    require_file(path)
    if path.stat().st_size > MOST_FILE_BYTES:
        raise KernelpoolError(f"{path}: larger than the limit of {MOST_FILE_BYTES} bytes")
    return path.read_bytes()


def is_binary(data: bytes) -> bool:
    return bundle.is_bundle(data) or data.startswith((elf.MAGIC, cubin.FATBIN_MAGIC))


def images(data: bytes) -> dict[str, bytes]:
    """The cubins or code objects in a file, by target."""
    if bundle.is_bundle(data):
        return bundle.code_objects(data)
    if data.startswith(cubin.FATBIN_MAGIC):
        return nvidia.fatbin_cubins(data)
    if cubin.is_cubin(data):
        return {cubin.arch_of(data): data}
    if data and not data.startswith(elf.MAGIC):
        raise BinaryError("not an ELF file, an offload bundle or a fatbin")
    return {codeobject.from_elf(elf.Elf(data)).target_id: data}


def choose(data: bytes, target: str | None) -> tuple[str, bytes]:
    """The target and the image that `target` picks: it may be a whole target ID, or only the architecture."""
    held = images(data)
    fitting = [name for name in held if name == target]
    fitting = fitting or [name for name in held if not target or arch_of(name) == arch_of(target)]
    if len(fitting) == 1:
        return fitting[0], held[fitting[0]]
    if not held:
        raise BinaryError("it holds no compiled GPU code")
    advice = "; choose one with --target" if fitting else f", and none for {target}"
    raise BinaryError(f"it holds code for {', '.join(held)}{advice}")


def replace(data: bytes, target: str | None, image: bytes) -> bytes:
    """The file with `image` in place of the code object that `target` picks."""
    return bundle.replace(data, choose(data, target)[0], image) if bundle.is_bundle(data) else image


def load(path: Path, target: str | None) -> bytes:
    with naming(path):
        return choose(read_file(path), target)[1]


def read_text(path: Path) -> str:
    data = read_file(path)
    if is_binary(data):
        raise KernelpoolError(f"{path}: a binary, where a source is expected")
    return data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
