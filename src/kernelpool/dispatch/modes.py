"""Context managers that change how this thread's calls are served."""

from contextlib import AbstractContextManager

from kernelpool.runtime.choose import ops_with
from kernelpool.runtime.settings import local, override


def force(name: str) -> AbstractContextManager[None]:
    """Serve calls with this family or kernel, such as "tiled" or "gemm.vendor", or raise if it cannot.

    Ops that have no such family are served as usual.
    """
    if not ops_with(name):
        raise ValueError(f"no op has a kernel or family called {name!r}; see `kernelpool kernel list`")
    return override(forced=(name, *local.settings.forced))


def tuning(enabled: bool = True) -> AbstractContextManager[None]:
    """Race each new problem on its first call outside graph capture, and record the winner."""
    return override(tuning=enabled)


def allow_atomics(enabled: bool = True) -> AbstractContextManager[None]:
    """Let kernels with floating-point atomics compete and serve. Their bits may differ from run to run."""
    return override(atomics=enabled)
