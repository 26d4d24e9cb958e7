"""Packs: kernels and winners built ahead of time. See docs/packs.md."""

import os
from pathlib import Path

from kernelpool.store.archive import Archive, PackError

__all__ = ["PackError", "load_pack"]


def load_pack(path: str | os.PathLike[str] | None = None, *, strict: bool = False) -> None:
    """Serve this process's calls from a pack, ahead of any loaded before. With no path, from the bundled one.

    With `strict`, a call that would have to compile a kernel raises instead.
    """
    import torch

    from kernelpool.problem import problem_types
    from kernelpool.runtime import packs
    from kernelpool.runtime.device import best_devices
    from kernelpool.runtime.op import op_named
    from kernelpool.runtime.settings import forget_plans, local

    if path is None and not packs.BUNDLED_PACK.is_file():
        raise PackError("this copy of kernelpool was not installed from a wheel, and has no bundled pack")
    archive = Archive(packs.BUNDLED_PACK if path is None else Path(path))
    is_gpu_in_use = torch.cuda.is_initialized()
    devices = [local.settings.device] if local.settings.device else [d for d in best_devices() if d.is_gpu]
    archs = list(dict.fromkeys(device.target.arch for device in devices))
    if archs and not archive.index.tables.keys() & archs:
        raise packs.wrong_target(archive, archs)
    for op in problem_types().keys() & {op for ops in archive.index.tables.values() for op in ops}:
        op_named(op)  # so that its first call does not wait for the import
    if is_gpu_in_use and any(archive.table(arch, "gemm") for arch in archs):
        # The vendor's BLAS serves large GEMMs, and takes longer to start than any kernel of the pack.
        square = torch.empty(64, 64, dtype=torch.bfloat16, device="cuda")
        torch.nn.functional.linear(square, square)
    packs.loaded.archives.insert(0, archive)
    packs.loaded.is_strict |= strict
    forget_plans()
