"""The parameters that a binary itself declares for a kernel."""

import functools

from kernelpool.errors import ManifestError
from kernelpool.isa import codeobject, cubin
from kernelpool.isa.errors import naming
from kernelpool.manifest.arguments import Parameter


@functools.lru_cache(maxsize=256)
def kernels_of(image: bytes) -> dict[str, cubin.Kernel] | dict[str, codeobject.Kernel]:
    with naming("the binary"):
        return cubin.kernels(image) if cubin.is_cubin(image) else codeobject.parse(image).kernels


def kernel_of(image: bytes, entry: str) -> cubin.Kernel | codeobject.Kernel:
    kernels = kernels_of(image)
    if entry not in kernels:
        raise ManifestError(f"the binary has no kernel {entry}; it has {', '.join(kernels)}")
    return kernels[entry]


def own_arguments(kernel: cubin.Kernel | codeobject.Kernel) -> list[codeobject.Argument]:
    """Without those that AMD's runtime appends."""
    return [arg for arg in kernel.args if not arg.kind.startswith("hidden_")]


def required_block(kernel: cubin.Kernel | codeobject.Kernel) -> tuple[int, ...] | None:
    """The one block that it was compiled for, where the binary says."""
    if isinstance(kernel, cubin.Kernel):
        return kernel.required_block
    declared = kernel.metadata.get(".reqd_workgroup_size")
    return tuple(declared) if isinstance(declared, list) else None


def parameters_of(image: bytes, entry: str) -> list[Parameter]:
    return [Parameter(arg.offset, arg.size, arg.name or "") for arg in own_arguments(kernel_of(image, entry))]
