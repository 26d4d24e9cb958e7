"""The kernel description: one format for built-in, foreign and packed kernels."""

from kernelpool.manifest.model import (
    Arg,
    CallableKernel,
    Kernel,
    Launch,
    LibraryCall,
    Manifest,
    Prebuilt,
    Source,
    TensorMap,
    Workspace,
)

__all__ = [
    "Arg",
    "CallableKernel",
    "Kernel",
    "Launch",
    "LibraryCall",
    "Manifest",
    "Prebuilt",
    "Source",
    "TensorMap",
    "Workspace",
]
